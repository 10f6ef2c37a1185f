// The matrix product on a block that fits the cache, for any instruction that adds products to a vector of sums. A few
// rows of `a` stay in the first-level cache, read where they lie, while the panels of `b` stream past from the second.
#pragma once
#include "cpu/kernels/dense/leaves.hpp"

namespace dtensor::cpu::DTENSOR_ISA {

inline constexpr int register_rows = dense::register_rows;

/// A few rows of `a` and `c`, and some panels of `b`.
template <class Sum>
struct Strip {
  const Sum* a;
  Index a_row_stride;
  Index a_depth_stride;
  const Sum* b;
  Index panels;
  Sum* c;
  Index c_row_stride;
  Index depth;
  bool add;
  const dense::Panels& all;
  dense::Lookahead& next;
};

/// Takes whole rows off the queue, until it has asked for about `lines`.
inline void fetch_some(dense::Upcoming& upcoming, Index lines) {
  while (lines > 0 && upcoming.first < upcoming.end) {
    dense::Upcoming::Rows& rows = upcoming.queue[upcoming.first];
    for (Index at = 0; at < rows.length; at += cache_line, --lines) __builtin_prefetch(rows.data + at, 0, 2);
    rows.data += rows.stride;
    if (--rows.count == 0) ++upcoming.first;
  }
}

/// The sums for one panel, which stay in registers. `Source` is the type from which the panel is written, or void.
template <class Products, int Rows, int Vectors, class Source, class Sum>
class RegisterBlock {
  using V = Vector<Sum>;

 public:
  DTENSOR_SIMD RegisterBlock(const Strip<Sum>& strip, Index panel)
      : upper_(strip.a),
        lower_(strip.a + half * strip.a_row_stride),
        a_row_bytes_(strip.a_row_stride * Index{sizeof(Sum)}),
        a_stride_(strip.a_depth_stride),
        b_(strip.b + panel * strip.all.panel_stride),
        b_stride_(strip.all.row_stride) {
    if constexpr (!std::is_void_v<Source>) {
      source_ = reinterpret_cast<const Source*>(strip.all.unpacked->data) + panel * panel_width<Sum>;
      source_stride_ = strip.all.unpacked->row_stride;
    }
  }

  /// Goes through the depth. It fetches two of the rows of `a` that come next, and some lines of the next `b`: the
  /// processor foresees neither.
  DTENSOR_SIMD void multiply(Index depth, Index next_row, dense::Lookahead& next) {
    constexpr int turn = dense::Lookahead::steps_per_pair;
    Index ahead = next_row * a_row_bytes_;
    Index pairs = 0;
    if (--next.delay < 0) {
      const std::byte* const at = next.at;
      next.at += next.step;
      pairs = least(next.pairs, depth / turn);
      for (const std::int32_t *offset = next.offsets, *end = offset + 2 * pairs; offset != end; offset += 2) {
        __builtin_prefetch(at + offset[0], 0, 2);
        steps<turn / 2>();
        __builtin_prefetch(at + offset[1], 0, 2);
        steps<turn / 2>();
        fetch_rows(ahead);
      }
    }
    Index left = depth - pairs * turn;
    for (; left >= 2 * turn; left -= 2 * turn) {
      steps<2 * turn>();
      fetch_rows(ahead);
    }
    for (; left > 0; --left) steps<1>();
  }

  DTENSOR_SIMD static void fetch(const Sum* c, Index stride) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i, c += stride) {
      forget_origin(c);
#pragma GCC unroll 8
      for (int j = 0; j < Vectors * lanes<Sum>; j += cache_line / sizeof(Sum)) __builtin_prefetch(c + j, 1);
      __builtin_prefetch(c + Vectors * lanes<Sum> - 1, 1);
    }
  }

  template <bool add>
  DTENSOR_SIMD void write(Sum* c, Index stride) const {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i, c += stride) {
      forget_origin(c);
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j)
        store(c + j * lanes<Sum>, add ? sums_[i][j] + read(c + j * lanes<Sum>) : sums_[i][j]);
    }
  }

 private:
  /// Two pointers and one stride reach all the rows, which leaves registers for the rest.
  static constexpr int half = register_rows / 2;

  DTENSOR_SIMD void fetch_rows(Index ahead) const {
    const auto* const row = reinterpret_cast<const std::byte*>(upper_) + ahead;
    __builtin_prefetch(row, 0, 2);
    __builtin_prefetch(row + a_row_bytes_, 0, 2);
  }

  template <int count>
  DTENSOR_SIMD void steps() {
#pragma GCC unroll 8
    for (int k = 0; k < count; ++k) step();
  }

  DTENSOR_SIMD void step() {
    V across[Vectors];
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      if constexpr (std::is_void_v<Source>) {
        across[j] = read(b_ + j * lanes<Sum>);
      } else {
        store(const_cast<Sum*>(b_) + j * lanes<Sum>, across[j] = read(source_ + j * lanes<Sum>));
      }
    }
    if constexpr (!std::is_void_v<Source>) {
      // Rows that lie far apart share a few sets of the second-level cache, so most have gone on to the third.
      constexpr Index rows_ahead = 24;
      for (int j = 0; j < panel_width<Sum>; j += cache_line / sizeof(Source))
        __builtin_prefetch(source_ + rows_ahead * source_stride_ + j, 0, 2);
      source_ += source_stride_;
    }
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const auto* const row = reinterpret_cast<const std::byte*>(i < half ? upper_ : lower_) + i % half * a_row_bytes_;
      const V factor = splat<V>(load<Sum>(row));
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) sums_[i][j] = Products::add(factor, across[j], sums_[i][j]);
    }
    upper_ += a_stride_;
    lower_ += a_stride_;
    b_ += b_stride_;
    forget_origin(upper_);
    if (Rows > half) forget_origin(lower_);
    forget_origin(b_);
  }

  V sums_[Rows][Vectors] = {};
  const Sum* upper_;
  const Sum* lower_;
  Index a_row_bytes_;
  Index a_stride_;
  const Sum* b_;
  Index b_stride_;
  const Source* source_ = nullptr;
  Index source_stride_ = 0;
};

