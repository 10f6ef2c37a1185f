// Vectors as wide as the instruction set of this build. They have the arithmetic operators, comparisons and `?:`.
// The compiler never fuses a multiplication with an addition; `multiply_add` does.
#pragma once
#include <cstdint>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define DTENSOR_SIMD [[gnu::always_inline]] inline

namespace dtensor::cpu::DTENSOR_ISA {

#if defined(__AVX512F__)
inline constexpr int vector_bytes = 64;
#elif defined(__AVX2__)
inline constexpr int vector_bytes = 32;
#else
inline constexpr int vector_bytes = 16;
#endif

template <class T>
inline constexpr int lanes = vector_bytes / static_cast<int>(sizeof(T));

template <class T, int count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(count * sizeof(T))));  // NOLINT(modernize-use-using): GCC needs it.
};
template <class T, int count = lanes<T>>
using Vector = typename VectorOf<T, count>::Type;

template <class V>
using LaneOf = std::remove_cvref_t<decltype(V{}[0])>;
template <class V>
inline constexpr int lanes_of = sizeof(V) / sizeof(LaneOf<V>);
/// Signed integers of the same size and number.
template <class V>
using BitsOf = Vector<std::conditional_t<sizeof(LaneOf<V>) == 8, std::int64_t, std::int32_t>, lanes_of<V>>;
/// Unsigned ones, which wrap.
template <class V>
using UnsignedOf = Vector<std::make_unsigned_t<LaneOf<BitsOf<V>>>, lanes_of<V>>;

template <class To, class From>
DTENSOR_SIMD To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

/// Converts each lane as a cast does.
template <class To, class V>
DTENSOR_SIMD Vector<To, lanes_of<V>> lanes_as(V value) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // GCC does these in halves, or lane by lane.
  using From = LaneOf<V>;
  using Result = Vector<To, lanes_of<V>>;
  constexpr bool integers = std::is_integral_v<From> && std::is_integral_v<To>;
  if constexpr (std::is_same_v<V, Vector<float, 4>> && std::is_same_v<To, double>) return _mm256_cvtps_pd(value);
  if constexpr (integers && sizeof(From) == 1 && sizeof(To) == 4 && sizeof(V) == 8) {
    const __m128i bytes = _mm_cvtsi64_si128(bits_as<std::int64_t>(value));
    return bits_as<Result>(std::is_signed_v<From> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
  }
  if constexpr (integers && sizeof(From) == 4 && sizeof(To) < 4 && sizeof(V) == 32) {
    const auto low = bits_as<__m256i>(value & ((1 << (8 * sizeof(To))) - 1));
    const __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    if constexpr (sizeof(To) == 2) return bits_as<Result>(packed);
    if constexpr (sizeof(To) == 1) return bits_as<Result>(_mm_cvtsi128_si64(_mm_packus_epi16(packed, packed)));
  }
#endif
  return __builtin_convertvector(value, Vector<To, lanes_of<V>>);
}

template <class V, class T>
DTENSOR_SIMD V splat(T value) {
  return static_cast<LaneOf<V>>(value) - V{};
}

/// 0, 1, 2, ...
template <class V>
DTENSOR_SIMD V lane_numbers() {
  V numbers{};
#pragma GCC unroll 16
  for (int i = 0; i < lanes_of<V>; ++i) numbers[i] = static_cast<LaneOf<V>>(i);
  return numbers;
}

/// True in the first `count` lanes.
template <class V>
DTENSOR_SIMD auto first_lanes(std::int64_t count) {
  return lane_numbers<BitsOf<V>>() < splat<BitsOf<V>>(count);
}

/// Addresses need only their element's alignment.
template <class V>
DTENSOR_SIMD V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
DTENSOR_SIMD void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

/// To an aligned address, past the caches where the instruction set can: an ordinary store first reads the line that it
/// overwrites. `end_streaming` must follow before another thread reads it.
template <class V>
DTENSOR_SIMD void stream(void* to, V value) {
#if defined(__AVX512F__)
  _mm512_stream_si512(static_cast<__m512i*>(to), bits_as<__m512i>(value));
#elif defined(__AVX2__)
  _mm256_stream_si256(static_cast<__m256i*>(to), bits_as<__m256i>(value));
#else
  store(to, value);
#endif
}
DTENSOR_SIMD void end_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

