// The rarer elementary functions, made from those of vector_math.hpp and held to the same promises.
#pragma once
#include "cpu/kernels/vector_math.hpp"

namespace dtensor::cpu::DTENSOR_ISA {

inline constexpr double ln2 = 0.6931471805599453;

/// Within 2 ulp, and exact for whole numbers.
template <class V>
DTENSOR_SIMD V exp2(V x) {
  using F = FloatTraits<V>;
  // Some processors are slow to underflow.
  const auto vanishes = x < -(F::bias + F::fraction_bits + 1);
  x = vanishes ? V{} : smaller_or(splat<V>(F::bias + 2), x);
  const V rest = x - ((x + F::rounder) - F::rounder);
  return vanishes ? V{} : scaled(tiny_expm1(rest * splat<V>(ln2)) + 1, small_integers(x));
}

/// Within 3 ulp, and exact for powers of two.
template <class V>
DTENSOR_SIMD V log2(V x) {
  V exponent;
  const V small = split_log(x, exponent);
  return as_logarithm(x, multiply_add(small, splat<V>(1.4426950408889634), exponent));
}

/// Within 3 ulp, and exact for powers of ten.
template <class V>
DTENSOR_SIMD V log10(V x) {
  // Small multiples of this part of log10(2) are exact.
  constexpr double high = 0x1.344p-2;
  V exponent;
  const V small = split_log(x, exponent);
  const V rest = multiply_add(small, splat<V>(0.4342944819032518), exponent * splat<V>(4.605038981195214e-06));
  return as_logarithm(x, multiply_add(exponent, splat<V>(high), rest));
}

/// Within 4 ulp of the largest of its operands and 1.
template <class V>
DTENSOR_SIMD V logaddexp(V x, V y) {
  return x == y ? x + splat<V>(ln2) : larger_or(x, y) + log1p(exp(-abs(x - y)));
}

/// Within 4 ulp.
template <class V>
DTENSOR_SIMD V cosh(V x) {
  const V half = exp<-1>(abs(x));
  return half + 0.25F / half;
}

/// Within 4 ulp.
template <class V>
DTENSOR_SIMD V sinh(V x) {
  constexpr double series[] = {1. / 6,
                               1. / 120,
                               1. / 5040,
                               1. / 362880,
                               1. / 39916800,
                               1. / 6227020800,
                               1. / 1307674368000,
                               1. / 355687428096000,
                               1. / 121645100408832000.};
  const V size = abs(x);
  const V half = exp<-1>(size);
  const V near_zero = multiply_add(polynomial<(FloatTraits<V>::single ? 5 : 9)>(x * x, series), x * x * size, size);
  return with_sign_of(size < 1 ? near_zero : half - 0.25F / half, x);
}

/// log1p(`growth`), which for a large `x` is log(2 x) but may have overflowed.
template <class V>
DTENSOR_SIMD V log_of_area(V x, V growth) {
  const auto is_large = x > 0x1p28F;
  return log1p(is_large ? x - 1 : growth) + (is_large ? splat<V>(ln2) : V{});
}

// These three are within 4 ulp.

template <class V>
DTENSOR_SIMD V asinh(V x) {
  const V size = abs(x);
  return with_sign_of(log_of_area(size, size + x * x / (sqrt(x * x + 1) + 1)), x);
}

template <class V>
DTENSOR_SIMD V acosh(V x) {
  const V above = x - 1;
  return x < 1 ? splat<V>(__builtin_nan("")) : log_of_area(x, above + sqrt(above * (x + 1)));
}

template <class V>
DTENSOR_SIMD V atanh(V x) {
  const V size = abs(x);
  return with_sign_of(log1p(size * 2 / (1 - size)) * 0.5F, x);
}

/// Within 4 ulp.
template <class V>
DTENSOR_SIMD V atan2(V y, V x) {
  constexpr bool single = FloatTraits<V>::single;
  constexpr double short_fit[] = {-0.333333317, 0.199997393,  -0.142785687, 0.110337641,   -0.0865688043,
                                  0.0625016944, -0.035871539, 0.0135077714, -0.00238699731};
  constexpr double long_fit[] = {-0.3333333333333333,    0.19999999999999554,   -0.14285714285648404,
                                 0.11111111107234799,    -0.09090908969557403,  0.07692305354678655,
                                 -0.06666636435777692,   0.05882074956371294,   -0.05261265735709454,
                                 0.04752086773576656,    -0.04308119655330471,  0.03872640214042632,
                                 -0.033750132001619734,  0.027567942297344678,  -0.020238706986393514,
                                 0.012756172907694298,   -0.006575683344151699, 0.002622977891906089,
                                 -0.0007518472526973822, 0.0001368724853148122, -1.1832505417555692e-05};
  constexpr double pi = 3.141592653589793;
  const auto steep = abs(y) > abs(x);
  V ratio = (steep ? abs(x) : abs(y)) / (steep ? abs(y) : abs(x));
  ratio = abs(x) == abs(y) ? (x == 0 ? V{} : splat<V>(1)) : ratio;
  const V fit = polynomial<(single ? 9 : 21)>(ratio * ratio, single ? short_fit : long_fit);
  V angle = ratio == 1 ? splat<V>(pi / 4) : multiply_add(fit, ratio * ratio * ratio, ratio);
  angle = steep ? splat<V>(pi / 2) - angle : angle;
  return with_sign_of(bits_as<BitsOf<V>>(x) < 0 ? splat<V>(pi) - angle : angle, y);
}

// These two are within 4 ulp.

template <class V>
DTENSOR_SIMD V asin(V x) {
  return atan2(x, sqrt((1 - x) * (1 + x)));
}

template <class V>
DTENSOR_SIMD V acos(V x) {
  return atan2(sqrt((1 - x) * (1 + x)), x);
}

/// Within 8 ulp.
template <class V>
DTENSOR_SIMD V erfc(V x) {
  using Bits = UnsignedOf<V>;
  constexpr int dropped = FloatTraits<V>::fraction_bits / 2 + 1;
  const V size = smaller_or(splat<V>(30), abs(x));
  // What the square loses to rounding would be magnified by the exponential.
  const auto head = bits_as<V>(bits_as<Bits>(size) >> dropped << dropped);
  const V lost = (head * head - size * size) + (size - head) * (size + head);
  const V factor = scaled_erfc(size);
  const V tail = multiply_add(-factor, lost, factor) * exp(-size * size);
  return x < 0 ? 2 - tail : tail;
}

}  // namespace dtensor::cpu::DTENSOR_ISA
