// A straight-line formula that is evaluated at every index: what a chain of elementwise ops fuses into.
#pragma once
#include <array>
#include <dtensor/core/scalar.hpp>
#include <dtensor/core/shape.hpp>
#include <vector>

namespace dtensor::backend {

/// `scalar_functions.hpp` defines each of these. Integers wrap, and dividing one by zero gives 0.
enum class ScalarOp : std::uint8_t {
  // No operands.
  input,      ///< The element of input `immediate`.
  constant,   ///< `immediate`.
  parameter,  ///< The call's scalar number `immediate`.
  index,      ///< The global index times `index_weights[immediate]`, summed over dimensions. i64.
  // One operand.
  cast,  ///< To the term's dtype, as `Scalar::cast`.
  negative,
  abs,
  sign,
  // One float operand.
  floor,
  ceil,
  round,  ///< Ties to even.
  exp,
  expm1,
  log,
  log1p,
  sqrt,
  sin,
  cos,
  tanh,
  erf,
  sigmoid,
  gelu,
  gelu_tanh,
  gelu_tanh_slope,  ///< The derivative of `gelu_tanh`.
  // Two operands of one dtype.
  add,
  subtract,
  multiply,
  divide,  ///< Floats only.
  pow,
  maximum,  ///< NaN wins.
  minimum,
  remainder,  ///< Takes the sign of the divisor.
  floor_divide,
  atan2,  ///< Floats only.
  equal,  ///< The comparisons give bool.
  not_equal,
  less,
  less_equal,
  bit_and,  ///< Integers and bools.
  bit_or,
  bit_xor,
  shift_right,  ///< Of the unsigned bits of an i32 or i64, by less than its width.
  threefry,     ///< Threefry-2x32-20 of an i64 key and an i64 counter, low word first. i64.
  // Three operands.
  select,       ///< A bool, then the values if true and if false.
  check_range,  ///< The first of three i64s. Unless second <= first < third, the call fails with `out_of_range`.
};

constexpr int arity(ScalarOp op) {
  if (op < ScalarOp::cast) return 0;
  if (op < ScalarOp::add) return 1;
  return op < ScalarOp::select ? 2 : 3;
}

/// The type in which values of `dtype` are computed: f64, f32, i64 or i32.
constexpr DType register_type(DType dtype) { return size_of(dtype) == 1 ? DType::i32 : detail::widened(dtype); }

/// One operation on earlier terms. It is computed in the register type of its operands, and its result is then
/// converted as if stored as `dtype`, so that fusing never changes a value.
struct Term {
  ScalarOp op = ScalarOp::constant;
  DType dtype = DType::f32;
  std::array<int, 3> operands{};
  Scalar immediate{};
};

struct Expression {
  static constexpr int max_terms = 96;
  static constexpr int max_inputs = 16;
  static constexpr int max_results = 8;

  std::vector<Term> terms{};
  /// The term that each output receives, converted to the output's dtype.
  std::vector<int> results{};
  std::vector<Shape> index_weights{};
};

}  // namespace dtensor::backend