/// The first `count` lanes, and zeros after them. Touches no other memory.
template <class V>
DTENSOR_SIMD V load(const void* from, std::int64_t count) {
  if (count >= lanes_of<V>) return load<V>(from);
  const std::int64_t bytes = count * static_cast<std::int64_t>(sizeof(LaneOf<V>));
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) return bits_as<V>(_mm512_maskz_loadu_epi8((1ULL << bytes) - 1, from));
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(LaneOf<V>) >= 4) {
    return bits_as<V>(_mm256_maskload_ps(static_cast<const float*>(from), bits_as<__m256i>(first_lanes<V>(count))));
  }
#endif
  V value{};
  __builtin_memcpy(&value, from, bytes);
  return value;
}

template <class V>
DTENSOR_SIMD void store(void* to, V value, std::int64_t count) {
  if (count >= lanes_of<V>) return store(to, value);
  const std::int64_t bytes = count * static_cast<std::int64_t>(sizeof(LaneOf<V>));
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(to, (1ULL << bytes) - 1, bits_as<__m512i>(value));
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32 && sizeof(LaneOf<V>) >= 4) {
    return _mm256_maskstore_ps(static_cast<float*>(to), bits_as<__m256i>(first_lanes<V>(count)),
                               bits_as<__m256>(value));
  }
#endif
  const V copy = value;  // Only this path then needs the value in memory.
  __builtin_memcpy(to, &copy, bytes);
}

/// Calls `body(first, count)` for each run of `width` of 0..size-1, and for the shorter last one. A short body
/// gains from a `group` of up to four calls in each turn of the loop.
template <int width, int group = 1, class Body>
DTENSOR_SIMD void for_each_vector(std::int64_t size, const Body& body) {
  std::int64_t i = 0;
  if constexpr (group > 1) {
    for (; i + group * width <= size; i += group * width) {
#pragma GCC unroll 4
      for (int k = 0; k < group; ++k) body(i + k * width, std::int64_t{width});
    }
  }
  for (; i + width <= size; i += width) body(i, std::int64_t{width});
  if (i < size) body(i, size - i);
}
/// Put this after the parameters of such a body, so that its whole vectors need no test.
#define DTENSOR_BODY __attribute__((always_inline))

#if defined(__AVX2__) || defined(__aarch64__)
inline constexpr bool fuses_products = true;
#else
inline constexpr bool fuses_products = false;
#endif

/// a * b + c for whole vectors of floats, rounded once where the instruction set can.
template <class V>
DTENSOR_SIMD V multiply_add(V a, V b, V c) {
  [[maybe_unused]] constexpr bool single = sizeof(LaneOf<V>) == 4;
#if defined(__AVX512F__)
  if constexpr (single) return _mm512_fmadd_ps(a, b, c);
  if constexpr (!single) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (single) return _mm256_fmadd_ps(a, b, c);
  if constexpr (!single) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
#pragma GCC unroll 4
  for (int i = 0; i < lanes_of<V>; ++i) {
    if constexpr (single) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    if constexpr (!single) c[i] = __builtin_fma(a[i], b[i], c[i]);
  }
  return c;
#else
  return a * b + c;
#endif
}

