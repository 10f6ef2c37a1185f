// Turns functions of vectors into the loops of the table.
#pragma once
#include "cpu/kernels/simd.hpp"
#include "cpu/loops.hpp"

namespace dtensor::cpu::DTENSOR_ISA {

using backend::ScalarOp;
using Doubles = Vector<double>;

/// `Op` takes one to three vectors of `T`, except that the first is of `First`. A short one gains from a `group`.
template <class Op, int arity, class T, class First = T, int width = lanes<T>, int group = 1>
[[gnu::flatten]] void block_loop(Index size, void* out, const void* a, const void* b, const void* c) {
  for_each_vector<width, group>(size, [&](Index i, Index count) DTENSOR_BODY {
    const auto operand = [&](const void* data)
                             DTENSOR_BODY { return load<Vector<T, width>>(static_cast<const T*>(data) + i, count); };
    const auto put = [&]<class V>(V value) DTENSOR_BODY { store(static_cast<LaneOf<V>*>(out) + i, value, count); };
    const auto first = load<Vector<First, width>>(static_cast<const First*>(a) + i, count);
    if constexpr (arity == 1) put(Op{}(first));
    if constexpr (arity == 2) put(Op{}(first, operand(b)));
    if constexpr (arity == 3) put(Op{}(first, operand(b), operand(c)));
  });
}

/// For an `Op` of a few instructions. Operand number `single`, if there is such a one, is one element for all.
template <class Op, class T, int single>
[[gnu::flatten]] void quick_loop(Index size, void* out, const void* a, const void* b, const void* /*c*/) {
  using V = Vector<T>;
  const V one = single < 0 ? V{} : splat<V>(*static_cast<const T*>(single == 0 ? a : b));
  for_each_vector<lanes<T>, 4>(size, [&](Index i, Index count) DTENSOR_BODY {
    const auto operand = [&](int number, const void* data) DTENSOR_BODY {
      return number == single ? one : load<V>(static_cast<const T*>(data) + i, count);
    };
    const auto value = Op{}(operand(0, a), operand(1, b));
    store(static_cast<LaneOf<decltype(value)>*>(out) + i, value, count);
  });
}

/// As `quick_loop`, but past the caches, to whole lines.
template <class Op, class T>
[[gnu::flatten]] void streaming_loop(Index size, void* out, const void* a, const void* b, const void* /*c*/) {
  const auto operand = [](const void* data, Index i)
                           DTENSOR_BODY { return load<Vector<T>>(static_cast<const T*>(data) + i); };
#pragma GCC unroll 2
  for (Index i = 0; i < size; i += lanes<T>) stream(static_cast<T*>(out) + i, Op{}(operand(a, i), operand(b, i)));
  end_streaming();
}

/// Adds loops on `T` to the table for `dtype`.
template <class T>
struct Entries {
  template <class Op>
  void add(ScalarOp op, Op /*function*/) const {
    loops.apply[op][dtype] = block_loop<Op, (std::is_invocable_v<Op, Vector<T>> ? 1 : 2), T>;
  }
  /// For the commonest ops of two operands, which wide types have in more forms.
  template <class Op>
  void add_quick(ScalarOp op, [[maybe_unused]] Op function) const {
    if constexpr (std::is_floating_point_v<T> || sizeof(T) == 8) {
      loops.apply[op][dtype] = quick_loop<Op, T, -1>;
      loops.apply_to_one[0][op][dtype] = quick_loop<Op, T, 0>;
      loops.apply_to_one[1][op][dtype] = quick_loop<Op, T, 1>;
      if constexpr (std::is_same_v<decltype(function(Vector<T>{}, Vector<T>{})), Vector<T>>)
        loops.apply_past_caches[op][dtype] = streaming_loop<Op, T>;
    } else {
      add(op, function);
    }
  }
  Loops& loops;
  DType dtype;
};

}  // namespace dtensor::cpu::DTENSOR_ISA
