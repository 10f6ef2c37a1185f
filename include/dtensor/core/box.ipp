#pragma once
#include <cstring>
#include <dtensor/core/box.hpp>

namespace dtensor {

DTENSOR_INLINE Box Box::whole(const Shape& shape) {
  Box box;
  for (const std::int64_t size : shape) box.push_back({0, size});
  return box;
}

DTENSOR_INLINE Shape Box::origin() const {
  Shape index;
  for (const Interval& interval : *this) index.push_back(interval.start);
  return index;
}

DTENSOR_INLINE Shape Box::shape() const {
  Shape sizes;
  for (const Interval& interval : *this) sizes.push_back(interval.size());
  return sizes;
}

DTENSOR_INLINE bool Box::contains(const Box& other) const {
  return rank() == other.rank() && intersect(*this, other).elements() == other.elements();
}

DTENSOR_INLINE Box intersect(const Box& a, const Box& b) {
  if (a.rank() != b.rank()) throw Error("intersect: boxes {} and {} differ in rank.", a, b);
  Box both;
  for (int d = 0; d < a.rank(); ++d) both.push_back(intersect(a[d], b[d]));
  return both;
}

DTENSOR_INLINE std::string to_string(const Interval& interval) {
  return fmt::format("{}:{}", interval.start, interval.stop);
}
DTENSOR_INLINE std::string to_string(const Box& box) { return "[" + detail::join(box) + "]"; }

namespace detail {

DTENSOR_INLINE void copy_strided(const Shape& shape, std::int64_t element_bytes, const std::byte* from,
                                 const Shape& from_strides, std::byte* to, const Shape& to_strides) {
  if (shape.elements() == 0) return;
  Shape outer = shape;
  std::int64_t run = 1;
  for (int d = shape.rank() - 1; d >= 0 && (shape[d] == 1 || (from_strides[d] == run && to_strides[d] == run)); --d) {
    run *= shape[d];
    outer.pop_back();
  }
  for_each_index(outer, [&](const Shape& index) {
    std::int64_t source = 0;
    std::int64_t target = 0;
    for (int d = 0; d < index.rank(); ++d) {
      source += index[d] * from_strides[d];
      target += index[d] * to_strides[d];
    }
    std::memcpy(to + target * element_bytes, from + source * element_bytes, run * element_bytes);
  });
}

DTENSOR_INLINE std::int64_t offset_in(const Box& whole, const Shape& strides, const Box& part) {
  std::int64_t offset = 0;
  for (int d = 0; d < whole.rank(); ++d) offset += (part[d].start - whole[d].start) * strides[d];
  return offset;
}

DTENSOR_INLINE void copy_overlap(std::int64_t element_bytes, const Box& from_box, const std::byte* from,
                                 const Box& to_box, std::byte* to) {
  const Box both = intersect(from_box, to_box);
  if (both.empty()) return;
  const Shape from_strides = row_major_strides(from_box.shape());
  const Shape to_strides = row_major_strides(to_box.shape());
  copy_strided(both.shape(), element_bytes, from + offset_in(from_box, from_strides, both) * element_bytes,
               from_strides, to + offset_in(to_box, to_strides, both) * element_bytes, to_strides);
}

}  // namespace detail
}  // namespace dtensor
