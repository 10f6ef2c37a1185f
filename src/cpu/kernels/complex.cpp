// The commonest ops on complex numbers, which are taken apart into a vector for each part.
#include "cpu/kernels/rare_math.hpp"
#include "cpu/kernels/transpose.hpp"
#include "cpu/loops.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

using backend::ScalarOp;

template <class T>
struct Parts {
  Vector<T> real;
  Vector<T> imag;
};

template <int first, class V, int... i>
DTENSOR_SIMD V every_other(V low, V high, std::integer_sequence<int, i...> /*lanes*/) {
  return __builtin_shufflevector(low, high, (first + 2 * i)...);
}

/// `count` elements from number `at` on, which are real ones if `Value` is a vector.
template <class Value, class T>
DTENSOR_SIMD Value read_elements(const void* data, Index at, Index count) {
  using V = Vector<T>;
  if constexpr (std::is_same_v<Value, V>) {
    return load<V>(static_cast<const T*>(data) + at, count);
  } else {
    constexpr auto numbers = std::make_integer_sequence<int, lanes<T>>{};
    const T* from = static_cast<const T*>(data) + 2 * at;
    const V low = load<V>(from, 2 * count);
    const V high = 2 * count > lanes<T> ? load<V>(from + lanes<T>, 2 * count - lanes<T>) : V{};
    return {every_other<0>(low, high, numbers), every_other<1>(low, high, numbers)};
  }
}

template <class T>
DTENSOR_SIMD void write(void* data, Index at, Vector<T> value, Index count) {
  store(static_cast<T*>(data) + at, value, count);
}

template <class T>
DTENSOR_SIMD void write(void* data, Index at, Parts<T> value, Index count) {
  constexpr auto numbers = std::make_integer_sequence<int, lanes<T>>{};
  T* to = static_cast<T*>(data) + 2 * at;
  store(to, zip<0>(value.real, value.imag, numbers), 2 * count);
  if (2 * count > lanes<T>)
    store(to + lanes<T>, zip<lanes<T> / 2>(value.real, value.imag, numbers), 2 * count - lanes<T>);
}

/// `Op` takes one or two of `Value`, which is a vector of `T` or their `Parts`, and gives either.
template <class Op, class Value, class T>
[[gnu::flatten]] void parts_loop(Index size, void* out, const void* a, const void* b, const void* /*c*/) {
  for_each_vector<lanes<T>>(size, [&](Index i, Index count) DTENSOR_BODY {
    if constexpr (std::is_invocable_v<Op, Value>) {
      write<T>(out, i, Op{}(read_elements<Value, T>(a, i, count)), count);
    } else {
      write<T>(out, i, Op{}(read_elements<Value, T>(a, i, count), read_elements<Value, T>(b, i, count)), count);
    }
  });
}

/// An op that treats both parts alike is a real one on twice as many elements.
template <class Op, class T>
[[gnu::flatten]] void alike_loop(Index size, void* out, const void* a, const void* b, const void* c) {
  parts_loop<Op, Vector<T>, T>(2 * size, out, a, b, c);
}

/// As `scalar::quotient`, to the bit.
template <class T>
DTENSOR_SIMD Parts<T> quotient(Parts<T> a, Parts<T> b) {
  const auto steep = abs(b.real) < abs(b.imag);
  const auto turned = [&](Parts<T> z) DTENSOR_BODY {
    return Parts<T>{steep ? z.imag : z.real, steep ? -z.real : z.imag};
  };
  a = turned(a);
  b = turned(b);
  const auto by_zero = (b.real == 0) & (b.imag == 0);
  const Vector<T> ratio = b.imag / b.real;
  const Vector<T> divisor = by_zero ? Vector<T>{} : b.real + b.imag * ratio;
  return {(by_zero ? a.real : a.real + a.imag * ratio) / divisor,
          (by_zero ? a.imag : a.imag - a.real * ratio) / divisor};
}

template <int first, int... i>
DTENSOR_SIMD Vector<double> widened_half(Floats x, std::integer_sequence<int, i...> /*lanes*/) {
  return lanes_as<double>(__builtin_shufflevector(x, x, (first + i)...));
}

/// sin(x + quarters π/2) for `x` below a million in size.
template <class V>
DTENSOR_SIMD V sine(V x, unsigned quarters) {
  if constexpr (FloatTraits<V>::single) {
    return [&]<int... i>(std::integer_sequence<int, i...> half) DTENSOR_BODY {
      const auto low = lanes_as<float>(turned_sine<5>(widened_half<0>(x, half), quarters));
      const auto high = lanes_as<float>(turned_sine<5>(widened_half<lanes<double>>(x, half), quarters));
      return __builtin_shufflevector(low, high, i..., (lanes<double> + i)...);
    }(std::make_integer_sequence<int, lanes<double>>{});
  } else {
    return turned_sine<8>(x, quarters);
  }
}

