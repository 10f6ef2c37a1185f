#include "cpu/dense/multiplier.hpp"

#include <array>
#include <bit>
#include <cstring>
#include <dtensor/graph/kernel.hpp>
#include <optional>

namespace dtensor::cpu::dense {
namespace {

/// A matrix that spans no more than this stays in the first-level cache whatever its strides, and needs no packing.
constexpr Index compact_bytes = 32768;
/// The rows of all the panels that stay in the second-level cache while the rows of `a` pass.
constexpr Index resident_rows = 2048;
/// Elements of a result that are finished together.
constexpr Index finished_elements = 6144;

/// Whether the inner loops take its elements as they are.
bool is_wide(const Matrix& m) { return m.dtype == DType::f32 || m.dtype == DType::f64; }

bool is_compact(const Matrix& m) {
  const Index span = std::max(std::abs(m.rows * m.row_stride), std::abs(m.columns * m.column_stride));
  return is_wide(m) && span * size_of(m.dtype) <= compact_bytes;
}

bool has_wide_rows(const Matrix& m) { return is_wide(m) && m.column_stride == 1; }

/// `T` is unsigned, so that sums wrap, or bool. The rows of `b` are contiguous.
template <class T>
void add_integer_product(const Matrix& a, const Matrix& b, const Matrix& c) {
  const Index columns = c.columns;
  for (Index i = 0; i < c.rows; ++i) {
    auto* const sums = reinterpret_cast<T*>(c.at(i, 0));
    for (Index k = 0; k < a.columns; ++k) {
      const T factor = *reinterpret_cast<const T*>(a.at(i, k));
      const auto* const row = reinterpret_cast<const T*>(b.at(k, 0));
      for (Index j = 0; j < columns; ++j) sums[j] = static_cast<T>(sums[j] + factor * row[j]);
    }
  }
}

void add_integer_product(const Matrix& a, const Matrix& b, const Matrix& c) {
  if (c.dtype == DType::i64) return add_integer_product<std::uint64_t>(a, b, c);
  if (c.dtype == DType::i32) return add_integer_product<std::uint32_t>(a, b, c);
  if (c.dtype == DType::boolean) return add_integer_product<bool>(a, b, c);
  add_integer_product<std::uint8_t>(a, b, c);
}

/// Contiguous rows of 16-bit elements, with each two seen as one f32.
Matrix as_pairs(const Matrix& m) { return {m.data, DType::f32, m.rows, m.columns / 2, m.row_stride / 2, 1}; }

/// Aims a Lookahead at one block of `b` after another. A block is runs of memory: its rows, or its columns.
class BlockFetcher {
 public:
  /// Each block is like `first`, and is fetched during `turns` blocks of results in registers, of `steps` each.
  BlockFetcher(const Matrix& first, Index turns, Index steps) {
    constexpr Index line = 64;
    const Matrix runs = first.column_stride == 1 ? first : first.transposed();
    const Index stride = runs.row_stride * size_of(runs.dtype);
    const Index length = round_up(runs.columns * size_of(runs.dtype), line);
    const Index each_turn = std::min(detail::ceil_divide(runs.rows, turns), Lookahead::lines);
    step_ = each_turn * stride;
    delay_ = turns - detail::ceil_divide(runs.rows, each_turn);
    // Asking for a line more than once spreads the fetching over the depth, which matters when there is much of it.
    const Index wanted = 2 * each_turn * length / line;
    pairs_ = std::clamp<Index>(std::min(steps / Lookahead::steps_per_pair, wanted), 1, Lookahead::lines / 2);
    const Index bytes_each = detail::ceil_divide(each_turn * length, 2 * pairs_);
    Index run = 0;
    Index along = 0;
    for (Index slot = 0; slot < 2 * pairs_; ++slot) {
      offsets_[slot] = static_cast<std::int32_t>(run + along);
      for (along += bytes_each; along >= length; along -= length) run += stride;
    }
  }

