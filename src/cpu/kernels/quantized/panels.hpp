// Many rows of x times quantized weights. A stretch of a few rows of weights is unpacked so that each lane holds one
// row. It stays in the first-level cache while all of x passes by, and no sum has to cross lanes.
#pragma once
#include "cpu/kernels/quantized/blocks.hpp"

namespace dtensor::cpu::DTENSOR_ISA::integer_dots {

/// The tile of products that is held in registers.
inline constexpr int weight_rows = vector_bytes == 64 ? 32 : 16;
inline constexpr int weight_vectors = weight_rows / lanes<float>;
inline constexpr int x_rows = vector_bytes == 64 ? 8 : 4;

/// Calls `visit(i, column)` for each column of the square `rows`.
template <class V, class Visit>
DTENSOR_SIMD void for_each_column(const V (&rows)[unit_lanes], const Visit& visit) {
  // Within each 16 bytes, these take the lanes or the pairs of lanes from one half of `a` and of `b` in turn.
  const auto zip = [&]<int width, int half>(V a, V b) DTENSOR_BODY {
    return [&]<int... i>(std::integer_sequence<int, i...>) DTENSOR_BODY {
      return __builtin_shufflevector(
          a, b, (i / 4 * 4 + 2 * half + (width == 1 ? i % 4 / 2 : i % 2) + i / width % 2 * unit_lanes)...);
    }(std::make_integer_sequence<int, unit_lanes>{});
  };
  V columns[unit_lanes];
#pragma GCC unroll 2
  for (int i = 0; i < unit_lanes; i += 4) {
    const V low[] = {zip.template operator()<1, 0>(rows[i], rows[i + 1]),
                     zip.template operator()<1, 0>(rows[i + 2], rows[i + 3])};
    const V high[] = {zip.template operator()<1, 1>(rows[i], rows[i + 1]),
                      zip.template operator()<1, 1>(rows[i + 2], rows[i + 3])};
    columns[i] = zip.template operator()<2, 0>(low[0], low[1]);
    columns[i + 1] = zip.template operator()<2, 1>(low[0], low[1]);
    columns[i + 2] = zip.template operator()<2, 0>(high[0], high[1]);
    columns[i + 3] = zip.template operator()<2, 1>(high[0], high[1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    if constexpr (lanes_of<V> == 4) {
      visit(i, columns[i]);
    } else {
      visit(i, __builtin_shufflevector(columns[i], columns[i + 4], 0, 1, 2, 3, 8, 9, 10, 11));
      visit(i + 4, __builtin_shufflevector(columns[i], columns[i + 4], 4, 5, 6, 7, 12, 13, 14, 15));
    }
  }
}

/// Stores column i at `to + i * weight_rows`.
template <class V>
DTENSOR_SIMD void store_columns(const V (&rows)[unit_lanes], LaneOf<V>* to) {
  for_each_column(rows, [&](int i, V column) DTENSOR_BODY { store(to + i * weight_rows, column); });
}

/// A step is four codes along the depth. Codes too wide for short sums have their upper four bits in a second plane.
struct alignas(64) UnpackedPanel {
  std::int32_t codes[2][quantized::stretch_depth / 4][weight_rows];
  float scales[quantized::most_groups][weight_rows];
  float offsets[quantized::most_groups][weight_rows];
};

/// Rows past the last of `weights` repeat it.
template <class Format, int planes>
[[gnu::noinline]] void unpack_panel(const quantized::Weights& weights, Index offset, int depth, UnpackedPanel& panel) {
  for (int top = 0; top < weight_rows; top += unit_lanes) {
    const std::byte* rows[unit_lanes];
    for (int i = 0; i < unit_lanes; ++i)
      rows[i] = weights.data + offset + (top + i < weights.rows ? top + i : weights.rows - 1) * weights.row_stride;
    for (int index = 0; index < Format::group_vectors; ++index) {
      UnitFloats scales[unit_lanes];
      UnitFloats offsets[unit_lanes];
      for (int i = 0; i < unit_lanes; ++i) {
        const auto groups = Format::groups(rows[i], index, depth);
        scales[i] = groups.scales;
        offsets[i] = groups.offsets;
      }
      store_columns(scales, &panel.scales[index * unit_lanes][top]);
      if (Format::has_offsets) store_columns(offsets, &panel.offsets[index * unit_lanes][top]);
    }
    // Bytes that hold two sets of four bits are turned once for both.
    constexpr int run = Format::format.low.run;
    constexpr bool has_two_units = Format::bits == 4 && run % unit_codes == 0;
    for (int first = 0; first < depth; first += unit_codes) {
      if (has_two_units && first / run % 2 == 1) continue;
      UnitInts codes[unit_lanes];
#pragma GCC unroll 8
      for (int i = 0; i < unit_lanes; ++i)
        codes[i] = has_two_units ? Format::bytes_of(rows[i], first) : Format::codes(rows[i], first);
      std::int32_t* const lower = &panel.codes[0][first / 4][top];
      if constexpr (has_two_units || planes > 1) {
        std::int32_t* const upper = has_two_units ? lower + run / 4 * weight_rows : &panel.codes[1][first / 4][top];
        for_each_column(codes, [&](int i, UnitInts column) DTENSOR_BODY {
          store(lower + i * weight_rows, column & 0x0f0f0f0f);
          store(upper + i * weight_rows, column >> 4 & 0x0f0f0f0f);
        });
      } else {
        store_columns(codes, lower);
      }
    }
  }
}

template <class Dots, int bits, int planes, int group_size, bool has_offsets>
struct PanelTile {
  using Ints = BitsOf<Floats>;
  using Partial = typename Dots::template Partial<Ints>;
  static constexpr int group_steps = group_size / 4;
  static constexpr int most_steps = Dots::steps(bits / planes);
  static constexpr int steps = most_steps < group_steps ? most_steps : group_steps;

  template <class Body>
  DTENSOR_SIMD static void for_each(const Body& body) {
#pragma GCC unroll 8
    for (int row = 0; row < x_rows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < weight_vectors; ++v) body(row, v);
    }
  }

  /// The partial sums of `steps` steps.
  DTENSOR_SIMD static void run_steps(const std::int32_t (*codes)[weight_rows], const quantized::Stretch* x, int first,
                                     Partial (&partial)[x_rows][weight_vectors]) {
#pragma GCC unroll 8
    for (int step = 0; step < steps; ++step) {
      Ints weights[weight_vectors];
#pragma GCC unroll 4
      for (int v = 0; v < weight_vectors; ++v) {
        weights[v] = load<Ints>(codes[first + step] + v * lanes<float>);
        pin(weights[v]);
      }
      for_each([&](int row, int v) DTENSOR_BODY {
        const auto four = splat<Ints>(load<std::int32_t>(x[row].codes + 4 * (first + step)));
        partial[row][v] = Dots::add(step == 0 ? Partial{} : partial[row][v], weights[v], four);
        pin(partial[row][v]);
      });
    }
  }

  DTENSOR_SIMD static void add_group(const UnpackedPanel& panel, int group, const quantized::Stretch* x,
                                     float* products) {
    Ints dots[x_rows][weight_vectors];
#pragma GCC unroll 2
    for (int plane = 0; plane < planes; ++plane) {
#pragma GCC unroll 4
      for (int first = 0; first < group_steps; first += steps) {
        Partial partial[x_rows][weight_vectors];
        forget(x);
        run_steps(panel.codes[plane], x, group * group_steps + first, partial);
        for_each([&](int row, int v) DTENSOR_BODY {
          Ints sum = Dots::finish(partial[row][v]);
          if constexpr (planes > 1) sum = Dots::finish(partial[row][v], plane == 0 ? 1 : 16);
          dots[row][v] = plane == 0 && first == 0 ? sum : dots[row][v] + sum;
        });
      }
    }
    forget(products);
    for_each([&](int row, int v) DTENSOR_BODY {
      const int column = v * lanes<float>;
      auto total = load<Floats>(products + row * weight_rows + column);
      if (has_offsets)
        total = multiply_add(load<Floats>(panel.offsets[group] + column), splat<Floats>(x[row].sums[group]), total);
      const Floats factor = load<Floats>(panel.scales[group] + column) * x[row].scales[group];
      store(products + row * weight_rows + column, multiply_add(lanes_as<float>(dots[row][v]), factor, total));
    });
  }

  [[gnu::noinline]] static void add(const UnpackedPanel& panel, int depth, const quantized::Stretch* x,
                                    float* products) {
    for (int group = 0; group < depth / group_size; ++group) add_group(panel, group, x, products);
  }
};

template <class Dots, Quantization quantization>
void multiply_panel(const quantized::Weights& weights, quantized::Rounded x, Index rows, float* products) {
  using Format = Blocks<quantization, !Dots::takes_signed>;
  constexpr int planes = Format::bits == 8 && Dots::has_short_sums ? 2 : 1;
  using Tile = PanelTile<Dots, Format::bits, planes, Format::group_size, Format::has_offsets>;
  __builtin_memset(products, 0, rows * weight_rows * sizeof(float));
  UnpackedPanel panel;
  Index offset = 0;
  for (Index left = weights.depth; left > 0; left -= quantized::stretch_depth) {
    const int depth = left < quantized::stretch_depth ? static_cast<int>(left) : quantized::stretch_depth;
    unpack_panel<Format, planes>(weights, offset, depth, panel);
    // A stretch of the next panel is fetched in shares, since asking for all of it at once would stall.
    const Index share = (weight_rows * x_rows + rows - 1) / rows;
    for (Index top = 0, row = weight_rows; top < rows; top += x_rows) {
      for (const Index last = row + share; row < last && row < 2 * weight_rows; ++row) {
        for (int line = 0; line < Format::stretch_bytes; line += 64) {
          __builtin_prefetch(weights.data + row * weights.row_stride + offset + line, 0, 2);
          __builtin_prefetch(weights.data + (row - weight_rows) * weights.row_stride + offset + Format::stretch_bytes +
                             line);
        }
      }
      Tile::add(panel, depth, x.data + top, products + top * weight_rows);
    }
    offset += Format::stretch_bytes;
    x.data += x.stride;
  }
}

}  // namespace dtensor::cpu::DTENSOR_ISA::integer_dots
