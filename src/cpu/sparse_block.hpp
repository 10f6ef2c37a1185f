// What the leaf loops of a sparse product work on.
#pragma once
#include "cpu/loops.hpp"

namespace dtensor::cpu {

/// A dense matrix with contiguous columns, whose first row has the number `origin`.
struct SparseOperand {
  void* data;
  Index origin;
  Index stride;
};

/// Entries of a sparse matrix, with keys as SparseContract has them. Each pairs a row of `by_row` with one of
/// `by_column`.
struct SparseBlock {
  const Index* keys;
  const void* values;
  Index count;
  Index width;
  SparseOperand by_row;
  SparseOperand by_column;
  Index columns;
  /// The rows of `by_row` in which the entries lie.
  Index first_row;
  Index last_row;
};

}  // namespace dtensor::cpu
