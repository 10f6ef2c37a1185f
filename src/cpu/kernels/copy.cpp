// Strided copies, and the conversions to and from the register types.
#include <utility>

#include "cpu/kernels/transpose.hpp"
#include "cpu/kernels/vector_math.hpp"
#include "cpu/loops.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

/// An element that is only moved. It may alias any type.
template <class T>
DTENSOR_SIMD void move_element(T* to, const T* from) {
  store(to, load<T>(from));
}

template <class T>
struct Array {
  explicit Array(const Tile& tile)
      : data(reinterpret_cast<T*>(tile.data)), row_stride(tile.row_stride), column_stride(tile.column_stride) {}
  [[nodiscard]] T* at(Index row, Index column) const { return data + row * row_stride + column * column_stride; }

  T* data;
  Index row_stride;
  Index column_stride;
};

template <class T>
void copy_elements(Index rows, Index columns, const Array<T> from, const Array<T> to) {
  constexpr Index strip = 128;
  if (columns >= 8 || columns >= rows) {
    for (Index r = 0; r < rows; ++r) {
#pragma GCC unroll 4
      for (Index c = 0; c < columns; ++c) move_element(to.at(r, c), from.at(r, c));
    }
    return;
  }
  for (Index first = 0; first < rows; first += strip) {
    const Index last = first + strip < rows ? first + strip : rows;
    for (Index c = 0; c < columns; ++c) {
#pragma GCC unroll 4
      for (Index r = first; r < last; ++r) move_element(to.at(r, c), from.at(r, c));
    }
  }
}

/// Rows of at least `width` elements, whose last vector may overlap the one before.
template <class T, int width>
void copy_rows(Index rows, Index columns, const Array<T> from, const Array<T> to) {
  using V = Vector<T, width>;
  constexpr Index library_wins = 2048 / sizeof(T);
  const Index last = columns - width;
  for (Index r = 0; r < rows; ++r) {
    const T* source = from.at(r, 0);
    T* target = to.at(r, 0);
    if (from.column_stride == 0 && columns >= library_wins && load<T>(source) == 0) {
      __builtin_memset(target, 0, columns * sizeof(T));
    } else if (from.column_stride == 0) {
      const V value = splat<V>(load<T>(source));
#pragma GCC unroll 4
      for (Index c = 0; c < last; c += width) store(target + c, value);
      store(target + last, value);
    } else if (columns >= library_wins &&
               (bits_as<std::uintptr_t>(target) - bits_as<std::uintptr_t>(source)) % 64 == 0) {
      // Between other alignments, its string instruction is ten times as slow on Zen 3.
      __builtin_memmove(target, source, columns * sizeof(T));
    } else {
      // Taking the last vector first keeps the compiler from calling the library after all.
      const V end = load<V>(source + last);
      for (Index c = 0; c < last; c += width) store(target + c, load<V>(source + c));
      store(target + last, end);
    }
  }
}

/// From rows that run backwards, or that skip every other element. They have more elements than a vector.
template <class T, int step>
void copy_stepping(Index rows, Index columns, const Array<T> from, const Array<T> to) {
  using V = Vector<T>;
  const auto read = [&]<int... i>(const T* at, std::integer_sequence<int, i...>) DTENSOR_BODY {
    constexpr int last = lanes<T> - 1;
    if constexpr (step < 0) return __builtin_shufflevector(load<V>(at - last), V{}, (last - i)...);
    // The vectors overlap by one, so that nothing past the last element is read.
    if constexpr (step > 0)
      return __builtin_shufflevector(load<V>(at), load<V>(at + last), (2 * i + (2 * i > last))...);
  };
  for (Index r = 0; r < rows; ++r) {
    for (Index c = 0; c < columns; c += lanes<T>) {
      const Index column = c + lanes<T> <= columns ? c : columns - lanes<T>;
      store(to.at(r, column), read(from.at(r, 0) + step * column, std::make_integer_sequence<int, lanes<T>>{}));
    }
  }
}

/// Works on one cache line of each source column at a time. Squares at the edges overlap their neighbours.
template <class T, int side>
void transpose(Index rows, Index columns, const Array<T> from, const Array<T> to) {
  constexpr Index line = 64 / sizeof(T);
  constexpr Index lead = 16;
  for (Index first = 0; first < rows; first += line) {
    for (Index c = 0; c < columns; c += side) {
      const Index column = c + side <= columns ? c : columns - side;
      // The processor does not foresee steps this long.
      const bool wraps = column + lead + side > columns;
      if (!wraps || (first + line < rows && c + lead >= columns && columns >= lead + 2 * side)) {
        const T* ahead = wraps ? from.at(first + line, c + lead - columns) : from.at(first, column + lead);
#pragma GCC unroll 16
        for (Index i = 0; i < side; ++i) __builtin_prefetch(ahead + i * from.column_stride);
      }
      for (Index r = first; r < first + line && r < rows; r += side) {
        const Index row = r + side <= rows ? r : rows - side;
        const auto read_row = [&](int i) DTENSOR_BODY { return load<Vector<T, side>>(from.at(row, column + i)); };
        transpose_square<side>(read_row, to.at(row, column), to.row_stride);
      }
    }
  }
}

