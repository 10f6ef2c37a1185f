// Whole quotients and their remainders. Both are exact, so a vector with a hard case is simply left to the plain loop.
#include "cpu/kernels/elementwise.hpp"
#include "cpu/kernels/vector_math.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

/// Of two vectors of floats. A product of whole numbers that is no larger than `x` needs no fused multiply-add.
template <ScalarOp op, class V>
DTENSOR_SIMD V divided(V x, V y, BitsOf<V>& hard) {
  const V ratio = abs(x) / abs(y);
  hard = ~(ratio < FloatTraits<V>::whole / 4) | (abs(y) == FloatTraits<V>::infinity);
  // The nearest whole number is the truncated quotient, or one more.
  V quotient = (ratio + FloatTraits<V>::whole) - FloatTraits<V>::whole;
  quotient = multiply_add(-quotient, abs(y), abs(x)) < 0 ? quotient - 1 : quotient;
  const V rest = with_sign_of(multiply_add(-quotient, abs(y), abs(x)), x);
  if constexpr (op == ScalarOp::fmod) return rest;
  const auto signs = bits_as<BitsOf<V>>(x) ^ bits_as<BitsOf<V>>(y);
  const auto was_rounded_up = (signs < 0) & (rest != 0);
  if constexpr (op == ScalarOp::remainder) return with_sign_of(was_rounded_up ? rest + y : rest, y);
  return with_sign_of(was_rounded_up ? quotient + 1 : quotient, bits_as<V>(signs));
}

/// Integers are divided as doubles.
template <ScalarOp op, class T>
[[gnu::flatten]] void division_loop(Index size, void* out, const void* a, const void* b, const void* /*c*/) {
  using V = std::conditional_t<std::is_integral_v<T>, Doubles, Vector<T>>;
  using Given = Vector<T, lanes_of<V>>;
  for_each_vector<lanes_of<V>>(size, [&](Index i, Index count) DTENSOR_BODY {
    const T* const left = static_cast<const T*>(a) + i;
    const T* const right = static_cast<const T*>(b) + i;
    const auto x = load<Given>(left, count);
    const auto y = load<Given>(right, count);
    BitsOf<V> hard;
    Given value;
    if constexpr (std::is_integral_v<T>) {
      const auto wide_x = lanes_as<std::int64_t>(x);
      const auto wide_y = lanes_as<std::int64_t>(y);
      value = lanes_as<T>(small_integers(divided<op>(small_doubles(wide_x), small_doubles(wide_y), hard)));
      hard |= ~(is_small(wide_x) & is_small(wide_y));
    } else {
      value = divided<op>(x, y, hard);
    }
    if (!any_lane(hard & first_lanes<V>(count))) return store(static_cast<T*>(out) + i, value, count);
    plain_loop_for(op, dtype_of<T>)(count, static_cast<T*>(out) + i, left, right, nullptr);
  });
}

template <class... T>
void add_divisions(Loops& loops) {
  ((loops.apply[ScalarOp::fmod][dtype_of<T>] = division_loop<ScalarOp::fmod, T>), ...);
  ((loops.apply[ScalarOp::remainder][dtype_of<T>] = division_loop<ScalarOp::remainder, T>), ...);
  ((loops.apply[ScalarOp::floor_divide][dtype_of<T>] = division_loop<ScalarOp::floor_divide, T>), ...);
}

}  // namespace

void add_division_loops(Loops& loops) {
  add_divisions<std::int64_t, std::int32_t>(loops);
  if constexpr (fuses_products) add_divisions<double, float>(loops);
}

}  // namespace dtensor::cpu::DTENSOR_ISA
