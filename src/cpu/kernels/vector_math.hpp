// Elementary functions on whole vectors of float or double. Infinities, NaN, signed zeros and subnormals come out as
// from the C library, and no lane depends on another. The errors stated are in units in the last place (ulp).
#pragma once
#include "cpu/kernels/simd.hpp"

namespace dtensor::cpu::DTENSOR_ISA {

template <class V>
struct FloatTraits {
  using T = LaneOf<V>;
  static constexpr bool single = sizeof(T) == 4;
  static constexpr int fraction_bits = single ? 23 : 52;
  static constexpr int bias = single ? 127 : 1023;
  static constexpr T infinity = static_cast<T>(__builtin_inf());
  static constexpr T smallest_normal = static_cast<T>(single ? 0x1p-126 : 0x1p-1022);
  /// From here on, every float is a whole number.
  static constexpr T whole = static_cast<T>(single ? 0x1p23 : 0x1p52);
  /// Adding this rounds to a whole number, and leaves that in the low bits.
  static constexpr T rounder = whole + whole / 2;
  /// log(2), as a part whose small multiples are exact, and the rest.
  static constexpr T log2_high = static_cast<T>(single ? 0.693359375 : 0x1.62e42feep-1);
  static constexpr T log2_low = static_cast<T>(single ? -2.12194440054690583e-4 : 0x1.a39ef35793c76p-33);
};

template <class V>
DTENSOR_SIMD V abs(V x) {
  return bits_as<V>(bits_as<BitsOf<V>>(x) & ~bits_as<BitsOf<V>>(-V{}));
}

template <class V>
DTENSOR_SIMD V with_sign_of(V size, V sign) {
  return bits_as<V>(bits_as<BitsOf<V>>(abs(size)) | (bits_as<BitsOf<V>>(sign) & bits_as<BitsOf<V>>(-V{})));
}

/// Replaces the lanes in `hard` with what `exact` gives for them.
template <class V, class Mask, class Exact>
DTENSOR_SIMD V mend(V value, Mask hard, const Exact& exact) {
  if (!any_lane(hard)) return value;
  for (int i = 0; i < lanes_of<V>; ++i) {
    if (hard[i] != 0) value[i] = exact(i);
  }
  return value;
}

/// Keeps NaN.
template <class V>
DTENSOR_SIMD V clamp(V x, double low, double high) {
  return smaller_or(splat<V>(high), larger_or(splat<V>(low), x));
}

/// Ties to even.
template <class V>
DTENSOR_SIMD V round(V x) {
  constexpr auto whole = FloatTraits<V>::whole;
  return abs(x) < whole ? with_sign_of((abs(x) + whole) - whole, x) : x;
}

template <class V>
DTENSOR_SIMD V floor(V x) {
  const V nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}

template <class V>
DTENSOR_SIMD V sqrt(V x) {
  constexpr bool single = FloatTraits<V>::single;
#if defined(__AVX512F__)
  if constexpr (single) return _mm512_maskz_sqrt_ps(0xffff, x);
  if constexpr (!single) return _mm512_maskz_sqrt_pd(0xff, x);
#elif defined(__AVX2__)
  if constexpr (single) return _mm256_sqrt_ps(x);
  if constexpr (!single) return _mm256_sqrt_pd(x);
#else
#pragma GCC unroll 4
  for (int i = 0; i < lanes_of<V>; ++i) {
    if constexpr (single) x[i] = __builtin_sqrtf(x[i]);
    if constexpr (!single) x[i] = __builtin_sqrt(x[i]);
  }
  return x;
#endif
}

// Without AVX-512, no instruction converts between doubles and i64. For whole numbers below 2^51, an addition does.

template <class Integers>
DTENSOR_SIMD Integers is_small(Integers x) {
  return (x < std::int64_t{1} << 51) & (x > -(std::int64_t{1} << 51));
}
template <class Integers, class V = Vector<double>>
DTENSOR_SIMD V small_doubles(Integers x) {
  constexpr double rounder = FloatTraits<V>::rounder;
  return bits_as<V>(bits_as<UnsignedOf<V>>(x) + bits_as<std::uint64_t>(rounder)) - rounder;
}
template <class V>
DTENSOR_SIMD BitsOf<V> small_integers(V x) {
  constexpr auto rounder = FloatTraits<V>::rounder;
  return bits_as<BitsOf<V>>(bits_as<UnsignedOf<V>>(x + rounder) - bits_as<UnsignedOf<V>>(splat<V>(rounder)));
}

/// The first `terms` terms of a power series in `x`. The even and the odd ones make two chains, for half the latency.
template <int terms, class V>
DTENSOR_SIMD V polynomial(V x, const double* coefficients) {
  const V square = x * x;
  V sums[2];
#pragma GCC unroll 24
  for (int i = terms - 1; i >= 1; --i) {
    const V coefficient = splat<V>(coefficients[i]);
    sums[i % 2] = i >= terms - 2 ? coefficient : multiply_add(sums[i % 2], square, coefficient);
  }
  return multiply_add(multiply_add(sums[0], x, sums[1]), x, splat<V>(coefficients[0]));
}

/// 2 to the power of `n`, which must give a normal number.
template <class V>
DTENSOR_SIMD V power_of_two(BitsOf<V> n) {
  return bits_as<V>((bits_as<UnsignedOf<V>>(n) + FloatTraits<V>::bias) << FloatTraits<V>::fraction_bits);
}

/// `x` times 2 to the power of `n`, which may give a subnormal or infinity.
template <class V>
DTENSOR_SIMD V scaled(V x, BitsOf<V> n) {
#if defined(__AVX512F__)
  if constexpr (FloatTraits<V>::single) return _mm512_maskz_scalef_ps(0xffff, x, lanes_as<float>(n));
  if constexpr (!FloatTraits<V>::single) return _mm512_maskz_scalef_pd(0xff, x, lanes_as<double>(n));
#else
  const BitsOf<V> half = n >> 1;
  return x * power_of_two<V>(half) * power_of_two<V>(n - half);
#endif
}

template <class V>
inline constexpr int exp_terms = FloatTraits<V>::single ? 6 : 12;

/// expm1 for |x| <= log(2) / 2.
template <int terms = 0, class V>
DTENSOR_SIMD V tiny_expm1(V x) {
  constexpr double series[] = {1. / 2,     1. / 6,      1. / 24,      1. / 120,      1. / 720,       1. / 5040,
                               1. / 40320, 1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
  return multiply_add(polynomial<(terms > 0 ? terms : exp_terms<V>)>(x, series), x * x, x);
}

/// Writes exp(x) as 2^n (1 + result).
template <int terms = 0, class V>
DTENSOR_SIMD V split_exp(V x, BitsOf<V>& n) {
  using F = FloatTraits<V>;
  const V shifted = multiply_add(x, splat<V>(1.4426950408889634), splat<V>(F::rounder));
  const V whole = shifted - F::rounder;
  n = bits_as<BitsOf<V>>(bits_as<UnsignedOf<V>>(shifted) - bits_as<UnsignedOf<V>>(splat<V>(F::rounder)));
  return tiny_expm1<terms>(
      multiply_add(whole, splat<V>(-F::log2_low), multiply_add(whole, splat<V>(-F::log2_high), x)));
}

/// exp(x) times 2^`doublings`, within 2 ulp unless it is given fewer `terms`.
template <int doublings = 0, int terms = 0, class V>
DTENSOR_SIMD V exp(V x) {
  constexpr bool single = FloatTraits<V>::single;
  // Masked scores are common, and some processors are slow to underflow, so they skip it.
  const auto vanishes = x < splat<V>(single ? -104 : -746);
  const V highest = splat<V>(single ? 90 : 711);
  BitsOf<V> n;
  const V fraction = split_exp<terms>(vanishes ? V{} : smaller_or(highest, x), n) + 1;
  return vanishes ? V{} : scaled(fraction, n + doublings);
}

/// For floats, exp(x) in half the steps, for an x of at most 89. What would be subnormal may be zero, and an error of
/// 2 ulp grows by one for each 8 in the size of x.
template <class V>
DTENSOR_SIMD V quick_exp(V x) {
  using F = FloatTraits<V>;
  if constexpr (!F::single) return exp(x);
  constexpr double fit[] = {1, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273};
  const V binary = splat<V>(1.4426950408889634);
  // The powers of two that go with -88 and 89 have the bits of zero and of infinity.
  x = larger_or(splat<V>(-88), x);
  const V shifted = multiply_add(x, binary, splat<V>(F::rounder + F::bias));
  const V rest = multiply_add(x, binary, (F::rounder + F::bias) - shifted);
  V power = splat<V>(fit[5]);
#pragma GCC unroll 5
  for (int i = 4; i >= 0; --i) power = multiply_add(power, rest, splat<V>(fit[i]));
  return power * bits_as<V>(bits_as<UnsignedOf<V>>(shifted) << F::fraction_bits);
}

/// expm1 for |x| <= 40.
template <class V>
DTENSOR_SIMD V small_expm1(V x) {
  BitsOf<V> n;
  const V fraction = split_exp(x, n);
  const V scale = power_of_two<V>(n);
  return multiply_add(fraction, scale, scale - 1);
}

/// Within 3 ulp.
template <class V>
DTENSOR_SIMD V expm1(V x) {
  return x > 40 ? exp(x) : with_sign_of(small_expm1(clamp(x, -40, 40)), x);
}

/// Within 4 ulp.
template <class V>
DTENSOR_SIMD V tanh(V x) {
  const V grown = small_expm1(clamp(abs(x) * 2, 0, 40));
  return with_sign_of(grown / (grown + 2), x);
}

/// Within 4 ulp.
template <class V>
DTENSOR_SIMD V sigmoid(V x) {
  const V small = exp(-abs(x));
  return (x < 0 ? small : splat<V>(1)) / (small + 1);
}

/// Writes the logarithm of a positive, finite x as `exponent` log(2) + result.
template <int terms = 0, class V>
DTENSOR_SIMD V split_log(V x, V& exponent) {
  using F = FloatTraits<V>;
  using Bits = UnsignedOf<V>;
  constexpr double series[] = {2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21};
  // x = 2^exponent (1 + f), with 1 + f between the roots of a half and of two.
  const auto subnormal = x < F::smallest_normal;
  const Bits bits = bits_as<Bits>(subnormal ? x * F::whole : x);
  const Bits one = bits_as<Bits>(splat<V>(1));
  const Bits biased = (bits + one - bits_as<Bits>(splat<V>(0.7071067811865476))) >> F::fraction_bits;
  const V f = bits_as<V>(bits + one - (biased << F::fraction_bits)) - 1;
  exponent = bits_as<V>(biased + bits_as<Bits>(splat<V>(F::whole))) - (F::whole + F::bias);
  exponent = subnormal ? exponent - F::fraction_bits : exponent;
  // log(1 + f) = 2 atanh(s).
  const V s = f / (f + 2);
  const V tail = polynomial<(terms > 0 ? terms : (F::single ? 4 : 10))>(s * s, series) * (s * s);
  return multiply_add(s, tail - f, f);
}

/// `value`, unless x is one of the special cases that all logarithms share.
template <class V>
DTENSOR_SIMD V as_logarithm(V x, V value) {
  constexpr auto infinity = FloatTraits<V>::infinity;
  return x <= 0 ? (x == 0 ? splat<V>(-infinity) : splat<V>(__builtin_nan(""))) : (x < infinity ? value : x);
}

/// Within 2 ulp, unless it is given fewer `terms`.
template <int terms = 0, class V>
DTENSOR_SIMD V log(V x) {
  using F = FloatTraits<V>;
  V exponent;
  const V small = split_log<terms>(x, exponent);
  return as_logarithm(
      x, multiply_add(exponent, splat<V>(F::log2_high), multiply_add(exponent, splat<V>(F::log2_low), small)));
}

/// Within 3 ulp.
template <class V>
DTENSOR_SIMD V log1p(V x) {
  const V sum = x + 1;
  const V lost = (x - (sum - 1)) / sum;
  return sum == 1 ? x : log(sum) + (lost == lost ? lost : V{});
}

/// sin(x + quarters π/2) for doubles below a million in size, within 3 ulp when `terms` is 8.
template <int terms, class V>
DTENSOR_SIMD V turned_sine(V x, unsigned quarters) {
  constexpr double sine[] = {-1. / 6,        1. / 120,        -1. / 5040,          1. / 362880,
                             -1. / 39916800, 1. / 6227020800, -1. / 1307674368000, 1. / 355687428096000};
  constexpr double cosine[] = {-1. / 2,       1. / 24,        -1. / 720,         1. / 40320,
                               -1. / 3628800, 1. / 479001600, -1. / 87178291200, 1. / 20922789888000};
  const V shifted = multiply_add(x, splat<V>(0.6366197723675814), splat<V>(FloatTraits<V>::rounder));
  const V whole = shifted - FloatTraits<V>::rounder;
  const V rest = x - whole * 0x1.921fb544p0 - whole * 0x1.0b4611a6p-34 - whole * 0x1.3198a2e037073p-69;
  const V square = rest * rest;
  const auto quadrant = bits_as<UnsignedOf<V>>(shifted) + quarters;
  const V odd = rest * multiply_add(polynomial<terms>(square, sine), square, splat<V>(1));
  const V even = multiply_add(polynomial<terms>(square, cosine), square, splat<V>(1));
  const V value = (quadrant & 1U) != 0 ? even : odd;
  return (quadrant & 2U) != 0 ? -value : value;
}

/// erfc(x) exp(x²) for x >= 0, as a Chebyshev fit in 1 / (1 + x/2).
template <class V>
DTENSOR_SIMD V scaled_erfc(V x) {
  constexpr bool single = FloatTraits<V>::single;
  constexpr double short_fit[] = {0.510791349,  0.687160965,  0.558945078, 0.145740331,   -0.172097945,
                                  -0.102862961, 0.0982706735, 0.045199862, -0.0711085737, 0.0174617484};
  constexpr double long_fit[] = {
      0.5107913526210115,   0.6871606844138141,   0.5589441851121232,   0.14576892602597516,  -0.17208529511810824,
      -0.10366696087912518, 0.0988995859954744,   0.053586935388417134, -0.08487340806311482, -0.008798653939358685,
      0.07396883571086113,  -0.03497762450591339, -0.04442709089112368, 0.0661557787521817,   -0.0093464770272098,
      -0.06081090995424381, 0.0670161483120225,   0.00630640406643563,  -0.08494013088848819, 0.06196410858991278,
      0.04304992803263148,  -0.0714753109299872,  0.003223743915394821, 0.02060567328180641};
  const V t = 2 / (x + 2);
  return polynomial<(single ? 10 : 24)>(t - 0.5F, single ? short_fit : long_fit) * t;
}

/// For x >= 0, with an error that is small beside 1.
template <class V>
DTENSOR_SIMD V positive_erfc(V x) {
  return scaled_erfc(x) * quick_exp(-x * x);
}

/// Within 3 ulp.
template <class V>
DTENSOR_SIMD V erf(V x) {
  constexpr bool single = FloatTraits<V>::single;
  constexpr double short_fit[] = {1.12837917,    -0.376126267,    0.112835947,   -0.026854212,
                                  0.00518908742, -0.000801686428, 7.87587505e-05};
  constexpr double long_fit[] = {1.1283791670955126,      -0.37612638903183543,   0.11283791670945006,
                                 -0.02686617064323777,    0.0052239776071164225,  -0.0008548325975389692,
                                 0.00012055294904839707,  -1.492473690741966e-05, 1.6447424703317362e-06,
                                 -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10};
  const V near_zero = polynomial<(single ? 7 : 12)>(x * x, single ? short_fit : long_fit) * x;
  return abs(x) < 1 ? near_zero : with_sign_of(1 - positive_erfc(abs(x)), x);
}

// The two forms of gelu are within 4 ulp of the size of x.

template <class V>
DTENSOR_SIMD V gelu(V x) {
  const V tail = positive_erfc(abs(x) * splat<V>(0.7071067811865476)) * 0.5F;
  return x * (x < 0 ? tail : 1 - tail);
}

/// 2 / (1 + tanh(√(2/π) (x + 0.044715 x³))), which is 1 + exp(-2 times that argument).
template <class V>
DTENSOR_SIMD V gelu_tanh_divisor(V x) {
  constexpr double gain = -1.5957691216057308;
  const V exponent = x * multiply_add(x * x, splat<V>(gain * 0.044715), splat<V>(gain));
  return quick_exp(FloatTraits<V>::single ? clamp(exponent, -30, 89) : exponent) + 1;
}

template <class V>
DTENSOR_SIMD V gelu_tanh(V x) {
  return x / gelu_tanh_divisor(x);
}

template <class V>
DTENSOR_SIMD V gelu_tanh_slope(V x) {
  x = clamp(x, -40, 40);
  const V gate = 1 / gelu_tanh_divisor(x);
  const V inner = multiply_add(x * x, splat<V>(1.5957691216057308 * 3 * 0.044715), splat<V>(1.5957691216057308));
  return multiply_add(x * inner, gate * (1 - gate), gate);
}

}  // namespace dtensor::cpu::DTENSOR_ISA
