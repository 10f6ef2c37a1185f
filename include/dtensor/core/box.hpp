// A rectangular block of indices.
#pragma once
#include <dtensor/core/shape.hpp>

namespace dtensor {

/// The half-open range [start, stop).
struct Interval {
  std::int64_t start = 0;
  std::int64_t stop = 0;

  [[nodiscard]] constexpr std::int64_t size() const { return stop - start; }
  friend constexpr bool operator==(const Interval&, const Interval&) = default;
};

/// The indices in both; of size 0 if there are none.
constexpr Interval intersect(Interval a, Interval b) {
  const std::int64_t start = std::max(a.start, b.start);
  return {start, std::max(start, std::min(a.stop, b.stop))};
}

/// An interval for each dimension. A range of `Interval`, which is indexed as a `Shape` is.
class Box : public detail::PerDimension<Interval, 4> {
 public:
  Box() = default;
  Box(std::initializer_list<Interval> intervals) : PerDimension(intervals) {}
  /// Every index of `shape`.
  static Box whole(const Shape& shape);

  /// The first index.
  [[nodiscard]] Shape origin() const;
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] std::int64_t elements() const {
    std::int64_t count = 1;
    for (const Interval& interval : *this) count *= interval.size();
    return count;
  }
  /// Whether the box holds no index. One of rank 0 holds one.
  [[nodiscard]] bool empty() const { return elements() == 0; }
  /// Whether every index of `other` is in this box.
  [[nodiscard]] bool contains(const Box& other) const;

  friend bool operator==(const Box&, const Box&) = default;
};

/// The indices in both boxes, which have one rank.
Box intersect(const Box& a, const Box& b);

/// "2:5".
std::string to_string(const Interval& interval);
/// "[0:2,2:5]".
std::string to_string(const Box& box);

namespace detail {

/// Block `index` when `size` indices are cut into `count` blocks of ceil(size / count).
constexpr Interval block_of(std::int64_t size, std::int64_t count, std::int64_t index) {
  const std::int64_t block = ceil_divide(size, count);
  return {std::min(index * block, size), std::min((index + 1) * block, size)};
}

/// Copies an array of `shape` between two host addresses. Strides count elements of `element_bytes`.
void copy_strided(const Shape& shape, std::int64_t element_bytes, const std::byte* from, const Shape& from_strides,
                  std::byte* to, const Shape& to_strides);

/// Copies what two boxes share, from the row-major elements of the first to those of the second.
void copy_overlap(std::int64_t element_bytes, const Box& from_box, const std::byte* from, const Box& to_box,
                  std::byte* to);

/// The offset in elements of the first index of `part` in an array that starts at the first index of `whole`.
std::int64_t offset_in(const Box& whole, const Shape& strides, const Box& part);

}  // namespace detail
}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::Interval);
DTENSOR_FORMATTER(dtensor::Box);
