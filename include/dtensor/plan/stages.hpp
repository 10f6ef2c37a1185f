// The passes from a graph to a plan, in their order.
#pragma once
#include <dtensor/plan/bucket.hpp>
#include <dtensor/plan/choose.hpp>
#include <dtensor/plan/fuse_joins.hpp>
#include <dtensor/plan/fuse_reductions.hpp>
#include <dtensor/plan/guard.hpp>
#include <dtensor/plan/measure.hpp>
#include <dtensor/plan/memory.hpp>
#include <dtensor/plan/partition.hpp>

namespace dtensor::detail {

/// Remembers what it has priced, for a search that plans one graph many times.
class Stages {
 public:
  Stages(const Graph& graph, const PlanTarget& target)
      : watch(target.machine), graph_(graph), target_(target), chooser_(target), nodes_(count_nodes(graph)) {}

  Placement choose(const PlanRequest& request, const ChoiceOptions& options = {}) {
    work += nodes_ * (options.splits_anywhere ? 3 : 1);
    return chooser_.choose(graph_, request, options);
  }

  /// The steps, partitioned and fused.
  Plan draft(const Placement& placement, const PlanRequest& request) {
    return draft(placement, request, &target_.memory_order);
  }

  /// `plan` scheduled, and with a home for each value.
  Plan finish(Plan plan, const PlanRequest& request) {
    work += plan.steps.size() / 4;
    place_guard(plan, request.writes_variables);
    if (target_.sends_messages) ReductionBuckets(plan).run();
    MemoryPlanner(plan, request.guide, request.writes_variables).run();
    bound_sparse_traffic(plan);
    for (const PlanStep& step : plan.steps) {
      if (request.strict) refuse_unrequested(plan, step);
      if (!step.bytes_is_bound) plan.bytes_moved = saturating_add(plan.bytes_moved, step.bytes);
    }
    return plan;
  }

  /// Whether a plan takes so long to make that a search can try only a few.
  [[nodiscard]] bool is_large() const { return nodes_ > 2000; }

  Stopwatch watch;
  /// Grows with the time spent, but is the same on every run.
  std::int64_t work = 0;

 private:
  /// With those of its regions.
  static std::int64_t count_nodes(const Graph& graph) {
    std::int64_t count = graph.nodes().size();
    for (const NodeId id : graph.nodes()) {
      const auto* control = graph.node(id).as<RegionPrimitive>();
      if (control == nullptr) continue;
      for (const RegionPtr& region : control->regions()) count += count_nodes(region->graph);
    }
    return count;
  }

  Plan draft(const Placement& placement, const PlanRequest& request, const MemoryOrderPolicy* policy) {
    const auto plan_region = [&](const Placement& region, const PlanRequest& inner) {
      return finish(draft(region, inner, nullptr), inner);
    };
    Plan plan = Partitioner(placement, request, policy, bytes_, plan_region).run();
    remove_dead_steps(plan);
    fuse(plan);
    return plan;
  }

  void fuse(Plan& plan) const {
    const bool joins = target_.supports(backend::JoinedMap{});
    MapFuser(plan, joins).run();
    remove_dead_steps(plan);
    EpilogueFuser(plan, target_).run();
    remove_dead_steps(plan);
    if (joins) JoinFuser(plan).run();
    remove_dead_steps(plan);
    pick_from_blocks(plan, target_);
    shrink_to_halos(plan);
    fuse_reductions(plan, target_);
    remove_dead_steps(plan);
  }

  static void refuse_unrequested(const Plan& plan, const PlanStep& step) {
    if (step.bytes == 0 || step.origin.asks_to_move) return;
    const PlanValue& from = plan.ends_of(step).first;
    const Tiling& to = plan.ends_of(step).second.tiling;
    throw Error(
        ErrorCode::failed_precondition,
        "{} at {}:{} would move {} bytes in a strict scope ({} of {}{} from layout [{}] to [{}]). Ask for that "
        "with relayout, or choose layouts that agree. If the op itself reduces over a split axis, call it under "
        "StrictScope(false).",
        step.origin.op, step.origin.site.file, step.origin.site.line, step.bytes,
        step.kind == PlanStep::Kind::transfer ? Transfer(from.tiling, to).collective().pattern : Pattern::general,
        from.dtype, to.shape, from.tiling.layout(), to.layout());
  }

  const Graph& graph_;
  const PlanTarget& target_;
  Chooser chooser_;
  std::int64_t nodes_;
  TransferBytes bytes_;
};

}  // namespace dtensor::detail
