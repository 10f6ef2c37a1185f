// Factorizations of any size. Each halves its matrix until that is small, so nearly all the work is in products.
#pragma once
#include "cpu/dense/multiplier.hpp"
#include "cpu/matrices/small.hpp"
#include "cpu/operation.hpp"

namespace dtensor::cpu::matrices {

/// A matrix with contiguous columns in scratch memory, and so a local variable.
class Columns : public Matrix {
 public:
  Columns(DType type, Index row_count, Index column_count)
      : Matrix{nullptr, type, row_count, column_count, 1, row_count}, memory_(rows * columns * size_of(type)) {
    data = memory_.data();
  }

 private:
  Scratch memory_;
};

/// Sets a matrix with contiguous columns to zero.
inline void clear_columns(const Matrix& matrix) { dense::clear(matrix.transposed()); }

/// Its functions take what their small forms take. Their results do not depend on the number of threads.
class Factorizer {
 public:
  Factorizer(const dense::Multiplier& multiplier, const Context& context)
      : multiplier_(multiplier), context_(context) {}

  void cholesky(const Matrix& a) const;
  void solve(const Factor& a, const Matrix& b, const backend::TriangularSolve& triangle) const;
  void lu(const Matrix& a, Index* pivots) const;
  /// `t` and `r` start as zeros.
  void householder(const Matrix& a, const Matrix& t, const Matrix& r) const;
  void eigh(const Matrix& a, double* values) const;
  void svd(const Matrix& a, double* values, const Matrix& v) const;

  /// `to` has contiguous columns.
  void copy(const Factor& from, const Matrix& to) const;

 private:
  enum class Update : std::uint8_t { assign, subtract };

  /// c = a b, or c -= a b. The columns of `c` are contiguous, and if it is complex, those of `b`.
  void multiply(const Factor& a, const Matrix& b, const Matrix& c, Update update) const;
  void multiply_real(const Matrix& a, const Matrix& b, const Matrix& c, bool add) const;
  /// c -= aᴴ a, for the upper triangle of c and some of the rest.
  void subtract_square(const Matrix& a, const Matrix& c) const;
  /// Of a real symmetric `a`, with both triangles. Reflection j is 1 - `scales[j]` v vᵀ.
  void tridiagonalize(const Matrix& a, double* diagonal, const Matrix& below, const Matrix& scales) const;
  /// Sets `q` to the product of the reflections that `tridiagonalize` left in `a`, which it spoils.
  void multiply_reflections(const Matrix& a, const Matrix& scales, const Matrix& q) const;

  const dense::Multiplier& multiplier_;
  const Context& context_;
};

}  // namespace dtensor::cpu::matrices
