// The f32 matrix product on a block that fits the cache. A few rows of `a` stay in the first-level cache, read where
// they lie, while the panels of `b` stream past them from the second.
#include "cpu/kernels/dense/leaves.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

constexpr int register_rows = dense::register_rows;

struct RegisterBlock {
  const float* a;
  Index a_row_stride;
  Index a_depth_stride;
  const float* b;
  Index b_row_stride;
  float* c;
  Index c_row_stride;
  Index depth;
  bool add;
};

template <int Rows, int Vectors>
[[gnu::noinline]] void multiply_in_registers(const RegisterBlock& block) {
  float* const c = block.c;
  const Index c_stride = block.c_row_stride;
  const Index a_stride = block.a_depth_stride;
  const Index b_stride = block.b_row_stride;
  Floats sums[Rows][Vectors];
  const float* a[Rows];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    a[i] = block.a + i * block.a_row_stride;
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      sums[i][j] = Floats{};
      __builtin_prefetch(c + i * c_stride + j * float_lanes, 1);
    }
  }
  const float* b = block.b;
  Index along = 0;
#pragma GCC unroll 4
  for (Index left = block.depth; left > 0; --left, along += a_stride, b += b_stride) {
    Floats across[Vectors];
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) across[j] = read(b + j * float_lanes);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Floats factor = splat<Floats>(a[i][along]);
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) sums[i][j] = multiply_add(factor, across[j], sums[i][j]);
    }
  }
  const bool add = block.add;
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      float* const to = c + i * c_stride + j * float_lanes;
      store(to, add ? sums[i][j] + read(to) : sums[i][j]);
    }
  }
}

void multiply_whole_vectors(const RegisterBlock& block, Index rows, Index vectors) {
  visit_count<register_rows>(rows, [&]<int Rows>() {
    visit_count<panel_vectors>(vectors, [&]<int Vectors>() { multiply_in_registers<Rows, Vectors>(block); });
  });
}

void multiply_ragged(const RegisterBlock& block, Index rows, Index columns) {
  alignas(cache_line) float sums[register_rows * panel_width];
  RegisterBlock padded = block;
  padded.c = sums;
  padded.c_row_stride = panel_width;
  padded.add = false;
  multiply_whole_vectors(padded, rows, columns / float_lanes + 1);
  for (Index i = 0; i < rows; ++i) {
    float* const to = block.c + i * block.c_row_stride;
    const float* const from = sums + i * panel_width;
    for (Index j = 0; j < columns; ++j) to[j] = block.add ? to[j] + from[j] : from[j];
  }
}

}  // namespace

void multiply_panels(const Matrix& a, const dense::Panels& b, const Matrix& c, bool add) {
  const Index panels = (c.columns + panel_width - 1) / panel_width;
  RegisterBlock block{nullptr, a.row_stride, a.column_stride, nullptr, b.row_stride,
                      nullptr, c.row_stride, a.columns,       add};
  for (Index row = 0, rows = 0; row < c.rows; row += rows) {
    // One or two rows have too few sums to hide the latency of an addition, so the last two blocks are evened out.
    const Index left = c.rows - row;
    rows = left > register_rows && left < register_rows + 3 ? 4 : least(left, register_rows);
    block.a = reinterpret_cast<const float*>(a.data) + row * a.row_stride;
    for (Index panel = 0; panel < panels; ++panel) {
      const Index columns = least(panel_width, c.columns - panel * panel_width);
      block.b = b.data + panel * b.panel_stride;
      block.c = reinterpret_cast<float*>(c.data) + row * c.row_stride + panel * panel_width;
      if (columns % float_lanes == 0) {
        multiply_whole_vectors(block, rows, columns / float_lanes);
      } else {
        multiply_ragged(block, rows, columns);
      }
    }
  }
}

}  // namespace dtensor::cpu::DTENSOR_ISA
