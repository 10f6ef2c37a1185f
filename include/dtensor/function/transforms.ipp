#pragma once
#include <dtensor/function/detail/forward_pass.hpp>
#include <dtensor/function/transforms.hpp>
#include <dtensor/graph/rewriter.hpp>
#include <dtensor/primitives/creation.hpp>
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/transforms/control_gradient.hpp>
#include <dtensor/transforms/jvp.hpp>
#include <dtensor/transforms/vmap.hpp>

namespace dtensor::detail {

inline void refuse_mapped_assignments(const Trace& trace, const Values& inputs) {
  const NodeId first = trace.graph.producer(inputs[0].id());
  const NodeId last = trace.graph.producer(inputs.back().id());
  std::vector<ValueId> assigned;
  for (const Trace::Variable& variable : trace.variables) {
    if (variable.written && variable.state.use_count() > 1) assigned.push_back(variable.value);
  }
  for (const NodeId id : ancestors_of(trace.graph, assigned, [&](NodeId each) { return each < first; })) {
    if (id < first || id > last || trace.graph.node(id).as<Parameter>() == nullptr) continue;
    throw Error(
        ErrorCode::unsupported,
        "vmap: a variable is assigned a value that differs between examples. Return it, and assign it outside.");
  }
}

DTENSOR_INLINE AnyTensors run_vmap(const std::vector<AnyTensors>& arguments, const VmapOptions& options,
                                   TreeFunction example, Site site) {
  const std::vector<std::optional<int>>& axes = options.in_axes.listed();
  if (axes.size() != 1 && axes.size() != arguments.size()) {
    throw Error("vmap: in_axes has {} entries for {} arguments. Give one for each, or one for all.", axes.size(),
                arguments.size());
  }
  AnyTensors leaves;
  std::vector<std::pair<std::size_t, int>> mapped;  // The place of a leaf, and its axis.
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    for (const AnyTensor& leaf : arguments[i]) {
      leaves.push_back(leaf);
      const std::optional<int> axis = axes[axes.size() == 1 ? 0 : i];
      if (!axis) continue;
      if (*axis < -leaf.rank() || *axis >= require_dense("vmap", leaf).rank()) {
        throw Error("vmap: argument {} holds {}, which has no axis {}. Give std::nullopt in in_axes to share it.", i,
                    to_string(leaf), *axis);
      }
      mapped.emplace_back(leaves.size() - 1, resolve_axis(*axis, leaf.rank()));
      if (const std::int64_t size = leaves[mapped[0].first].size(mapped[0].second); leaf.size(*axis) != size) {
        throw Error("vmap: argument {} has {} examples along axis {}, but the first that is mapped has {}.", i,
                    leaf.size(*axis), *axis, size);
      }
    }
  }
  if (mapped.empty()) throw Error("vmap: no tensor is mapped. Pass one, with an axis in in_axes.");

  TransformScope scope(engine_of(leaves[mapped[0].first]));
  Trace& trace = scope.trace();
  trace.begin_op("vmap", site);
  Values inputs;
  Values batches;
  for (const auto& [place, axis] : mapped) {
    const Value whole = trace.placed(trace.value_of(leaves[place]));
    batches.push_back(build::move_axis(whole, axis, 0));
    leaves[place] = trace.wrap(inputs.emplace_back(trace.stand_in(whole, axis)));
  }
  const Values outputs = trace.values_of(example(leaves));
  refuse_mapped_assignments(trace, inputs);
  trace.begin_op("vmap", site);
  Values results = batch_values(inputs, batches, outputs, batches[0].shape()[0]);
  try {
    for (Value& result : results) result = build::move_axis(result, 0, options.out_axes);
  } catch (...) {
    rethrow_from_op("vmap");
  }
  return scope.finish(results);
}

DTENSOR_INLINE Differentiated run_jvp(const AnyTensors& primals, const AnyTensors& tangents, TreeFunction forward) {
  TransformScope scope(engine_of_primals("jvp", primals));
  Trace& trace = scope.trace();
  Values given;
  for (const AnyTensor& primal : primals) given.push_back(trace.placed(trace.value_of(primal)));
  const Values slopes = checked_gradients("jvp", trace, given, tangents);
  const ForwardPass pass = trace_forward(trace, primals, forward);
  Pushed pushed = push_forward(trace.graph.values(pass.inputs), slopes, trace.graph.values(pass.outputs));
  const auto count = std::ssize(pushed.outputs);
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    const Value output = pushed.outputs[i] = trace.placed(pushed.outputs[i]);
    pushed.outputs.push_back(build::relayout_like(or_zeros(pushed.tangents[i], output), output, Match::preferred));
  }
  const AnyTensors all = scope.finish(pushed.outputs);
  return {{all.begin(), all.begin() + count}, {all.begin() + count, all.end()}};
}

/// What `linear` makes of each unit vector of the type of `model`, along a first axis.
inline Values on_basis(Value model, FunctionRef<Values(Value)> linear) {
  const std::int64_t size = model.shape().elements();
  const Value unit = build::parameter_like(model);
  const Value basis =
      build::reshape(build::eye(model.dtype(), {size, size}, model.graph()), prefixed(size, model.shape()));
  return batch_values({&unit, 1}, Values{model.graph().on_mesh(basis, *model.mesh())}, linear(unit), size);
}

DTENSOR_INLINE AnyTensors run_jacobian(const AnyTensors& primals, TreeFunction forward, JacobianMode mode) {
  TransformScope scope(engine_of_primals("jacobian", primals));
  Trace& trace = scope.trace();
  const ForwardPass pass = trace_forward(trace, primals, forward);
  const Values inputs = trace.graph.values(pass.inputs);
  if (pass.outputs.size() != 1 || !is_inexact(trace.graph.type(pass.outputs[0]).dtype)) {
    throw Error("jacobian: the function returns {} tensors, but must return one of floats. Join them with concat.",
                pass.outputs.size());
  }
  const Value output = trace.placed(trace.graph.value(pass.outputs[0]));
  std::int64_t elements = 0;
  for (const AnyTensor& primal : primals) elements += require_dense("jacobian", primal).shape().elements();
  // The units are real, so only a mode whose results are complex sees both parts.
  if (std::ranges::any_of(inputs, [](Value input) { return is_complex(input.dtype()); })) mode = JacobianMode::reverse;
  if (is_complex(output.dtype())) mode = JacobianMode::forward;
  const bool is_reverse =
      mode == JacobianMode::automatic ? output.shape().elements() < elements : mode == JacobianMode::reverse;

  Values blocks;
  if (is_reverse) {
    blocks = on_basis(output, [&](Value unit) {
      Values gradients = pull_back(inputs, {&output, 1}, {&unit, 1});
      for (std::size_t i = 0; i < inputs.size(); ++i) gradients[i] = or_zeros(gradients[i], inputs[i]);
      return gradients;
    });
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto tangent_for = [&](Value unit) {
      return Values{or_zeros(push_forward({&inputs[i], 1}, {&unit, 1}, {&output, 1}).tangents[0], output)};
    };
    const DType dtype = is_complex(output.dtype()) ? complex_dtype(inputs[i].dtype()) : inputs[i].dtype();
    if (!is_reverse)
      blocks.push_back(build::astype(build::move_axis(on_basis(inputs[i], tangent_for)[0], 0, -1), dtype));
    Shape shape = output.shape();
    shape.append(inputs[i].shape());
    blocks[i] = build::reshape(blocks[i], shape);
  }
  return scope.finish(blocks);
}

}  // namespace dtensor::detail
