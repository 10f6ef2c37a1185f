// Chains of sums and products, such as a stencil. A few vectors at a time go through all the links in registers, so
// nothing is stored in between, and all the operands stream from memory together.
#include "cpu/kernels/simd.hpp"
#include "cpu/loops.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

constexpr int chained_vectors = 8;

/// The values of `row` from `first` on: of whole vectors, or the first `count` of one.
template <class T, int vectors>
DTENSOR_SIMD void follow(const Link* link, const Link* end, Index row, Index first, Index count, T* out) {
  using V = Vector<T>;
  V values[vectors] = {};
  const auto apply = [&](const auto& operand) DTENSOR_BODY {
    const auto each = [&](const auto& combine) DTENSOR_BODY {
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v) values[v] = combine(values[v], operand(v * lanes<T>));
    };
    if (link->op == Link::Op::add) return each([](V x, V y) DTENSOR_BODY { return x + y; });
    if (link->op == Link::Op::start) return each([](V /*x*/, V y) DTENSOR_BODY { return y; });
    if (link->op == Link::Op::multiply) return each([](V x, V y) DTENSOR_BODY { return x * y; });
    if (link->op == Link::Op::subtract) return each([](V x, V y) DTENSOR_BODY { return x - y; });
    each([](V x, V y) DTENSOR_BODY { return y - x; });
  };
  const auto read = [&](const Link::Operand& operand, const auto& use) DTENSOR_BODY {
    const T* const data = reinterpret_cast<const T*>(operand.data + row * operand.row_bytes);
    if (operand.is_single) return use([value = splat<V>(*data)](int /*at*/) DTENSOR_BODY { return value; });
    use([&](int at) DTENSOR_BODY { return load<V>(data + first + at, count); });
  };
  for (; link != end; ++link) {
    read(link->operands[0], [&](const auto& a) DTENSOR_BODY {
      if (link->operands[1].data == nullptr) return apply(a);
      read(link->operands[1],
           [&](const auto& b) DTENSOR_BODY { apply([&](int at) DTENSOR_BODY { return a(at) * b(at); }); });
    });
  }
#pragma GCC unroll 8
  for (int v = 0; v < vectors; ++v) store(out + v * lanes<T>, values[v], count);
}

template <class T>
void chain_loop(Index rows, Index size, const Tile& out, const Link* links, int length) {
  constexpr Index width = chained_vectors * lanes<T>;
  const Link* const end = links + length;
  for (Index row = 0; row < rows; ++row) {
    T* const to = reinterpret_cast<T*>(out.data) + row * out.row_stride;
    if (size < width) {
      for (Index i = 0; i < size; i += lanes<T>) follow<T, 1>(links, end, row, i, size - i, to + i);
      continue;
    }
    // The last vectors may overlap those before. They are computed first, since the result may overwrite an operand.
    alignas(64) T last[width];
    const bool overlaps = size % width != 0;
    for (Index i = overlaps ? -width : 0; i + width <= size; i += width)
      follow<T, chained_vectors>(links, end, row, i < 0 ? size - width : i, lanes<T>, i < 0 ? last : to + i);
    for (Index at = 0; overlaps && at < width; at += lanes<T>)
      store(to + size - width + at, load<Vector<T>>(last + at));
  }
}

}  // namespace

void add_chain_loops(Loops& loops) {
  loops.chain[DType::f32] = chain_loop<float>;
  loops.chain[DType::f64] = chain_loop<double>;
}

}  // namespace dtensor::cpu::DTENSOR_ISA
