#pragma once
#include <dtensor/primitives/add_picks.hpp>
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/picking.hpp>
#include <dtensor/primitives/shape.hpp>
#include <dtensor/sparse/detail/primitives.hpp>
#include <utility>

namespace dtensor::detail {

/// `table` with `picked` in place of `axis`.
inline Shape shape_of_picks(Shape table, int axis, const Shape& picked) {
  table.erase_at(axis);
  for (int dim = 0; dim < picked.rank(); ++dim) table.insert_at(axis + dim, picked[dim]);
  return table;
}

DTENSOR_INLINE ValueTypes GatherPicks::infer(ValueSpan operands) const {
  const Shape& indices = operands[1].shape();
  return {{operands[0].dtype(), picking.along ? indices : shape_of_picks(operands[0].shape(), picking.axis, indices)}};
}

DTENSOR_INLINE Values GatherPicks::vjp(const Call& call, const Backward& backward) const {
  const Value table = call.operands[0];
  Value indices = call.operands[1];
  if (padding_index) {
    const Value is_padding = build::equal(indices, build::number(indices, *padding_index));
    indices = build::where(is_padding, build::number(indices, -1), indices);
  }
  return {build::scatter_sum(indices, backward.gradients[0], picking, table.shape()), Value()};
}

DTENSOR_INLINE Value PickingPrimitive::along_batch(Value indices, const Shape& table) const {
  if (picking.along) return indices;
  const std::int64_t count = Shape(std::span(indices.shape()).subspan(1)).elements();
  Shape sources = Shape::filled(table.rank(), -1);
  std::tie(sources[0], sources[picking.axis + 1]) = std::pair(0, 1);
  return build::map_dims(build::reshape(indices, {table[0], count}), shape_of_picks(table, picking.axis + 1, {count}),
                         sources);
}

DTENSOR_INLINE Values GatherPicks::batch(const Batching& call) const {
  const Value indices = call.operands[1];
  if (!picking.along && !call.is_batched[1])
    return emit_all(GatherPicks({picking.axis + 1}, padding_index), call.operands);
  if (!picking.along && !call.is_batched[0])
    return {build::move_axis(emit(*this, {call.operands[0], indices}), picking.axis, 0)};
  const Value table = call.batch_of(0);
  const Value picks =
      emit(GatherPicks({picking.axis + 1, true}, padding_index), {table, along_batch(call.batch_of(1), table.shape())});
  return {picking.along ? picks
                        : build::reshape(picks, shape_of_picks(table.shape(), picking.axis + 1,
                                                               std::span(indices.shape()).subspan(1)))};
}

DTENSOR_INLINE Values SumPicks::batch(const Batching& call) const {
  const Shape table = prefixed(call.size, shape);
  if (!picking.along && !call.is_batched[0]) return emit_all(SumPicks({picking.axis + 1}, table), call.operands);
  const Value indices = along_batch(call.batch_of(0), table);
  return {
      emit(SumPicks({picking.axis + 1, true}, table), {indices, build::reshape(call.batch_of(1), indices.shape())})};
}

DTENSOR_INLINE Values SumPicks::vjp(const Call& call, const Backward& backward) const {
  return {Value(), build::gather(backward.gradients[0], call.operands[0], picking)};
}

/// (table, indices, picks) to the table with those picks in place. The last of repeats wins, so they stay together.
struct ReplacePicks final : PickingPrimitive {
  ReplacePicks(Picking how, bool no_repeats) : PickingPrimitive(how), distinct(no_repeats) {}

  [[nodiscard]] std::string_view name() const override { return "scatter"; }
  void hash(Hasher& hasher) const override { hasher.add(picking.axis, picking.along, distinct); }
  [[nodiscard]] Values batch(const Batching& call) const override {
    const Value table = call.batch_of(0);
    const bool along = picking.along || call.is_batched[1];
    const Value indices = along ? along_batch(call.batch_of(1), table.shape()) : call.operands[1];
    return {emit(ReplacePicks({picking.axis + 1, along}, distinct), {table, indices, call.batch_of(2)})};
  }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override {
    return {{operands[0].dtype(), operands[0].shape()}};
  }

  void shard(ShardingRule& rule) const override {
    rule.pass_all();
    rule.operands[2].dims = rule.results[0].dims;
    rule.operands[2][picking.axis] = {};
    rule.operands[1].dims = picking.along ? rule.operands[2].dims : decltype(rule.operands[1].dims)(1, {});
  }

  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    const Value gradient = backward.gradients[0];
    const Value indices = call.operands[1];
    Values gradients(3);
    if (backward.wanted[0]) gradients[0] = emit(*this, {gradient, indices, build::zeros_like(call.operands[2])});
    if (backward.wanted[2]) {
      const Value picked = build::gather(gradient, indices, picking);
      gradients[2] = distinct ? picked : build::where(winners(call), picked, build::number(picked, 0));
    }
    return gradients;
  }

