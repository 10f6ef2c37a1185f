// What the dense inner loops share: vectors of f32 or f64, read from any type that is computed in those.
#pragma once
#include "cpu/dense/routines.hpp"
#include "cpu/kernels/simd.hpp"

namespace dtensor::cpu::DTENSOR_ISA {

using dense::Matrix;

inline constexpr int float_lanes = lanes<float>;
/// Vectors across a panel. Six rows of them take 12 of 16 registers, or 24 of 32.
#ifdef __aarch64__
inline constexpr int panel_vectors = 4;
#else
inline constexpr int panel_vectors = vector_bytes == 64 ? 4 : 2;
#endif
template <class Sum>
inline constexpr int panel_width = panel_vectors * lanes<Sum>;
inline constexpr Index cache_line = 64;

DTENSOR_SIMD Index least(Index a, Index b) { return a < b ? a : b; }

/// Hides where a value came from. GCC otherwise keeps many values that it derives from it, and runs out of registers.
template <class T>
DTENSOR_SIMD void forget_origin(T& value) {
  asm("" : "+r"(value));
}

template <class T>
DTENSOR_SIMD Floats decode(Halves codes) {
  return std::is_same_v<T, bf16> ? from_bf16(codes) : from_f16(codes);
}

/// The type in which products of `T` are summed.
template <class T>
using SumOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
DTENSOR_SIMD Vector<SumOf<T>> read(const T* from, Index count = lanes<SumOf<T>>) {
  if constexpr (std::is_floating_point_v<T>) {
    return load<Vector<T>>(from, count);
  } else {
    return decode<T>(load<Halves>(from, count));
  }
}

template <class T>
DTENSOR_SIMD SumOf<T> read_one(const T* from) {
  if constexpr (std::is_floating_point_v<T>) {
    return *from;
  } else {
    return decode<T>(Halves{from->bits})[0];
  }
}

/// Calls `visit` with a zero of a float dtype.
template <class Visit>
void visit_float(DType dtype, const Visit& visit) {
  if (dtype == DType::f64) return visit(double{});
  if (dtype == DType::f32) return visit(float{});
  if (dtype == DType::bf16) return visit(bf16{});
  visit(f16{});
}

/// Calls `visit.operator()<count>()`, for a count from 1 to `Most`.
template <int Most, class Visit>
DTENSOR_SIMD void visit_count(Index count, const Visit& visit) {
  if constexpr (Most > 1) {
    if (count < Most) return visit_count<Most - 1>(count, visit);
  }
  visit.template operator()<Most>();
}

// `dense::Routines` describes these.
void widen_matrix(const Matrix& from, const Matrix& to);
void pack_panels(const Matrix& b, void* panels, Index panel_stride);
void multiply_panels(const Matrix& a, const dense::Panels& b, const Matrix& c, bool add);
void pack_shifted(const dense::Shifted& b, float* panels);
void pack_pairs(const Matrix& b, float* panels);
decltype(dense::Routines::multiply_pairs) pair_multiplier();
void rotate_rows(double* last, const dense::Rotation* rotations, Index count);
dense::WinogradSteps winograd_steps();
void multiply_shifted(const Matrix& a, const dense::Shifted& b, const Matrix& c, bool add);
void multiply_skinny(const Matrix& a, const Matrix& b, const Matrix& c, bool add);
void multiply_in_order(const Matrix& a, const Matrix& b, const Matrix& c, bool add);

}  // namespace dtensor::cpu::DTENSOR_ISA
