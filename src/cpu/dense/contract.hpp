// The dimensions of a Contract's results.
#pragma once
#include "cpu/dense/operand.hpp"

namespace dtensor::cpu::dense {

/// The views of a task that have the shape of the product: the outputs, then the further inputs of the epilogue.
inline std::vector<backend::View> results_of(const backend::Task& task) {
  std::vector<backend::View> results = task.outputs;
  results.insert(results.end(), task.inputs.begin() + 2, task.inputs.end());
  return results;
}

inline Dimensions rows_of(const backend::Contract& kernel) { return {kernel.batch, kernel.batch + kernel.rows}; }
inline Dimensions columns_of(const backend::Contract& kernel) {
  return {kernel.batch + kernel.rows, kernel.batch + kernel.rows + kernel.columns};
}

inline bool folds(const backend::View& view, Dimensions run) {
  return folded_stride(view.shape, view.strides, run).has_value();
}

/// The product with some of its leading rows and columns as a batch, or null if that would spare no copy.
OperationPtr prepare_peeled(const backend::Contract& kernel, const backend::Task& task, const Loops& loops);

}  // namespace dtensor::cpu::dense
