// What each ScalarOp means, one number at a time: the reference that every backend's kernels are held to.
#pragma once
#include <cmath>
#include <dtensor/graph/expression.hpp>
#include <dtensor/sharding/reduction.hpp>
#include <span>

namespace dtensor::backend {
namespace scalar {

/// Threefry-2x32 with 20 rounds (Salmon and others, 2011).
constexpr std::uint64_t threefry(std::uint64_t key, std::uint64_t counter) {
  constexpr int rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const auto low = static_cast<std::uint32_t>(key);
  const auto high = static_cast<std::uint32_t>(key >> 32U);
  const std::uint32_t keys[] = {low, high, low ^ high ^ 0x1bd11bdaU};
  std::uint32_t x = static_cast<std::uint32_t>(counter) + low;
  std::uint32_t y = static_cast<std::uint32_t>(counter >> 32U) + high;
  for (std::uint32_t step = 1; step <= 20; ++step) {
    x += y;
    y = std::rotl(y, rotations[(step - 1) % 8]) ^ x;
    if (step % 4 != 0) continue;
    x += keys[step / 4 % 3];
    y += keys[(step / 4 + 1) % 3] + step / 4;
  }
  return x | (std::uint64_t{y} << 32U);
}

/// A negative exponent gives the quotient 1 / base^-exponent, truncated.
template <std::signed_integral T>
constexpr T integer_power(T base, T exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  using Unsigned = std::make_unsigned_t<T>;
  Unsigned result = 1;
  auto factor = static_cast<Unsigned>(base);
  for (auto bits = static_cast<Unsigned>(exponent); bits != 0; bits >>= 1U, factor *= factor) {
    if ((bits & 1U) != 0) result *= factor;
  }
  return static_cast<T>(result);
}

template <class T>
T remainder(T a, T b) {
  T rest{};
  if constexpr (std::is_integral_v<T>) {
    rest = b == 0 || b == -1 ? 0 : a % b;
  } else {
    rest = std::fmod(a, b);
    if (rest == 0) return std::copysign(rest, b);
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/// As NumPy's, which agrees with `remainder` where floor(a / b) would not.
template <std::floating_point T>
T floor_divide(T a, T b) {
  if (b == 0) return a / b;
  const T rest = std::fmod(a, b);
  const T quotient = std::round((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  return quotient == 0 ? std::copysign(quotient, a / b) : quotient;
}

template <std::floating_point T>
T sigmoid(T x) {
  const T small = std::exp(-std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

template <std::floating_point T>
T apply_float(ScalarOp op, T a, T b) {
  constexpr auto gain = static_cast<T>(1.5957691216057308);  // 2 √(2/π)
  constexpr auto cubic = static_cast<T>(0.044715);
  // clang-format off
  switch (op) {
    case ScalarOp::negative: return -a;
    case ScalarOp::abs: return std::abs(a);
    case ScalarOp::floor: return std::floor(a);
    case ScalarOp::ceil: return std::ceil(a);
    case ScalarOp::round: return std::nearbyint(a);
    case ScalarOp::exp: return std::exp(a);
    case ScalarOp::expm1: return std::expm1(a);
    case ScalarOp::log: return std::log(a);
    case ScalarOp::log1p: return std::log1p(a);
    case ScalarOp::sqrt: return std::sqrt(a);
    case ScalarOp::sin: return std::sin(a);
    case ScalarOp::cos: return std::cos(a);
    case ScalarOp::tanh: return std::tanh(a);
    case ScalarOp::erf: return std::erf(a);
    case ScalarOp::sigmoid: return sigmoid(a);
    case ScalarOp::gelu: return a * (std::erfc(a * static_cast<T>(-0.7071067811865476)) / 2);
    case ScalarOp::gelu_tanh: return a * sigmoid(gain * a * (1 + cubic * a * a));
    case ScalarOp::gelu_tanh_slope: {
      const T x = std::clamp<T>(a, -40, 40);
      const T gate = sigmoid(gain * x * (1 + cubic * x * x));
      return gate + gate * (1 - gate) * gain * x * (1 + 3 * cubic * x * x);
    }
    case ScalarOp::add: return a + b;
    case ScalarOp::subtract: return a - b;
    case ScalarOp::multiply: return a * b;
    case ScalarOp::divide: return a / b;
    case ScalarOp::pow: return std::pow(a, b);
    case ScalarOp::floor_divide: return floor_divide(a, b);
    case ScalarOp::atan2: return std::atan2(a, b);
    default: throw Error("scalar op {} does not take floats", static_cast<int>(op));
  }
  // clang-format on
}

template <std::signed_integral T>
T apply_integer(ScalarOp op, T a, T b) {
  const auto x = static_cast<std::make_unsigned_t<T>>(a);
  const auto y = static_cast<std::make_unsigned_t<T>>(b);
  // clang-format off
  switch (op) {
    case ScalarOp::negative: return static_cast<T>(-x);
    case ScalarOp::abs: return static_cast<T>(a < 0 ? -x : x);
    case ScalarOp::add: return static_cast<T>(x + y);
    case ScalarOp::subtract: return static_cast<T>(x - y);
    case ScalarOp::multiply: return static_cast<T>(x * y);
    case ScalarOp::pow: return integer_power(a, b);
    case ScalarOp::floor_divide:
      if (b == 0 || b == -1) return static_cast<T>(x * y);
      return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
    case ScalarOp::bit_and: return a & b;
    case ScalarOp::bit_or: return a | b;
    case ScalarOp::bit_xor: return a ^ b;
    case ScalarOp::shift_right: return static_cast<T>(x >> (y % (8 * sizeof(T))));
    case ScalarOp::threefry: return static_cast<T>(threefry(x, y));
    default: throw Error("scalar op {} does not take integers", static_cast<int>(op));
  }
  // clang-format on
}

/// An op of one or two operands, in a register type. A comparison gives 0 or 1.
template <class T>
T apply(ScalarOp op, T a, T b = {}) {
  // clang-format off
  switch (op) {
    case ScalarOp::cast: return a;
    case ScalarOp::sign: return a > 0 ? 1 : (a < 0 ? -1 : a);
    case ScalarOp::maximum: return a != a || a > b ? a : b;
    case ScalarOp::minimum: return a != a || a < b ? a : b;
    case ScalarOp::remainder: return remainder(a, b);
    case ScalarOp::equal: return a == b;
    case ScalarOp::not_equal: return a != b;
    case ScalarOp::less: return a < b;
    case ScalarOp::less_equal: return a <= b;
    default: break;
  }
  // clang-format on
  if constexpr (std::is_integral_v<T>) {
    return apply_integer(op, a, b);
  } else {
    return apply_float(op, a, b);
  }
}

inline std::int64_t check_range(std::int64_t index, std::int64_t start, std::int64_t stop) {
  if (index >= start && index < stop) return index;
  throw Error(ErrorCode::out_of_range,
              "{} is outside [{}, {}). Keep an index within its dimension, a stack between empty and full, and a "
              "number within the tensor's dtype.",
              index, start, stop);
}

}  // namespace scalar

/// An op that has operands, giving a value of dtype `result`. The operands are values of their own dtypes.
inline Scalar evaluate(ScalarOp op, DType result, Scalar a, Scalar b = {}, Scalar c = {}) {
  if (op == ScalarOp::select) return (a.as<bool>() ? b : c).cast(result);
  if (op == ScalarOp::check_range) return Scalar(scalar::check_range(a.bits(), b.bits(), c.bits())).cast(result);
  // A cast or a comparison does not reveal its operands' dtype, but is exact in the widest of their kind.
  const bool exact = op == ScalarOp::cast || (op >= ScalarOp::equal && op <= ScalarOp::less_equal);
  const auto in = [&]<class T>(T) { return Scalar(scalar::apply(op, a.as<T>(), b.as<T>())).cast(result); };
  const bool wide = exact || size_of(result) == 8;
  if (a.dtype() == DType::f64) return wide ? in(double{}) : in(float{});
  return wide ? in(std::int64_t{}) : in(std::int32_t{});
}

/// The results of `expression`, given the inputs' elements at the global `index`, and the call's scalars.
inline std::vector<Scalar> evaluate(const Expression& expression, std::span<const Scalar> inputs,
                                    std::span<const Scalar> scalars, const Shape& index) {
  std::vector<Scalar> values;
  const auto value_of = [&](const Term& term) -> Scalar {
    if (term.op == ScalarOp::input) return inputs[term.immediate.bits()];
    if (term.op == ScalarOp::constant) return term.immediate;
    if (term.op == ScalarOp::parameter) return scalars[term.immediate.bits()];
    if (term.op == ScalarOp::index) {
      std::int64_t sum = 0;
      for (int d = 0; d < index.rank(); ++d) sum += index[d] * expression.index_weights[term.immediate.bits()][d];
      return sum;
    }
    const auto operand = [&](int i) { return i < arity(term.op) ? values[term.operands[i]] : Scalar{}; };
    return evaluate(term.op, term.dtype, operand(0), operand(1), operand(2));
  };
  for (const Term& term : expression.terms) values.push_back(value_of(term).cast(term.dtype));
  std::vector<Scalar> results;
  for (const int term : expression.results) results.push_back(values[term]);
  return results;
}

/// The op that combines two values.
constexpr ScalarOp scalar_op_of(Reduction reduction) {
  constexpr ScalarOp ops[] = {ScalarOp::add, ScalarOp::multiply, ScalarOp::maximum, ScalarOp::minimum};
  return ops[static_cast<int>(reduction)];
}

/// One step of a reduction in `dtype`, to which both values are first converted.
inline Scalar combine(Reduction reduction, DType dtype, Scalar a, Scalar b) {
  return evaluate(scalar_op_of(reduction), dtype, a.cast(dtype), b.cast(dtype));
}

}  // namespace dtensor::backend
