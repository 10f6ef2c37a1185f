// What processes compare before they run a plan together.
#pragma once
#include <dtensor/passes/planner.hpp>
#include <dtensor/sharding/transfer.hpp>
#include <set>

namespace dtensor::detail {

DTENSOR_INLINE std::optional<backend::Rendezvous> rendezvous_of(const Plan& plan, const Graph& graph) {
  if (plan.bytes_moved == 0) return std::nullopt;
  std::vector<std::string> lines;
  std::vector<std::string_view> ops;
  std::set<DeviceId> devices;
  for (const PlanStep& step : plan.steps) {
    if (std::find(ops.begin(), ops.end(), step.origin.op) == ops.end()) ops.emplace_back(step.origin.op);
    if (step.bytes == 0) continue;
    const PlanValue& value = plan.values[step.inputs[0]];
    const Tiling& to = plan.values[step.outputs[0]].tiling;
    for (const Mesh& mesh : {value.tiling.mesh, to.mesh}) devices.insert(mesh.devices().begin(), mesh.devices().end());
    const Pattern pattern = Transfer(value.tiling, to).collective().pattern;
    lines.push_back(fmt::format("{}: {} of {}{} from {} to {}", step.origin.op,
                                pattern == Pattern::general ? "transfer" : to_string(pattern), value.dtype, to.shape,
                                describe(value.tiling.layout()), describe(to.layout())));
  }
  for (const StoredType& type : plan.arguments) {
    lines.push_back(fmt::format("an argument {}{} with {}", type.dtype, type.shape, describe(type.layout)));
  }
  lines.push_back("the ops " + join(ops, ", "));
  const std::string description = join(lines, "\n");
  return backend::Rendezvous{fingerprint_of(graph, description), description, {devices.begin(), devices.end()}};
}

}  // namespace dtensor::detail
