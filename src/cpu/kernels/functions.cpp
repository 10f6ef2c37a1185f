// The loops of the elementary functions.
#include "cpu/kernels/elementwise.hpp"
#include "cpu/kernels/rare_math.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

template <class T>
void add_functions(Entries<T> table) {
  using V = Vector<T>;
#define DTENSOR_ADD(name) table.add(ScalarOp::name, [](V x) DTENSOR_BODY { return name(x); })
  DTENSOR_ADD(exp);
  DTENSOR_ADD(exp2);
  DTENSOR_ADD(expm1);
  DTENSOR_ADD(log);
  DTENSOR_ADD(log2);
  DTENSOR_ADD(log10);
  DTENSOR_ADD(log1p);
  DTENSOR_ADD(sqrt);
  DTENSOR_ADD(asin);
  DTENSOR_ADD(acos);
  DTENSOR_ADD(sinh);
  DTENSOR_ADD(cosh);
  DTENSOR_ADD(tanh);
  DTENSOR_ADD(asinh);
  DTENSOR_ADD(acosh);
  DTENSOR_ADD(atanh);
  DTENSOR_ADD(erf);
  DTENSOR_ADD(erfc);
  DTENSOR_ADD(sigmoid);
  DTENSOR_ADD(gelu);
  DTENSOR_ADD(gelu_tanh);
  DTENSOR_ADD(gelu_tanh_slope);
#undef DTENSOR_ADD
  table.add(ScalarOp::atan, [](V x) DTENSOR_BODY { return atan2(x, splat<V>(1)); });
  table.add(ScalarOp::atan2, [](V y, V x) DTENSOR_BODY { return atan2(y, x); });
  table.add(ScalarOp::logaddexp, [](V x, V y) DTENSOR_BODY { return logaddexp(x, y); });
}

template <int terms, unsigned quarters>
struct Sine {
  Doubles operator()(Doubles x) const {
    return mend(turned_sine<terms>(x, quarters), abs(x) > 1e6,
                [&](int i) { return quarters == 0 ? __builtin_sin(x[i]) : __builtin_cos(x[i]); });
  }
};

template <int terms>
struct Tangent {
  Doubles operator()(Doubles x) const {
    return mend(turned_sine<terms>(x, 0) / turned_sine<terms>(x, 1), abs(x) > 1e6,
                [&](int i) { return __builtin_tan(x[i]); });
  }
};

struct Hypotenuse {
  Doubles operator()(Doubles x, Doubles y) const {
    const Doubles square = multiply_add(x, x, y * y);
    const auto is_safe = ((square > 0x1p-900) & (square < 0x1p1000)) | ((x == 0) & (y == 0));
    return mend(sqrt(square), ~is_safe, [&](int i) { return __builtin_hypot(x[i], y[i]); });
  }
};

/// Calls `visit(exponent, function)` for each common exponent, which takes a few exact or nearly exact steps.
template <class Visit>
DTENSOR_SIMD void for_each_common_power(const Visit& visit) {
  // Unlike the root, the power is 0 at -0 and infinite at -infinity.
  constexpr auto root = [](Doubles x) DTENSOR_BODY { return sqrt(x == -__builtin_inf() ? -x : x + 0); };
  visit(2, [](Doubles x) DTENSOR_BODY { return x * x; });
  visit(3, [](Doubles x) DTENSOR_BODY { return x * x * x; });
  visit(1, [](Doubles x) DTENSOR_BODY { return x; });
  visit(-1, [](Doubles x) DTENSOR_BODY { return 1 / x; });
  visit(0.5, root);
  visit(-0.5, [=](Doubles x) DTENSOR_BODY { return 1 / root(x); });
}

