// The arithmetic of a sparse matrix times a dense one. Memory latency bounds it, so rows are fetched well ahead.
#include "cpu/kernels/simd.hpp"
#include "cpu/loops.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

constexpr int line_bytes = 64;
/// The most vectors of a row that stay in registers.
constexpr int strip_vectors = 8;

/// Works on `vectors` vectors of each row from column `first`. Unless `whole`, the last is cut short by the row's end.
template <class T, bool spreads, int vectors, bool whole>
void multiply_strip(const SparseBlock& block, Index first) {
  using V = Vector<T>;
  const Index last_lanes = whole ? lanes<T> : block.columns - first - (vectors - 1) * lanes<T>;
  const auto lanes_in = [&](int v) DTENSOR_BODY { return v == vectors - 1 ? last_lanes : lanes<T>; };
  const auto* values = static_cast<const T*>(block.values);
  const Index* offsets = block.offsets;
  T* by_column = static_cast<T*>(block.by_column) + first;
  Index entry = 0;
  for (const SparseRow* row = block.rows; row < block.rows + block.row_count; ++row) {
    T* own = static_cast<T*>(block.by_row) + row->offset + first;
    V held[vectors];
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) held[v] = load<V>(own + v * lanes<T>, lanes_in(v));
    for (const Index end = row->end; entry < end; ++entry) {
      const auto* ahead = reinterpret_cast<const char*>(by_column + offsets[entry + sparse_lookahead]);
#pragma GCC unroll 8
      for (int byte = 0; byte < vectors * vector_bytes; byte += line_bytes) __builtin_prefetch(ahead + byte);
      const V weight = splat<V>(values[entry]);
      T* other = by_column + offsets[entry];
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v) {
        const V theirs = load<V>(other + v * lanes<T>, lanes_in(v));
        if constexpr (spreads) store(other + v * lanes<T>, multiply_add(weight, held[v], theirs), lanes_in(v));
        if constexpr (!spreads) held[v] = multiply_add(weight, theirs, held[v]);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < vectors && !spreads; ++v) store(own + v * lanes<T>, held[v], lanes_in(v));
  }
}

template <class T, bool spreads>
void multiply_vector(const SparseBlock& block) {
  const auto* values = static_cast<const T*>(block.values);
  T* by_column = static_cast<T*>(block.by_column);
  Index entry = 0;
  for (const SparseRow* row = block.rows; row < block.rows + block.row_count; ++row) {
    T& own = static_cast<T*>(block.by_row)[row->offset];
    T held = own;
    for (const Index end = row->end; entry < end; ++entry) {
      __builtin_prefetch(by_column + block.offsets[entry + sparse_lookahead]);
      if constexpr (spreads) by_column[block.offsets[entry]] += values[entry] * held;
      if constexpr (!spreads) held += values[entry] * by_column[block.offsets[entry]];
    }
    if constexpr (!spreads) own = held;
  }
}

template <class T, bool spreads, int vectors>
void multiply_from(const SparseBlock& block, Index first) {
  constexpr Index strip = Index{vectors} * lanes<T>;
  for (; first + strip <= block.columns; first += strip) multiply_strip<T, spreads, vectors, true>(block, first);
  if (first + strip - lanes<T> < block.columns) return multiply_strip<T, spreads, vectors, false>(block, first);
  if constexpr (vectors > 1) multiply_from<T, spreads, vectors / 2>(block, first);
}

template <class T, bool spreads>
void multiply(const SparseBlock& block) {
  if (block.columns == 1) return multiply_vector<T, spreads>(block);
  multiply_from<T, spreads, strip_vectors>(block, 0);
}

}  // namespace

void add_sparse_loops(Loops& loops) {
  loops.sparse[DType::f32] = {multiply<float, false>, multiply<float, true>};
  loops.sparse[DType::f64] = {multiply<double, false>, multiply<double, true>};
}

}  // namespace dtensor::cpu::DTENSOR_ISA
