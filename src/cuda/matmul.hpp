// One matrix product in cuBLASLt, in its own terms: matrices are column-major.
#pragma once
#include <span>

#include "cuda/gpu.hpp"

namespace dtensor::cuda {

/// d = gelu(a b + c + bias), or some of that.
struct MatmulSpec {
  struct Matrix {
    DType dtype;
    /// These are of the matrix as it is stored, before it is transposed.
    std::int64_t rows;
    std::int64_t columns;
    std::int64_t column_stride;
    std::int64_t batch_stride;
    bool transposed;
    /// A power of two, up to 256, that divides the address of every column.
    std::uint32_t alignment;
  };

  std::int64_t batch;
  Matrix a;
  Matrix b;
  /// And c, which lies as it does.
  Matrix d;
  bool adds_c = false;
  /// If there is a bias, with a value for each row of d, its alignment.
  std::uint32_t bias_alignment = 0;
  bool gelu = false;
};

class Matmul {
 public:
  /// Null if cuBLASLt has no algorithm for it. Throws Error if cuBLASLt is missing.
  static std::shared_ptr<const Matmul> plan(const Gpu& gpu, const MatmulSpec& spec, bool tf32);
  virtual ~Matmul() = default;

  [[nodiscard]] virtual std::int64_t workspace_bytes() const = 0;
  /// Takes the addresses of a, b, c, d, the bias and the workspace. The GPU must be current, and only one thread may
  /// call this at a time.
  virtual void launch(std::span<const std::int64_t> addresses, CUstream stream) const = 0;
};

}  // namespace dtensor::cuda
