// The arithmetic of a sparse matrix times a dense one. Memory latency bounds it, so rows are fetched well ahead, and
// all other work happens while they arrive.
#include "cpu/kernels/simd.hpp"
#include "cpu/sparse_block.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

constexpr int line_bytes = 64;
/// The most vectors of a row that stay in registers.
constexpr int strip_vectors = 8;
/// How many entries ahead their rows are fetched, if those are short, and how many the entries themselves.
constexpr int rows_ahead = 64;
constexpr int entries_ahead = 256;

/// Divides keys by the width with a multiplication.
class Keys {
 public:
  explicit Keys(Index width) : width_(width), reciprocal_(~std::uint64_t{0} / static_cast<std::uint64_t>(width)) {}

  [[nodiscard]] Index row(Index key) const {
    __extension__ using Wide = unsigned __int128;
    const auto row_or_one_less = static_cast<Index>(Wide{reciprocal_} * static_cast<std::uint64_t>(key) >> 64U);
    return row_or_one_less + static_cast<Index>(key - row_or_one_less * width_ >= width_);
  }
  [[nodiscard]] Index column(Index key) const { return key - row(key) * width_; }

 private:
  Index width_;
  std::uint64_t reciprocal_;
};

/// `vectors` vectors of a row. Unless `whole`, the last has only `last_lanes`. With no vectors, it is one number.
template <class T, int vectors, bool whole>
struct Strip {
  using V = std::conditional_t<vectors == 0, T, Vector<T>>;
  static constexpr int parts = vectors == 0 ? 1 : vectors;
  static constexpr int lines = (parts * static_cast<int>(sizeof(V)) + line_bytes - 1) / line_bytes;

  [[nodiscard]] Index lanes_in(int part) const { return whole || part < parts - 1 ? lanes<T> : last_lanes; }
  [[nodiscard]] V read(const T* row, int part) const {
    if constexpr (vectors == 0) return *row;
    if constexpr (vectors > 0) return load<V>(row + part * lanes<T>, lanes_in(part));
  }
  void write(T* row, int part, V value) const {
    if constexpr (vectors == 0) *row = value;
    if constexpr (vectors > 0) store(row + part * lanes<T>, value, lanes_in(part));
  }
  /// Not fused, so that it rounds as the product does that is made of simpler kernels.
  [[nodiscard]] static V add_product(T weight, V factor, V sum) { return weight * factor + sum; }

  Index last_lanes;
};

/// Works on one strip of each row, from column `first`.
template <class T, bool spreads, int vectors, bool whole>
[[gnu::flatten]] void multiply_strip(const SparseBlock& given, Index first) {
  using S = Strip<T, vectors, whole>;
  const SparseBlock block = given;  // A copy that no store can change.
  const S strip{block.columns - first - (vectors - 1) * lanes<T>};
  const Keys keys(block.width);
  const auto row_of = [&](const SparseOperand& matrix, Index row) {
    return static_cast<T*>(matrix.data) + (row - matrix.origin) * matrix.stride + first;
  };
  const auto* values = static_cast<const T*>(block.values);
  Index entry = 0;
  for (Index row = block.first_row; row < block.last_row; ++row) {
    if (spreads && entry == block.count) return;
    if (spreads) row = keys.row(block.keys[entry]);
    T* own = row_of(block.by_row, row);
    typename S::V held[S::parts]{};
#pragma GCC unroll 8
    for (int v = 0; v < S::parts && spreads; ++v) held[v] = strip.read(own, v);
    const Index start = row * block.width;
    for (; entry < block.count && block.keys[entry] - start < block.width; ++entry) {
      const auto later = [&](Index distance) { return entry + distance < block.count ? entry + distance : entry; };
      __builtin_prefetch(block.keys + later(entries_ahead));
      __builtin_prefetch(values + later(entries_ahead));
      const T* ahead =
          row_of(block.by_column, keys.column(block.keys[later(S::lines > 4 ? rows_ahead / 2 : rows_ahead)]));
#pragma GCC unroll 8
      for (int line = 0; line < S::lines; ++line)
        __builtin_prefetch(reinterpret_cast<const char*>(ahead) + line * line_bytes);
      T* other = row_of(block.by_column, block.keys[entry] - start);
      const T weight = values[entry];
#pragma GCC unroll 8
      for (int v = 0; v < S::parts; ++v) {
        if constexpr (spreads) strip.write(other, v, S::add_product(weight, held[v], strip.read(other, v)));
        if constexpr (!spreads) held[v] = S::add_product(weight, strip.read(other, v), held[v]);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < S::parts && !spreads; ++v) strip.write(own, v, held[v]);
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
  if (block.columns == 1) return multiply_strip<T, spreads, 0, true>(block, 0);
  multiply_from<T, spreads, strip_vectors>(block, 0);
}

}  // namespace

void add_sparse_loops(Loops& loops) {
  loops.sparse[DType::f32] = {multiply<float, false>, multiply<float, true>};
  loops.sparse[DType::f64] = {multiply<double, false>, multiply<double, true>};
}

}  // namespace dtensor::cpu::DTENSOR_ISA
