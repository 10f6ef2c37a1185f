#pragma once
#include <dtensor/graph/rewriter.hpp>
#include <dtensor/primitives/control.hpp>
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/index.hpp>
#include <dtensor/primitives/placement.hpp>
#include <dtensor/primitives/reduce.hpp>
#include <dtensor/primitives/shape.hpp>
#include <dtensor/primitives/shards.hpp>
#include <dtensor/transforms/control_gradient.hpp>
#include <dtensor/transforms/vmap.hpp>
#include <unordered_set>

namespace dtensor::detail {

inline Value repeated(Value x, std::int64_t size) {
  if (x.type().sparse_rank > 0)
    throw Error(ErrorCode::unsupported,
                "vmap: a sparse tensor cannot differ between examples. Convert it with to_dense.");
  return build::broadcast_to(build::astype(x, x.dtype()), prefixed(size, x.shape()));
}

/// A batch of values, made to broadcast against one whose examples have `rank`.
inline Value aligned(Value batch, int rank) {
  while (batch.rank() <= rank) batch = build::expand_dims(batch, 1);
  return batch;
}

/// A value for each example, made to broadcast against `batch`.
inline Value mask_for(Value flags, Value batch) {
  return aligned(batch.mesh() ? build::move_to_mesh(flags, *batch.mesh()) : flags, batch.rank() - 1);
}

DTENSOR_INLINE Value Batching::batch_of(std::size_t i) const {
  return is_batched[i] ? operands[i] : repeated(operands[i], size);
}

DTENSOR_INLINE Values Batching::batches() const {
  Values all;
  for (std::size_t i = 0; i < operands.size(); ++i) all.push_back(batch_of(i));
  return all;
}

DTENSOR_INLINE Values Batching::broadcasting(int rank) const {
  Values all = operands;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (is_batched[i]) all[i] = aligned(all[i], rank);
  }
  return all;
}

inline Batching operands_from(const Batching& call, std::ptrdiff_t first) {
  return {call.size,
          {call.operands.begin() + first, call.operands.end()},
          {call.is_batched.begin() + first, call.is_batched.end()}};
}

/// Stand-ins for one example of each operand.
inline Values examples_of(const Batching& call) {
  Values examples = call.operands;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    if (!call.is_batched[i]) continue;
    ValueType type = examples[i].type();
    type.shape.erase_at(0);
    examples[i] = build::parameter_of(examples[i].graph(), type, examples[i].mesh());
  }
  return examples;
}

DTENSOR_INLINE Values batch_function(const Batching& call, FunctionRef<Values(ValueSpan)> function) {
  const Values examples = examples_of(call);
  Values inputs;
  Values batches;
  for (std::size_t i = 0; i < examples.size(); ++i) {
    if (!call.is_batched[i]) continue;
    inputs.push_back(examples[i]);
    batches.push_back(call.operands[i]);
  }
  return batch_values(inputs, batches, function(examples), call.size).batches();
}

DTENSOR_INLINE Values Composite::batch(const Batching& call) const {
  return batch_function(call, [&](ValueSpan examples) { return decompose(examples, {}); });
}

/// An identity whose gradient is that of another, for each example.
class BatchedIdentity final : public IdentityPrimitive {
 public:
  BatchedIdentity(PrimitivePtr inner, std::size_t results, std::vector<bool> is_batched)
      : IdentityPrimitive(results), inner_(std::move(inner)), is_batched_(std::move(is_batched)) {}

  [[nodiscard]] std::string_view name() const override { return "batched"; }
  [[nodiscard]] bool mergeable() const override { return false; }
  [[nodiscard]] bool keeps_gradients() const override {
    return static_cast<const IdentityPrimitive&>(*inner_).keeps_gradients();
  }

  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    Batching all{call.results[0].shape()[0], call.operands, is_batched_, inner_};
    for (const auto* values : {&call.results, &backward.gradients}) {
      for (const Value& value : *values) {
        all.operands.push_back(value);
        all.is_batched.push_back(bool(value));
      }
    }
    std::vector<std::size_t> places;
    const Values found = batch_function(all, [&](ValueSpan examples) {
      const auto results = examples.begin() + std::ssize(call.operands);
      const auto gradients = results + std::ssize(call.results);
      Values each = inner_->vjp({{examples.begin(), results}, {results, gradients}},
                                {{gradients, examples.end()}, backward.wanted});
      for (std::size_t i = 0; i < each.size(); ++i) {
        if (each[i]) places.push_back(i);
      }
      std::erase_if(each, [](Value gradient) { return !gradient; });
      return each;
    });
    Values gradients(call.operands.size());
    for (std::size_t i = 0; i < places.size(); ++i)
      gradients[places[i]] = is_batched_[places[i]] ? found[i] : build::sum(found[i], 0);
    return gradients;
  }

 private:
  PrimitivePtr inner_;
  std::vector<bool> is_batched_;
};