/// Within 6 ulp in each part. The C library takes the lanes that are huge or not finite.
template <class T>
DTENSOR_SIMD Parts<T> exponential(Parts<T> z) {
  const Vector<T> size = exp(z.real);
  Parts<T> value{size * sine(z.imag, 1), size * sine(z.imag, 0)};
  const auto is_usual = (z.real < (sizeof(T) == 4 ? 88 : 709)) & (abs(z.imag) < 1000000);
  if (!any_lane(~is_usual)) return value;
  for (int i = 0; i < lanes<T>; ++i) {
    if (is_usual[i] != 0) continue;
    double parts[] = {z.real[i], z.imag[i]};
    exponentiate_exactly(parts);
    value.real[i] = static_cast<T>(parts[0]);
    value.imag[i] = static_cast<T>(parts[1]);
  }
  return value;
}

/// Within 2 ulp. The C library takes the lanes whose squares would overflow or lose digits.
template <class T>
DTENSOR_SIMD Vector<T> magnitude(Parts<T> z) {
  constexpr auto least = FloatTraits<Vector<T>>::smallest_normal * FloatTraits<Vector<T>>::whole;
  const Vector<T> square = z.real * z.real + z.imag * z.imag;
  const auto is_usual =
      ((square > least) & (square < FloatTraits<Vector<T>>::infinity)) | ((z.real == 0) & (z.imag == 0));
  return mend(sqrt(square), ~is_usual, [&](int i) { return static_cast<T>(__builtin_hypot(z.real[i], z.imag[i])); });
}

/// Even lanes sum the real parts, and odd ones the imaginary parts.
template <class T>
void sum_rows(Index rows, Index columns, const void* in, Index stride, void* out) {
  using V = Vector<T>;
  for (Index r = 0; r < rows; ++r) {
    const T* row = static_cast<const T*>(in) + 2 * r * stride;
    V chains[2]{};
    for_each_vector<2 * lanes<T>>(2 * columns, [&](Index i, Index count) DTENSOR_BODY {
      chains[0] += load<V>(row + i, count);
      if (count > lanes<T>) chains[1] += load<V>(row + i + lanes<T>, count - lanes<T>);
    });
    constexpr auto numbers = std::make_integer_sequence<int, lanes<T>>{};
    static_cast<T*>(out)[2 * r] = sum_of_lanes(every_other<0>(chains[0], chains[1], numbers));
    static_cast<T*>(out)[2 * r + 1] = sum_of_lanes(every_other<1>(chains[0], chains[1], numbers));
  }
}

template <class T>
void sum_columns(Index rows, Index columns, const void* in, Index stride, void* out) {
  __builtin_memcpy(out, in, 2 * columns * sizeof(T));
  for (Index r = 1; r < rows; ++r) {
    alike_loop<decltype([](Vector<T> x, Vector<T> y) { return x + y; }), T>(
        columns, out, out, static_cast<const T*>(in) + 2 * r * stride, nullptr);
  }
}

template <class T>
void add_loops(Loops& loops, DType dtype) {
  using V = Vector<T>;
  using Z = Parts<T>;
  const auto add = [&]<class Op>(ScalarOp op, Op /*function*/) { loops.apply[op][dtype] = parts_loop<Op, Z, T>; };
  const auto add_alike = [&]<class Op>(ScalarOp op, Op /*function*/) { loops.apply[op][dtype] = alike_loop<Op, T>; };
  const auto of_reals = []<class Op>(Op /*function*/) -> BlockLoop { return parts_loop<Op, V, T>; };
  add_alike(ScalarOp::negative, [](V x) { return -x; });
  add_alike(ScalarOp::add, [](V x, V y) { return x + y; });
  add_alike(ScalarOp::subtract, [](V x, V y) { return x - y; });
  add(ScalarOp::multiply, [](Z a, Z b) {
    return Z{a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
  });
  add(ScalarOp::divide, [](Z a, Z b) { return quotient(a, b); });
  add(ScalarOp::real, [](Z z) { return z.real; });
  add(ScalarOp::imag, [](Z z) { return z.imag; });
  add(ScalarOp::conj, [](Z z) { return Z{z.real, -z.imag}; });
  add(ScalarOp::abs, [](Z z) { return magnitude(z); });
  add(ScalarOp::exp, [](Z z) { return exponential(z); });
  add(ScalarOp::angle, [](Z z) { return atan2(z.imag, z.real); });
  loops.apply[ScalarOp::complex][dtype_of<T>] = of_reals([](V x, V y) { return Z{x, y}; });
  loops.convert[dtype_of<T>][dtype] = of_reals([](V x) { return Z{x, V{}}; });
  loops.convert[dtype][dtype_of<T>] = loops.apply[ScalarOp::real][dtype];
  loops.reduce_rows[backend::Reduction::sum][dtype] = sum_rows<T>;
  loops.reduce_columns[backend::Reduction::sum][dtype] = sum_columns<T>;
}

}  // namespace

void add_complex_loops(Loops& loops) {
  add_loops<double>(loops, DType::c128);
  add_loops<float>(loops, DType::c64);
}

}  // namespace dtensor::cpu::DTENSOR_ISA