/// Other powers come from exp and log if the result is to be rounded to float.
template <bool to_float>
struct Power {
  Doubles operator()(Doubles x, Doubles y) const {
    Doubles value = x;
    BitsOf<Doubles> hard = ~BitsOf<Doubles>{};
    if constexpr (to_float) {
      const Doubles exponent = y * log<6>(abs(x));
      const Doubles size = exp<0, 7>(exponent);
      value = round(y / 2) * 2 != y ? with_sign_of(size, x) : size;
      hard = (exponent != exponent) | ((bits_as<BitsOf<Doubles>>(x) < 0) & (round(y) != y));
    }
    if (any_lane((abs(y) <= 3) & (round(y * 2) == y * 2))) {
      for_each_common_power([&](double common, const auto& power) DTENSOR_BODY {
        value = y == common ? power(x) : value;
        hard &= y != common;
      });
    }
    return mend(value, hard, [&](int i) { return __builtin_pow(x[i], y[i]); });
  }
};

/// Calls `function(i, count)` for the doubles that are to be stored from element i on.
template <class T, class Function>
DTENSOR_SIMD void store_doubles(Index size, void* out, const Function& function) {
  for_each_vector<lanes<double>>(size, [&](Index i, Index count) DTENSOR_BODY {
    store(static_cast<T*>(out) + i, lanes_as<T>(function(i, count)), count);
  });
}

template <class T>
DTENSOR_SIMD Doubles load_doubles(const void* data, Index i, Index count) {
  return lanes_as<double>(load<Vector<T, lanes<double>>>(static_cast<const T*>(data) + i, count));
}

/// A loop on floats that computes in doubles.
template <class Op>
[[gnu::flatten]] void widened_loop(Index size, void* out, const void* a, const void* b, const void* /*c*/) {
  store_doubles<float>(size, out, [&](Index i, Index count) DTENSOR_BODY {
    if constexpr (std::is_invocable_v<Op, Doubles>) {
      return Op{}(load_doubles<float>(a, i, count));
    } else {
      return Op{}(load_doubles<float>(a, i, count), load_doubles<float>(b, i, count));
    }
  });
}

/// For one exponent. It gives the very bits of the loop for many.
template <class T>
[[gnu::flatten]] void one_power_loop(Index size, void* out, const void* a, const void* b, const void* c) {
  using V = Vector<T>;
  const T exponent = *static_cast<const T*>(b);
  if (exponent == 2) return block_loop<decltype([](V x) { return x * x; }), 1, T>(size, out, a, b, c);
  bool is_done = false;
  const auto run = [&](const auto& power) DTENSOR_BODY {
    store_doubles<T>(size, out, [&](Index i, Index count) DTENSOR_BODY { return power(load_doubles<T>(a, i, count)); });
    is_done = true;
  };
  for_each_common_power([&](double common, const auto& power) DTENSOR_BODY {
    if (exponent == common) run(power);
  });
  if (!is_done) run([&](Doubles x) DTENSOR_BODY { return Power<sizeof(T) == 4>{}(x, splat<Doubles>(exponent)); });
}

}  // namespace

void add_function_loops(Loops& loops) {
  const Entries<double> doubles{loops, DType::f64};
  add_functions(doubles);
  doubles.add(ScalarOp::sin, Sine<8, 0>{});
  doubles.add(ScalarOp::cos, Sine<8, 1>{});
  doubles.add(ScalarOp::tan, Tangent<8>{});
  doubles.add(ScalarOp::hypot, Hypotenuse{});
  doubles.add(ScalarOp::pow, Power<false>{});
  loops.apply_to_one[1][ScalarOp::pow][DType::f64] = one_power_loop<double>;

  add_functions(Entries<float>{loops, DType::f32});
  loops.apply[ScalarOp::sin][DType::f32] = widened_loop<Sine<5, 0>>;
  loops.apply[ScalarOp::cos][DType::f32] = widened_loop<Sine<5, 1>>;
  loops.apply[ScalarOp::tan][DType::f32] = widened_loop<Tangent<5>>;
  loops.apply[ScalarOp::hypot][DType::f32] = widened_loop<Hypotenuse>;
  loops.apply[ScalarOp::pow][DType::f32] = widened_loop<Power<true>>;
  loops.apply_to_one[1][ScalarOp::pow][DType::f32] = one_power_loop<float>;
}

}  // namespace dtensor::cpu::DTENSOR_ISA
