#pragma once
#include <dtensor/function/control.hpp>
#include <dtensor/function/detail/traced_call.hpp>
#include <dtensor/primitives/control.hpp>
#include <dtensor/primitives/creation.hpp>
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/shape.hpp>
#include <map>

namespace dtensor::detail {

/// The tensors of `second`. Throws Error, naming the leaf, unless each has the type of its twin in `first`, or one
/// of the two is weak and can take that of the other.
inline AnyTensors tensors_alike(const char* op, TreeWalk first, TreeWalk second, std::string_view advice) {
  AnyTensors tensors = tensors_like(op, first, second);
  Hasher structures[2];
  tensors_of(first, &structures[0]);
  tensors_of(second, &structures[1]);
  if (structures[0].finish() != structures[1].finish()) {
    throw Error(
        "{}: a plain value in the tree differs, such as a number or a string. Only tensors can change; make it one of "
        "rank 0.",
        op);
  }
  std::size_t next = 0;
  for (const NamedLeaf& leaf : named_leaves(first)) {
    if (leaf.variable) continue;
    const AnyTensor& a = leaf.tensor;
    const AnyTensor& b = tensors[next++];
    const auto yields = [](const AnyTensor& x, const AnyTensor& to) {
      return x.is_traced() && state_of(x).traced->type.weak && kind_of(x.dtype()) <= kind_of(to.dtype());
    };
    const auto has_mesh = [](const AnyTensor& x) { return !x.is_traced() || state_of(x).traced->mesh; };
    const bool is_alike = a.shape() == b.shape() && a.sparse_rank() == b.sparse_rank() &&
                          (a.dtype() == b.dtype() || yields(a, b) || yields(b, a));
    if (is_alike && (!has_mesh(a) || !has_mesh(b) || a.mesh() == b.mesh())) continue;
    const std::string name = leaf.path.empty() ? "the tensor" : fmt::format("the leaf '{}'", leaf.path);
    throw Error("{}: {}", op, fmt::format(fmt::runtime(advice), name, to_string(a), to_string(b)));
  }
  return tensors;
}

DTENSOR_INLINE AnyTensors next_carry(const char* op, TreeWalk carry, TreeWalk next) {
  return tensors_alike(op, carry, next,
                       "{} of the carry enters the body as {}, but leaves it as {}. Keep its dtype, shape and mesh.");
}

/// The variables that one run of a callable assigns, which a loop carries and a branch returns.
class Assignments {
 public:
  /// In a loop, what is read must be told apart from what was there before it.
  Assignments(Trace& trace, bool is_loop) : trace_(trace) {
    for (Trace::Variable& variable : trace.variables) {
      before_.push_back({variable.value, variable.model, std::exchange(variable.written, false)});
      if (is_loop && variable.value)
        variable.value = variable.model = emit(LoopEntry(), {trace.graph.value(variable.value)}).id();
    }
  }

  struct Change {
    std::size_t variable;
    /// Outside, as the callable found it, and as it left it.
    Value outer;
    Value inner;
    Value next;
  };

  /// Puts the variables back as they were.
  std::vector<Change> undo(const char* op) && {
    std::vector<Change> changes;
    before_.resize(trace_.variables.size());
    for (std::size_t i = 0; i < before_.size(); ++i) {
      Trace::Variable& variable = trace_.variables[i];
      State outer = before_[i];
      if (!outer.value) outer.value = outer.model = variable.model;  // It was first read inside.
      if (variable.written && outer.value) {
        const Graph& graph = trace_.graph;
        changes.push_back({i, graph.value(outer.value), graph.value(variable.model ? variable.model : outer.value),
                           graph.value(variable.value)});
      } else if (variable.written && variable.state.use_count() > 1) {
        throw Error(ErrorCode::failed_precondition,
                    "{}: a variable gets its first value in a body that may never run. Assign to it before.", op);
      }
      std::tie(variable.value, variable.model, variable.written) = std::tuple(outer.value, outer.model, outer.written);
    }
    return changes;
  }

 private:
  struct State {
    ValueId value;
    ValueId model;
    bool written = false;
  };

