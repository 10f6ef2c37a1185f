// Reading and writing at positions that are data. Public indices are checked; the two kernels only mask.
#pragma once
#include <dtensor/graph/value.hpp>
#include <optional>

namespace dtensor::detail {

/// How indices turn a table [outer..., n, inner...] into picks [outer..., picked..., inner...].
struct Picking {
  /// The number of outer dimensions.
  int axis = 0;
  /// Whether the indices have the whole shape of the picks, and not just [picked...].
  bool along = false;
};

namespace build {

/// The picks of `table` at i64 `indices`. An index outside the axis gives zero.
Value gather(Value table, Value indices, Picking picking);
/// A table with `size` along the axis, in which each of `picks` is added at its index, if that is inside. 16-bit floats
/// give f32.
Value scatter_sum(Value indices, Value picks, Picking picking, std::int64_t size);

/// The slice at `padding_index` gets no gradient.
Value take(Value x, Value indices, int axis, std::optional<std::int64_t> padding_index = {});
Value take_along_axis(Value x, Value indices, int axis);
Value dynamic_slice(Value x, Value start, std::int64_t size, int axis);

Value scatter_add(Value x, Value indices, Value updates, int axis);
/// These three convert the updates to the dtype of `x`.
Value scatter(Value x, Value indices, Value updates, int axis);
Value put_along_axis(Value x, Value indices, Value updates, int axis);
Value update_slice(Value x, Value update, Value start, int axis);

Value one_hot(Value indices, std::int64_t num_classes);

/// A rank-0 integer as i64. The call fails unless it lies in [0, last]. `name` is for the error.
Value checked_position(Value position, std::string_view name, std::int64_t last = std::int64_t{1} << 62);

}  // namespace build
}  // namespace dtensor::detail
