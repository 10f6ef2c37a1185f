#pragma once
#include <dtensor/tensor/traced_call.hpp>

namespace dtensor::detail {

DTENSOR_INLINE std::shared_ptr<FunctionState> make_function(const EnginePtr& engine) {
  return std::make_shared<FunctionState>(engine, fingerprint_of("function", engine->new_identity()), true);
}

DTENSOR_INLINE TracedCall::TracedCall(const Trace& trace, ExecutablePtr plan, const CallResult& result)
    : executable(std::move(plan)),
      inputs(trace.inputs),
      scalars(trace.scalars),
      scalar_operands(trace.scalar_operands),
      variables(trace.variables.begin(), trace.variables.end()),
      result_tree(result.tree) {
  for (Trace::Input& input : inputs) {
    if (input.operand >= 0) input.tensor = {};
  }
  for (Trace::Variable& variable : variables) {
    if (!variable.captured) variable.state = nullptr;
  }
  for (const AnyTensor& tensor : result.tensors) {
    const std::shared_ptr<const KnownValue>& hint = state_of(tensor).known;
    known.push_back(hint ? std::make_shared<const KnownValue>(KnownValue{hint->value, hint->measured_layout})
                         : nullptr);
  }
}

/// The variables of one call, locked. Those that it only reads are let go again once their values are taken.
class BoundVariables {
 public:
  BoundVariables(const std::vector<Trace::Variable>& variables, const CallInputs& call) {
    for (const Trace::Variable& variable : variables) {
      states_.push_back(variable.captured ? variable.state.get()
                                          : real_state(*call.variables[variable.passed_at[0]]).get());
      for (const int place : variable.passed_at)
        fits_ = fits_ && real_state(*call.variables[place]).get() == states_.back();
    }
    std::vector<VariableState*> ordered = states_;
    std::sort(ordered.begin(), ordered.end(), std::less());
    fits_ = fits_ && std::adjacent_find(ordered.begin(), ordered.end()) == ordered.end();
    if (!fits_) return;
    // Nothing may throw while a mutex is locked but not yet adopted.
    locks_.reserve(states_.size());
    read_only_.reserve(states_.size());
    for (VariableState* state : ordered) state->mutex.lock();
    for (std::size_t i = 0; i < states_.size(); ++i) {
      VariableState& state = *states_[i];
      locks_.emplace_back(state.mutex, std::adopt_lock);
      fits_ = fits_ && state.type_key() == variables[i].key;
      read_only_.push_back(variables[i].written ? AnyTensor() : state.value);
      if (!variables[i].written) locks_.pop_back();
    }
  }

  [[nodiscard]] bool fits() const { return fits_; }
  [[nodiscard]] VariableState& state(std::size_t index) const { return *states_[index]; }
  [[nodiscard]] const AnyTensor& value(int index) const {
    return read_only_[index].has_value() ? read_only_[index] : states_[index]->value;
  }

  /// Gives a variable memory of its own if a tensor that was read from it is still alive.
  void make_writable(int index) const {
    AnyTensor& value = states_[index]->value;
    const TensorState& old = stored_state("assign", value);
    if (is_only_handle(value) && old.storage.use_count() == 1 && !old.known) {
      // Orders this thread's writes after the reads of whoever dropped the last other handle.
      const AnyTensor handle = value;
      const StoragePtr storage = old.storage;
      return;
    }
    value = make_handle({old.engine, old.type, old.engine->clone(*old.storage)});
  }