DTENSOR_INLINE Values IdentityPrimitive::batch(const Batching& call) const {
  Batching own = call;
  for (std::size_t i = 0; i < results_; ++i) own.operands[i] = call.batch_of(i);
  std::fill_n(own.is_batched.begin(), results_, true);
  const bool ignores_shapes = own.operands.size() == results_ || keeps_operands();
  return own.operands[0].graph().add(
      ignores_shapes ? call.self : std::make_shared<const BatchedIdentity>(call.self, results_, own.is_batched),
      own.operands);
}

/// The results of a branch of which both sides ran. Its further operands are the examples that take each side, and the
/// operands of the sides.
///
/// The gradient of a shared operand is a sum over all examples, and on the side that one does not take, its zero could
/// meet an infinity. So for such a gradient the sides run again, with a taker's operands in place of the others'.
class BothSides final : public IdentityPrimitive {
 public:
  BothSides(std::vector<RegionPtr> sides, std::vector<bool> is_batched)
      : IdentityPrimitive(sides[0]->results.size()), sides_(std::move(sides)), is_batched_(std::move(is_batched)) {}

  [[nodiscard]] std::string_view name() const override { return "both_sides"; }
  [[nodiscard]] bool mergeable() const override { return false; }
  [[nodiscard]] bool keeps_gradients() const override { return true; }

  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    const auto count = std::ssize(call.results);
    const ValueSpan takers = ValueSpan(call.operands).subspan(count, 2);
    const std::vector<bool> wanted(backward.wanted.begin() + count + 2, backward.wanted.end());
    const bool wants_shared = !std::ranges::equal(wanted, is_batched_, std::less_equal());
    if (!wants_shared) return backward.gradients;
    const auto again = [&](ValueSpan operands) {
      Values results = for_takers(*sides_[0], takers[0], operands);
      const Values others = for_takers(*sides_[1], takers[1], operands);
      for (std::size_t i = 0; i < results.size(); ++i)
        results[i] = build::where(mask_for(takers[0], results[i]), results[i], others[i]);
      return results;
    };
    Values gradients = pull_back_anew(ValueSpan(call.operands).subspan(count + 2), wanted, backward.gradients, again);
    gradients.insert(gradients.begin(), count + 2, Value());
    return gradients;
  }

 private:
  /// A batch of the side's results, in which only the `takers` have their own and a gradient.
  [[nodiscard]] Values for_takers(const Region& side, Value takers, ValueSpan operands) const {
    Graph& graph = takers.graph();
    const Value is_taken = build::any(takers, all_axes);
    const NodeId first = graph.nodes().end();
    Batching call{takers.shape()[0], {takers}, {true}};
    for (std::size_t i = 0; i < operands.size(); ++i) {
      Value x = operands[i];
      if (is_batched_[i]) {
        const Value taker = build::move_to_mesh(build::argmax(takers, 0), *x.mesh());
        x = build::where(mask_for(takers, x), x, build::stop_gradient(build::gather(x, taker, {0})));
      }
      call.operands.push_back(x);
      call.is_batched.push_back(is_batched_[i]);
    }
    Values results =
        batch_function(call, [&](ValueSpan examples) { return inline_region(graph, side, examples.subspan(1)); });
    Values zeros;
    for (Value& result : results) {
      result = build::where(mask_for(takers, result), result, zeros.emplace_back(or_zeros({}, result)));
    }
    return build::branch(is_taken, results, zeros, first);
  }

  std::vector<RegionPtr> sides_;
  std::vector<bool> is_batched_;
};

class Batcher {
 public:
  /// Only the examples where `active` is true count, if it is set. The others run too, but cannot fail.
  Batcher(Graph& graph, std::int64_t size, Value active = {})
      : graph_(graph), size_(size), active_(active), copies_(graph, graph) {}

