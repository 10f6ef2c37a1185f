// The f64 matrix product, which Eigen computes on one thread.
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 says so of its own AVX-512 intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <Eigen/Core>

#include "cpu/kernels/dense/leaves.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

template <int Order>
using Mapped =
    Eigen::Map<Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Order>, Eigen::Unaligned, Eigen::OuterStride<>>;

template <int Order>
Mapped<Order> mapped(const Matrix& m) {
  return {reinterpret_cast<double*>(m.data), m.rows, m.columns,
          Eigen::OuterStride<>(Order == Eigen::RowMajor ? m.row_stride : m.column_stride)};
}

template <class Visit>
void visit_mapped(const Matrix& m, const Visit& visit) {
  if (m.column_stride == 1) return visit(mapped<Eigen::RowMajor>(m));
  visit(mapped<Eigen::ColMajor>(m));
}

}  // namespace

void multiply_f64(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  Mapped<Eigen::RowMajor> result = mapped<Eigen::RowMajor>(c);
  if (!add) result.setZero();
  visit_mapped(
      a, [&](const auto& left) { visit_mapped(b, [&](const auto& right) { result.noalias() += left * right; }); });
}

}  // namespace dtensor::cpu::DTENSOR_ISA
