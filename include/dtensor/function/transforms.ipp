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

/// A leaf of the arguments of `vmap` that has an axis of examples.
struct MappedLeaf {
  /// For a variable, what it holds.
  AnyTensor whole;
  int axis;
  /// One of the two.
  AnyTensor* tensor = nullptr;
  AnyVariable* variable = nullptr;
};

inline std::vector<MappedLeaf> mapped_leaves(std::span<const TreeWalk> arguments, const MappedAxes& in_axes) {
  const std::vector<std::optional<int>>& axes = in_axes.listed();
  if (axes.size() != 1 && axes.size() != arguments.size()) {
    throw Error("vmap: in_axes has {} entries for {} arguments. Give one for each, or one for all.", axes.size(),
                arguments.size());
  }
  std::vector<MappedLeaf> mapped;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::optional<int> axis = axes[axes.size() == 1 ? 0 : i];
    if (!axis) continue;
    const auto add = [&](const AnyTensor& whole) -> MappedLeaf& {
      if (*axis < -whole.rank() || *axis >= require_dense("vmap", whole).rank()) {
        throw Error("vmap: argument {} holds {}, which has no axis {}. Give std::nullopt in in_axes to share it.", i,
                    to_string(whole), *axis);
      }
      mapped.push_back({whole, resolve_axis(*axis, whole.rank())});
      if (const std::int64_t size = mapped[0].whole.size(mapped[0].axis); whole.size(*axis) != size) {
        throw Error("vmap: argument {} has {} examples along axis {}, but the first that is mapped has {}.", i,
                    whole.size(*axis), *axis, size);
      }
      return mapped.back();
    };
    const auto add_tensor = [&](AnyTensor& leaf) { add(leaf).tensor = &leaf; };
    const auto add_variable = [&](AnyVariable& leaf) {
      if (real_state(leaf)->kind != ResourceKind::variable) {
        throw Error("vmap: argument {} holds a {}, which cannot be mapped. Give std::nullopt in in_axes to share it.",
                    i, real_state(leaf)->kind);
      }
      add(read_variable(leaf)).variable = &leaf;
    };
    LeafVisitor visitor(add_tensor, add_variable);
    arguments[i](visitor);
  }
  if (mapped.empty()) throw Error("vmap: no tensor is mapped. Pass one, with an axis in in_axes.");
  return mapped;
}

/// What the function of a `vmap` assigns. It sees a mapped variable as a new one that holds one example's slice.
class ExampleVariables {
 public:
  explicit ExampleVariables(Trace& trace) : trace_(trace) {}

  void replace(AnyVariable& leaf, int axis, Value example) {
    Trace::Variable& whole = trace_.touch(leaf);
    leaf = make_variable(trace_.engine);
    Trace::Variable& slice = trace_.touch(leaf);
    slice.value = example.id();
    slices_.emplace(&slice, Slice{&whole, axis, whole.value});
  }

  void add_new_values(Values& outputs) {
    for (Trace::Variable& variable : trace_.variables) {
      if (!variable.written || variable.state.use_count() == 1) continue;
      assigned_.push_back(&variable);
      outputs.push_back(trace_.graph.value(variable.value));
    }
  }

  /// Takes those values off the end of `results`.
  void assign(Batching& results) {
    const std::size_t first = results.operands.size() - assigned_.size();
    for (std::size_t i = first; i < results.operands.size(); ++i) {
      Trace::Variable& variable = *assigned_[i - first];
      if (const auto found = slices_.find(&variable); found != slices_.end()) {
        const auto& [whole, axis, old_value] = found->second;
        if (whole->value != old_value)
          throw Error("a mapped variable is also assigned under another name. Pass it once, and do not capture it.");
        trace_.write(*whole, build::move_axis(results.batch_of(i), 0, axis));
        variable.written = false;
      } else if (results.is_batched[i]) {
        throw Error(ErrorCode::unsupported,
                    "a variable that all examples share is assigned a value that differs between them. Pass it as a "
                    "mapped argument, or return the value.");
      } else {
        variable.value = results.operands[i].id();
      }
    }
    results.operands.resize(first);
  }

 private:
  struct Slice {
    Trace::Variable* whole;
    int axis;
    ValueId old_value;
  };

  Trace& trace_;
  std::unordered_map<const Trace::Variable*, Slice> slices_;
  std::vector<Trace::Variable*> assigned_;
};

DTENSOR_INLINE AnyTensors run_vmap(std::span<const TreeWalk> arguments, const VmapOptions& options,
                                   FunctionRef<AnyTensors()> example, Site site) {
  std::vector<MappedLeaf> mapped = mapped_leaves(arguments, options.in_axes);
  TransformScope scope(engine_of(mapped[0].whole));
  Trace& trace = scope.trace();
  trace.begin_op("vmap", site);
  ExampleVariables variables(trace);
  Values inputs;
  Values batches;
  for (MappedLeaf& leaf : mapped) {
    if (leaf.variable != nullptr) leaf.whole = read_variable(*leaf.variable);  // Now as the trace sees it.
    const Value whole = trace.placed(trace.value_of(leaf.whole));
    batches.push_back(build::move_axis(whole, leaf.axis, 0));
    inputs.push_back(trace.stand_in(whole, leaf.axis));
    if (leaf.variable != nullptr) variables.replace(*leaf.variable, leaf.axis, inputs.back());
    if (leaf.tensor != nullptr) *leaf.tensor = trace.wrap(inputs.back());
  }
  Values outputs = trace.values_of(example());
  variables.add_new_values(outputs);
  trace.begin_op("vmap", site);
  Batching batched = batch_values(inputs, batches, outputs, batches[0].shape()[0]);
  Values results;
  try {
    variables.assign(batched);
    for (std::size_t i = 0; i < batched.operands.size(); ++i)
      results.push_back(build::move_axis(batched.batch_of(i), 0, options.out_axes));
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
  return batch_values({&unit, 1}, Values{model.graph().on_mesh(basis, *model.mesh())}, linear(unit), size).batches();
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
