// Each ScalarOp on f64, f32, i64 or i32, as graph/scalar_functions.hpp defines it.
#pragma once
#include "numbers.cuh"

namespace op {

inline u32 bits_of(i32 a) { return a; }
inline u64 bits_of(i64 a) { return a; }
/// Integers become unsigned, and so wrap.
template <class T>
auto wrapping(T a) {
  if constexpr (is_float<T>) {
    return a;
  } else {
    return bits_of(a);
  }
}

// clang-format off
template <class T> T negative(T a) { return static_cast<T>(-wrapping(a)); }
template <class T> T add(T a, T b) { return static_cast<T>(wrapping(a) + wrapping(b)); }
template <class T> T subtract(T a, T b) { return static_cast<T>(wrapping(a) - wrapping(b)); }
template <class T> T multiply(T a, T b) { return static_cast<T>(wrapping(a) * wrapping(b)); }
template <class T> T divide(T a, T b) { return a / b; }
template <class T> T sign(T a) { return a > 0 ? 1 : (a < 0 ? -1 : a); }
template <class T> T maximum(T a, T b) { return a != a || a > b ? a : b; }
template <class T> T minimum(T a, T b) { return a != a || a < b ? a : b; }
template <class T> T round(T a) { return ::rint(a); }
template <class T> T gelu(T a) { return a * (::erfc(a * static_cast<T>(-0.7071067811865476)) / 2); }
template <class T> bool equal(T a, T b) { return a == b; }
template <class T> bool not_equal(T a, T b) { return a != b; }
template <class T> bool less(T a, T b) { return a < b; }
template <class T> bool less_equal(T a, T b) { return a <= b; }
template <class T> T bit_and(T a, T b) { return a & b; }
template <class T> T bit_or(T a, T b) { return a | b; }
template <class T> T bit_xor(T a, T b) { return a ^ b; }
template <class T> T shift_right(T a, T b) { return static_cast<T>(bits_of(a) >> (bits_of(b) % (8 * sizeof(T)))); }
using ::atan2; using ::ceil; using ::cos; using ::erf; using ::exp; using ::expm1; using ::floor; using ::log;
using ::log1p; using ::sin; using ::sqrt; using ::tanh;
// clang-format on

template <class T>
T abs(T a) {
  if constexpr (is_float<T>) {
    return ::fabs(a);
  } else {
    return a < 0 ? negative(a) : a;
  }
}

template <class T>
T sigmoid(T x) {
  const T small = ::exp(-::fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

template <class T>
constexpr auto gelu_gain = static_cast<T>(1.5957691216057308);
template <class T>
constexpr auto gelu_cubic = static_cast<T>(0.044715);

template <class T>
T gelu_gate(T x) {
  return sigmoid(gelu_gain<T> * x * (1 + gelu_cubic<T> * x * x));
}
template <class T>
T gelu_tanh(T a) {
  return a * gelu_gate(a);
}
template <class T>
T gelu_tanh_slope(T a) {
  const T x = minimum<T>(maximum<T>(a, -40), 40);
  const T gate = gelu_gate(x);
  return gate + gate * (1 - gate) * gelu_gain<T> * x * (1 + 3 * gelu_cubic<T> * x * x);
}

template <class T>
T pow(T base, T exponent) {
  if constexpr (is_float<T>) {
    return ::pow(base, exponent);
  } else {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    T result = 1;
    for (auto bits = bits_of(exponent); bits != 0; bits >>= 1U, base = multiply(base, base)) {
      if ((bits & 1U) != 0) result = multiply(result, base);
    }
    return result;
  }
}

template <class T>
T remainder(T a, T b) {
  T rest;
  if constexpr (is_float<T>) {
    rest = ::fmod(a, b);
    if (rest == 0) return ::copysign(rest, b);
  } else {
    rest = b == 0 || b == -1 ? 0 : a % b;
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
T floor_divide(T a, T b) {
  if constexpr (is_float<T>) {
    if (b == 0) return a / b;
    const T rest = ::fmod(a, b);
    const T quotient = ::round((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
    return quotient == 0 ? ::copysign(quotient, a / b) : quotient;
  } else {
    if (b == 0 || b == -1) return multiply(a, b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
  }
}

inline i64 threefry(i64 key, i64 counter) {
  const u32 rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const auto low = static_cast<u32>(key);
  const auto high = static_cast<u32>(bits_of(key) >> 32U);
  const u32 keys[] = {low, high, low ^ high ^ 0x1bd11bdaU};
  u32 x = static_cast<u32>(counter) + low;
  u32 y = static_cast<u32>(bits_of(counter) >> 32U) + high;
#pragma unroll
  for (u32 step = 1; step <= 20; ++step) {
    const u32 rotation = rotations[(step - 1) % 8];
    x += y;
    y = ((y << rotation) | (y >> (32 - rotation))) ^ x;
    if (step % 4 != 0) continue;
    x += keys[step / 4 % 3];
    y += keys[(step / 4 + 1) % 3] + step / 4;
  }
  return static_cast<i64>(x | (u64{y} << 32U));
}

/// `a * b + sum`, in one rounding for floats.
template <class T>
T multiply_add(T a, T b, T sum) {
  if constexpr (is_float<T>) {
    return ::fma(a, b, sum);
  } else {
    return add(multiply(a, b), sum);
  }
}

}  // namespace op
