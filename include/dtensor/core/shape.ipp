#pragma once
#include <dtensor/core/shape.hpp>

namespace dtensor {

DTENSOR_INLINE std::string to_string(const Shape& shape) { return "[" + detail::join(shape) + "]"; }
DTENSOR_INLINE std::string to_string(const Axes& axes) { return axes.is_all() ? "all" : to_string(axes.listed()); }

DTENSOR_INLINE Shape Axes::resolve(int rank) const {
  if (all_) return detail::iota_shape(rank);
  Shape axes;
  for (const std::int64_t listed : listed_) {
    const int axis = detail::resolve_axis(listed, rank);
    if (axes.contains(axis)) throw Error("axes {} name axis {} twice. Name each axis once.", listed_, axis);
    axes.push_back(axis);
  }
  std::sort(axes.begin(), axes.end());
  return axes;
}

namespace detail {

DTENSOR_INLINE int resolve_axis(std::int64_t axis, int rank) {
  if (rank == 0) throw Error("axis {} is out of range: a tensor of rank 0 has no axes.", axis);
  if (axis < -rank || axis >= rank) {
    throw Error("axis {} is out of range for rank {}. Use {} to {}.", axis, rank, -rank, rank - 1);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

DTENSOR_INLINE std::int64_t checked_bytes(const Shape& shape, DType dtype) {
  if (shape.rank() > max_rank) {
    throw Error(ErrorCode::out_of_range, "rank {} is past the limit of {}. Merge dimensions.", shape.rank(), max_rank);
  }
  // Leaves headroom, so that strides, wider dtypes and sums of two sizes cannot overflow either.
  constexpr std::int64_t most_elements = std::int64_t{1} << 58U;
  std::int64_t nonzero = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) throw Error("shape {} has a negative size. Sizes are 0 or more.", shape);
    if (size > most_elements / nonzero) {
      throw Error(ErrorCode::out_of_range, "the size of shape {} overflows: the limit is 2^58 elements.", shape);
    }
    nonzero *= std::max<std::int64_t>(size, 1);
  }
  return shape.elements() * size_of(dtype);
}

DTENSOR_INLINE Shape row_major_strides(const Shape& shape) {
  Shape strides = Shape::filled(shape.rank(), 1);
  for (int d = shape.rank() - 1; d > 0; --d) strides[d - 1] = strides[d] * shape[d];
  return strides;
}

DTENSOR_INLINE Shape iota_shape(int count) {
  Shape values;
  for (int i = 0; i < count; ++i) values.push_back(i);
  return values;
}

DTENSOR_INLINE Shape permuted(const Shape& values, const Shape& order) {
  Shape result;
  for (const std::int64_t source : order) result.push_back(values[source]);
  return result;
}

DTENSOR_INLINE Shape inverse_permutation(const Shape& order) {
  Shape inverse = order;
  for (int i = 0; i < order.rank(); ++i) inverse[order[i]] = i;
  return inverse;
}

}  // namespace detail
}  // namespace dtensor
