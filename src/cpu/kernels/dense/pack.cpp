// Brings operands into the form that the inner loops read: f32, in contiguous rows or panels.
#include "cpu/kernels/dense/leaves.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

using Quad = Vector<float, 4>;

template <class T>
DTENSOR_SIMD Quad read_quad(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return load<Quad>(from);
  } else {
    const Vector<std::uint64_t, sizeof(Halves) / 8> codes{load<std::uint64_t>(from)};
    const Floats values = decode<T>(bits_as<Halves>(codes));
    return __builtin_shufflevector(values, values, 0, 1, 2, 3);
  }
}

template <class T>
void widen_run(const T* from, float* to, Index count) {
  if (count < float_lanes) {
    for (Index j = 0; j < count; ++j) to[j] = read_one(from + j);
    return;
  }
  for (Index j = 0; j < count - float_lanes; j += float_lanes) store(to + j, read(from + j));
  store(to + count - float_lanes, read(from + count - float_lanes));
}

/// Row i of the 4 x 4 block at `to` becomes element i of each of four runs of `from`.
template <class T>
DTENSOR_SIMD void transpose_block(const T* from, Index from_stride, float* to, Index to_stride) {
  const Quad a = read_quad(from);
  const Quad b = read_quad(from + from_stride);
  const Quad c = read_quad(from + 2 * from_stride);
  const Quad d = read_quad(from + 3 * from_stride);
  const Quad low_ab = __builtin_shufflevector(a, b, 0, 4, 1, 5);
  const Quad low_cd = __builtin_shufflevector(c, d, 0, 4, 1, 5);
  const Quad high_ab = __builtin_shufflevector(a, b, 2, 6, 3, 7);
  const Quad high_cd = __builtin_shufflevector(c, d, 2, 6, 3, 7);
  store(to, __builtin_shufflevector(low_ab, low_cd, 0, 1, 4, 5));
  store(to + to_stride, __builtin_shufflevector(low_ab, low_cd, 2, 3, 6, 7));
  store(to + 2 * to_stride, __builtin_shufflevector(high_ab, high_cd, 0, 1, 4, 5));
  store(to + 3 * to_stride, __builtin_shufflevector(high_ab, high_cd, 2, 3, 6, 7));
}

/// From contiguous columns to contiguous rows, with at least four of each. The last blocks overlap those before them.
template <class T>
void widen_transposing(const Matrix& from, const Matrix& to) {
  // The side whose runs lie further apart is likelier to miss the cache, and is walked along its runs.
  const Index band = to.row_stride > from.column_stride ? from.columns : cache_line / Index{sizeof(float)};
  const auto* const source = reinterpret_cast<const T*>(from.data);
  auto* const target = reinterpret_cast<float*>(to.data);
  const Index from_stride = from.column_stride;
  const Index to_stride = to.row_stride;
  const Index rows = from.rows;
  const Index columns = from.columns;
  for (Index first = 0; first < columns; first += band) {
    const Index last = least(first + band, columns);
    for (Index row = 0; row < rows; row += 4) {
      const Index i = least(row, rows - 4);
      for (Index column = first; column < last; column += 4) {
        const Index j = least(column, columns - 4);
        transpose_block(source + j * from_stride + i, from_stride, target + i * to_stride + j, to_stride);
      }
    }
  }
}

template <class T>
void widen(const Matrix& from, const Matrix& to) {
  if (from.column_stride == 1) {
    for (Index i = 0; i < from.rows; ++i) {
      widen_run(reinterpret_cast<const T*>(from.data) + i * from.row_stride,
                reinterpret_cast<float*>(to.data) + i * to.row_stride, from.columns);
    }
  } else if (from.row_stride == 1 && least(from.rows, from.columns) >= 4) {
    widen_transposing<T>(from, to);
  } else {
    for (Index i = 0; i < from.rows; ++i) {
      const T* const source = reinterpret_cast<const T*>(from.data) + i * from.row_stride;
      float* const target = reinterpret_cast<float*>(to.data) + i * to.row_stride;
      for (Index j = 0; j < from.columns; ++j) target[j] = read_one(source + j * from.column_stride);
    }
  }
}

template <class T>
void pack_contiguous_rows(const Matrix& b, Index whole_panels, float* panels) {
  constexpr Index rows_ahead = 8;
  const Index depth = b.rows;
  const Index stride = b.row_stride;
  for (Index k = 0; k < depth; ++k) {
    const T* source = reinterpret_cast<const T*>(b.data) + k * stride;
    float* target = panels + k * panel_width;
    for (Index panel = 0; panel < whole_panels; ++panel, source += panel_width, target += depth * panel_width) {
#pragma GCC unroll 4
      for (int j = 0; j < panel_width; j += float_lanes) {
        if (j * sizeof(T) % cache_line == 0) __builtin_prefetch(source + rows_ahead * stride + j);
        store(target + j, read(source + j));
      }
    }
  }
}

}  // namespace

void widen_matrix(const Matrix& from, const Matrix& to) {
  visit_f32_storage(from.dtype, [&]<class T>(T) { widen<T>(from, to); });
}

void pack_panels(const Matrix& b, float* panels) {
  visit_f32_storage(b.dtype, [&]<class T>(T) {
    const Index whole_panels = b.column_stride == 1 ? b.columns / panel_width : 0;
    if (whole_panels > 0) pack_contiguous_rows<T>(b, whole_panels, panels);
    for (Index first = whole_panels * panel_width; first < b.columns; first += panel_width) {
      const Index columns = least(panel_width, b.columns - first);
      auto* const panel = reinterpret_cast<std::byte*>(panels + first * b.rows);
      if (columns % float_lanes != 0) __builtin_memset(panel, 0, b.rows * panel_width * sizeof(float));
      widen<T>({b.data + first * b.column_stride * Index{sizeof(T)}, b.dtype, b.rows, columns, b.row_stride,
                b.column_stride},
               {panel, DType::f32, b.rows, columns, panel_width, 1});
    }
  });
}

}  // namespace dtensor::cpu::DTENSOR_ISA