  Trace& trace_;
  std::vector<State> before_;
};

inline const EnginePtr& engine_of_loop(const char* op, std::initializer_list<TreeWalk> trees) {
  for (const TreeWalk tree : trees) {
    const EnginePtr* found = nullptr;
    const auto from_tensor = [&](AnyTensor& leaf) { found = &engine_of(leaf); };
    const auto from_variable = [&](AnyVariable& leaf) { found = &engine_of(leaf); };
    LeafVisitor visitor(from_tensor, from_variable);
    tree(visitor);
    if (found != nullptr) return *found;
  }
  if (current_trace() != nullptr) return current_trace()->engine;
  throw Error(
      "{}: nothing says which runtime is to run it. Carry a tensor or a variable, or call it in a compiled function.",
      op);
}

inline Value carried_value(Trace& trace, Value value) { return trace.placed(build::astype(value, value.dtype())); }

inline Value flag_of(const char* op, Trace& trace, const AnyTensor& flag) {
  if (flag.shape().elements() != 1 || flag.sparse_rank() > 0) {
    throw Error("{}: the condition is {}, but must be one element. Reduce it with any or all.", op, to_string(flag));
  }
  return build::astype(build::reshape(trace.value_of(flag), {}), DType::boolean);
}

/// `operands` are the carries and then what is scanned. Returns the last carries and the stacks.
inline Values trace_loop(Trace& trace, const Op& op, Loop::Form form, Values operands, build::LoopBody body) {
  Graph& graph = trace.graph;
  const Value round = build::round_index(graph);
  Values parameters;
  for (Value& operand : operands) {
    operand = carried_value(trace, operand);
    parameters.push_back(
        trace.stand_in(operand, std::ssize(parameters) < form.carries ? std::nullopt : std::optional(0)));
  }
  Assignments assignments(trace, true);
  const NodeId first = graph.nodes().end();
  const ScopedValue<bool> in_loop(trace.is_in_loop, true);
  Values results = body(round, parameters);
  trace.begin_op(op);
  for (int i = 0; i < std::ssize(results); ++i) {
    const bool is_carry = i < form.carries;
    results[i] = is_carry ? graph.on_mesh(build::checked_cast(results[i], operands[i].dtype()), *operands[i].mesh())
                          : carried_value(trace, results[i]);
    if (!is_carry && results[i].type().sparse_rank > 0)
      throw Error(ErrorCode::unsupported, "{}: sparse tensors cannot be stacked. Use to_dense.", op.name);
  }
  const auto given = std::ssize(results);
  const int carried = form.carries;
  const std::vector<Assignments::Change> changes = std::move(assignments).undo(op.name);
  for (const Assignments::Change& change : changes) {
    operands.insert(operands.begin() + form.carries, change.outer);
    parameters.insert(parameters.begin() + form.carries, change.inner);
    results.insert(results.begin() + form.carries++, change.next);
  }
  Values last = build::loop(form, operands, parameters, round, results, first);
  for (std::size_t i = 0; i < changes.size(); ++i) trace.write(trace.variables[changes[i].variable], last[carried + i]);
  last.erase(last.begin() + carried, last.begin() + form.carries);
  last.resize(given);
  return last;
}

DTENSOR_INLINE AnyTensors run_scan(TreeWalk first, TreeWalk xs, const ScanOptions& options, LoopFunction body,
                                   Site site) {
  TransformScope scope(engine_of_loop("scan", {first, xs}));
  Trace& trace = scope.trace();
  trace.begin_op("scan", site);
  Values operands = trace.values_of(tensors_of(first));
  Loop::Form form{static_cast<int>(operands.size()), 0, options.length, options.reverse};
  for (const NamedLeaf& leaf : named_leaves(xs)) {
    if (leaf.variable) continue;
    const AnyTensor& x = require_dense("scan", leaf.tensor);
    if (x.rank() == 0 || x.size(0) != form.rounds.value_or(x.size(0))) {
      throw Error("scan: '{}' of xs is {}, but each must have a first axis, all of one length{}.", leaf.path,
                  to_string(x), form.rounds ? fmt::format(", here {}", *form.rounds) : "");
    }
    form.rounds = x.size(0);
    ++form.scanned;
    operands.push_back(trace.value_of(x));
  }
  if (form.rounds.value_or(-1) < 0)
    throw Error("scan: there is nothing to count the rounds by. Pass xs with a tensor, or a length of 0 or more.");
  if (operands.empty()) {
    // Transforms find a loop's graph and mesh by what it carries or scans.
    operands.push_back(build::full(trace.graph, {*form.rounds, 0}, 0, DType::boolean));
    ++form.scanned;
  }
  return scope.finish(trace_loop(trace, {"scan", site}, form, operands, [&](Value round, ValueSpan inputs) {
    return trace.values_of(body(trace.wrap(round), trace.wrap_all(inputs)));
  }));
}

/// The flag is carry 0, and each round ends by working out the next. `goes_on` takes the number of that round.
inline Values trace_while(Trace& trace, const Op& op, Values carries, FunctionRef<Value(Value, ValueSpan)> goes_on,
                          build::LoopBody body) {
  for (Value& carry : carries) carry = carried_value(trace, carry);
  carries.insert(carries.begin(), goes_on(build::constant(trace.graph, 0), carries));
  Values last = trace_loop(trace, op, {static_cast<int>(carries.size())}, carries, [&](Value round, ValueSpan inputs) {
    Values next = body(round, inputs.subspan(1));
    for (std::size_t i = 0; i < next.size(); ++i)
      next[i] = trace.graph.on_mesh(build::checked_cast(next[i], inputs[i + 1].dtype()), *inputs[i + 1].mesh());
    next.insert(next.begin(), goes_on(round + 1, next));
    return next;
  });
  last.erase(last.begin());
  return last;
}

DTENSOR_INLINE AnyTensors run_while_loop(TreeWalk first, TreeFunction goes_on, LoopFunction body, Site site) {
  TransformScope scope(engine_of_loop("while_loop", {first}));
  Trace& trace = scope.trace();
  trace.begin_op("while_loop", site);
  const auto test = [&](Value /*round*/, ValueSpan carries) {
    return flag_of("while_loop", trace, goes_on(trace.wrap_all(carries))[0]);
  };
  return scope.finish(trace_while(
      trace, {"while_loop", site}, trace.values_of(tensors_of(first)), test,
      [&](Value round, ValueSpan inputs) { return trace.values_of(body(trace.wrap(round), trace.wrap_all(inputs))); }));
}

DTENSOR_INLINE AnyTensors run_fori_loop(Operand start, Operand stop, TreeWalk first, LoopFunction body, Site site) {
  const Op op{"fori_loop", site};
  const AnyTensor* bound = start.tensor != nullptr ? start.tensor : stop.tensor;
  TransformScope scope(bound != nullptr ? engine_of(*bound) : engine_of_loop(op.name, {first}));
  Trace& trace = scope.trace();
  trace.begin_op(op);
  const Value low = trace.value_of(start);
  const Value high = trace.value_of(stop);
  for (const Value& each : {low, high}) {
    if (each.rank() == 0 && is_integer(each.dtype())) continue;
    throw Error("fori_loop: a bound is {}{}, but must be an integer, or an integer tensor of rank 0.", each.dtype(),
                each.shape());
  }
  const Values carries = trace.values_of(tensors_of(first));
  const Value offset = low.type().weak ? low : build::astype(low, DType::i64);
  const auto run = [&](Value round, ValueSpan inputs) {
    return trace.values_of(body(trace.wrap(round + offset), trace.wrap_all(inputs)));
  };
  if (bound == nullptr) {
    const std::int64_t rounds = arange_length(start.number, stop.number, 1);
    return scope.finish(trace_loop(trace, op, {static_cast<int>(carries.size()), 0, rounds}, carries, run));
  }
  const auto goes_on = [&](Value round, ValueSpan /*carries*/) {
    return build::astype(round + offset, DType::i64) < high;
  };
  return scope.finish(trace_while(trace, op, carries, goes_on, run));
}

DTENSOR_INLINE AnyTensors run_cond(const AnyTensor& flag, FunctionRef<void(bool)> side,
                                   FunctionRef<void(bool, TreeVisitor&)> results, Site site) {
  TransformScope scope(engine_of(flag));
  Trace& trace = scope.trace();
  trace.begin_op("cond", site);
  const Value condition = flag_of("cond", trace, flag);
  const NodeId first = trace.graph.nodes().end();
  std::map<std::size_t, std::array<Value, 2>> assigned;
  for (const bool which : {true, false}) {
    Assignments assignments(trace, false);
    side(which);
    for (const Assignments::Change& change : std::move(assignments).undo("cond")) {
      assigned.try_emplace(change.variable, std::array{change.outer, change.outer}).first->second[which ? 0 : 1] =
          change.next;
    }
  }
  trace.begin_op("cond", site);
  const auto if_true = [&](TreeVisitor& visitor) { results(true, visitor); };
  const auto if_false = [&](TreeVisitor& visitor) { results(false, visitor); };
  Values yes = trace.values_of(tensors_of(if_true));
  Values no = trace.values_of(
      tensors_alike("cond", if_true, if_false, "{} is {} in the first branch, but {} in the second. Make them agree."));
  const std::size_t given = yes.size();
  for (std::size_t i = 0; i < given; ++i) {
    const DType dtype = build::common_dtype(std::array{yes[i], no[i]});
    const Mesh mesh = *(no[i].mesh() ? no[i] : trace.placed(yes[i])).mesh();
    for (Value* each : {&yes[i], &no[i]}) *each = trace.graph.on_mesh(build::checked_cast(*each, dtype), mesh);
  }
  for (const auto& [variable, values] : assigned) {
    yes.push_back(values[0]);
    no.push_back(values[1]);
  }
  Values taken = build::branch(condition, yes, no, first);
  auto next = taken.begin() + static_cast<std::ptrdiff_t>(given);
  for (const auto& [variable, values] : assigned) trace.write(trace.variables[variable], *next++);
  taken.resize(given);
  return scope.finish(taken);
}

}  // namespace dtensor::detail
