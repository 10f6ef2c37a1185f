// The one kernel that knows of sparse data. It is optional: all else on sparse tensors runs as the required kernels.
#pragma once
#include <cstdint>

namespace dtensor::backend {

/// A sparse matrix times a dense one. The inputs are ascending i64 keys [entries], their values [entries], and the
/// dense matrix [k, n]; the output is [m, n]. The last three are all f32 or all f64, and their last strides are 1.
///
/// An entry's key is row * width + column. The output starts as zeros, and each entry adds its value times dense row
/// `column` to output row `row`, or if `transposed`, times dense row `row` to output row `column`. These are global
/// indices, so both origins count, and they always fall inside.
struct SparseContract {
  std::int64_t width = 1;
  bool transposed = false;
};

}  // namespace dtensor::backend
