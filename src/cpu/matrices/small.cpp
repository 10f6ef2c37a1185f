#include "cpu/matrices/small.hpp"

#include <Eigen/Eigenvalues>
#include <Eigen/SVD>
#include <span>
#include <utility>

namespace dtensor::cpu::matrices {
namespace {

template <class T>
using Owned = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic>;
template <class T>
using Mapped = Eigen::Map<Owned<T>, Eigen::Unaligned, Eigen::OuterStride<>>;

template <class T>
Mapped<T> mapped(const Matrix& m) {
  return {reinterpret_cast<T*>(m.data), m.rows, m.columns, Eigen::OuterStride<>(m.column_stride)};
}

/// Rows `first` to the last of a column.
template <class T>
auto lower_part(Mapped<T>& a, Index first, Index column) {
  return Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, 1>>(a.data() + column * a.outerStride() + first, a.rows() - first);
}

template <class Visit>
auto visit_mapped(const Matrix& m, const Visit& visit) {
  if (m.dtype == DType::f64) return visit(mapped<double>(m));
  return visit(mapped<std::complex<double>>(m));
}

/// What LAPACK compares pivots by.
double size_of_entry(double x) { return std::abs(x); }
double size_of_entry(std::complex<double> z) { return std::abs(z.real()) + std::abs(z.imag()); }

/// Multiplying is faster, but the reciprocal of a subnormal number overflows.
template <class Vector, class T>
void divide(Vector x, T divisor) {
  if (size_of_entry(divisor) >= std::numeric_limits<double>::min()) {
    x *= T(1) / divisor;
  } else {
    for (T& entry : x) entry /= divisor;
  }
}

/// The squares of very large or small numbers leave the range, and only then is the slower way needed.
template <class Vector>
double length_of(const Vector& x) {
  const double length = x.norm();
  if (length > 1e-140 && length < 1e140) return length;
  double total = 0;
  for (const auto entry : x) total = std::hypot(total, std::abs(entry));
  return total;
}

}  // namespace

// Eigen's own LLT and LU do not say where they fail, or take only square matrices.

void small_cholesky(const Matrix& matrix) {
  visit_mapped(matrix, [](auto a) {
    for (Index j = 0; j < a.cols(); ++j) {
      for (Index i = 0; i < j; ++i) a(i, j) = (a(i, j) - a.col(i).head(i).dot(a.col(j).head(i))) / std::real(a(i, i));
      a(j, j) = std::sqrt(std::real(a(j, j)) - a.col(j).head(j).squaredNorm());
    }
  });
}

void small_solve(const Factor& a, const Matrix& b, bool lower, bool unit_diagonal) {
  visit_mapped(b, [&]<class T>(Mapped<T> x) {
    T entries[small_triangle * small_triangle];
    Mapped<T> triangle(entries, b.rows, b.rows, Eigen::OuterStride<>(b.rows));
    for (Index j = 0; j < b.rows; ++j) {
      for (Index i = lower ? j : 0; i < (lower ? b.rows : j + 1); ++i) {
        const T entry = *reinterpret_cast<const T*>(a.matrix.at(i, j));
        triangle(i, j) = unit_diagonal && i == j ? T(1) : a.is_conjugated ? Eigen::numext::conj(entry) : entry;
      }
    }
    if (lower) return triangle.template triangularView<Eigen::Lower>().solveInPlace(x);
    triangle.template triangularView<Eigen::Upper>().solveInPlace(x);
  });
}

void small_lu(const Matrix& matrix, Index* pivots) {
  visit_mapped(matrix, [&]<class T>(Mapped<T> a) {
    for (Index j = 0; j < a.cols(); ++j) {
      const T* const column = &a(0, j);
      // NaN wins, or a column of zeros and NaN would pass for singular.
      const auto rank_of = [](T x) { return std::min(std::numeric_limits<double>::infinity(), size_of_entry(x)); };
      pivots[j] = std::ranges::max_element(column + j, column + a.rows(), {}, rank_of) - column;
      swap_rows(matrix, pivots, {j, j + 1});
      if (a(j, j) != T(0)) divide(lower_part(a, j + 1, j), a(j, j));
      for (Index k = j + 1; k < a.cols(); ++k) lower_part(a, j + 1, k) -= T(a(j, k)) * lower_part(a, j + 1, j);
    }
  });
}

void small_householder(const Matrix& matrix, const Matrix& t_matrix, const Matrix& r_matrix) {
  visit_mapped(matrix, [&]<class T>(Mapped<T> a) {
    Mapped<T> t = mapped<T>(t_matrix);
    Mapped<T> r = mapped<T>(r_matrix);
    for (Index j = 0; j < a.cols(); ++j) {
      auto v = lower_part(a, j, j);
      const T alpha = v[0];
      const double beta = -std::copysign(length_of(v), std::real(alpha));
      const T tau = beta == 0 ? T(0) : (beta - alpha) / beta;
      if (beta != 0) divide(v, alpha - beta);
      v[0] = 1;
      for (Index k = j + 1; k < a.cols(); ++k)
        lower_part(a, j, k) -= T(Eigen::numext::conj(tau) * v.dot(lower_part(a, j, k))) * v;
      for (Index i = 0; i < j; ++i) {
        r(i, j) = std::exchange(a(i, j), T(0));
        const T weight = -tau * lower_part(a, j, i).dot(v);
        t(i, j) = 0;
        for (Index row = 0; row <= i; ++row) t(row, j) += t(row, i) * weight;
      }
      r(j, j) = beta;
      t(j, j) = tau;
    }
  });
}

void small_eigh(const Matrix& matrix, double* values) {
  visit_mapped(matrix, [&]<class T>(Mapped<T> a) {
    const Eigen::SelfAdjointEigenSolver<Owned<T>> solver([&] {
      Owned<T> lower = a.template triangularView<Eigen::Lower>();
      for (Index j = 0; j < a.cols(); ++j) lower(j, j) = std::real(lower(j, j));
      return lower;
    }());
    a = solver.eigenvectors();
    std::ranges::copy(solver.eigenvalues(), values);
    if (solver.info() == Eigen::Success && solver.eigenvalues().allFinite()) return;
    a.fill(std::numeric_limits<double>::quiet_NaN());
    std::fill_n(values, a.cols(), std::numeric_limits<double>::quiet_NaN());
  });
}

void small_svd(const Matrix& matrix, double* values, const Matrix& v) {
  visit_mapped(matrix, [&]<class T>(Mapped<T> a) {
    if (!a.allFinite()) {
      for (Mapped<T> result : {a, mapped<T>(v)}) result.fill(std::numeric_limits<double>::quiet_NaN());
      std::fill_n(values, a.cols(), std::numeric_limits<double>::quiet_NaN());
      return;
    }
#if EIGEN_VERSION_AT_LEAST(3, 4, 90)
    const Eigen::JacobiSVD<Owned<T>, int{Eigen::NoQRPreconditioner} | Eigen::ComputeFullU | Eigen::ComputeFullV> svd(a);
#else
    const Eigen::JacobiSVD<Owned<T>, Eigen::NoQRPreconditioner> svd(a, Eigen::ComputeFullU | Eigen::ComputeFullV);
#endif
    a = svd.matrixU();
    mapped<T>(v) = svd.matrixV();
    std::ranges::copy(svd.singularValues(), values);
  });
}

void swap_rows(const Matrix& matrix, const Index* pivots, Interval rows) {
  visit_mapped(matrix, [&](auto a) {
    for (Index k = 0; k < a.cols(); ++k) {
      for (Index j = rows.start; j < rows.stop; ++j) std::swap(a(j, k), a(pivots[j], k));
    }
  });
}

int normalize(const Matrix& matrix) {
  const std::span parts(reinterpret_cast<double*>(matrix.data),
                        matrix.rows * matrix.columns * size_of(matrix.dtype) / 8);
  double largest = 0;
  for (const double part : parts) largest = std::max(largest, std::abs(part));
  const int exponent = largest > 0 && std::isfinite(largest) ? std::ilogb(largest) : 0;
  for (double& part : parts) part = std::ldexp(part, -exponent);
  return exponent;
}

}  // namespace dtensor::cpu::matrices