  [[nodiscard]] std::optional<backend::Kernel> kernel(const Call& /*call*/) const override {
    return backend::Scatter{picking.axis, backend::Scatter::Mode::replace};
  }
  void arrange(backend::Task task, std::vector<backend::Task>& tasks) const override {
    task.inputs.erase(task.inputs.begin());
    spread(task.inputs[0], task.inputs[1]);
    tasks.push_back(std::move(task));
  }
  [[nodiscard]] bool updates_operand() const override { return true; }
  [[nodiscard]] bool touches_little() const override { return true; }
  [[nodiscard]] double flops(std::span<const Shape> operands, std::span<const Shape> /*results*/) const override {
    return static_cast<double>(operands[2].elements());
  }

  bool distinct;

 private:
  /// Which picks no later one overwrites, found by writing their numbers and reading them back.
  [[nodiscard]] Value winners(const Call& call) const {
    const Shape& table = call.operands[0].shape();
    const Value indices = call.operands[1];
    Graph& graph = indices.graph();
    const Picking how = picking.along ? picking : Picking{};
    const Value blank = build::full(graph, picking.along ? table : Shape{table[picking.axis]}, 0, DType::i64);
    const Value numbers = build::iota(graph, indices.shape(), how.axis);
    const Value written = emit(ReplacePicks(how, false), {blank, indices, numbers});
    const Value won = build::equal(build::gather(written, indices, how), numbers);
    if (picking.along) return won;
    return build::reshape(won, shape_of_picks(Shape::filled(table.rank(), 1), picking.axis, indices.shape()));
  }
};

inline void require_equal_off_axis(Value x, Value other, std::string_view name, int axis) {
  if (other.rank() != x.rank() || shape_of_picks(x.shape(), axis, {other.shape()[axis]}) != other.shape()) {
    throw Error(
        "{} has shape {}, but needs the rank of x {} and its sizes off axis {}. Use reshape or "
        "broadcast_to.",
        name, other.shape(), x.shape(), axis);
  }
}

inline void require_slice_for_each(Value x, Value indices, Value updates, int axis) {
  if (indices.rank() != 1) throw Error("indices has shape {}, but needs rank 1. Flatten it.", indices.shape());
  const Shape wanted = shape_of_picks(x.shape(), axis, indices.shape());
  if (updates.shape() != wanted) {
    throw Error("updates has shape {}, but needs {}: a slice of x for each index.", updates.shape(), wanted);
  }
}

inline Value replace_picks(Value x, Value indices, Value updates, const ReplacePicks& primitive) {
  if (kind_of(updates.dtype()) > kind_of(x.dtype())) {
    throw Error("x is {} and cannot hold {} updates. Convert one of them with astype.", x.dtype(), updates.dtype());
  }
  return emit(primitive, {x, indices, build::promote_to(updates, x.dtype())});
}

/// The indices of `size` slices along `axis` from `start` on, which must all exist in `shape`, and how they pick.
inline std::pair<Value, Picking> run_of_indices(Value start, std::int64_t size, Shape shape, int axis) {
  const std::int64_t limit = std::exchange(shape[axis], size);
  if (size < 0 || size > limit) {
    throw Error(ErrorCode::out_of_range,
                "a slice of size {} does not fit an axis of size {}. Use a size from 0 to that.", size, limit);
  }
  const Value first = build::checked_position(start, "start", shape, axis, limit - size);
  if (first.rank() == 0) return {first + build::iota(start.graph(), {size}, 0), {axis}};
  Shape runs = first.shape();
  runs[axis] = size;
  return {build::broadcast_to(first + build::iota(start.graph(), runs, axis), shape), {axis, true}};
}

