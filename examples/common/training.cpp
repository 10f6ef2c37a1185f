#include "training.hpp"

#include <algorithm>

namespace gpt {

const std::vector<std::string>& strategies() {
  static const std::vector<std::string> names{"data", "tensor", "fsdp", "pipeline"};
  return names;
}

Placement placement_for(const dt::Mesh& mesh, std::string_view fallback) {
  Placement placement;
  for (const auto& [axis, size] : mesh.axes()) {
    std::string_view strategy = std::ranges::count(strategies(), axis) > 0 ? axis : fallback;
    if (axis == "model") strategy = "tensor";
    if (axis == "stage") strategy = "pipeline";

    if (strategy == "data" || strategy == "fsdp") placement.batch_axes.push_back(axis);
    if (strategy == "fsdp") placement.shard_axes.push_back(axis);
    if (strategy == "tensor") placement.model_axes.push_back(axis);
    if (strategy == "pipeline") {
      if (!placement.stages.empty()) throw dt::Error("the mesh {{{}}} has two pipeline axes. Merge them.", mesh);
      for (int stage = 0; stage < size; ++stage) placement.stages.push_back(mesh.submesh(axis, stage));
    }
    if (strategy.empty()) {
      throw dt::Error("the mesh axis '{}' names no strategy. Call it data, tensor, fsdp or pipeline.", axis);
    }
  }
  if (placement.stages.empty()) placement.stages = {mesh};
  return placement;
}

}  // namespace gpt
