// A strided two-dimensional window on memory, in which all the dense kernels speak.
#pragma once
#include <cstddef>
#include <dtensor/core/box.hpp>

#include "cpu/loops.hpp"

namespace dtensor::cpu::dense {

struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  Index rows = 0;
  Index columns = 0;
  /// In elements.
  Index row_stride = 0;
  Index column_stride = 1;

  [[nodiscard]] std::byte* at(Index row, Index column) const {
    return data + (row * row_stride + column * column_stride) * size_of(dtype);
  }
  [[nodiscard]] Matrix block(Interval down, Interval across) const {
    return {at(down.start, across.start), dtype, down.size(), across.size(), row_stride, column_stride};
  }
  [[nodiscard]] Matrix row_range(Interval down) const { return block(down, {0, columns}); }
  [[nodiscard]] Matrix column_range(Interval across) const { return block({0, rows}, across); }
  [[nodiscard]] Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
  [[nodiscard]] Tile tile() const { return {data, row_stride, column_stride}; }

  friend bool operator==(const Matrix&, const Matrix&) = default;
};

constexpr Index round_up(Index size, Index unit) { return (size + unit - 1) / unit * unit; }

/// A stride with which rows of this length do not all fall into one set of the cache.
constexpr Index spread_stride(Index columns) { return round_up(columns, 16) | 16; }

/// Cuts [0, size) into pieces of one length, bar a shorter last one.
struct Pieces {
  Index size = 0;
  Index length = 1;

  /// As few pieces as are no longer than `limit` rounded up to `unit`, as even as multiples of `unit` can be.
  static constexpr Pieces at_most(Index size, Index limit, Index unit = 1) {
    if (size <= limit) return {size, round_up(std::max<Index>(size, 1), unit)};
    return {size, round_up(detail::ceil_divide(size, detail::ceil_divide(size, limit)), unit)};
  }
  [[nodiscard]] constexpr Index count() const {
    return size <= length ? Index{size > 0} : (size + length - 1) / length;
  }
  constexpr Interval operator[](Index i) const { return {i * length, std::min(size, (i + 1) * length)}; }
};

}  // namespace dtensor::cpu::dense
