#include "llama_step.hpp"

#include <dtensor/llm/model.hpp>

namespace llama {
namespace {

namespace llm = dtensor::llm;
using Planner = dt::Runtime<dt::DryRun>;
using Tensor = dt::TensorWithLayout<dt::DryRun>;
/// By their names in transformers.
using Parameters = std::map<std::string, Tensor>;

/// The weights of which each is `part(name, shape, the dimension that tensor parallelism splits)`.
template <class Part>
llm::Weights<dt::DryRun> weights_of(const llm::Config& config, const Part& part) {
  llm::Weights<dt::DryRun> weights;
  llm::for_each_layer(config, weights, [&](const llm::LayerInfo& info, llm::Layer<dt::DryRun>& layer) {
    layer.weight = part(info.name + ".weight", info.shape, info.split);
    if (info.has_bias) layer.bias = part(info.name + ".bias", dt::Shape{info.shape[0]}, std::optional<int>());
  });
  return weights;
}

Parameters make_parameters(const Planner& runtime, const llm::Config& config, const dt::Mesh& mesh,
                           const Strategy& strategy) {
  Parameters parameters;
  weights_of(config, [&](const std::string& name, const dt::Shape& shape, std::optional<int> split) {
    std::vector<dt::AxisNames> axes(shape.size(), strategy.shard);
    if (split) axes[*split] = strategy.model;
    return parameters[name] = dt::zeros(runtime, shape, dt::DType::bf16, dt::Layout(mesh, axes));
  });
  return parameters;
}

}  // namespace

llm::Config llama3_8b(int blocks) {
  return {.vocabulary = 128256,
          .context = 8192,
          .width = 4096,
          .hidden = 14336,
          .heads = 32,
          .key_value_heads = 8,
          .depth = 128,
          .blocks = std::vector<llm::BlockConfig>(blocks),
          .rotary = {.base = 5e5}};
}

std::int64_t parameters_of(const llm::Config& config) {
  std::int64_t count = 0;
  weights_of(config, [&](const std::string& /*name*/, const dt::Shape& shape, std::optional<int> /*split*/) {
    count += shape.elements();
    return Tensor();
  });
  return count;
}

Planned plan_step(const Job& job, const dt::Mesh& mesh, const std::optional<Strategy>& strategy) {
  const Planner runtime({.devices = mesh.size(), .machine = job.machine});
  const Strategy first = strategy.value_or(Strategy());
  const dt::Optimizer optimizer(runtime, make_parameters(runtime, job.model, mesh, first), dt::AdamW{});
  const llm::Model<dt::DryRun> model(runtime, job.model, mesh, dt::DType::bf16);
  const auto loss_of = [&](const Parameters& parameters, const Tensor& ids, const Tensor& targets) {
    const auto named = [&](const std::string& name, const auto&... /*rest*/) { return parameters.at(name); };
    return dt::cross_entropy(model(weights_of(job.model, named), ids), targets);
  };
  const auto train = [&](const Tensor& ids, const Tensor& targets) {
    const auto [loss, gradient] = dt::value_and_grad(loss_of)(optimizer.parameters(), ids, targets);
    optimizer.update(gradient, 3e-4);
    return loss;
  };
  const auto step = dt::compile(runtime, train, {.memory_limit = job.memory_limit});
  Tensor ids = dt::zeros(runtime, {job.sequences, job.length}, dt::DType::i32, dt::Layout(mesh, {first.batch, {}}));
  Tensor targets = ids;
  if (!strategy) std::tie(ids, targets) = dt::auto_shard(step, ids, targets);

  Planned planned{dt::explain(step, ids, targets), {{"(the batch)", ids.layout()}}};
  const dt::OptimizerState state = optimizer.state();
  const std::string middle = fmt::format("model.layers.{}.", job.model.blocks.size() / 2);
  for (const auto& [name, weight] : state.parameters) {
    if (name.starts_with("model.layers.") && !name.starts_with(middle)) continue;
    planned.layouts.emplace(name, weight.layout());
    const dt::Layout slot = state.slots.at("mean").at(name).layout();
    if (slot != weight.layout()) planned.layouts.emplace(name + " (its state)", slot);
  }
  return planned;
}

std::vector<std::pair<std::string, Strategy>> usual_strategies(const dt::Mesh& mesh) {
  dt::AxisNames all;
  for (const auto& axis : mesh.axes()) all.push_back(axis.name);
  std::vector<std::pair<std::string, Strategy>> usual{
      {"data", {.batch = all}}, {"fully sharded", {.batch = all, .shard = all}}, {"tensor", {.model = all}}};
  if (all.size() != 2) return usual;
  usual.push_back({"data, tensor", {{all[0]}, {all[1]}}});
  usual.push_back({"fully sharded, tensor", {{all[0]}, {all[1]}, {all[0]}}});
  usual.push_back({"data, fully sharded", {all, {}, {all[1]}}});
  return usual;
}

std::int64_t peak_bytes(const dt::Report& report) {
  return std::ranges::max(report.devices, {}, &dt::Report::Device::peak_bytes).peak_bytes;
}

}  // namespace llama