template <class Products, int Rows, int Vectors, class Source = void, class Sum>
[[gnu::noinline]] void multiply_in_registers(const Strip<Sum>& strip) {
  using Block = RegisterBlock<Products, Rows, Vectors, Source, Sum>;
  for (Index panel = 0; panel < strip.panels; ++panel) {
    if (strip.all.upcoming != nullptr) fetch_some(*strip.all.upcoming, least(strip.depth / 2, 48));
    Sum* const c = strip.c + panel * panel_width<Sum>;
    Block::fetch(c, strip.c_row_stride);
    Block block(strip, panel);
    block.multiply(strip.depth, Rows + 2 * least(panel, register_rows / 2 - 1), strip.next);
    strip.add ? block.template write<true>(c, strip.c_row_stride) : block.template write<false>(c, strip.c_row_stride);
  }
}

template <class Products, class Sum>
void multiply_whole_vectors(const Strip<Sum>& strip, Index rows, Index vectors) {
  visit_count<register_rows>(rows, [&]<int Rows>() {
    visit_count<panel_vectors>(vectors, [&]<int Vectors>() { multiply_in_registers<Products, Rows, Vectors>(strip); });
  });
}

template <class Products, class Sum>
void multiply_while_packing(const Strip<Sum>& strip, Index rows) {
  visit_float(strip.all.unpacked->dtype, [&]<class T>(T) {
    if constexpr (std::is_same_v<SumOf<T>, Sum>) {
      constexpr int fewer = dense::least_packing_rows - 1;
      visit_count<register_rows - fewer>(
          rows - fewer, [&]<int More>() { multiply_in_registers<Products, fewer + More, panel_vectors, T>(strip); });
    }
  });
}

/// For the panel that follows those of `strip`, and has fewer columns.
template <class Products, class Sum>
void multiply_last_panel(Strip<Sum> strip, Index rows, Index columns) {
  strip.b += strip.panels * strip.all.panel_stride;
  strip.c += strip.panels * panel_width<Sum>;
  strip.panels = 1;
  if (columns % lanes<Sum> == 0) return multiply_whole_vectors<Products>(strip, rows, columns / lanes<Sum>);
  alignas(cache_line) Sum sums[register_rows * panel_width<Sum>];
  Strip<Sum> padded = strip;
  padded.c = sums;
  padded.c_row_stride = panel_width<Sum>;
  padded.add = false;
  multiply_whole_vectors<Products>(padded, rows, columns / lanes<Sum> + 1);
  for (Index i = 0; i < rows; ++i) {
    Sum* const to = strip.c + i * strip.c_row_stride;
    const Sum* const from = sums + i * panel_width<Sum>;
    for (Index j = 0; j < columns; ++j) to[j] = strip.add ? to[j] + from[j] : from[j];
  }
}

template <class Products, class Sum = float, bool may_pack = false>
void multiply_blocks(const Matrix& a, const dense::Panels& b, const Matrix& c, bool add) {
  dense::Lookahead nothing{nullptr, nullptr, 0, 0, INT64_MAX};
  Strip<Sum> strip{nullptr,
                   a.row_stride,
                   a.column_stride,
                   static_cast<const Sum*>(b.data),
                   c.columns / panel_width<Sum>,
                   nullptr,
                   c.row_stride,
                   a.columns,
                   add,
                   b,
                   b.next != nullptr ? *b.next : nothing};
  for (Index row = 0, rows = 0; row < c.rows; row += rows) {
    // One or two rows have too few sums to hide the latency of an addition, so the last two blocks are evened out.
    const Index left = c.rows - row;
    rows = left > register_rows && left < register_rows + 3 ? 4 : least(left, register_rows);
    strip.a = reinterpret_cast<const Sum*>(a.data) + row * a.row_stride;
    strip.c = reinterpret_cast<Sum*>(c.data) + row * c.row_stride;
    if (!may_pack || row > 0 || b.unpacked == nullptr) {
      multiply_whole_vectors<Products>(strip, rows, panel_vectors);
    } else if constexpr (may_pack) {
      multiply_while_packing<Products>(strip, rows);
    }
    if (const Index rest = c.columns % panel_width<Sum>) multiply_last_panel<Products>(strip, rows, rest);
  }
}

}  // namespace dtensor::cpu::DTENSOR_ISA
