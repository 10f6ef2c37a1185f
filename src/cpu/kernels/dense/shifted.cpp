// Matrices whose rows are overlapping runs of one array, as the taps of a convolution are.
#include "cpu/kernels/dense/leaves.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

template <int Vectors>
DTENSOR_SIMD void combine_rows(const Matrix& a, const dense::Shifted& b, Index row, Index column, float* to, bool add) {
  const float* const factors = reinterpret_cast<const float*>(a.data) + row * a.row_stride;
  Floats sums[Vectors];
#pragma GCC unroll 8
  for (int j = 0; j < Vectors; ++j) sums[j] = add ? read(to + j * float_lanes) : Floats{};
  for (Index k = 0; k < b.rows; ++k) {
    const Floats factor = splat<Floats>(factors[k * a.column_stride]);
    const float* const from = b.data + b.offsets[k] + column;
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) sums[j] = multiply_add(factor, read(from + j * float_lanes), sums[j]);
  }
#pragma GCC unroll 8
  for (int j = 0; j < Vectors; ++j) store(to + j * float_lanes, sums[j]);
}

}  // namespace

void pack_shifted(const dense::Shifted& b, float* panels) {
  for (Index column = 0; column < b.columns; column += panel_width<float>) {
    const Index width = least(panel_width<float>, b.columns - column);
    for (Index k = 0; k < b.rows; ++k, panels += panel_width<float>) {
      const float* const from = b.data + b.offsets[k] + column;
#pragma GCC unroll 4
      for (int j = 0; j < panel_width<float>; j += float_lanes) {
        if (j < width) store(panels + j, read(from + j));
      }
    }
  }
}

void multiply_shifted(const Matrix& a, const dense::Shifted& b, const Matrix& c, bool add) {
  constexpr int vectors = 8;
  for (Index row = 0; row < c.rows; ++row) {
    float* const to = reinterpret_cast<float*>(c.data) + row * c.row_stride;
    Index column = 0;
    for (; column + vectors * float_lanes <= b.columns; column += vectors * float_lanes) {
      combine_rows<vectors>(a, b, row, column, to + column, add);
    }
    for (; column < b.columns; column += float_lanes) combine_rows<1>(a, b, row, column, to + column, add);
  }
}

}  // namespace dtensor::cpu::DTENSOR_ISA