  /// `operands` of the result are the outputs.
  Batching run(ValueSpan inputs, const Batching& given, ValueSpan outputs) && {
    const Origin outer = graph_.origin;
    NodeId first = graph_.nodes().end();
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      first = std::min(first, graph_.producer(inputs[i].id()));
      copies_.bind(inputs[i].id(), given.operands[i]);
      if (given.is_batched[i]) batched_.insert(inputs[i].id());
    }
    for (const NodeId id : ancestors_of(graph_, ids_of(outputs), [&](NodeId each) { return each < first; })) {
      if (id >= first && !copies_.has(graph_.node(id).results[0])) visit(id);
    }
    graph_.origin = outer.in_phase(std::max(outer.phase, graph_.origin.phase));
    return batching_of(ids_of(outputs));
  }

 private:
  Batching batching_of(std::span<const ValueId> values) const {
    Batching call{size_, copies_(values)};
    for (const ValueId value : values) call.is_batched.push_back(batched_.contains(value));
    return call;
  }

  void visit(NodeId id) {
    const Node& node = graph_.node(id);
    if (std::ranges::none_of(node.operands, [&](ValueId value) { return copies_.has(value); })) return;
    copies_.begin(id);
    Batching call = batching_of(node.operands);
    call.self = node.primitive;
    if (active_) spare_inactive(id, call);
    const bool is_control = node.as<RegionPrimitive>() != nullptr;
    if (std::ranges::count(call.is_batched, true) == 0 && !(active_ && is_control)) return copies_.copy(id);
    const auto* loop = node.as<Loop>();
    const Batching results = loop != nullptr ? through_loop(*loop, call)
                             : is_control    ? through_branch(*node.as<Branch>(), call)
                                             : through_primitive(node, call);
    copies_.bind(id, results.operands);
    for (int i = 0; i < node.results.size(); ++i) {
      if (results.is_batched[i]) batched_.insert(node.results[i]);
    }
  }

  void spare_inactive(NodeId id, Batching& call) const {
    const Node& node = graph_.node(id);
    const std::optional<backend::Kernel> kernel = node.primitive->kernel(graph_.call(id));
    const bool is_check = node.as<Check>() != nullptr;
    if (!is_check && !(kernel && can_fail(*kernel) && node.primitive->is_elementwise())) return;
    const Value tested = call.batch_of(0);
    const Value harmless = is_check ? build::number(tested, false) : build::astype(call.operands[1], tested.dtype());
    call.operands[0] = build::where(mask_for(active_, tested), tested, harmless);
    call.is_batched[0] = true;
  }

  Batching through_primitive(const Node& node, const Batching& call) const {
    if (const auto* remat = node.as<Rematerialize>()) return through_remat(*remat->block, call);
    Batching results{size_, {}, std::vector<bool>(node.results.size(), node.as<Check>() == nullptr)};
    if (node.primitive->has_reference() && !call.is_batched[0]) {
      // Only the reference differs between examples, and it is never read.
      const Value sample = build::sum(call.operands[1], 0);
      return {size_,
              graph_.add(node.primitive, Values{call.operands[0], sample}, {.mesh = graph_.mesh(node.results[0])}),
              {false}};
    }
    if (node.as<Relayout>() != nullptr) {
      Relayout batched = *node.as<Relayout>();
      batched.order.reset();
      results.operands = emit_all(std::move(batched), call.batches(), {.mesh = graph_.mesh(node.results[0])});
    } else if (node.as<HostKernel>() != nullptr) {
      HostKernel batched = *node.as<HostKernel>();
      for (ValueType& type : batched.results) type.shape.insert_at(0, size_);
      results.operands = emit_all(std::move(batched), call.batches());
    } else {
      results.operands = node.primitive->batch(call);
    }
    return results;
  }

  Batching through_region(const Region& region, const Batching& call, Value active, Value round = {}) const {
    Values inputs = examples_of(call);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!call.is_batched[i]) inputs[i] = build::parameter_like(inputs[i]);
    }
    const Values outputs = inline_region(graph_, region, inputs, round);
    return inputs.empty() ? Batching{size_, outputs, std::vector<bool>(outputs.size())}
                          : Batcher(graph_, size_, active).run(inputs, call, outputs);
  }

  Batching through_remat(const Region& block, const Batching& call) const {
    Batching inputs = operands_from(call, std::ssize(block.results));
    for (Value& input : inputs.operands) input = build::fresh(input);
    const NodeId first = graph_.nodes().end();
    Batching results = through_region(block, inputs, active_);
    results.operands = rematerialized(results.operands, first);
    return results;
  }

  [[nodiscard]] Value only_where(Value flags) const {
    return active_ ? build::logical_and(flags, mask_for(active_, flags)) : flags;
  }

  /// Where examples disagree, both sides run.
  Batching through_branch(const Branch& branch, const Batching& call) const {
    const Value flag = call.operands[0];
    const bool disagrees = call.is_batched[0];
    const Batching given = operands_from(call, 1);
    const std::array takers =
        disagrees ? std::array{only_where(flag), only_where(build::logical_not(flag))} : std::array{active_, active_};
    const NodeId first = graph_.nodes().end();
    std::array<Batching, 2> sides;
    for (const int side : {0, 1}) {
      Batching own = given;
      for (std::size_t i = 0; i < own.operands.size(); ++i) {
        Value& x = own.operands[i];
        // A gradient of zero through the side that an example does not take could still meet an infinity.
        const bool is_shielded = disagrees && own.is_batched[i] && is_inexact(x.dtype());
        x = is_shielded ? build::where(mask_for(takers[side], x), x, build::stop_gradient(x)) : build::fresh(x);
      }
      sides[side] = through_region(*branch.branches[side], own, takers[side]);
    }
    Batching results = sides[0];
    for (std::size_t i = 0; i < results.operands.size(); ++i) {
      results.is_batched[i] = disagrees || sides[0].is_batched[i] || sides[1].is_batched[i];
      for (Batching& side : sides) side.operands[i] = results.is_batched[i] ? side.batch_of(i) : side.operands[i];
      if (disagrees)
        results.operands[i] =
            build::where(mask_for(flag, sides[0].operands[i]), sides[0].operands[i], sides[1].operands[i]);
    }
    if (!disagrees) {
      results.operands = build::branch(flag, sides[0].operands, sides[1].operands, first);
    } else if (size_ > 0) {
      Values& all = results.operands;
      all.insert(all.end(), takers.begin(), takers.end());
      all.insert(all.end(), given.operands.begin(), given.operands.end());
      all = emit_all(BothSides(branch.branches, given.is_batched), all);
    }
    return results;
  }

  /// By operand, whether it differs between examples in some round.
  [[nodiscard]] std::vector<bool> batched_operands(const Loop& loop, std::vector<bool> marks) const {
    const Graph& body = loop.body->graph;
    for (bool grew = true; std::exchange(grew, false);) {
      Table<ValueId, bool> varies(body.values().size());
      for (std::size_t i = 0; i < marks.size(); ++i) varies[loop.body->parameters[i]] = marks[i];
      for (const NodeId id : body.nodes()) {
        const bool is_reached =
            std::ranges::any_of(body.node(id).operands, [&](ValueId value) { return bool(varies[value]); });
        for (const ValueId result : body.node(id).results)
          varies[result] = varies[result] || is_reached || (active_ && can_fail(body, id));
      }
      for (int i = 0; i < loop.form.carries; ++i) {
        const bool ends_apart = !loop.form.rounds && (marks[0] || active_);
        if (!marks[i] && (ends_apart || varies[loop.body->results[i]])) grew = marks[i] = true;
      }
    }
    return marks;
  }

  /// If examples end at different times, the loop goes on for the slowest, and the others keep what they have.
  Batching through_loop(const Loop& loop, const Batching& call) const {
    Loop::Form form = loop.form;
    const int given = form.carries + form.scanned;
    Batching inner{size_, call.operands, batched_operands(loop, call.is_batched)};
    const int lead = !form.rounds && inner.is_batched[0] ? 1 : 0;
    Values operands;
    for (int i = 0; i < given; ++i) {
      operands.push_back(inner.is_batched[i] ? call.batch_of(i) : call.operands[i]);
      if (i >= form.carries && inner.is_batched[i]) operands.back() = build::move_axis(operands.back(), 0, 1);
    }
    if (lead != 0) operands.insert(operands.begin(), build::any(operands[0] = only_where(operands[0]), all_axes));
    form.carries += lead;
    Batching results;
    const Values last = build::loop(form, operands, [&](Value round, ValueSpan parameters) {
      std::copy_n(parameters.begin() + lead, given, inner.operands.begin());
      results = through_region(*loop.body, inner, lead != 0 ? inner.operands[0] : active_, round);
      for (int i = 0; i < loop.form.carries; ++i) {
        if (inner.is_batched[i]) results.operands[i] = results.batch_of(i);
        results.is_batched[i] = inner.is_batched[i];
        if (lead != 0)
          results.operands[i] =
              build::where(mask_for(inner.operands[0], inner.operands[i]), results.operands[i], inner.operands[i]);
      }
      Values next = results.operands;
      if (lead != 0) next.insert(next.begin(), build::any(next[0], all_axes));
      return next;
    });
    for (int i = 0; i < std::ssize(results.operands); ++i) {
      results.operands[i] =
          i >= loop.form.carries && results.is_batched[i] ? build::move_axis(last[lead + i], 1, 0) : last[lead + i];
    }
    return results;
  }

  Graph& graph_;
  std::int64_t size_;
  Value active_;
  Rewriter copies_;
  std::unordered_set<ValueId> batched_;
};

DTENSOR_INLINE Batching batch_values(ValueSpan inputs, ValueSpan batches, ValueSpan outputs, std::int64_t size) {
  const Batching given{size, {batches.begin(), batches.end()}, std::vector<bool>(batches.size(), true)};
  return Batcher(inputs[0].graph(), size).run(inputs, given, outputs);
}

}  // namespace dtensor::detail
