#pragma once
#include <dtensor/sharding/memory_order.hpp>

namespace dtensor {

DTENSOR_INLINE MemoryOrder::MemoryOrder(const Shape& major_to_minor) {
  const Shape counting = detail::iota_shape(std::min(major_to_minor.rank(), max_rank));
  if (!std::is_permutation(counting.begin(), counting.end(), major_to_minor.begin(), major_to_minor.end())) {
    throw Error("MemoryOrder: {} is not a permutation. List each dimension once, slowest first.", major_to_minor);
  }
  if (major_to_minor != counting) dims_ = major_to_minor;
}

DTENSOR_INLINE MemoryOrder MemoryOrder::column_major(int rank) {
  Shape dims = detail::iota_shape(rank);
  std::reverse(dims.begin(), dims.end());
  return MemoryOrder(dims);
}

DTENSOR_INLINE Shape MemoryOrder::major_to_minor(int rank) const {
  if (is_row_major()) return detail::iota_shape(rank);
  if (dims_.rank() != rank) {
    throw Error("memory order {} does not fit rank {}. List each dimension once.", dims_, rank);
  }
  return dims_;
}

DTENSOR_INLINE Shape MemoryOrder::strides(const Shape& shape) const {
  if (is_row_major()) return detail::row_major_strides(shape);
  const Shape order = major_to_minor(shape.rank());
  return detail::permuted(detail::row_major_strides(detail::permuted(shape, order)),
                          detail::inverse_permutation(order));
}

}  // namespace dtensor
