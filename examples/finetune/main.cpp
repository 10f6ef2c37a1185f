// Teaches a published language model a text through low-rank adapters (LoRA), and saves it for transformers. The frozen
// weights, the adapters, the optimizer's state and the batch are all split over the devices.
#include <cmath>
#include <dtensor/llm.hpp>
#include <fstream>
#include <sstream>

#include "common/backends.hpp"

namespace {

namespace dt = dtensor;
namespace llm = dtensor::llm;

constexpr const char* usual_text =
    "dtensor is a C++ library for tensors that are split over a mesh of devices. Any shape, on any mesh, under any "
    "layout, gives the answer of one device.\n";

struct Options {
  std::string model = "HuggingFaceTB/SmolLM2-135M-Instruct";
  std::string text;
  std::string output = "finetuned";
  int devices = 0;
  int steps = 30;
  std::int64_t batch = 4;
  std::int64_t length = 32;
  std::int64_t rank = 8;
  double learning_rate = 3e-3;
  std::string backend;
};

template <dt::Backend B>
struct Adapter {
  dt::TensorWithLayout<B> b, a;
};

/// By the name of the layer.
template <dt::Backend B>
using Adapters = std::map<std::string, Adapter<B>>;

/// For the queries and the values. `b` is zero, so that the model starts as it was.
template <dt::Backend B>
Adapters<B> new_adapters(const dt::Runtime<B>& runtime, const dt::Mesh& mesh, const llm::Config& config,
                         std::int64_t rank) {
  Adapters<B> adapters;
  llm::Weights<B> none;
  llm::for_each_layer(config, none, [&](const llm::LayerInfo& info, const llm::Layer<B>& /*layer*/) {
    if (info.role != "attn_q" && info.role != "attn_v") return;
    const auto key = dt::random::key(runtime, adapters.size(), mesh);
    const dt::random::NormalOptions how{.stddev = 1 / std::sqrt(info.shape[1]), .layout = dt::Layout(mesh, "-,data")};
    adapters[info.name] = {dt::zeros(runtime, {info.shape[0], rank}, dt::Layout(mesh, "data,-")),
                           dt::random::normal(key, {rank, info.shape[1]}, how)};
  });
  return adapters;
}

template <dt::Backend B>
llm::Weights<B> adapted(const llm::Config& config, llm::Weights<B> weights, const Adapters<B>& adapters) {
  llm::for_each_layer(config, weights, [&](const llm::LayerInfo& info, llm::Layer<B>& layer) {
    if (!adapters.contains(info.name)) return;
    layer.lora_b = adapters.at(info.name).b;
    layer.lora_a = adapters.at(info.name).a;
  });
  return weights;
}

std::string read_text(const std::string& path) {
  std::ostringstream bytes;
  if (!(bytes << std::ifstream(path, std::ios::binary).rdbuf())) {
    throw dt::Error(dt::ErrorCode::not_found, "cannot read any text from '{}'. Give --text a file in UTF-8.", path);
  }
  const std::string text = std::move(bytes).str();
  return text.substr(text.starts_with("\uFEFF") ? 3 : 0);
}

template <dt::Backend B>
void finetune(const dt::Runtime<B>& runtime, const Options& options) {
  using Tensor = dt::TensorWithLayout<B>;
  const llm::ModelFiles files(options.model);
  const llm::Config config = llm::read_config(files);
  const llm::Tokens text = llm::Tokenizer(files).encode(options.text.empty() ? usual_text : read_text(options.text));
  if (text.empty()) throw dt::Error("'{}' has no text to learn.", options.text);
  if (options.length > config.context) {
    throw dt::Error("--length is {}, but the model sees at most {} tokens.", options.length, config.context);
  }
  llm::prepare_model_folder(files, options.output);  // A folder that will not do shows now, and not at the end.

  const dt::Mesh mesh(fmt::format("data={}", runtime.device_count()));
  const llm::Weights<B> frozen = llm::load_weights(runtime, files, config, mesh);
  const llm::Model<B> model(runtime, config, mesh);
  const dt::Optimizer optimizer(runtime, new_adapters(runtime, mesh, config, options.rank), dt::AdamW{});
  const auto step = dt::compile(runtime, [&](const Tensor& ids, const Tensor& targets, const Tensor& rate) {
    const auto [loss, gradients] = dt::value_and_grad([&](const Adapters<B>& adapters) {
      return dt::cross_entropy(model(adapted(config, frozen, adapters), ids), targets);
    })(optimizer.parameters());
    optimizer.update(dt::clip_by_global_norm(gradients, 1.0), rate);
    return loss;
  });

  // The examples are the stretches of the text in order, and after its end comes its start.
  const auto batch_from = [&](std::int64_t first) {
    llm::Tokens ids(options.batch * options.length);
    for (llm::Token& id : ids) id = text[first++ % text.size()];
    return dt::distribute(runtime, dt::HostTensor({options.batch, options.length}, ids), dt::Layout(mesh, "data,-"));
  };
  for (int i = 0; i < options.steps; ++i) {
    const std::int64_t first = i * options.batch * options.length;
    const double rate = options.learning_rate * (options.steps - i) / options.steps;
    const auto loss = dt::to_host(step(batch_from(first), batch_from(first + 1), rate)).template item<double>();
    if (examples::speaks(runtime)) fmt::print("step {}: loss {:.4f}\n", i + 1, loss);
    std::fflush(stdout);
    if (!std::isfinite(loss)) throw dt::Error("the loss is {}, so nothing is saved. Lower --learning-rate.", loss);
  }
  llm::save_model(options.output, files, config, adapted(config, frozen, optimizer.parameters()));
  if (examples::speaks(runtime)) fmt::print("The model is in '{}', for dtensor-llm or transformers.\n", options.output);
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  examples::CommandLine command_line("Fine-tunes a language model with LoRA, fully sharded, and saves it.");
  command_line.text("model", "MODEL", options.model, "A folder, or a name on Hugging Face");
  command_line.text("text", "FILE", options.text, "What to learn; by default two sentences on dtensor");
  command_line.text("output", "DIR", options.output, "Where to save the model, in f32");
  command_line.integer("devices", options.devices, "By default 2, or one for each MPI rank", 1, dt::max_devices);
  command_line.integer("steps", options.steps, "Updates of the adapters");
  command_line.integer("batch", options.batch, "Examples in a step", 1, 4096);
  command_line.integer("length", options.length, "Tokens in an example");
  command_line.integer("rank", options.rank, "Of the adapters", 1, 1024);
  command_line.real("learning-rate", options.learning_rate, "At the first step; it falls evenly to 0", 0, 1);
  examples::add_backend_option(command_line, options.backend);
  return command_line.run(argc, argv, [&] {
    if (options.devices == 0) options.devices = std::max(examples::process_count(options.backend), 2);
    examples::with_runtime(options.backend, {.devices = options.devices},
                           [&](const auto& runtime) { finetune(runtime, options); });
  });
}
