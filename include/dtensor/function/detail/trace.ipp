#pragma once
#include <dtensor/function/detail/trace.hpp>
#include <dtensor/graph/rewriter.hpp>
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/shape.hpp>
#include <dtensor/tensor/data.hpp>

namespace dtensor::detail {

DTENSOR_INLINE Defaults& thread_defaults() {
  thread_local Defaults defaults;
  return defaults;
}

DTENSOR_INLINE Trace*& current_trace() {
  thread_local Trace* trace = nullptr;
  return trace;
}

DTENSOR_INLINE Trace::Trace(EnginePtr runtime, bool numbers_are_data)
    : engine(std::move(runtime)), id_(engine->new_identity()), numbers_are_data_(numbers_are_data) {}

DTENSOR_INLINE Trace* Trace::active(const EnginePtr& engine) {
  Trace* trace = current_trace();
  return trace != nullptr && trace->engine == engine ? trace : nullptr;
}

DTENSOR_INLINE Value Trace::add_input(Input input, const StoredType& type) {
  inputs.push_back(std::move(input));
  return build::argument(graph, static_cast<int>(inputs.size()) - 1, type);
}

DTENSOR_INLINE Value Trace::add_scalar(Scalar number, int place) {
  const auto known = merges_numbers ? std::ranges::find(scalars, number) : scalars.end();
  if (known != scalars.end()) return build::parameter(graph, static_cast<int>(known - scalars.begin()), number.dtype());
  scalars.push_back(number);
  scalar_operands.push_back(place);
  return build::parameter(graph, static_cast<int>(scalars.size()) - 1, number.dtype());
}

DTENSOR_INLINE Value Trace::value_of(const AnyTensor& tensor) {
  const Value value = global_value_of(tensor);
  return localize ? localize(value) : value;
}

DTENSOR_INLINE Value Trace::global_value_of(const AnyTensor& tensor) {
  const TensorState& state = state_of(tensor);
  if (state.engine != engine) throw Error("the tensors belong to different runtimes. Make them all with one.");
  if (state.traced) {
    if (state.traced->trace != id_) throw Error(ErrorCode::failed_precondition, "{}", escaped_tensor_message);
    return graph.value(state.traced->id);
  }
  const auto [capture, is_new] = captures_.try_emplace(&state);
  if (is_new) capture->second = add_input({tensor}, state.type->stored).id();
  return graph.value(capture->second);
}

DTENSOR_INLINE Value Trace::value_of(const Operand& operand) {
  if (operand.tensor != nullptr) return value_of(*operand.tensor);
  if (numbers_are_data_) return add_scalar(operand.number, -1);
  const bool is_replayed = replayed_numbers != nullptr && numbers.size() < replayed_numbers->size();
  return build::constant(graph,
                         numbers.emplace_back(is_replayed ? (*replayed_numbers)[numbers.size()] : operand.number));
}

DTENSOR_INLINE AnyTensor Trace::pass(const Operand& operand, int place) {
  if (operand.tensor == nullptr) return wrap(add_scalar(operand.number, place));
  if (!operand.tensor->has_value()) return {};
  const TensorState& state = state_of(*operand.tensor);
  std::shared_ptr<const KnownValue> known;
  if (state.known && state.known->measured_layout) {
    known = std::make_shared<const KnownValue>(KnownValue{std::nullopt, state.known->measured_layout});
  }
  return wrap(add_input({*operand.tensor, place}, state.type->stored), std::move(known));
}

DTENSOR_INLINE AnyTensor Trace::wrap(Value value, std::shared_ptr<const KnownValue> known) {
  TensorState state{engine};
  state.traced =
      std::make_shared<const TracedValue>(TracedValue{id_, value.id(), value.type(), graph.mesh(value.id())});
  state.known = std::move(known);
  const ValueId source = graph.source_of(value.id());
  const auto* relayout = graph.made_by<Relayout>(source);
  if (const auto* argument = graph.made_by<Argument>(source)) {
    state.type = type_of(inputs[argument->index]);
  } else if (const std::optional<Layout> layout = relayout != nullptr ? known_layout(value) : std::nullopt) {
    // Only the layout is ever asked of it, so the rest of the type is not worked out.
    const StoredType stored{value.dtype(), value.shape(), *layout, relayout->order.value_or(MemoryOrder()),
                            value.type().sparse_rank};
    state.type = std::make_shared<const TensorType>(
        TensorType{stored, Tiling::of(stored.layout, stored.shape), nullptr, {}, fingerprint_of(stored)});
  }
  return make_handle(std::move(state));
}

DTENSOR_INLINE Values Trace::values_of(std::span<const AnyTensor> tensors) {
  Values values;
  for (const AnyTensor& tensor : tensors) values.push_back(value_of(tensor));
  return values;
}

DTENSOR_INLINE AnyTensors Trace::wrap_all(ValueSpan values) {
  AnyTensors tensors;
  for (const Value& value : values) tensors.push_back(wrap(value));
  return tensors;
}

DTENSOR_INLINE Value Trace::placed(Value value) {
  if (graph.mesh(value.id())) return value;
  if (const std::optional<Layout> layout = thread_defaults().layout_for(value.rank())) {
    return build::relayout(value, *layout);
  }
  return graph.on_mesh(value, inputs.empty() ? Mesh("") : type_of(inputs.front())->tiling.mesh);
}

DTENSOR_INLINE Value Trace::stand_in(Value whole, std::optional<int> axis) {
  ValueType type = whole.type();
  if (axis) type.shape.erase_at(*axis);
  const Value parameter = build::parameter_of(graph, type, whole.mesh());
  stand_ins_.emplace(parameter.id(), std::pair(whole.id(), axis));
  return parameter;
}

DTENSOR_INLINE Trace::Variable& Trace::touch(const AnyVariable& variable) {
  const std::shared_ptr<VariableState>& state = real_state(variable);
  const auto [place, is_new] = variable_places_.try_emplace(state.get(), variables.size());
  if (is_new) {
    const std::lock_guard lock(state->mutex);
    const TypePtr type = state->value.has_value() ? state_of(state->value).type : nullptr;
    variables.push_back({.state = state, .type = type, .declared = state->declared, .key = state->type_key()});
  }
  Variable& touched = variables[place->second];
  const int passed_at = state_of(variable)->passed_at;
  touched.captured = touched.captured || passed_at < 0;
  if (passed_at >= 0 && !touched.passed_at.contains(passed_at)) touched.passed_at.push_back(passed_at);
  return touched;
}

DTENSOR_INLINE Value Trace::read(Variable& variable) {
  if (!variable.value && variable.type) {
    variable.input = static_cast<int>(inputs.size());
    variable.value = variable.model =
        add_input({.variable = variable_places_.at(variable.state.get())}, variable.type->stored).id();
  }
  return variable.value ? graph.value(variable.value) : Value();
}

DTENSOR_INLINE void Trace::write(Variable& variable, Value value) {
  const auto conformed = [&](DType dtype, const Shape& shape) {
    if (value.type().weak) value = build::broadcast_to(build::promote_to(value, dtype), shape);
    if (value.dtype() != dtype || value.shape() != shape) {
      throw Error("the variable holds {}{}, but the new value is {}{}. Convert it with astype or reshape first.", dtype,
                  shape, value.dtype(), value.shape());
    }
    return value;
  };
  if (variable.type) {
    const StoredType& type = variable.type->stored;
    value = conformed(type.dtype, type.shape);
    read(variable);
    // Following the old value, and not naming its layout, leaves that open to auto_shard.
    value = type.layout.is_partial()
                ? build::reorder(build::copy_to_mesh(value, type.layout), type.layout, type.order)
                : build::relayout_like(value, graph.value(variable.model), Match::exact, type.order);
  } else if (variable.value) {
    const Value first = graph.value(variable.value);
    value = conformed(first.dtype(), first.shape());
    value = variable.declared ? build::copy_to_mesh(value, *variable.declared) : build::relayout_like(value, first);
  } else {
    value = build::astype(value, value.dtype());  // A variable holds no weak value.
    value = variable.declared ? build::copy_to_mesh(value, *variable.declared) : placed(value);
  }
  variable.value = value.id();
  variable.written = true;
}

DTENSOR_INLINE void Trace::freeze_variables() {
  for (Variable& variable : variables) {
    const std::lock_guard lock(variable.state->mutex);
    if (variable.input >= 0) inputs[variable.input] = {variable.state->value};
  }
  variables.clear();
  variable_places_.clear();
}

DTENSOR_INLINE PlanRequest Trace::request_for(ValueSpan results) {
  PlanRequest request{.strict = call_settings().strict};
  for (const Value& result : results)
    request.outputs.push_back({.value = placed(result).id(), .unreached = result.type().unreached});
  for (Variable& variable : variables) {
    // One that the function made and did not keep starts afresh at every call, so its last value is of no use.
    if (!variable.type && variable.state.use_count() == 1) variable.written = false;
    if (variable.written) request.outputs.push_back({variable.value, variable.input});
    request.writes_variables = request.writes_variables || variable.written;
  }
  for (const Input& input : inputs) request.arguments.push_back(type_of(input)->stored);
  return request;
}

DTENSOR_INLINE std::optional<HostTensor> Trace::fold(ValueId value) {
  // The ancestors are copied to a graph of their own, so that only they are planned.
  Trace part(engine, false);
  Rewriter copies(graph, part.graph);
  std::vector<int> depends_on;
  std::vector<std::pair<int, HostTensor>> variable_values;
  std::optional<HostTensor> direct;
  for (const NodeId id : ancestors_of(graph, {value})) {
    const Node& node = graph.node(id);
    if (node.as<Parameter>() != nullptr || node.as<Round>() != nullptr || node.as<LoopEntry>() != nullptr)
      return std::nullopt;
    if (const auto* argument = node.as<Argument>()) {
      const Input& input = inputs[argument->index];
      if (input.variable >= 0 && is_in_loop) return std::nullopt;
      const AnyTensor tensor = input.variable >= 0 ? variables[input.variable].state->current() : input.tensor;
      const std::optional<HostTensor> known = can_be_const(argument->type) ? tensor.const_value() : std::nullopt;
      if (!known) return std::nullopt;
      depends_on.push_back(input.operand);
      if (input.variable >= 0) variable_values.emplace_back(input.variable, *known);
      copies.bind(node.results[0], part.value_of(tensor));
      if (node.results[0] == value) direct = known;
      continue;
    }
    if (const std::optional<int> scalar = parameter_index(*node.primitive)) {
      if (total_dtype(scalars[*scalar].dtype()) != DType::i64) return std::nullopt;
      depends_on.push_back(scalar_operands[*scalar]);
      if (node.results[0] == value) direct = HostTensor({}, std::vector{scalars[*scalar].bits()});
    }
    copies.copy(id);
  }
  std::copy_if(depends_on.begin(), depends_on.end(), std::back_inserter(folded), [](int place) { return place >= 0; });
  for (const auto& [variable, known] : variable_values) variables[variable].folded = known;
  if (direct) return direct;

  const TraceScope eager(nullptr);
  const PlanRequest request = part.request_for(Values{copies(value)});
  std::vector<const TensorState*> arguments;
  for (const Input& input : part.inputs) arguments.push_back(&stored_state("const_value", input.tensor));
  return to_host(run_executable(engine, *engine->build(part.graph, request), arguments, scalars, host_functions)[0]);
}

DTENSOR_INLINE Layout Trace::layout_of(ValueId value) {
  const auto fixed_layout = [&](NodeId id) -> std::optional<Layout> {
    const ValueId result = graph.node(id).results[0];
    if (const auto* argument = graph.made_by<Argument>(result)) return argument->type.layout;
    if (const auto found = stand_ins_.find(result); found != stand_ins_.end()) {
      const auto [whole, axis] = found->second;
      std::vector<AxisNames> dims = layout_of(whole).dims();
      if (axis) dims.erase(dims.begin() + *axis);
      return Layout(*graph.mesh(result), std::move(dims));
    }
    if (graph.made_by<Parameter>(result) != nullptr)
      return Layout::replicated(*graph.mesh(result), graph.type(result).shape.rank());
    const auto* relayout = graph.made_by<Relayout>(result);
    return relayout != nullptr ? known_layout(graph.value(result)) : std::nullopt;
  };
  Graph part;
  Rewriter copies(graph, part);
  PlanRequest request;
  for (const NodeId id : ancestors_of(graph, {value}, [&](NodeId each) { return fixed_layout(each).has_value(); })) {
    const ValueId result = graph.node(id).results[0];
    if (const std::optional<Layout> layout = fixed_layout(id)) {
      const ValueType& type = graph.type(result);
      request.arguments.push_back({type.dtype, type.shape, *layout, {}, type.sparse_rank});
      copies.bind(result,
                  build::argument(part, static_cast<int>(request.arguments.size()) - 1, request.arguments.back()));
    } else {
      if (graph.node(id).as<Round>() != nullptr) {
        copies.copy(id, part.node(part.producer(build::constant(part, 0).id())).primitive);
        continue;
      }
      copies.copy(id);
    }
  }
  request.outputs = {{copies(value).id()}};
  std::optional<Layout> layout;
  engine->with_target(part, [&](const PlanTarget& target) {
    layout = make_plan(part, request, {target.supports, target.machine, MemoryOrderPolicy()}).outputs[0].type.layout;
  });
  return *layout;
}

}  // namespace dtensor::detail