template <class T>
void copy_loop(Index rows, Index columns, const Tile& from, const Tile& to) {
  constexpr int side = 16 / sizeof(T);
  if (rows > 1 && to.row_stride == 1 && (to.column_stride != 1 || columns == 1)) {
    return copy_loop<T>(columns, rows, {from.data, from.column_stride, from.row_stride},
                        {to.data, to.column_stride == 1 ? 0 : to.column_stride, 1});
  }
  const Array<T> source(from);
  const Array<T> target(to);
  if (to.column_stride == 1 && columns >= side) {
    if (from.column_stride == 0 || from.column_stride == 1) {
      return (columns >= lanes<T> ? copy_rows<T, lanes<T>> : copy_rows<T, side>)(rows, columns, source, target);
    }
    if constexpr (sizeof(T) >= 4) {
      if (columns >= lanes<T> && (from.column_stride == -1 || from.column_stride == 2))
        return (from.column_stride < 0 ? copy_stepping<T, -1> : copy_stepping<T, 2>)(rows, columns, source, target);
    }
    if (from.row_stride == 1 && rows >= side) {
      const bool is_large = rows >= widest_square<T> && columns >= widest_square<T>;
      return (is_large ? transpose<T, widest_square<T>> : transpose<T, side>)(rows, columns, source, target);
    }
  }
  copy_elements(rows, columns, source, target);
}

/// For elements of 16 bytes. A few rows at a time use all of each cache line of a transposed array.
void copy_pairs(Index rows, Index columns, const Tile& from, const Tile& to) {
  if (from.column_stride == 1 && to.column_stride == 1) {
    return copy_loop<std::uint64_t>(rows, 2 * columns, {from.data, 2 * from.row_stride, 1},
                                    {to.data, 2 * to.row_stride, 1});
  }
  struct Pair {
    std::uint64_t words[2];
  };
  constexpr Index strip = 8;
  const Array<Pair> source(from);
  const Array<Pair> target(to);
  if (rows == 1) return copy_elements(rows, columns, source, target);
  for (Index first = 0; first < rows; first += strip) {
    const Index last = first + strip < rows ? first + strip : rows;
    for (Index c = 0; c < columns; ++c) {
      for (Index r = first; r < last; ++r) move_element(target.at(r, c), source.at(r, c));
    }
  }
}

/// Converts integers in steps that become vector instructions: with AVX2 up to fourfold, and else twofold.
template <class To, class V>
DTENSOR_SIMD Vector<To, lanes_of<V>> resized(V value) {
  constexpr std::size_t from = sizeof(LaneOf<V>);
  if constexpr (vector_bytes == 32 && from * sizeof(To) == 4) {
    return lanes_as<To>(value);
  } else if constexpr (from * 2 < sizeof(To)) {
    return resized<To>(lanes_as<std::conditional_t<from == 1, std::int16_t, std::int32_t>>(value));
  } else if constexpr (from > sizeof(To) * 2) {
    return resized<To>(lanes_as<std::conditional_t<from == 8, std::int32_t, std::int16_t>>(value));
  } else {
    return lanes_as<To>(value);
  }
}

/// As `detail::convert`.
template <class To, class V>
DTENSOR_SIMD auto converted(V value) {
  using From = LaneOf<V>;
  if constexpr (std::is_same_v<To, bool>) {
    return resized<std::uint8_t>((value != 0) & 1);
  } else if constexpr (std::is_floating_point_v<To>) {
    return lanes_as<To>(value);
  } else if constexpr (std::is_integral_v<From>) {
    return resized<To>(value);
  } else {
    using Wide = std::conditional_t<sizeof(To) == 8, std::int64_t, std::int32_t>;
    if constexpr (sizeof(To) == 8 && vector_bytes < 64) {
      const Vector<double> wide = lanes_as<double>(value);
      if (!any_lane(~(abs(wide) < 0x1p51))) return small_integers(with_sign_of(floor(abs(wide)), wide));
    }
    using Result = Vector<Wide, lanes_of<V>>;
    constexpr Wide highest = std::numeric_limits<Wide>::max();
    constexpr auto limit = -static_cast<From>(-highest - 1);
    const V inside = value >= -limit ? (value < limit ? value : V{}) : (value < 0 ? splat<V>(-limit) : V{});
    return resized<To>(lanes_as<Wide>(value >= limit) != 0 ? splat<Result>(highest) : lanes_as<Wide>(inside));
  }
}

