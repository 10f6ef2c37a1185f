// The scalar ops that take a few vector instructions.
#include "cpu/kernels/elementwise.hpp"

#include "cpu/kernels/vector_math.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

template <class Mask>
DTENSOR_SIMD auto truth(Mask mask) {
  return lanes_as<std::int32_t>(mask) & 1;
}

/// For floats and, so that they wrap, unsigned integers.
template <class T>
void add_arithmetic(Entries<T> table) {
  using V = Vector<T>;
  table.add(ScalarOp::negative, [](V x) { return -x; });
  table.add_quick(ScalarOp::add, [](V x, V y) { return x + y; });
  table.add_quick(ScalarOp::subtract, [](V x, V y) { return x - y; });
  table.add_quick(ScalarOp::multiply, [](V x, V y) { return x * y; });
}

template <class T>
void add_ordering(Entries<T> table) {
  using V = Vector<T>;
  table.add(ScalarOp::sign, [](V x) { return x > 0 ? splat<V>(1) : (x < 0 ? splat<V>(-1) : x); });
  table.add_quick(ScalarOp::maximum, [](V x, V y) { return maximum(x, y); });
  table.add_quick(ScalarOp::minimum, [](V x, V y) { return minimum(x, y); });
  table.add_quick(ScalarOp::equal, [](V x, V y) { return truth(x == y); });
  table.add_quick(ScalarOp::not_equal, [](V x, V y) { return truth(x != y); });
  table.add_quick(ScalarOp::less, [](V x, V y) { return truth(x < y); });
  table.add_quick(ScalarOp::less_equal, [](V x, V y) { return truth(x <= y); });
  const auto select = [](Vector<std::int32_t, lanes<T>> condition, V x, V y) {
    return lanes_as<LaneOf<BitsOf<V>>>(condition) != 0 ? x : y;
  };
  table.loops.apply[ScalarOp::select][table.dtype] = block_loop<decltype(select), 3, T, std::int32_t, lanes<T>, 4>;
}

template <class T>
void add_bitwise(Entries<T> table) {
  using V = Vector<T>;
  table.add(ScalarOp::bit_and, [](V x, V y) { return x & y; });
  table.add(ScalarOp::bit_or, [](V x, V y) { return x | y; });
  table.add(ScalarOp::bit_xor, [](V x, V y) { return x ^ y; });
}

template <class T>
void add_integers(Loops& loops, DType dtype) {
  using V = Vector<std::make_unsigned_t<T>>;
  const Entries<LaneOf<V>> table{loops, dtype};
  add_arithmetic(table);
  add_ordering(Entries<T>{loops, dtype});
  table.add(ScalarOp::abs, [](V x) { return bits_as<Vector<T>>(x) < 0 ? -x : x; });
  add_bitwise(table);
  table.add(ScalarOp::shift_right, [](V x, V y) { return x >> (y & (sizeof(T) == 8 ? 63U : 31U)); });
}

template <class T>
void add_floats(Entries<T> table) {
  using V = Vector<T>;
  add_arithmetic(table);
  add_ordering(table);
  table.add(ScalarOp::abs, [](V x) { return abs(x); });
  table.add(ScalarOp::floor, [](V x) { return floor(x); });
  table.add(ScalarOp::ceil, [](V x) { return -floor(-x); });
  table.add(ScalarOp::trunc, [](V x) { return with_sign_of(floor(abs(x)), x); });
  table.add(ScalarOp::copysign, [](V x, V y) { return with_sign_of(x, y); });
  table.add(ScalarOp::round, [](V x) { return round(x); });
  table.add_quick(ScalarOp::divide, [](V x, V y) { return x / y; });
}

/// A loop on 16-bit floats that computes in floats.
template <class Op, auto widen, auto narrow>
struct OnHalves {
  Halves operator()(Halves x, Halves y) const { return narrow(Op{}(widen(x), widen(y))); }
};

template <auto widen, auto narrow>
void add_halves(Loops& loops, DType dtype) {
  const auto add = [&]<class Op>(ScalarOp op, Op /*function*/) {
    loops.apply[op][dtype] = block_loop<OnHalves<Op, widen, narrow>, 2, std::uint16_t, std::uint16_t, lanes<float>>;
  };
  add(ScalarOp::add, [](Floats x, Floats y) { return x + y; });
  add(ScalarOp::subtract, [](Floats x, Floats y) { return x - y; });
  add(ScalarOp::multiply, [](Floats x, Floats y) { return x * y; });
  add(ScalarOp::divide, [](Floats x, Floats y) { return x / y; });
  add(ScalarOp::maximum, [](Floats x, Floats y) { return maximum(x, y); });
  add(ScalarOp::minimum, [](Floats x, Floats y) { return minimum(x, y); });
}

