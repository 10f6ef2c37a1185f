#pragma once
#include <dtensor/function/detail/forward_pass.hpp>
#include <dtensor/sparse/detail/primitives.hpp>

namespace dtensor::detail {

inline Values trace_backward(Graph& graph, const ForwardPass& pass, ValueSpan output_gradients) {
  ++graph.origin.phase;
  const Values inputs = graph.values(pass.inputs);
  Values gradients = pull_back(inputs, graph.values(pass.outputs), output_gradients);
  for (std::size_t i = 0; i < inputs.size(); ++i) gradients[i] = settled_gradient(gradients[i], inputs[i]);
  ++graph.origin.phase;
  return gradients;
}

DTENSOR_INLINE Differentiated differentiate(const char* op, const AnyTensors& primals, TreeFunction forward,
                                            bool keep_outputs) {
  TransformScope scope(engine_of_primals(op, primals));
  Graph& graph = scope.trace().graph;
  const ForwardPass pass = trace_forward(scope.trace(), primals, forward);
  Values values = graph.values(pass.outputs);
  require_loss(op, values);
  Values seeds(values.size());
  seeds[0] = build::constant(graph, 1, values[0].dtype());
  if (!keep_outputs) values.clear();
  const auto outputs = std::ssize(values);
  for (const Value& gradient : trace_backward(graph, pass, seeds)) values.push_back(gradient);
  const AnyTensors all = scope.finish(values);
  return {{all.begin(), all.begin() + outputs}, {all.begin() + outputs, all.end()}};
}

struct PullbackState {
  ForwardPass pass;
  /// Inside a traced function, a tensor of that trace.
  AnyTensor witness;
  /// Outside one, the forward pass with the values that it saw.
  std::optional<Trace> ended;
};

DTENSOR_INLINE Linearized linearize(const AnyTensors& primals, TreeFunction forward) {
  TransformScope scope(engine_of_primals("vjp", primals));
  Trace& trace = scope.trace();
  auto state = std::make_shared<PullbackState>();
  state->pass = trace_forward(trace, primals, forward);
  ++trace.graph.origin.phase;
  state->witness = trace.wrap(trace.graph.value(state->pass.inputs[0]));
  if (scope.is_eager()) state->ended.emplace(trace).freeze_variables();
  return {scope.finish(trace.graph.values(state->pass.outputs)), state};
}

DTENSOR_INLINE Values checked_gradients(const char* op, Trace& trace, ValueSpan values, const AnyTensors& gradients) {
  if (gradients.size() != values.size()) {
    throw Error("{}: {} gradients were given for {} tensors. Give one for each.", op, gradients.size(), values.size());
  }
  Values checked;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const Value gradient = is_inexact(values[i].dtype()) ? trace.value_of(gradients[i]) : Value();
    if (gradient && (gradient.dtype() != values[i].dtype() || gradient.shape() != values[i].shape())) {
      throw Error("{}: gradient {} is {}{}, but its tensor is {}{}. Make them agree.", op, i, gradient.dtype(),
                  gradient.shape(), values[i].dtype(), values[i].shape());
    }
    const bool elsewhere = gradient && trace.graph.mesh(gradient.id()) != trace.graph.mesh(values[i].id());
    checked.push_back(elsewhere ? build::relayout_like(gradient, values[i]) : gradient);
    if (gradient && is_sparse(values[i])) checked.back() = build::sample(values[i], checked.back());
    if (gradient && !is_sparse(values[i]) && is_sparse(gradient)) checked.back() = build::to_dense(checked.back());
  }
  return checked;
}

DTENSOR_INLINE AnyTensors run_pullback(const PullbackState& state, const AnyTensors& output_gradients) {
  TransformScope scope = state.ended ? TransformScope(*state.ended) : TransformScope(engine_of(state.witness));
  Trace& trace = scope.trace();
  trace.value_of(state.witness);  // Throws if the pullback has left its function.
  const Values seeds = checked_gradients("vjp", trace, trace.graph.values(state.pass.outputs), output_gradients);
  return scope.finish(trace_backward(trace.graph, state.pass, seeds));
}

DTENSOR_INLINE int trace_position() { return current_trace() == nullptr ? -1 : current_trace()->graph.nodes().size(); }

DTENSOR_INLINE AnyTensors rematerialize(const AnyTensors& outputs, int position) {
  Trace* trace = outputs.empty() ? nullptr : Trace::active(engine_of(outputs[0]));
  return trace == nullptr ? outputs : trace->wrap_all(rematerialized(trace->values_of(outputs), NodeId(position)));
}

/// Its operands are a function's outputs and then its inputs, to which the user's callable takes gradients directly.
/// The function saw its inputs as constants, so the gradients that go on through its outputs reach only its captures.
class CustomGradient final : public IdentityPrimitive {
 public:
  CustomGradient(std::size_t outputs, CustomBackward backward)
      : IdentityPrimitive(outputs), backward_(std::move(backward)) {}

  [[nodiscard]] std::string_view name() const override { return "custom_gradient"; }
  [[nodiscard]] bool mergeable() const override { return false; }

  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    Trace& trace = *current_trace();
    Values seeds = backward.gradients;
    for (std::size_t i = 0; i < seeds.size(); ++i) {
      if (!seeds[i]) seeds[i] = build::zeros_like(call.results[i]);
    }
    const ValueSpan inputs = ValueSpan(call.operands).subspan(seeds.size());
    const AnyTensors found = backward_(trace.wrap_all(seeds), trace.wrap_all(call.results), trace.wrap_all(inputs));
    Values gradients = backward.gradients;
    for (const Value& gradient : checked_gradients("custom_gradient", trace, inputs, found))
      gradients.push_back(gradient);
    return gradients;
  }

 private:
  CustomBackward backward_;
};

DTENSOR_INLINE AnyTensors as_constants(AnyTensors tensors) {
  for (AnyTensor& tensor : tensors) {
    Trace* trace = tensor.is_traced() ? Trace::active(engine_of(tensor)) : nullptr;
    if (trace != nullptr) tensor = trace->wrap(build::stop_gradient(trace->value_of(tensor)), state_of(tensor).known);
  }
  return tensors;
}

DTENSOR_INLINE AnyTensors attach_gradient(const AnyTensors& outputs, const AnyTensors& inputs,
                                          CustomBackward backward) {
  Trace* trace = outputs.empty() ? nullptr : Trace::active(engine_of(outputs[0]));
  if (trace == nullptr) return outputs;
  Values operands = trace->values_of(outputs);
  for (const Value& input : trace->values_of(inputs)) operands.push_back(input);
  // A region copies what has no mesh, and the copy of a loop's index would count the rounds of another loop.
  const auto placed = std::ranges::find_if(operands, [](Value operand) { return operand.mesh().has_value(); });
  if (trace->is_in_loop && placed != operands.end()) {
    for (Value& operand : operands) operand = trace->graph.on_mesh(operand, *placed->mesh());
  }
  return trace->wrap_all(
      trace->graph.add(std::make_shared<const CustomGradient>(outputs.size(), std::move(backward)), operands));
}

}  // namespace dtensor::detail
