// Skinny products for a reproducible runtime, which read `b` row by row, where it lies.
#include "cpu/kernels/dense/leaves.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

/// The running sums of a strip of columns stay in the first-level cache.
constexpr Index ordered_strip_bytes = 4096;

/// Extends the chains of `Rows` rows by `Steps` rows of `b`.
template <class Sum, class T, int Rows, int Steps>
DTENSOR_SIMD void extend_chains(const Sum* a, Index a_stride, const T* b, Index b_stride, Index columns, Sum* sums) {
  constexpr Index strip = ordered_strip_bytes / sizeof(Sum);
  for_each_vector<lanes<Sum>>(columns, [&](Index j, Index count) DTENSOR_BODY {
    if (j * Index{sizeof(T)} % cache_line == 0) {
#pragma GCC unroll 4
      for (int k = 0; k < Steps; ++k) __builtin_prefetch(b + (Steps + k) * b_stride + j, 0, 2);
    }
    Vector<Sum> held[Rows];
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) held[i] = load<Vector<Sum>>(sums + i * strip + j);
#pragma GCC unroll 4
    for (int k = 0; k < Steps; ++k) {
      const Vector<Sum> terms = read(b + k * b_stride + j, count);
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) held[i] = multiply_add(splat<Vector<Sum>>(a[i * a_stride + k]), terms, held[i]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) store(sums + i * strip + j, held[i]);
  });
}

template <class Sum, class T, int Rows>
void multiply_chains(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  constexpr Index strip = ordered_strip_bytes / sizeof(Sum);
  constexpr int steps = 4;
  const Sum* const factors = reinterpret_cast<const Sum*>(a.data);
  alignas(cache_line) Sum sums[Rows * strip];
  for (Index first = 0; first < c.columns; first += strip) {
    const Index columns = least(strip, c.columns - first);
    const T* const terms = reinterpret_cast<const T*>(b.data) + first;
    for (int i = 0; i < Rows; ++i)
      __builtin_memset(sums + i * strip, 0, least(strip, columns + lanes<Sum>) * sizeof(Sum));
    Index k = 0;
    for (; k + steps <= a.columns; k += steps)
      extend_chains<Sum, T, Rows, steps>(factors + k, a.row_stride, terms + k * b.row_stride, b.row_stride, columns,
                                         sums);
    for (; k < a.columns; ++k)
      extend_chains<Sum, T, Rows, 1>(factors + k, a.row_stride, terms + k * b.row_stride, b.row_stride, columns, sums);
    for (int i = 0; i < Rows; ++i) {
      Sum* const to = reinterpret_cast<Sum*>(c.data) + i * c.row_stride + first;
      for_each_vector<lanes<Sum>>(columns, [&](Index j, Index count) DTENSOR_BODY {
        const auto sum = load<Vector<Sum>>(sums + i * strip + j);
        store(to + j, add ? sum + load<Vector<Sum>>(to + j, count) : sum, count);
      });
    }
  }
}

}  // namespace

void multiply_in_order(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  visit_float(b.dtype, [&]<class T>(T) {
    visit_count<dense::skinny_rows>(a.rows, [&]<int Rows>() { multiply_chains<SumOf<T>, T, Rows>(a, b, c, add); });
  });
}

}  // namespace dtensor::cpu::DTENSOR_ISA
