// Brings operands into the form that the inner loops read: f32 or f64, in contiguous rows or panels.
#include "cpu/kernels/dense/leaves.hpp"
#include "cpu/kernels/transpose.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

/// What fills 16 bytes once it is widened, or a whole vector.
template <int count, class T>
DTENSOR_SIMD Vector<SumOf<T>, count> read_some(const T* from) {
  if constexpr (count == lanes<SumOf<T>>) {
    return read(from);
  } else if constexpr (std::is_floating_point_v<T>) {
    return load<Vector<T, count>>(from);
  } else {
    const Vector<std::uint64_t, sizeof(Halves) / 8> codes{load<std::uint64_t>(from)};
    const Floats values = decode<T>(bits_as<Halves>(codes));
    return __builtin_shufflevector(values, values, 0, 1, 2, 3);
  }
}

template <class T>
DTENSOR_SIMD void widen_run(const T* from, SumOf<T>* to, Index count) {
  constexpr Index width = lanes<SumOf<T>>;
  if (count < width) {
    for (Index j = 0; j < count; ++j) to[j] = read_one(from + j);
    return;
  }
  for (Index j = 0; j < count - width; j += width) store(to + j, read(from + j));
  store(to + count - width, read(from + count - width));
}

/// Stores as rows `side` elements of each of `side` columns.
template <class T, int side>
struct Square {
  static constexpr int rows = side;
  static constexpr int columns = side;

  DTENSOR_SIMD static void transpose(const T* from, Index from_stride, SumOf<T>* to, Index to_stride) {
    transpose_square<side>([&](int k) DTENSOR_BODY { return read_some<side>(from + k * from_stride); }, to, to_stride);
  }
};

#if defined(__AVX2__) && !defined(__AVX512F__)
/// Two squares of four side by side, as AVX2 shuffles quickly only within the halves of a vector. A pair of bf16 moves
/// as one element.
template <class T>
struct WidestBlock {
  static constexpr bool in_pairs = std::is_same_v<T, bf16>;
  static constexpr int rows = in_pairs ? 8 : 4;
  static constexpr int columns = 8;

  DTENSOR_SIMD static void transpose(const T* from, Index from_stride, float* to, Index to_stride) {
    const auto half = [&](int k) DTENSOR_BODY {
      return in_pairs ? load<Vector<float, 4>>(from + k * from_stride) : read_some<4>(from + k * from_stride);
    };
    const auto column = [&](int k) DTENSOR_BODY { return _mm256_set_m128(half(k + 4), half(k)); };
    const auto put = [&](int row, Floats values) DTENSOR_BODY {
      if constexpr (in_pairs) {
        store(to + 2 * row * to_stride, bits_as<UnsignedOf<Floats>>(values) << 16U);
        store(to + (2 * row + 1) * to_stride, bits_as<UnsignedOf<Floats>>(values) & 0xffff0000U);
      } else {
        store(to + row * to_stride, values);
      }
    };
    const Floats given[] = {column(0), column(1), column(2), column(3)};
    const Floats low[] = {_mm256_unpacklo_ps(given[0], given[2]), _mm256_unpacklo_ps(given[1], given[3])};
    const Floats high[] = {_mm256_unpackhi_ps(given[0], given[2]), _mm256_unpackhi_ps(given[1], given[3])};
    put(0, _mm256_unpacklo_ps(low[0], low[1]));
    put(1, _mm256_unpackhi_ps(low[0], low[1]));
    put(2, _mm256_unpacklo_ps(high[0], high[1]));
    put(3, _mm256_unpackhi_ps(high[0], high[1]));
  }
};

template <>
struct WidestBlock<double> {
  static constexpr int rows = 2;
  static constexpr int columns = 4;

  DTENSOR_SIMD static void transpose(const double* from, Index from_stride, double* to, Index to_stride) {
    const auto column = [&](int k) DTENSOR_BODY {
      return _mm256_set_m128d(read_some<2>(from + (k + 2) * from_stride), read_some<2>(from + k * from_stride));
    };
    const Vector<double> given[] = {column(0), column(1)};
    store(to, _mm256_unpacklo_pd(given[0], given[1]));
    store(to + to_stride, _mm256_unpackhi_pd(given[0], given[1]));
  }
};
#else
template <class T>
using WidestBlock = Square<T, widest_square<SumOf<T>>>;
#endif

