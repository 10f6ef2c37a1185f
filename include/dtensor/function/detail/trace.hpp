// A graph under construction, and where its arguments come from.
#pragma once
#include <dtensor/tensor/detail/state.hpp>
#include <dtensor/tensor/scopes.hpp>

namespace dtensor::detail {

/// The thread's ops on `engine` add to `graph` while a TraceScope lives. Copying a trace copies its graph.
class Trace {
 public:
  /// An argument of the graph.
  struct Input {
    /// As it was while tracing. Has no value for a variable.
    AnyTensor tensor{};
    /// Its place among the operands of the call, if it was passed.
    int operand = -1;
    /// Into `variables`, if it is a variable's value.
    int variable = -1;
  };

  /// A variable that the function touched.
  struct Variable {
    std::shared_ptr<VariableState> state;
    /// How the function reached it: places among the call's variables, and whether also by capture.
    SmallVector<int> passed_at{};
    bool captured = false;
    /// As tracing found it.
    TypePtr type{};
    std::optional<Layout> declared{};
    Fingerprint key{};
    /// The argument that holds its old value, or -1.
    int input = -1;
    ValueId value{};
    /// What new values are laid out like: the old value, or in a loop, that of the round's start.
    ValueId model{};
    bool written = false;
    /// Its old value, if that shaped the graph.
    std::optional<HostTensor> folded{};
  };

  /// With `numbers_are_data`, C++ numbers go to `scalars` and not into the graph, so that its fingerprint lacks them.
  Trace(EnginePtr engine, bool numbers_are_data);

  /// The trace that takes this thread's ops on `engine`, or null.
  static Trace* active(const EnginePtr& engine);

  /// The value of a traced tensor, or the argument that a stored one becomes. Throws Error for a tensor of another
  /// trace or runtime.
  Value value_of(const AnyTensor& tensor);
  Value value_of(const Operand& operand);
  /// The traced tensor that stands for operand `place` of the call.
  AnyTensor pass(const Operand& operand, int place);
  AnyTensor wrap(Value value, std::shared_ptr<const KnownValue> known = nullptr);
  Values values_of(std::span<const AnyTensor> tensors);
  AnyTensors wrap_all(ValueSpan values);
  /// Labels the nodes that are added next.
  void begin_op(const Op& op) {
    graph.origin = {op.name, op.site, graph.origin.phase, ++calls_, op.asks_to_move};
    outline = fingerprint_of(outline, op.name);
  }
  void begin_op(const char* op, Site site) { begin_op({op, site}); }
  /// `value` on a mesh: its own, else the default one, else that of the first argument, else device 0.
  Value placed(Value value);

  /// A parameter of a body that stands for `whole`, or for a slice of it along `axis`.
  Value stand_in(Value whole, std::optional<int> axis);

  Variable& touch(const AnyVariable& variable);
  /// Null if the variable has no value yet.
  Value read(Variable& variable);
  void write(Variable& variable, Value value);

  /// Turns what was read from variables into captured tensors, and forgets the writes.
  void freeze_variables();

  /// The request for `results`, followed by the new value of each variable that was written.
  PlanRequest request_for(ValueSpan results);
  /// The value of a small integer tensor, found by running its ancestors now. Notes in `folded` what it depends on.
  std::optional<HostTensor> fold(ValueId value);
  /// The layout that `value`, which has a mesh, would get as a result. It plans back to the nearest fixed layouts.
  Layout layout_of(ValueId value);

  EnginePtr engine;
  Graph graph;
  std::vector<Input> inputs;
  std::vector<Scalar> scalars;
  /// For each of `scalars`, its place among the operands of the call, or -1.
  std::vector<int> scalar_operands;
  std::deque<Variable> variables;
  /// Operands of the call whose values shaped the graph.
  std::vector<int> folded;
  std::vector<backend::HostFunction> host_functions;
  /// Covers which ops were called, but no size.
  Fingerprint outline;
  /// The C++ numbers that have become constants, in order, and if set, those to take in their place.
  std::vector<Scalar> numbers;
  const std::vector<Scalar>* replayed_numbers = nullptr;
  bool is_in_loop = false;
  /// Whether equal numbers that are data are one value, as equal constants are. The same ops then merge as under
  /// `compile`, and so a gradient adds its terms in the same order.
  bool merges_numbers = false;
  /// Inside `map_shards`, brings a captured value to the device whose code is being traced.
  std::function<Value(Value)> localize;

 private:
  [[nodiscard]] const TypePtr& type_of(const Input& input) const {
    return input.variable >= 0 ? variables[input.variable].type : state_of(input.tensor).type;
  }
  Value global_value_of(const AnyTensor& tensor);
  Value add_input(Input input, const StoredType& type);
  Value add_scalar(Scalar number, int place);

  std::uint64_t id_;
  bool numbers_are_data_;
  int calls_ = 0;
  std::unordered_map<const TensorState*, ValueId> captures_;
  std::unordered_map<ValueId, std::pair<ValueId, std::optional<int>>> stand_ins_;
  std::unordered_map<const VariableState*, int> variable_places_;
};

Trace*& current_trace();

inline constexpr std::string_view escaped_tensor_message =
    "a traced tensor was used outside the function, or the thread, that made it. Return it from the function instead.";

/// Sends this thread's ops to a trace, or with null runs them at once.
class TraceScope : ScopedValue<Trace*> {
 public:
  explicit TraceScope(Trace* trace) : ScopedValue(current_trace(), trace) {}
};

}  // namespace dtensor::detail