/// `a` if it is larger, and else `b`, so a NaN in `b` stays. GCC would compare and blend wherever one is a constant.
template <class V>
DTENSOR_SIMD V larger_or(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm512_maskz_max_ps(0xffff, a, b);
  if constexpr (std::is_same_v<V, Vector<double>>) return _mm512_maskz_max_pd(0xff, a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm256_max_ps(a, b);
  if constexpr (std::is_same_v<V, Vector<double>>) return _mm256_max_pd(a, b);
#endif
  return a > b ? a : b;
}
template <class V>
DTENSOR_SIMD V smaller_or(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm512_maskz_min_ps(0xffff, a, b);
  if constexpr (std::is_same_v<V, Vector<double>>) return _mm512_maskz_min_pd(0xff, a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vector<float>>) return _mm256_min_ps(a, b);
  if constexpr (std::is_same_v<V, Vector<double>>) return _mm256_min_pd(a, b);
#endif
  return a < b ? a : b;
}

/// NaN wins.
template <class V>
DTENSOR_SIMD V maximum(V a, V b) {
  return a != a ? a : larger_or(a, b);
}
template <class V>
DTENSOR_SIMD V minimum(V a, V b) {
  return a != a ? a : smaller_or(a, b);
}

/// Combines the lanes pairwise. `combine` takes vectors of any width.
template <class V, class Combine>
DTENSOR_SIMD LaneOf<V> fold_lanes(V value, const Combine& combine) {
  if constexpr (lanes_of<V> == 1) {
    return value[0];
  } else {
    // Shuffles, because GCC keeps a vector in memory throughout if it is ever taken apart there.
    return [&]<int... i>(std::integer_sequence<int, i...>) DTENSOR_BODY {
      constexpr int half = sizeof...(i);
      return fold_lanes(
          combine(__builtin_shufflevector(value, value, i...), __builtin_shufflevector(value, value, (half + i)...)),
          combine);
    }(std::make_integer_sequence<int, lanes_of<V> / 2>{});
  }
}
template <class V>
DTENSOR_SIMD LaneOf<V> sum_of_lanes(V value) {
  return fold_lanes(value, [](auto a, auto b) { return a + b; });
}
template <class V>
DTENSOR_SIMD LaneOf<V> maximum_of_lanes(V value) {
  return fold_lanes(value, [](auto a, auto b) { return maximum(a, b); });
}
template <class Mask>
DTENSOR_SIMD bool any_lane(Mask mask) {
#ifdef __AVX512F__
  if constexpr (sizeof(Mask) == 64) return _mm512_test_epi64_mask(bits_as<__m512i>(mask), bits_as<__m512i>(mask)) != 0;
#endif
#ifdef __AVX2__
  if constexpr (sizeof(Mask) == 32) return _mm256_movemask_epi8(bits_as<__m256i>(mask)) != 0;
#endif
  return fold_lanes(mask, [](auto a, auto b) { return a | b; }) != 0;
}

using Floats = Vector<float>;
/// The bits of as many 16-bit floats as `Floats` has lanes.
using Halves = Vector<std::uint16_t, lanes<float>>;

DTENSOR_SIMD Floats from_bf16(Halves codes) {
  // GCC widens generic vectors half by half, which cannot keep up with memory.
#if defined(__AVX512F__)
  const auto wide = bits_as<UnsignedOf<Floats>>(_mm512_maskz_cvtepu16_epi32(0xffff, bits_as<__m256i>(codes)));
#elif defined(__AVX2__)
  const auto wide = bits_as<UnsignedOf<Floats>>(_mm256_cvtepu16_epi32(bits_as<__m128i>(codes)));
#else
  const auto wide = lanes_as<std::uint32_t>(codes);
#endif
  return bits_as<Floats>(wide << 16U);
}

DTENSOR_SIMD Halves to_bf16(Floats values) {
  const auto bits = bits_as<UnsignedOf<Floats>>(values);
  const auto rounded = bits + 0x7fffU + ((bits >> 16U) & 1U);
  return lanes_as<std::uint16_t>((values != values ? bits | 0x400000U : rounded) >> 16U);
}

DTENSOR_SIMD Floats from_f16(Halves codes) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(codes));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bits_as<__m128i>(codes));
#else
  using Bits = BitsOf<Floats>;
  const Bits code = lanes_as<std::int32_t>(codes);
  const Bits size = code & 0x7fff;
  Bits bits = size >= 0x7c00 ? (size << 13) | 0x7f800000 : (size << 13) + 0x38000000;
  bits = size < 0x400 ? bits_as<Bits>(lanes_as<float>(size) * 0x1p-24F) : bits;
  return bits_as<Floats>(bits | ((code & 0x8000) << 16));
#endif
}

DTENSOR_SIMD Halves to_f16(Floats values) {
#if defined(__AVX512F__)
  return bits_as<Halves>(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bits_as<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  using Bits = BitsOf<Floats>;
  const Bits size = bits_as<Bits>(values) & 0x7fffffff;
  Bits code = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
  code = size < 0x38800000 ? bits_as<Bits>(bits_as<Floats>(size) + 0.5F) - 0x3f000000 : code;
  code = size >= 0x47800000 ? splat<Bits>(0x7c00) : code;
  code = size > 0x7f800000 ? splat<Bits>(0x7e00) : code;
  return lanes_as<std::uint16_t>(code | ((bits_as<Bits>(values) >> 16) & 0x8000));
#endif
}

}  // namespace dtensor::cpu::DTENSOR_ISA
