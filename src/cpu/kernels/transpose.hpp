// Transposes a square of elements in registers.
#pragma once
#include "cpu/kernels/simd.hpp"

namespace dtensor::cpu::DTENSOR_ISA {

/// The side of the largest square of `T` that is quick to transpose. Only AVX-512 zips whole vectors in one step.
template <class T>
inline constexpr int widest_square = (vector_bytes == 64 && sizeof(T) >= 4 ? 64 : 16) / static_cast<int>(sizeof(T));

template <int first, class V, int... i>
DTENSOR_SIMD V zip(V a, V b, std::integer_sequence<int, i...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (first + i / 2 + i % 2 * lanes_of<V>)...);
}

/// Stores as rows the columns of the vectors `read_row(i)`, by zipping the upper and lower halves until each lane is
/// home.
template <int side, class T, class ReadRow>
DTENSOR_SIMD void transpose_square(const ReadRow& read_row, T* to, std::int64_t to_stride) {
  constexpr auto numbers = std::make_integer_sequence<int, side>{};
  Vector<T, side> rows[2][side];
  int now = 0;
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) rows[0][i] = read_row(i);
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(side); ++round, now ^= 1) {
#pragma GCC unroll 8
    for (int i = 0; i < side / 2; ++i) {
      rows[now ^ 1][2 * i] = zip<0>(rows[now][i], rows[now][i + side / 2], numbers);
      rows[now ^ 1][2 * i + 1] = zip<side / 2>(rows[now][i], rows[now][i + side / 2], numbers);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) store(to + i * to_stride, rows[now][i]);
}

}  // namespace dtensor::cpu::DTENSOR_ISA
