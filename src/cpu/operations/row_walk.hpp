// Turns a function on dense rows into an operation on views of any strides and dtypes.
#pragma once
#include <functional>

#include "cpu/operation.hpp"

namespace dtensor::cpu {

struct RowWork {
  /// The leading dimensions, which all views share. The rest of each view is its row.
  int outer_rank = 0;
  /// The dtype in which `body` sees each input, and then each output.
  std::vector<DType> dtypes{};
  /// Roughly the nanoseconds for each element of the first input.
  double cost = 0;
  /// Takes a row of each of those.
  std::function<void(std::byte* const* rows)> body{};
};

OperationPtr walk_rows(const backend::Task& task, RowWork work, const Loops& loops);

}  // namespace dtensor::cpu