  /// Whether `b` is too large to be in the cache already, and lies in runs.
  static bool pays_for(const Matrix& b) {
    return b.rows * b.columns >= 16384 && (b.row_stride == 1 || b.column_stride == 1);
  }

  [[nodiscard]] Lookahead aimed_at(const std::byte* block) const {
    return {block, offsets_.data(), pairs_, step_, delay_};
  }

 private:
  std::array<std::int32_t, Lookahead::lines> offsets_{};
  Index pairs_;
  Index step_;
  Index delay_;
};

}  // namespace

void clear(const Matrix& matrix) {
  for (Index i = 0; i < matrix.rows; ++i) std::memset(matrix.at(i, 0), 0, matrix.columns * size_of(matrix.dtype));
}

Temporary::Temporary(DType type, Index row_count, Index column_count, Index stride)
    : Matrix{nullptr, type, row_count, column_count, std::max({stride, column_count, Index{1}}), 1},
      memory_(rows * row_stride * size_of(type)) {
  data = memory_.data();
}

Temporary::Temporary(const Multiplier& multiplier, const Matrix& from, Index stride)
    : Temporary(detail::widened(from.dtype), from.rows, from.columns, stride) {
  multiplier.copy(from, *this);
}

Multiplier::Multiplier(const Loops& loops) : Multiplier(loops, DTENSOR_FOR_ISA(loops.isa, dense_routines)()) {}

void Multiplier::copy(const Matrix& from, const Matrix& to) const {
  if (to.rows == 0 || to.columns == 0) return;
  // Only the general copy has a vector loop for every other element, as in a convolution of stride 2.
  const bool skips = from.dtype == to.dtype && from.column_stride == 2 && from.row_stride != 1;
  if (has_wide_rows(to) && detail::widened(from.dtype) == to.dtype && !skips) return routines_.widen(from, to);
  copy_tile(loops_, to.rows, to.columns, from.dtype, from.tile(), to.dtype, to.tile());
}

void Multiplier::sum_rows(const Matrix& rows, const Matrix& total) const {
  alignas(double) std::byte one[sizeof(double)];
  Scalar(1).store(rows.dtype, one);
  multiply({one, rows.dtype, 1, rows.rows, 0, 0}, rows, total, {});
}

bool Multiplier::is_skinny(const Matrix& a, const Matrix& b) {
  return a.rows <= skinny_rows && (b.row_stride == 1 || b.column_stride == 1);
}

bool Multiplier::reads_in_place(const Matrix& a, Index columns) {
  // Rows that are whole pages apart compete for the same sets of the first-level cache.
  constexpr Index page_bytes = 4096;
  return has_wide_rows(a) && (a.row_stride * size_of(a.dtype) % page_bytes != 0 || columns < 2 * block_columns);
}

bool Multiplier::goes_by_pairs(const Matrix& a, const Matrix& b) const {
  if (routines_.multiply_pairs == nullptr || keeps_order() || a.dtype != DType::bf16 || b.dtype != DType::bf16)
    return false;
  const bool has_pairs =
      b.row_stride == 1 && b.column_stride % 2 == 0 && std::bit_cast<std::uintptr_t>(b.data) % 4 == 0;
  return b.rows % 2 == 0 && (b.column_stride == 1 || has_pairs);
}

Pieces Multiplier::depth_blocks(Index depth, Index element_bytes) const {
  if (keeps_order()) return {depth, backend::ordered_block};
  return Pieces::at_most(depth, block_depth * size_of(DType::f32) / element_bytes, 64 / element_bytes);
}

/// For a block of `b` whose panels have so many rows.
Pieces Multiplier::column_blocks(const Matrix& c, Index steps) const {
  const Index width = panel_width(c.dtype);
  const Index usual = std::clamp<Index>(resident_rows / steps, 4, 16) * width;
  // One more panel is better than a last block that has hardly any work for each row of `a`.
  const Index rest = c.columns % usual;
  return Pieces::at_most(c.columns, rest > 0 && rest <= width ? usual + width : usual, width);
}

void Multiplier::multiply(const Matrix& a, const Shifted& b, const Matrix& c, bool add) const {
  std::optional<Temporary> staged;
  const Matrix left = readable(a, b.columns, false, staged);
  if (a.rows <= 2) return routines_.multiply_shifted(left, b, c, add);
  const Index width = panel_width(c.dtype);
  const Pieces columns = column_blocks(c, b.rows);
  const Scratch panels(b.rows * columns.length * size_of(DType::f32));
  for (Index j = 0; j < columns.count(); ++j) {
    routines_.pack_shifted({b.data + columns[j].start, b.offsets, b.rows, columns[j].size()}, panels.data<float>());
    multiply_block(routines_.multiply_panels, left, {panels.data<float>(), width, b.rows * width},
                   c.column_range(columns[j]), add, nullptr);
  }
}

void Multiplier::multiply(const Matrix& a, const Matrix& b, const Matrix& c, const Options& options) const {
  if (c.rows == 0 || c.columns == 0) return;
  if (a.columns == 0) {
    if (!options.add) clear(c);
  } else if (!is_float(c.dtype)) {
    multiply_integers(a, b, c, options.add);
  } else if (is_skinny(a, b) && (!keeps_order() || b.column_stride == 1)) {
    multiply_skinny(a, b, c, options.add);
  } else {
    const Pieces rows = Pieces::at_most(c.rows, block_rows, register_rows);
    for (Index i = 0; i < rows.count(); ++i)
      multiply_panels(a.row_range(rows[i]), b, c.row_range(rows[i]), options, rows[i].start);
    return;
  }
  if (options.finished != nullptr) (*options.finished)({0, c.rows}, {0, c.columns});
}

void Multiplier::multiply_skinny(const Matrix& a, const Matrix& b, const Matrix& c, bool add) const {
  const Pieces depth{a.columns, keeps_order() ? backend::ordered_block : 4096};
  const auto loop = keeps_order() ? routines_.multiply_in_order : routines_.multiply_skinny;
  for (Index d = 0; d < depth.count(); ++d) {
    const Matrix left = a.column_range(depth[d]);
    std::optional<Temporary> staged;
    loop(has_wide_rows(left) ? left : staged.emplace(*this, left), b.row_range(depth[d]), c, add || d > 0);
  }
}

/// For a product of `rows`. The result may refer to `b`.
Panels Multiplier::panels_of(const Matrix& b, Index rows, std::optional<Scratch>& room) const {
  const Index width = panel_width(b.dtype);
  if (has_wide_rows(b) && is_compact(b) && b.columns % lanes(b.dtype) == 0) return {b.data, b.row_stride, width};
  std::byte* const panels = room.emplace(b.rows * round_up(b.columns, width) * sum_bytes(b.dtype)).data();
  const bool packs_later = b.column_stride == 1 && b.columns % width == 0 && rows >= least_packing_rows;
  if (!packs_later) routines_.pack(b, panels, b.rows * width);
  return {.data = panels, .row_stride = width, .panel_stride = b.rows * width, .unpacked = packs_later ? &b : nullptr};
}

Panels Multiplier::pairs_of(const Matrix& b, std::optional<Scratch>& room) const {
  const Index width = panel_width(b.dtype);
  const Index pairs = b.rows / 2;
  auto* const panels = room.emplace(pairs * round_up(b.columns, width) * size_of(DType::f32)).data<float>();
  if (b.column_stride == 1) {
    routines_.pack_pairs(b, panels);
  } else {
    routines_.pack(as_pairs(b.transposed()).transposed(), panels, pairs * width);
  }
  return {panels, width, pairs * width};
}

/// `a` as the inner loop reads it well for a product of so many `columns`, in `room` if need be.
Matrix Multiplier::readable(const Matrix& a, Index columns, bool by_pairs, std::optional<Temporary>& room) const {
  if (by_pairs) {
    copy(a, room.emplace(a.dtype, a.rows, a.columns, 2 * spread_stride(a.columns / 2)));
    return as_pairs(*room);
  }
  return reads_in_place(a, columns) || is_compact(a) ? a : room.emplace(*this, a, spread_stride(a.columns));
}

void Multiplier::multiply_block(PanelLoop loop, const Matrix& a, Panels b, const Matrix& c, bool add,
                                const Finished* finished) const {
  if (finished == nullptr) return loop(a, b, c, add);
  const Pieces rows = Pieces::at_most(c.rows, finished_elements / c.columns, register_rows);
  for (Index i = 0; i < rows.count(); ++i) {
    loop(a.row_range(rows[i]), b, c.row_range(rows[i]), add);
    b.unpacked = nullptr;
    (*finished)(rows[i], {0, c.columns});
  }
}

void Multiplier::multiply_panels(const Matrix& a, const Matrix& b, const Matrix& c, const Options& options,
                                 Index first_row) const {
  const bool by_pairs = goes_by_pairs(a, b);
  const Index pairing = by_pairs ? 2 : 1;
  const Pieces depth = depth_blocks(b.rows, size_of(c.dtype) / pairing);
  const Pieces columns = column_blocks(c, depth.length / pairing);
  std::optional<BlockFetcher> fetcher;
  if (BlockFetcher::pays_for(b)) {
    const Index panels = detail::ceil_divide(columns[0].size(), panel_width(c.dtype));
    fetcher.emplace(b.block(depth[0], columns[0]), panels * detail::ceil_divide(c.rows, register_rows),
                    depth[0].size() / pairing);
  }
  // After the last block, this thread most likely takes the columns that follow.
  const auto block_after = [&](Index d, Index j) {
    if (j + 1 < columns.count()) return b.at(depth[d].start, columns[j].stop);
    return d + 1 < depth.count() ? b.at(depth[d].stop, 0) : b.at(0, b.columns);
  };
  for (Index d = 0; d < depth.count(); ++d) {
    std::optional<Temporary> staged;
    const Matrix left = readable(a.column_range(depth[d]), c.columns, by_pairs, staged);
    const bool reports = options.finished != nullptr && d + 1 == depth.count();
    for (Index j = 0; j < columns.count(); ++j) {
      const auto report = [&](Interval down, Interval across) {
        (*options.finished)({first_row + down.start, first_row + down.stop},
                            {columns[j].start + across.start, columns[j].start + across.stop});
      };
      const Finished finished = report;
      std::optional<Scratch> room;
      const Matrix block = b.block(depth[d], columns[j]);
      Panels right = by_pairs ? pairs_of(block, room) : panels_of(block, c.rows, room);
      Lookahead next{};
      if (fetcher) right.next = &(next = fetcher->aimed_at(block_after(d, j)));
      right.upcoming = options.upcoming;
      multiply_block(by_pairs ? routines_.multiply_pairs : routines_.multiply_panels, left, right,
                     c.column_range(columns[j]), options.add || d > 0, reports ? &finished : nullptr);
    }
  }
}

void Multiplier::multiply_integers(const Matrix& a, const Matrix& b, const Matrix& c, bool add) const {
  if (!add) clear(c);
  const Pieces depth = depth_blocks(b.rows, size_of(c.dtype));
  const Pieces columns = Pieces::at_most(c.columns, block_columns);
  for (Index d = 0; d < depth.count(); ++d) {
    const Temporary left(*this, a.column_range(depth[d]));
    for (Index j = 0; j < columns.count(); ++j)
      add_integer_product(left, Temporary(*this, b.block(depth[d], columns[j])), c.column_range(columns[j]));
  }
}

}  // namespace dtensor::cpu::dense
