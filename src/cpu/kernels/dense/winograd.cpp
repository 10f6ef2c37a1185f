// The three transforms of Winograd's F(2×2, 3×3). Each is one along a line, done down a square and then across it.
#include "cpu/kernels/dense/leaves.hpp"
#include "cpu/kernels/transpose.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

template <int count>
struct Line {
  Floats at[count];
};

/// From `read(i)` for a square of side `from`, to `write(i, value)` for one of side `to`, both in row-major order.
template <int from, int to, class Read, class Along, class Write>
DTENSOR_SIMD void transform_square(const Read& read_at, const Along& along, const Write& write) {
  Line<from> rows[to];
#pragma GCC unroll 4
  for (int j = 0; j < from; ++j) {
    Line<from> column;
#pragma GCC unroll 4
    for (int i = 0; i < from; ++i) column.at[i] = read_at(i * from + j);
    const Line<to> done = along(column.at);
#pragma GCC unroll 4
    for (int i = 0; i < to; ++i) rows[i].at[j] = done.at[i];
  }
#pragma GCC unroll 4
  for (int i = 0; i < to; ++i) {
    const Line<to> done = along(rows[i].at);
#pragma GCC unroll 4
    for (int j = 0; j < to; ++j) write(i * to + j, done.at[j]);
  }
}

void transform_taps(const Matrix& taps, float* to, Index stride) {
  const auto* const from = reinterpret_cast<const float*>(taps.data);
  const Index from_stride = taps.row_stride;
  for_each_vector<float_lanes>(taps.columns, [&](Index j, Index count) DTENSOR_BODY {
    transform_square<3, 4>([&](int i) DTENSOR_BODY { return read(from + i * from_stride + j, count); },
                           [](const Floats* g) DTENSOR_BODY {
                             const Floats ends = g[0] + g[2];
                             return Line<4>{{g[0], (ends + g[1]) * 0.5F, (ends - g[1]) * 0.5F, g[2]}};
                           },
                           [&](int i, Floats value) DTENSOR_BODY { store(to + i * stride + j, value, count); });
  });
}

void transform_pixels(const dense::Shifted& pixels, float* panels, Index stride) {
  constexpr int width = panel_width<float>;
  const Index channels = pixels.rows / dense::winograd_products;
  for (Index channel = 0; channel < channels; ++channel) {
    const Index* const offsets = pixels.offsets + channel * dense::winograd_products;
    for (Index j = 0; j < pixels.columns; j += float_lanes) {
      const float* const from = pixels.data + j;
      float* const to = panels + (j / width * channels + channel) * width + j % width;
      transform_square<4, 4>([&](int i) DTENSOR_BODY { return read(from + offsets[i]); },
                             [](const Floats* d) DTENSOR_BODY {
                               return Line<4>{{d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}};
                             },
                             [&](int i, Floats value) DTENSOR_BODY { store(to + i * stride, value); });
    }
  }
}

bool transform_sums(const Matrix& sums, float* rows) {
  constexpr auto numbers = std::make_integer_sequence<int, float_lanes>{};
  const auto* const from = reinterpret_cast<const float*>(sums.data);
  const Index stride = sums.row_stride;
  const Index columns = sums.columns;
  Floats strays{};
  for (Index j = 0; j < columns; j += float_lanes) {
    Floats y[4];
    transform_square<4, 2>([&](int i) DTENSOR_BODY { return read(from + i * stride + j); },
                           [](const Floats* m) DTENSOR_BODY {
                             return Line<2>{{m[0] + (m[1] + m[2]), (m[1] - m[2]) - m[3]}};
                           },
                           [&](int i, Floats value) DTENSOR_BODY { y[i] = value; });
    strays = multiply_add((y[0] + y[1]) + (y[2] + y[3]), Floats{}, strays);
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      float* const to = rows + 2 * (i * columns + j);
      store(to, zip<0>(y[2 * i], y[2 * i + 1], numbers));
      store(to + float_lanes, zip<float_lanes / 2>(y[2 * i], y[2 * i + 1], numbers));
    }
  }
  return !any_lane(strays != Floats{});
}

}  // namespace

dense::WinogradSteps winograd_steps() { return {transform_taps, transform_pixels, transform_sums}; }

}  // namespace dtensor::cpu::DTENSOR_ISA
