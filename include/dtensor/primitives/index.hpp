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
/// A table of `shape` in which each of `picks` is added at its index, if that is inside.
Value scatter_sum(Value indices, Value picks, Picking picking, const Shape& shape);

/// `table` with slice j of `picks` at index `indices[j]` of `axis`, if that is inside. No index repeats.
Value replace_at(Value table, Value indices, Value picks, int axis);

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

/// Throws Error unless `indices` has an integer dtype. `name` is for the error.
void require_integers(Value indices, std::string_view name);
/// As i64, with the negative ones counted from the end. The call fails unless all lie on an axis of `size`.
Value checked_indices(Value indices, std::int64_t size);
/// A place along `axis` of `shape`, as i64: of rank 0, or from [batch] made to broadcast to `shape` along its first
/// axis. The call fails unless it lies in [0, last].
Value checked_position(Value position, std::string_view name, const Shape& shape, int axis,
                       std::int64_t last = std::int64_t{1} << 62);

}  // namespace build
}  // namespace dtensor::detail
