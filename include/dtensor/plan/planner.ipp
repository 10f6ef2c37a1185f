#pragma once
#include <dtensor/plan/layout_search.hpp>
#include <dtensor/plan/planner.hpp>
#include <dtensor/transforms/lower_control.hpp>
#include <dtensor/transforms/recognize.hpp>

namespace dtensor::detail {

/// The graph to plan instead of `graph`, if there is one. `request` then refers to that.
inline std::optional<Graph> lowered_for(const Graph& graph, PlanRequest& request, const PlanTarget& target) {
  std::vector<ValueId> outputs;
  for (const PlanRequest::Output& output : request.outputs) outputs.push_back(output.value);
  std::optional<Graph> lowered = lower_control(graph, outputs);
  // A layer rounds otherwise than the ops that spell it out, as they run eagerly.
  if (auto recognized = target.is_reproducible ? std::nullopt : recognize_layers(lowered ? *lowered : graph, outputs))
    lowered = std::move(recognized);
  for (std::size_t i = 0; i < outputs.size(); ++i) request.outputs[i].value = outputs[i];
  return lowered;
}

DTENSOR_INLINE Plan make_plan(const Graph& graph, PlanRequest request, const PlanTarget& target) {
  const std::optional<Graph> lowered = lowered_for(graph, request, target);
  Stages stages(lowered ? *lowered : graph, target);
  return fitting_plan(stages, request);
}

DTENSOR_INLINE std::vector<Layout> choose_layouts(const Graph& graph, PlanRequest request, const PlanTarget& target,
                                                  const std::vector<bool>& open) {
  const std::optional<Graph> lowered = lowered_for(graph, request, target);
  Stages stages(lowered ? *lowered : graph, target);
  return LayoutSearch(stages, std::move(request), open).run();
}

}  // namespace dtensor::detail