void check_range_loop(Index size, void* out, const void* a, const void* b, const void* c) {
  using V = Vector<Index>;
  const auto* const indices = static_cast<const Index*>(a);
  const auto* const starts = static_cast<const Index*>(b);
  const auto* const stops = static_cast<const Index*>(c);
  for_each_vector<lanes<Index>>(size, [&](Index i, Index count) DTENSOR_BODY {
    const V index = load<V>(indices + i, count);
    const auto outside = (index < load<V>(starts + i, count)) | (index >= load<V>(stops + i, count));
    if (any_lane(outside & first_lanes<V>(count))) check_each_index(count, indices + i, starts + i, stops + i);
    store(static_cast<Index*>(out) + i, index, count);
  });
}

void count_loop(Index size, Index* out, Index start, Index step) {
  using V = Vector<std::uint64_t>;
  const auto stride = static_cast<std::uint64_t>(step);
  V values = lane_numbers<V>() * stride + static_cast<std::uint64_t>(start);
  for_each_vector<lanes<Index>, 4>(size, [&](Index i, Index count) DTENSOR_BODY {
    store(out + i, values, count);
    values += stride * lanes<Index>;
  });
}

using Words = Vector<std::uint32_t>;
using Pairs = Vector<std::uint64_t>;

/// The low and the high words of two vectors of pairs, in an order that `weave` undoes.
DTENSOR_SIMD void unweave(Pairs a, Pairs b, Words& low, Words& high) {
  low = bits_as<Words>((a & 0xffffffffU) | (b << 32U));
  high = bits_as<Words>((a >> 32U) | (b & ~std::uint64_t{0xffffffffU}));
}

DTENSOR_SIMD void weave(Words low, Words high, Pairs& a, Pairs& b) {
  Words first;
  Words second;
  unweave(bits_as<Pairs>(low), bits_as<Pairs>(high), first, second);
  a = bits_as<Pairs>(first);
  b = bits_as<Pairs>(second);
}

void threefry_loop(Index size, void* out, const void* keys, const void* counters, const void* /*c*/) {
  constexpr int half = lanes<std::uint64_t>;
  for_each_vector<2 * half>(size, [&](Index i, Index count) DTENSOR_BODY {
    const auto split = [&](const void* data, Words& low, Words& high) DTENSOR_BODY {
      const auto* pairs = static_cast<const std::uint64_t*>(data) + i;
      unweave(load<Pairs>(pairs, count), count > half ? load<Pairs>(pairs + half, count - half) : Pairs{}, low, high);
    };
    constexpr unsigned rotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
    Words key[3];
    Words x;
    Words y;
    split(keys, key[0], key[1]);
    split(counters, x, y);
    key[2] = key[0] ^ key[1] ^ 0x1bd11bdaU;
    x += key[0];
    y += key[1];
#pragma GCC unroll 20
    for (unsigned step = 1; step <= 20; ++step) {
      const unsigned by = rotations[(step - 1) % 8];
      x += y;
      y = ((y << by) | (y >> (32 - by))) ^ x;
      if (step % 4 != 0) continue;
      x += key[step / 4 % 3];
      y += key[(step / 4 + 1) % 3] + step / 4;
    }
    Pairs first;
    Pairs second;
    weave(x, y, first, second);
    store(static_cast<std::uint64_t*>(out) + i, first, count);
    if (count > half) store(static_cast<std::uint64_t*>(out) + i + half, second, count - half);
  });
}

}  // namespace

void add_elementwise_loops(Loops& loops) {
  add_integers<std::int64_t>(loops, DType::i64);
  add_integers<std::int32_t>(loops, DType::i32);
  loops.apply[ScalarOp::check_range][DType::i64] = check_range_loop;
  loops.apply[ScalarOp::threefry][DType::i64] = threefry_loop;

  for (const DType dtype : {DType::i8, DType::u8, DType::boolean}) {
    if (dtype != DType::boolean) add_arithmetic(Entries<std::uint8_t>{loops, dtype});
    add_bitwise(Entries<std::uint8_t>{loops, dtype});
  }
  add_halves<from_f16, to_f16>(loops, DType::f16);
  add_halves<from_bf16, to_bf16>(loops, DType::bf16);

  add_floats(Entries<double>{loops, DType::f64});
  add_floats(Entries<float>{loops, DType::f32});
  loops.count = count_loop;
}

}  // namespace dtensor::cpu::DTENSOR_ISA