namespace build {

DTENSOR_INLINE void require_integers(Value indices, std::string_view name) {
  if (!is_integer(indices.dtype())) {
    throw Error("{} has dtype {}, but must be of integers. Convert with astype.", name, indices.dtype());
  }
}

DTENSOR_INLINE Value checked_indices(Value indices, std::int64_t size) {
  require_integers(indices, "indices");
  if (is_unsigned(indices.dtype())) return check_range(indices, 0, size);
  const Value checked = check_range(indices, -size, size);
  return where(checked < 0, checked + size, checked);
}

DTENSOR_INLINE Value checked_position(Value position, std::string_view name, const Shape& shape, int axis,
                                      std::int64_t last) {
  require_integers(position, name);
  if (position.rank() == 0) return check_range(position, 0, last + 1);
  if (axis == 0) {
    throw Error("{} has shape {}, but needs rank 0, as axis 0 has no batch before it. Reshape it.", name,
                position.shape());
  }
  if (position.shape() != Shape{shape[0]}) {
    throw Error("{} has shape {}, but needs rank 0, or [{}] for a position in each row of the batch. Reshape it.", name,
                position.shape(), shape[0]);
  }
  Shape rows = Shape::filled(shape.rank(), 1);
  rows[0] = shape[0];
  return reshape(check_range(position, 0, last + 1), rows);
}

DTENSOR_INLINE Value gather(Value table, Value indices, Picking picking) {
  return emit(GatherPicks(picking), {table, indices});
}

DTENSOR_INLINE Value scatter_sum(Value indices, Value picks, Picking picking, const Shape& shape) {
  return astype(emit(SumPicks(picking, shape), {indices, widen(picks)}), picks.dtype());
}

DTENSOR_INLINE Value replace_at(Value table, Value indices, Value picks, int axis) {
  return emit(ReplacePicks({axis}, true), {table, indices, picks});
}

DTENSOR_INLINE Value take(Value x, Value indices, int axis, std::optional<std::int64_t> padding_index) {
  axis = resolve_axis(axis, x.rank());
  const std::int64_t size = x.shape()[axis];
  if (padding_index && (*padding_index < 0 || *padding_index >= size)) {
    throw Error(ErrorCode::out_of_range, "padding_index {} must lie in [0, {}).", *padding_index, size);
  }
  const Value checked = checked_indices(indices, size);
  if (!padding_index && picks_by_route(x, checked)) return take_from_vector(checked, x);
  return emit(GatherPicks({axis}, padding_index), {x, checked});
}

DTENSOR_INLINE Value take_along_axis(Value x, Value indices, int axis) {
  axis = resolve_axis(axis, x.rank());
  require_equal_off_axis(x, indices, "indices", axis);
  return gather(x, checked_indices(indices, x.shape()[axis]), {axis, true});
}

DTENSOR_INLINE Value dynamic_slice(Value x, Value start, std::int64_t size, int axis) {
  axis = resolve_axis(axis, x.rank());
  const auto [indices, picking] = run_of_indices(start, size, x.shape(), axis);
  return gather(x, indices, picking);
}

DTENSOR_INLINE Value scatter_add(Value x, Value indices, Value updates, int axis) {
  axis = resolve_axis(axis, x.rank());
  require_slice_for_each(x, indices, updates, axis);
  const DType dtype = common_dtype(Values{x, updates});
  if (x.rank() > 1 && dtype == backend::register_type(dtype)) {
    return emit(AddPicks(axis, x.shape()[axis]),
                {promote_to(x, dtype), checked_indices(indices, x.shape()[axis]), promote_to(updates, dtype)});
  }
  const Value picks = widen(promote_to(updates, dtype));
  const Value checked = checked_indices(indices, x.shape()[axis]);
  const Value sums =
      picks_by_route(x, checked) ? sum_into_vector(checked, picks, x) : scatter_sum(checked, picks, {axis}, x.shape());
  return astype(widen(promote_to(x, dtype)) + sums, dtype);
}

DTENSOR_INLINE Value scatter(Value x, Value indices, Value updates, int axis) {
  axis = resolve_axis(axis, x.rank());
  require_slice_for_each(x, indices, updates, axis);
  return replace_picks(x, checked_indices(indices, x.shape()[axis]), updates, {{axis}, false});
}

DTENSOR_INLINE Value put_along_axis(Value x, Value indices, Value updates, int axis) {
  axis = resolve_axis(axis, x.rank());
  require_equal_off_axis(x, indices, "indices", axis);
  if (updates.shape() != indices.shape()) {
    throw Error("updates has shape {}, but needs that of indices, {}.", updates.shape(), indices.shape());
  }
  return replace_picks(x, checked_indices(indices, x.shape()[axis]), updates, {{axis, true}, false});
}

DTENSOR_INLINE Value update_slice(Value x, Value update, Value start, int axis) {
  axis = resolve_axis(axis, x.rank());
  require_equal_off_axis(x, update, "update", axis);
  const auto [indices, picking] = run_of_indices(start, update.shape()[axis], x.shape(), axis);
  return replace_picks(x, indices, update, {picking, true});
}

DTENSOR_INLINE Value one_hot(Value indices, std::int64_t num_classes) {
  if (num_classes <= 0) throw Error("num_classes is {}, but must be positive.", num_classes);
  Shape shape = indices.shape();
  shape.push_back(num_classes);
  require_integers(indices, "indices");
  const Value hot = expand_dims(check_range(indices, 0, num_classes), -1);
  return astype(equal(hot, iota(indices.graph(), shape, indices.rank())), DType::i64);
}

}  // namespace build
}  // namespace dtensor::detail
