#pragma once
#include <dtensor/function/auto_shard.hpp>
#include <dtensor/function/detail/traced_call.hpp>
#include <dtensor/primitives/structure.hpp>

namespace dtensor::detail {

inline AnyTensor in_layout(const AnyTensor& tensor, const Layout& layout) {
  if (tensor.layout() == layout) return tensor;
  if (state_of(tensor).storage) return apply<AnyTensor>(Op::move("auto_shard", {}), build::relayout, tensor, layout);
  TensorState state = state_of(tensor);
  StoredType type = state.type->stored;
  type.layout = layout;
  state.type = state.engine->type_of(type);
  if (const ArgumentSpec* declared = declared_spec(tensor)) {
    ArgumentSpec spec = *declared;
    spec.layout = layout;
    state.known = std::make_shared<const KnownValue>(
        KnownValue{.value = state.known->value, .spec = std::make_shared<const ArgumentSpec>(spec)});
  }
  return make_handle(std::move(state));
}

DTENSOR_INLINE AnyTensors shard_arguments(FunctionState& function, CallInputs& inputs, FunctionBody body,
                                          const std::vector<bool>& pinned_operands,
                                          const std::vector<bool>& pinned_variables) {
  if (Trace::active(function.engine) != nullptr) {
    throw Error(ErrorCode::failed_precondition,
                "auto_shard: a function is being traced. Call it outside, on the arguments of the outermost one.");
  }
  call_key(function, inputs);  // Throws for a tensor that the function could not take.
  Trace trace(function.engine, false);
  Values results;
  trace_with_options(function, trace, inputs, body, results);
  const PlanRequest request = request_of(function, trace, results);

  std::vector<bool> open;
  for (const Trace::Input& input : trace.inputs) {
    bool is_open =
        input.operand >= 0 && !pinned_operands[input.operand] && std::ranges::count(trace.folded, input.operand) == 0;
    if (input.variable >= 0) {
      const Trace::Variable& variable = trace.variables[input.variable];
      const bool is_pinned =
          std::ranges::any_of(variable.passed_at, [&](int place) { return pinned_variables[place]; });
      is_open = !variable.declared && !variable.folded && variable.state->kind == ResourceKind::variable &&
                (variable.passed_at.empty() ? variable.state->is_trained : !is_pinned);
    }
    const StoredType& type = request.arguments[open.size()];
    open.push_back(is_open && type.sparse_rank == 0 && !(input.variable >= 0 && type.layout.is_partial()));
  }
  std::vector<Layout> layouts;
  function.engine->with_target(
      trace.graph, [&](const PlanTarget& target) { layouts = choose_layouts(trace.graph, request, target, open); });

  AnyTensors placed;
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    const Trace::Input& input = trace.inputs[i];
    if (input.operand >= 0) placed.push_back(in_layout(input.tensor, layouts[i]));
    if (input.variable < 0 || layouts[i] == request.arguments[i].layout) continue;
    VariableState& state = *trace.variables[input.variable].state;
    AnyTensor moved = in_layout(state.current(), layouts[i]);
    const std::lock_guard lock(state.mutex);
    state.store(std::move(moved));
  }
  return placed;
}

}  // namespace dtensor::detail