/// From contiguous columns to contiguous rows, with at least a `Block` of each. The last blocks overlap earlier ones.
template <class T, class Block>
void widen_transposing(const Matrix& from, const Matrix& to) {
  // The side whose runs lie further apart is likelier to miss the cache, and is walked along its runs.
  const Index band = to.row_stride > from.column_stride ? from.columns : cache_line / Index{sizeof(SumOf<T>)};
  const auto* const source = reinterpret_cast<const T*>(from.data);
  auto* const target = reinterpret_cast<SumOf<T>*>(to.data);
  const Index from_stride = from.column_stride;
  const Index to_stride = to.row_stride;
  const Index rows = from.rows;
  const Index columns = from.columns;
  constexpr Index line = cache_line / sizeof(T);
  for (Index first = 0; first < columns; first += band) {
    const Index last = least(first + band, columns);
    // A line of the source is used up at once, since runs that are whole pages apart evict each other.
    for (Index top = 0; top < rows; top += line) {
      const Index bottom = least(top + line, rows);
      for (Index column = first; column < last; column += Block::columns) {
        const Index j = least(column, columns - Block::columns);
#pragma GCC unroll 16
        for (int k = 0; k < Block::columns; ++k)
          __builtin_prefetch(source + (j + k) * from_stride + top + 3 * line, 0, 2);
        for (Index row = top; row < bottom; row += Block::rows) {
          const Index i = least(row, rows - Block::rows);
          Block::transpose(source + j * from_stride + i, from_stride, target + i * to_stride + j, to_stride);
        }
      }
    }
  }
}

template <class T>
void widen(const Matrix& from, const Matrix& to) {
  const auto* source = reinterpret_cast<const T*>(from.data);
  auto* target = reinterpret_cast<SumOf<T>*>(to.data);
  constexpr int narrowest = 16 / sizeof(SumOf<T>);
  const Index columns = from.columns;
  const Index step = from.column_stride;
  const Index from_stride = from.row_stride;
  const Index to_stride = to.row_stride;
  if (step == 1) {
    for (Index left = from.rows; left > 0; --left, source += from_stride, target += to_stride) {
      widen_run(source, target, columns);
    }
  } else if (from.row_stride == 1 && from.rows >= WidestBlock<T>::rows && from.columns >= WidestBlock<T>::columns) {
    widen_transposing<T, WidestBlock<T>>(from, to);
  } else if (from.row_stride == 1 && least(from.rows, from.columns) >= narrowest) {
    widen_transposing<T, Square<T, narrowest>>(from, to);
  } else {
    for (Index left = from.rows; left > 0; --left, source += from_stride, target += to_stride) {
#pragma GCC unroll 4
      for (Index j = 0; j < columns; ++j) target[j] = read_one(source + j * step);
    }
  }
}

template <class T>
void pack_contiguous_rows(const Matrix& b, Index whole_panels, SumOf<T>* panels, Index panel_stride) {
  constexpr int width = panel_width<SumOf<T>>;
  constexpr Index rows_ahead = 8;
  const Index depth = b.rows;
  const Index stride = b.row_stride;
  for (Index k = 0; k < depth; ++k) {
    const T* source = reinterpret_cast<const T*>(b.data) + k * stride;
    SumOf<T>* target = panels + k * width;
    for (Index panel = 0; panel < whole_panels; ++panel, source += width, target += panel_stride) {
#pragma GCC unroll 4
      for (int j = 0; j < width; j += lanes<SumOf<T>>) {
        if (j * sizeof(T) % cache_line == 0) __builtin_prefetch(source + rows_ahead * stride + j);
        store(target + j, read(source + j));
      }
    }
  }
}

}  // namespace

void pack_pairs(const Matrix& b, float* panels) {
  using Words = UnsignedOf<Floats>;
  constexpr int width = panel_width<float>;
  const Index pairs = b.rows / 2;
  const Index stride = b.row_stride;
  const Index columns = b.columns;
  for (Index k = 0; k < pairs; ++k) {
    const bf16* const even = reinterpret_cast<const bf16*>(b.data) + 2 * k * stride;
    for_each_vector<float_lanes>(columns, [&](Index j, Index count) DTENSOR_BODY {
      const auto high_halves = [&](const bf16* row)
                                   DTENSOR_BODY { return bits_as<Words>(from_bf16(load<Halves>(row + j, count))); };
      store(panels + (j / width * pairs + k) * width + j % width,
            high_halves(even + stride) | (high_halves(even) >> 16U));
    });
  }
}

void widen_matrix(const Matrix& from, const Matrix& to) {
  visit_float(from.dtype, [&]<class T>(T) { widen<T>(from, to); });
}

void pack_panels(const Matrix& b, void* panels, Index panel_stride) {
  visit_float(b.dtype, [&]<class T>(T) {
    using Sum = SumOf<T>;
    constexpr int width = panel_width<Sum>;
    const Index whole_panels = b.column_stride == 1 ? b.columns / width : 0;
    if (whole_panels > 0) pack_contiguous_rows<T>(b, whole_panels, static_cast<Sum*>(panels), panel_stride);
    for (Index first = whole_panels * width; first < b.columns; first += width) {
      const Index columns = least(width, b.columns - first);
      auto* const panel = reinterpret_cast<std::byte*>(static_cast<Sum*>(panels) + first / width * panel_stride);
      if (columns % lanes<Sum> != 0) __builtin_memset(panel, 0, b.rows * width * sizeof(Sum));
      widen<T>({b.data + first * b.column_stride * Index{sizeof(T)}, b.dtype, b.rows, columns, b.row_stride,
                b.column_stride},
               {panel, dtype_of<Sum>, b.rows, columns, width, 1});
    }
  });
}

}  // namespace dtensor::cpu::DTENSOR_ISA
