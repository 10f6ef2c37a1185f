#pragma once
#include <dtensor/graph/rewriter.hpp>
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/rows.hpp>
#include <dtensor/primitives/shape.hpp>
#include <dtensor/transforms/gradient.hpp>
#include <unordered_set>

namespace dtensor::detail {

/// Adds to `found` the values among `nodes` that have a derivative by those that it holds.
inline void add_varying(const Graph& graph, IdRange<NodeId> nodes, std::unordered_set<ValueId>& found) {
  for (const NodeId id : nodes) {
    const Node& node = graph.node(id);
    const auto* identity = node.as<IdentityPrimitive>();
    const std::span<const ValueId> read(node.operands.data(),
                                        node.primitive->has_reference() ? 1 : node.operands.size());
    if (identity != nullptr && !identity->passes_gradients()) continue;
    if (std::ranges::none_of(read, [&](ValueId value) { return found.contains(value); })) continue;
    for (const ValueId result : node.results) {
      if (is_inexact(graph.type(result).dtype)) found.insert(result);
    }
  }
}

DTENSOR_INLINE std::vector<bool> results_varying_with(const Region& region, const std::vector<bool>& parameters) {
  std::unordered_set<ValueId> varying;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i]) varying.insert(region.parameters[i]);
  }
  add_varying(region.graph, region.graph.nodes(), varying);
  std::vector<bool> results;
  results.reserve(region.results.size());
  for (const ValueId result : region.results) results.push_back(varying.contains(result));
  return results;
}

/// The gradient of one value, as its terms arrive.
class GradientSum {
 public:
  void add(Value term) { total_ = total_ ? build::add(total_, term) : term; }
  void add(SlicedGradient slice) { slices_.push_back(std::move(slice)); }

  /// Null for zero.
  Value total(Value value) {
    if (!slices_.empty()) add(build::sum_of_slices(std::exchange(slices_, {}), value.shape()));
    return total_;
  }

 private:
  Value total_;
  /// Padding each to the whole shape would make many slices of one tensor cost its size each.
  std::vector<SlicedGradient> slices_;
};

DTENSOR_INLINE Values pull_back(ValueSpan inputs, ValueSpan outputs, ValueSpan output_gradients) {
  if (inputs.empty()) return {};
  Graph& graph = inputs[0].graph();
  NodeId first = graph.nodes().end();
  NodeId last;
  std::unordered_set<ValueId> varying;
  for (const Value& input : inputs) {
    first = std::min(first, graph.producer(input.id()));
    if (is_inexact(input.dtype())) varying.insert(input.id());
  }
  for (const Value& output : outputs) last = std::max(last, graph.producer(output.id()));
  add_varying(graph, {first, std::max(first, last + 1)}, varying);

  std::unordered_map<ValueId, GradientSum> sums;
  const auto accumulate = [&](Value value, Value gradient) {
    if (gradient && varying.contains(value.id())) sums[value.id()].add(gradient);
  };
  const auto total_of = [&](Value value) {
    const auto found = sums.find(value.id());
    return found == sums.end() ? Value() : found->second.total(value);
  };
  for (std::size_t i = 0; i < outputs.size(); ++i) accumulate(outputs[i], output_gradients[i]);

  const Origin outer = graph.origin;
  for (NodeId id = last; id >= first; --id) {
    const Node& node = graph.node(id);
    if (std::ranges::none_of(node.operands, [&](ValueId value) { return varying.contains(value); })) continue;
    graph.origin = node.origin.in_phase(graph.origin.phase);
    const Call call = graph.call(id);
    Backward backward;
    bool reached = false;
    for (const Value& result : call.results) reached |= bool(backward.gradients.emplace_back(total_of(result)));
    if (!reached) continue;
    if (std::optional<SlicedGradient> slice = as_sliced_gradient(*node.primitive, backward.gradients[0])) {
      sums[node.operands[0]].add(std::move(*slice));
      continue;
    }
    for (const Value& operand : call.operands) backward.wanted.push_back(varying.contains(operand.id()));
    const Values found = node.primitive->vjp(call, backward);
    for (std::size_t i = 0; i < found.size(); ++i) accumulate(call.operands[i], found[i]);
  }
  graph.origin = outer.in_phase(graph.origin.phase);

  Values result;
  for (const Value& input : inputs) result.push_back(total_of(input));
  return result;
}

DTENSOR_INLINE Values pull_back_anew(ValueSpan operands, const std::vector<bool>& wanted, ValueSpan result_gradients,
                                     FunctionRef<Values(ValueSpan)> forward) {
  Values copies;
  Values inputs;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    copies.push_back(build::fresh(operands[i]));
    if (wanted[i]) inputs.push_back(copies.back());
  }
  const Values pulled = pull_back(inputs, forward(copies), result_gradients);
  Values gradients(operands.size());
  for (std::size_t i = 0, next = 0; i < operands.size(); ++i) {
    if (wanted[i]) gradients[i] = pulled[next++];
  }
  return gradients;
}

DTENSOR_INLINE Values vjp_of_decomposition(const Composite& composite, const Call& call, const Backward& backward) {
  return pull_back_anew(call.operands, backward.wanted, backward.gradients,
                        [&](ValueSpan copies) { return composite.decompose(copies, {}); });
}

DTENSOR_INLINE Values pull_back_region(const Region& region, ValueSpan operands, const std::vector<bool>& wanted,
                                       ValueSpan result_gradients) {
  return pull_back_anew(operands, wanted, result_gradients,
                        [&](ValueSpan copies) { return inline_region(copies[0].graph(), region, copies); });
}

DTENSOR_INLINE Values Rematerialize::vjp(const Call& call, const Backward& backward) const {
  const auto outputs = std::ssize(call.results);
  Values gradients = pull_back_region(*block, ValueSpan(call.operands).subspan(outputs),
                                      {backward.wanted.begin() + outputs, backward.wanted.end()}, backward.gradients);
  gradients.insert(gradients.begin(), outputs, Value());
  return gradients;
}

DTENSOR_INLINE Values rematerialized(ValueSpan outputs, NodeId first) {
  Values results(outputs.begin(), outputs.end());
  Values operands;
  std::ranges::copy_if(outputs, std::back_inserter(operands), [](Value output) { return output.mesh().has_value(); });
  if (operands.empty()) return results;
  const auto is_inside = [&](NodeId id) { return id >= first; };
  const Outlined block = outline({}, {&operands, 1}, is_inside);
  operands.insert(operands.end(), block.captures.begin(), block.captures.end());
  const Values wrapped = emit_all(Rematerialize(block.regions[0]), operands);
  auto next = wrapped.begin();
  for (Value& result : results) {
    if (result.mesh()) result = *next++;
  }
  return results;
}

}  // namespace dtensor::detail