template <class V, auto convert>
void convert_loop(Index size, void* out, const void* in, const void* /*b*/, const void* /*c*/) {
  for_each_vector<lanes_of<V>>(size, [&](Index i, Index count) DTENSOR_BODY {
    const auto result = convert(load<V>(static_cast<const LaneOf<V>*>(in) + i, count));
    store(static_cast<LaneOf<decltype(result)>*>(out) + i, result, count);
  });
}

/// Rounds to odd on the way, as `detail::round_to_odd`, so that the two roundings amount to one.
template <auto narrow>
DTENSOR_SIMD auto narrow_doubles(Vector<double> value) {
  using Bits = Vector<std::int32_t, lanes<double>>;
  const auto nearest = lanes_as<float>(value);
  const Vector<double> rounded = lanes_as<double>(nearest);
  const Bits overshot = lanes_as<std::int32_t>(abs(rounded) > abs(value));
  const Bits inexact = overshot | lanes_as<std::int32_t>(abs(rounded) < abs(value));
  const Bits odd = (bits_as<Bits>(nearest) + overshot) | (inexact & 1);
  return [&]<int... i>(std::integer_sequence<int, i...>) DTENSOR_BODY {
    const Halves twice = narrow(bits_as<Floats>(__builtin_shufflevector(odd, odd, i..., i...)));
    return __builtin_shufflevector(twice, twice, i...);
  }(std::make_integer_sequence<int, lanes<double>>{});
}

template <class From, class... To>
void add_conversions(Loops& loops, DType from) {
  const auto add = [&]<class T>(T) {
    using V = Vector<From, (sizeof(T) > sizeof(From) ? lanes<T> : lanes<From>)>;
    loops.convert[from][dtype_of<T>] = convert_loop<V, converted<T, V>>;
  };
  (add(To{}), ...);
}

#ifdef __AVX2__
void stream_rows(Index rows, Index bytes, const Tile& from, const Tile& to) {
  constexpr Index line = 64;
  for (Index r = 0; r < rows; ++r) {
    const std::byte* const source = from.data + r * from.row_stride;
    std::byte* const target = to.data + r * to.row_stride;
    const auto first = static_cast<Index>(-bits_as<std::uintptr_t>(target) % line);
    const Index last = first + (bytes - first) / line * line;
    if (first > 0) __builtin_memcpy(target, source, first);
    for (Index at = first; at < last; at += vector_bytes) stream(target + at, load<Floats>(source + at));
    if (last < bytes) __builtin_memcpy(target + last, source + last, bytes - last);
  }
  end_streaming();
}
#endif

}  // namespace

void add_copy_loops(Loops& loops) {
#ifdef __AVX2__
  loops.stream = stream_rows;
#endif
  using enum DType;
  // Other dtypes share the loop of their size.
  loops.copy[c128] = copy_pairs;
  loops.copy[u64] = copy_loop<std::uint64_t>;
  loops.copy[u32] = copy_loop<std::uint32_t>;
  loops.copy[u16] = copy_loop<std::uint16_t>;
  loops.copy[u8] = copy_loop<std::uint8_t>;

  add_conversions<double, float, std::int64_t, std::int32_t, std::int8_t, std::uint8_t, bool>(loops, f64);
  add_conversions<float, double, std::int64_t, std::int32_t, std::int8_t, std::uint8_t, bool>(loops, f32);
  add_conversions<std::int64_t, double, float, std::int32_t, std::int8_t, std::uint8_t, bool>(loops, i64);
  add_conversions<std::int32_t, double, float, std::int64_t, std::int8_t, std::uint8_t, bool>(loops, i32);
  add_conversions<std::int8_t, std::int32_t>(loops, i8);
  add_conversions<std::uint8_t, std::int32_t>(loops, u8);
  loops.convert[boolean][i32] = loops.convert[u8][i32];
  loops.convert[f16][f32] = convert_loop<Halves, from_f16>;
  loops.convert[bf16][f32] = convert_loop<Halves, from_bf16>;
  loops.convert[f32][f16] = convert_loop<Floats, to_f16>;
  loops.convert[f32][bf16] = convert_loop<Floats, to_bf16>;
  loops.convert[f64][f16] = convert_loop<Vector<double>, narrow_doubles<to_f16>>;
  loops.convert[f64][bf16] = convert_loop<Vector<double>, narrow_doubles<to_bf16>>;
}

}  // namespace dtensor::cpu::DTENSOR_ISA
