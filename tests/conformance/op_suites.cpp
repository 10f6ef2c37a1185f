#include "conformance/op_suites.hpp"

#include <dtensor/dtensor.hpp>

#include "conformance/call_op.hpp"
#include "conformance/placements.hpp"

namespace dtensor::conformance {
namespace {

using Function = std::function<Tensors(const Tensors&)>;

std::vector<HostTensor> read_tensors(const Json& tensors) {
  std::vector<HostTensor> hosts;
  for (const Json& tensor : tensors) hosts.push_back(read_tensor(tensor));
  return hosts;
}

/// Checks every replica, since gathering reads only one. All are gathered first, so that processes stay in step.
void require_tensors(std::string_view what, const Tensors& got, const Json& wanted, testing::Tolerance tolerance) {
  if (got.size() != wanted.size()) throw Failure("got {} {}s, want {}", got.size(), what, wanted.size());
  std::vector<HostTensor> wholes;
  for (const Tensor& tensor : got) wholes.push_back(to_host(tensor));
  for (std::size_t i = 0; i < got.size(); ++i) {
    const std::string name = fmt::format("{} {}", what, i);
    require_match(name, wholes[i], read_tensor(wanted.at(i)), tolerance);
    for (const LocalShard& shard : local_shards(got[i])) {
      require_match(name + " in a replica", shard.data, testing::part_of(wholes[i], shard.box));
    }
  }
}

/// The gradient for each float input. The cotangent follows the inputs.
Tensors gradients(const Json& test, const Tensors& inputs_and_cotangent) {
  const Tensors inputs(inputs_and_cotangent.begin(), inputs_and_cotangent.end() - 1);
  Tensors floats = inputs;
  std::erase_if(floats, [](const Tensor& input) { return !is_float(input.dtype()); });
  const auto loss = [&](const Tensors& parameters) {
    Tensors in = inputs;
    auto parameter = parameters.begin();
    for (Tensor& input : in) {
      if (is_float(input.dtype())) input = *parameter++;
    }
    return sum(call_op(test, in).at(0) * inputs_and_cotangent.back());
  };
  Tensors results = grad(loss)(floats);
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!results[i].is_traced() && results[i].layout() != floats[i].layout()) {
      throw Failure("gradient {} has layout [{}], not its parameter's", i, results[i].layout());
    }
  }
  return results;
}

bool is_refused(const Function& function, const Tensors& inputs) {
  try {
    for (const Tensor& output : function(inputs)) to_host(output);
    if (!inputs.empty()) inputs[0].runtime().synchronize();
  } catch (const Error&) {
    return true;
  } catch (const Inexpressible&) {
    return true;
  }
  return false;
}

class OpChecks {
 public:
  OpChecks(RuntimeMaker make_runtime, std::uint64_t seed) : make_runtime_(std::move(make_runtime)), seed_(seed) {}

  void check_results(const Json& test) {
    std::vector<HostTensor> inputs = read_tensors(test.at("inputs"));
    const auto forward = [&](const Tensors& in) { return call_op(test, in); };
    for_each_way(test, inputs, forward, [&](const Function& function, const Tensors& in) {
      require_tensors("output", function(in), test.at("outputs"), {test.at("rtol"), test.at("atol")});
    });
    if (test.at("grads").is_null()) return;

    inputs.push_back(read_tensor(test.at("cotangent")));
    Json wanted = Json::array();
    for (const Json& gradient : test.at("grads")) {
      if (!gradient.is_null()) wanted.push_back(gradient);
    }
    const auto backward = [&](const Tensors& in) { return gradients(test, in); };
    for_each_way(test, inputs, backward, [&](const Function& function, const Tensors& in) {
      require_tensors("gradient", function(in), wanted, {test.at("grad_rtol"), test.at("grad_atol")});
    });
  }

  void check_refusal(const Json& test) {
    const auto forward = [&](const Tensors& in) { return call_op(test, in); };
    for_each_way(test, read_tensors(test.at("inputs")), forward, [&](const Function& function, const Tensors& in) {
      if (!is_refused(function, in)) throw Failure("no Error, though {}", test.at("why").get<std::string>());
    });
  }

