// Memory that will soon be needed, and that the processor does not foresee because its rows are short.
//
// A product fetches it into the second-level cache a little at a time, between its blocks. Asking for it all at once
// would stall as long as reading it does.
#pragma once
#include "cpu/dense/matrix.hpp"

namespace dtensor::cpu::dense {

struct Upcoming {
  struct Rows {
    const std::byte* data;
    Index count;
    /// Both in bytes.
    Index length;
    Index stride;
  };
  static constexpr int capacity = 8;

  /// Does nothing if the queue is full, or unless `matrix` has rows that are contiguous and differ.
  void add(const Matrix& matrix) {
    if (end == capacity || matrix.rows == 0 || matrix.column_stride != 1 || matrix.row_stride == 0) return;
    const Index size = size_of(matrix.dtype);
    queue[end++] = {matrix.data, matrix.rows, matrix.columns * size, matrix.row_stride * size};
  }
  void clear() { first = end = 0; }

  Rows queue[capacity]{};
  int first = 0;
  int end = 0;
};

}  // namespace dtensor::cpu::dense