 private:
  bool fits_ = true;
  std::vector<VariableState*> states_;
  AnyTensors read_only_;
  std::vector<std::unique_lock<std::mutex>> locks_;
};

DTENSOR_INLINE std::optional<AnyTensors> TracedCall::run(const EnginePtr& engine, const CallInputs& call) const {
  const BoundVariables bound(variables, call);
  if (!bound.fits()) return std::nullopt;
  for (const int argument : executable->plan.overwritten) bound.make_writable(inputs[argument].variable);

  SmallVector<const TensorState*> arguments;
  for (const Trace::Input& input : inputs) {
    const AnyTensor& passed = input.operand >= 0 ? *call.operands[input.operand].tensor : input.tensor;
    arguments.push_back(&stored_state("call", input.variable >= 0 ? bound.value(input.variable) : passed));
  }
  SmallVector<Scalar, 4> numbers;
  for (std::size_t i = 0; i < scalars.size(); ++i) {
    numbers.push_back(scalar_operands[i] >= 0 ? call.operands[scalar_operands[i]].number : scalars[i]);
  }

  AnyTensors outputs = run_executable(engine, *executable, arguments, numbers);
  for (std::size_t i = variables.size(); i-- > 0;) {
    if (!variables[i].written) continue;
    bound.state(i).store(std::move(outputs.back()));
    outputs.pop_back();
  }
  for (std::size_t i = 0; i < known.size(); ++i) {
    if (!known[i]) continue;
    TensorState state = state_of(outputs[i]);
    state.known = known[i];
    outputs[i] = make_handle(std::move(state));
  }
  return outputs;
}

DTENSOR_INLINE CallResult trace_body(Trace& trace, const CallInputs& inputs, FunctionBody body, Values& results) {
  AnyTensors tensors;
  for (const Operand& operand : inputs.operands)
    tensors.push_back(trace.pass(operand, static_cast<int>(tensors.size())));
  std::vector<AnyVariable> variables;
  for (const AnyVariable* variable : inputs.variables) {
    variables.push_back(make_variable(engine_of(*variable)));
    state_of(variables.back())->passed = real_state(*variable);
    state_of(variables.back())->passed_at = static_cast<int>(variables.size()) - 1;
  }
  const TraceScope scope(&trace);
  CallResult result = body(tensors, variables);
  // A stand-in that the callable kept is from now on the variable itself.
  for (const AnyVariable& variable : variables) state_of(variable)->passed_at = -1;
  trace.begin_op("return", trace.graph.origin.site);
  for (const AnyTensor& tensor : result.tensors) results.push_back(trace.value_of(tensor));
  return result;
}

DTENSOR_INLINE Fingerprint call_key(FunctionState& function, const CallInputs& inputs) {
  const auto require_engine = [&](const EnginePtr& engine) {
    if (engine != function.engine) throw Error("call: an argument belongs to another runtime than the function's.");
  };
  Hasher key = inputs.key;
  key.add(function.identity, call_settings().strict, thread_defaults());
  for (const Operand& operand : inputs.operands) {
    if (operand.tensor == nullptr) {
      key.add(operand.number.dtype());
    } else if (!operand.tensor->has_value()) {
      key.add(-1);
    } else {
      const TensorState& state = state_of(*operand.tensor);
      require_engine(state.engine);
      if (state.traced) stored_state("call", *operand.tensor);
      key.add(state.type->key);
      if (state.known && state.known->measured_layout) key.add(*state.known->measured_layout);
    }
  }
  for (const AnyVariable* variable : inputs.variables) {
    VariableState& state = *real_state(*variable);
    require_engine(state.engine);
    const std::lock_guard lock(state.mutex);
    key.add(state.type_key(), state.kind, state.capacity);
  }
  const std::lock_guard lock(function.mutex);
  for (const int place : function.folded) {
    if (place >= std::ssize(inputs.operands)) break;
    const Operand& operand = inputs.operands[place];
    if (operand.tensor == nullptr) {
      key.add(place, operand.number);
    } else if (const auto value = operand.tensor->has_value() ? operand.tensor->const_value() : std::nullopt) {
      key.add(place, fingerprint_bytes(value->bytes().data(), value->bytes().size()));
    }
  }
  return key.finish();
}

DTENSOR_INLINE std::shared_ptr<const TracedCall> trace_function(FunctionState& function, const CallInputs& inputs,
                                                                FunctionBody body, const std::vector<Choice>* guide) {
  Trace trace(function.engine, false);
  Values results;
  const CallResult result = trace_body(trace, inputs, body, results);
  PlanRequest request = trace.request_for(results);
  request.guide = guide;
  auto call = std::make_shared<const TracedCall>(trace, function.engine->build(trace.graph, request), result);
  {
    const std::lock_guard lock(function.mutex);
    std::vector<int>& folded = function.folded;
    folded.insert(folded.end(), trace.folded.begin(), trace.folded.end());
    std::sort(folded.begin(), folded.end());
    folded.erase(std::unique(folded.begin(), folded.end()), folded.end());
  }
  function.engine->cache().insert(call_key(function, inputs), call, function.owns_plans ? &function : nullptr);
  return call;
}

/// Call in a catch block. A lack of memory belongs to no one op, so it is named for the call. All else passes as it is.
[[noreturn]] inline void rethrow_from_call() {
  try {
    throw;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::out_of_memory) throw;
    rethrow_from_op("call");
  } catch (const std::bad_alloc&) {
    rethrow_from_op("call");
  }
}

DTENSOR_INLINE CallResult call_function(FunctionState& function, CallInputs& inputs, FunctionBody body) try {
  if (Trace* outer = Trace::active(function.engine)) {
    AnyTensors tensors;
    for (const Operand& operand : inputs.operands) {
      tensors.push_back(operand.tensor != nullptr ? *operand.tensor : outer->wrap(outer->value_of(operand)));
    }
    std::vector<AnyVariable> variables;
    for (const AnyVariable* variable : inputs.variables) variables.push_back(*variable);
    return body(tensors, variables);
  }
  auto call = function.engine->cache().find<TracedCall>(call_key(function, inputs));
  while (true) {
    if (std::optional<AnyTensors> outputs = call ? call->run(function.engine, inputs) : std::nullopt) {
      return {call->result_tree, std::move(*outputs)};
    }
    call = trace_function(function, inputs, body);
  }
} catch (...) {
  rethrow_from_call();
}

DTENSOR_INLINE AnyTensors run_trace(Trace& trace, ValueSpan results) try {
  const PlanRequest request = trace.request_for(results);
  Hasher hasher;
  hasher.add(trace.graph, request.strict);
  for (const PlanRequest::Output& output : request.outputs) hasher.add(output.value, output.replaces);
  const Fingerprint key = hasher.finish();
  ExecutablePtr executable = trace.engine->cache().find<Executable>(key);
  if (!executable) {
    Graph graph = trace.graph;
    trace.engine->cache().insert(key, executable = trace.engine->build(graph, request));
  }
  std::optional<AnyTensors> outputs = TracedCall(trace, executable, {}).run(trace.engine, {});
  if (!outputs) {
    throw Error(ErrorCode::failed_precondition, "another thread initialised a variable during this call. Call again.");
  }
  return std::move(*outputs);
} catch (...) {
  rethrow_from_call();
}

}  // namespace dtensor::detail
