// Products of a few rows with a large matrix, which is read once, where it lies, as fast as memory delivers it.
#include "cpu/kernels/dense/leaves.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

template <class T>
constexpr int line_elements = cache_line / sizeof(T);

/// How far ahead to fetch runs of `length` that are `stride` apart. Without gaps, the processor does better alone.
DTENSOR_SIMD Index distance_ahead(Index length, Index stride) {
  return stride == length ? 0 : stride * (length < 256 ? 4 : 1);
}

/// For `b` with contiguous columns: dot products, of several distant columns at once so that several streams are open.
template <class T, int Rows, class Sum = SumOf<T>>
void multiply_by_columns(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  constexpr int streams = Rows <= 2 ? 4 : 2;
  const auto* const factors = reinterpret_cast<const Sum*>(a.data);
  const Index depth = a.columns;
  const Index a_stride = a.row_stride;
  const Index ahead = distance_ahead(depth, b.column_stride);
  const Index share = (c.columns + streams - 1) / streams;
  for (Index first = 0; first < share; ++first) {
    const T* columns[streams];
    Vector<Sum> sums[streams][Rows] = {};
#pragma GCC unroll 4
    for (int s = 0; s < streams; ++s) {
      columns[s] = reinterpret_cast<const T*>(b.data) + least(first + s * share, c.columns - 1) * b.column_stride;
    }
    Index k = 0;
    for (; k + line_elements<T> <= depth; k += line_elements<T>) {
      if (ahead != 0) {
#pragma GCC unroll 4
        for (int s = 0; s < streams; ++s) __builtin_prefetch(columns[s] + k + ahead, 0, 2);
      }
#pragma GCC unroll 8
      for (int at = 0; at < line_elements<T>; at += lanes<Sum>) {
#pragma GCC unroll 4
        for (int s = 0; s < streams; ++s) {
          const Vector<Sum> values = read(columns[s] + k + at);
#pragma GCC unroll 4
          for (int i = 0; i < Rows; ++i)
            sums[s][i] = multiply_add(values, read(factors + i * a_stride + k + at), sums[s][i]);
        }
      }
    }
    Sum totals[streams][Rows];
#pragma GCC unroll 4
    for (int s = 0; s < streams; ++s) {
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) totals[s][i] = sum_of_lanes(sums[s][i]);
    }
    for (int s = 0; s < streams && first + s * share < c.columns; ++s) {
      for (int i = 0; i < Rows; ++i) {
        Sum total = totals[s][i];
        for (Index at = k; at < depth; ++at) total += read_one(columns[s] + at) * factors[i * a_stride + at];
        Sum& result = reinterpret_cast<Sum*>(c.data)[i * c.row_stride + first + s * share];
        result = add ? result + total : total;
      }
    }
  }
}

/// For one row and one contiguous column. Several sums hide the latency of an addition.
template <class T, class Sum = SumOf<T>>
void multiply_vectors(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  constexpr int chains = 4;
  const auto* const left = reinterpret_cast<const Sum*>(a.data);
  const auto* const right = reinterpret_cast<const T*>(b.data);
  Vector<Sum> sums[chains] = {};
  Index k = 0;
  for (; k + chains * lanes<Sum> <= a.columns; k += chains * lanes<Sum>) {
#pragma GCC unroll 4
    for (int i = 0; i < chains; ++i)
      sums[i] = multiply_add(read(left + k + i * lanes<Sum>), read(right + k + i * lanes<Sum>), sums[i]);
  }
  Sum total = sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; k < a.columns; ++k) total += left[k] * read_one(right + k);
  Sum& result = *reinterpret_cast<Sum*>(c.data);
  result = add ? result + total : total;
}

/// Adds `Streams` rows of `b`, which are `apart` from row `first` on, to every row of `c`.
template <class T, int Rows, int Streams, class Sum = SumOf<T>>
void add_scaled_rows(const Matrix& a, const Matrix& b, const Matrix& c, Index first, Index apart) {
  const Index b_stride = b.row_stride * apart;
  const Index ahead = distance_ahead(c.columns, b.row_stride);
  const Index c_stride = c.row_stride;
  const Index columns = c.columns;
  const T* const rows = reinterpret_cast<const T*>(b.data) + first * b.row_stride;
  auto* const results = reinterpret_cast<Sum*>(c.data);
  Sum factors[Rows][Streams];
  for (int i = 0; i < Rows; ++i) {
    const Sum* const from = reinterpret_cast<const Sum*>(a.data) + i * a.row_stride + first;
#pragma GCC unroll 8
    for (int s = 0; s < Streams; ++s) factors[i][s] = from[s * apart];
  }
  Index j = 0;
  for (; j + lanes<Sum> <= columns; j += lanes<Sum>) {
    if (ahead != 0 && j % line_elements<T> == 0) {
#pragma GCC unroll 8
      for (int s = 0; s < Streams; ++s) __builtin_prefetch(rows + s * b_stride + j + ahead, 0, 2);
    }
    Vector<Sum> sums[Rows] = {};
#pragma GCC unroll 8
    for (int s = 0; s < Streams; ++s) {
      const Vector<Sum> values = read(rows + s * b_stride + j);
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) sums[i] = multiply_add(splat<Vector<Sum>>(factors[i][s]), values, sums[i]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) store(results + i * c_stride + j, read(results + i * c_stride + j) + sums[i]);
  }
  for (; j < columns; ++j) {
    for (int i = 0; i < Rows; ++i) {
      Sum sum = 0;
      for (int s = 0; s < Streams; ++s) sum += factors[i][s] * read_one(rows + s * b_stride + j);
      results[i * c_stride + j] += sum;
    }
  }
}

/// For `b` with contiguous rows: sums of scaled rows, likewise of several distant ones at once.
template <class T, int Rows, class Sum = SumOf<T>>
void multiply_by_rows(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  constexpr int streams = 4;
  for (int i = 0; i < Rows && !add; ++i) {
    __builtin_memset(reinterpret_cast<Sum*>(c.data) + i * c.row_stride, 0, c.columns * sizeof(Sum));
  }
  const Index share = a.columns / streams;
  for (Index k = 0; k < share; ++k) add_scaled_rows<T, Rows, streams>(a, b, c, k, share);
  for (Index k = share * streams; k < a.columns; ++k) add_scaled_rows<T, Rows, 1>(a, b, c, k, 1);
}

}  // namespace

void multiply_skinny(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  const bool by_columns = b.row_stride == 1 && (b.column_stride != 1 || b.rows >= b.columns);
  visit_float(b.dtype, [&]<class T>(T) {
    if (by_columns && a.rows == 1 && b.columns == 1) return multiply_vectors<T>(a, b, c, add);
    visit_count<dense::skinny_rows>(a.rows, [&]<int Rows>() {
      (by_columns ? multiply_by_columns<T, Rows> : multiply_by_rows<T, Rows>)(a, b, c, add);
    });
  });
}

}  // namespace dtensor::cpu::DTENSOR_ISA