  void check_traffic(const Json& test) {
    const Mesh mesh = read_mesh(test.at("axes"));
    const Layout target = read_layout(mesh, test.at("output_spec"));
    const Runtime<AnyBackend> runtime = runtime_with(mesh.size());
    Tensors inputs;
    for (const Json& input : test.at("inputs")) {
      const auto zeros = [](const Box&, std::span<std::byte> bytes) { std::ranges::fill(bytes, std::byte{0}); };
      inputs.push_back(distribute(runtime, read_shape(input.at("shape")),
                                  parse_dtype(input.at("dtype").get<std::string>()),
                                  read_layout(mesh, input.at("spec")), zeros));
    }
    const auto bytes_moved_by = [&](const Function& function) {
      const std::int64_t before = runtime.stats().bytes_moved;
      for (const Tensor& output : function(inputs)) {
        if (output.layout() != target) throw Failure("got layout [{}], want [{}]", output.layout(), target);
      }
      runtime.synchronize();
      return runtime.stats().bytes_moved - before;
    };
    const bool is_relayout = test.at("op") == "relayout";
    const auto placed = [&](const Tensors& in) {
      Tensors outputs = is_relayout ? in : call_op(test, in);
      for (Tensor& output : outputs) output = relayout(output, target);
      return outputs;
    };
    const std::int64_t moved = bytes_moved_by(compile(runtime, placed));
    const std::int64_t mark = test.at("xla_bytes");
    if (moved > mark)
      throw Failure("moved {} bytes, XLA only {} by {}", moved, mark, test.at("xla_collectives").dump());
    if (!is_relayout) return;
    const std::int64_t least = test.at("minimum_bytes");
    const std::int64_t eager = bytes_moved_by(placed);
    if (moved != least || eager != least)
      throw Failure("moved {} compiled and {} eagerly, want {}", moved, eager, least);
  }

 private:
  Runtime<AnyBackend> runtime_with(int devices) {
    if (!runtime_ || runtime_->device_count() < devices) {
      runtime_.reset();
      runtime_.emplace(engine_of(make_runtime_(std::max(devices, most_devices))));
    }
    return *runtime_;
  }

  /// Calls `check` under each placement of `inputs`, with `eager` itself and with its compiled form. It goes on after
  /// a fault, which one process may see alone, and then throws the first.
  void for_each_way(const Json& test, const std::vector<HostTensor>& inputs, const Function& eager,
                    const std::function<void(const Function&, const Tensors&)>& check) {
    const Runtime<AnyBackend> runtime = runtime_with(most_devices);
    const Function compiled = compile(runtime, [&](const Tensors& in) { return eager(in); });
    const std::uint64_t seed = detail::fingerprint_of(test.at("id").get<std::string>(), seed_).low;
    std::vector<std::string> faults;
    for (const Placement& placement : placements_of(inputs, seed)) {
      Tensors in;
      for (const HostTensor& input : inputs) in.push_back(distribute(runtime, input, placement.layouts[in.size()]));
      for (const Function* function : {&eager, &compiled}) {
        try {
          check(*function, in);
        } catch (const std::exception& fault) {
          faults.push_back(fmt::format("{} on {}: {}", function == &eager ? "eager" : "compiled", describe(placement),
                                       fault.what()));
        }
      }
    }
    if (!faults.empty()) throw Failure("{}", faults[0]);
  }

  RuntimeMaker make_runtime_;
  std::optional<Runtime<AnyBackend>> runtime_;
  std::uint64_t seed_;
};

}  // namespace

std::vector<Suite> op_suites(const RuntimeMaker& make_runtime, std::uint64_t seed) {
  const auto checks = std::make_shared<OpChecks>(make_runtime, seed);
  return {json_lines("ops.jsonl", [checks](const Json& test) { checks->check_results(test); }),
          json_lines("ops_invalid.jsonl", [checks](const Json& test) { checks->check_refusal(test); }),
          json_lines("traffic.jsonl", [checks](const Json& test) { checks->check_traffic(test); })};
}

}  // namespace dtensor::conformance
