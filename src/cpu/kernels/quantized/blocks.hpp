// Takes a stretch of quantized weights apart into vectors: a byte for each code, and floats for each group.
#pragma once
#include <dtensor/core/detail/block_format.hpp>

#include "cpu/kernels/quantized/dots.hpp"
#include "cpu/quantized/routines.hpp"

namespace dtensor::cpu::DTENSOR_ISA::integer_dots {

/// The codes that are taken at a time. No more than 32 lie side by side in a block.
inline constexpr int unit_codes = vector_bytes < 32 ? vector_bytes : 32;
inline constexpr int unit_lanes = unit_codes / 4;
using UnitInts = Vector<std::int32_t, unit_lanes>;
using UnitFloats = Vector<float, unit_lanes>;

DTENSOR_SIMD UnitFloats add_product(UnitFloats a, UnitFloats b, UnitFloats c) {
#ifdef __AVX2__
  return _mm256_fmadd_ps(a, b, c);
#else
  return multiply_add(a, b, c);
#endif
}

/// Of `unit_lanes` f16, `stride` bytes apart, the first `count`.
DTENSOR_SIMD UnitFloats strided_halves(const std::byte* first, int stride, int count) {
  std::uint64_t fours[2]{};  // Joined as integers, which leaves the vector units to the codes.
#pragma GCC unroll 8
  for (int i = 0; i < unit_lanes; ++i) {
    if (i < count) fours[i / 4] |= std::uint64_t{load<std::uint16_t>(first + i * stride)} << (i % 4 * 16);
  }
#if defined(__AVX2__)
  return _mm256_cvtph_ps(bits_as<__m128i>(Vector<std::uint64_t, 2>{fours[0], fours[1]}));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vcreate_f16(fours[0]));
#else
  return from_f16(bits_as<Halves>(fours[0]));
#endif
}

DTENSOR_SIMD UnitFloats repeated_half(const std::byte* at) {
#if defined(__AVX2__)
  return _mm256_cvtph_ps(_mm_set1_epi16(load<std::int16_t>(at)));
#elif defined(__aarch64__)
  return splat<UnitFloats>(load<__fp16>(at));
#else
  return from_f16(splat<Halves>(load<std::uint16_t>(at)));
#endif
}

/// Of the signed bytes in `words`, run `index` of `unit_lanes`.
DTENSOR_SIMD UnitFloats floats_of_bytes(Vector<std::uint32_t, 4> words, int index) {
#ifdef __AVX2__
  if (index > 0) words = __builtin_shufflevector(words, words, 2, 3, 2, 3);
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bits_as<__m128i>(words)));
#else
  return lanes_as<float>(splat<UnitInts>(words[index]) << UnitInts{24, 16, 8, 0} >> 24);
#endif
}

/// The field's bits for the unit that starts at element `first` of `block`, each `place` bits up in its byte.
template <detail::CodeField field, int place>
DTENSOR_SIMD UnitInts field_of(const std::byte* block, int first) {
  using Words = UnsignedOf<UnitFloats>;
  constexpr int per_byte = field.per_byte();
  constexpr auto mask = static_cast<std::uint32_t>(field.mask() << place) * 0x01010101U;
  const std::byte* bytes = block + field.offset;
  if constexpr (field.run == 1) {
    using Bytes = Vector<std::uint8_t, unit_codes>;
    using Word = std::conditional_t<unit_codes == 32, std::uint32_t, std::uint16_t>;
    const auto flags = bits_as<Bytes>(splat<Words>(load<Word>(bytes + first / 8)));
    const auto is_set = [&]<int... i>(std::integer_sequence<int, i...>) DTENSOR_BODY {
      constexpr Bytes bits{(1 << i % 8)...};
      return (__builtin_shufflevector(flags, flags, (i / 16 * 16 + i / 8)...) & bits) == bits;
    }(std::make_integer_sequence<int, unit_codes>{});
    return bits_as<UnitInts>(bits_as<Words>(is_set) & mask);
#ifdef __AVX2__
  } else if constexpr (field.run < unit_codes) {
    const auto twice = bits_as<Words>(_mm256_broadcastsi128_si256(load<__m128i>(bytes)));
    return bits_as<UnitInts>(twice >> Words{0, 0, 0, 0, 4, 4, 4, 4} & mask);
#endif
  } else {
    const int run = first / field.run;
    const int shift = run % per_byte * field.bits - place;
    const auto words = load<Words>(bytes + run / per_byte * field.run + first % field.run);
    return bits_as<UnitInts>((shift < 0 ? words << -shift : words >> shift) & mask);
  }
}

/// With `makes_unsigned`, codes of 8 bits are given with 128 added, and the offsets make up for that.
template <Quantization quantization, bool makes_unsigned>
struct Blocks {
  static constexpr detail::BlockFormat format = detail::format_of(quantization);
  static constexpr int size = block_size(quantization);
  static constexpr int bytes = bytes_per_block(quantization);
  static constexpr int stretch_bytes = quantized::stretch_depth / size * bytes;
  static constexpr int bits = format.bits();
  static constexpr int group_size = format.group_size();
  /// For the groups of a stretch.
  static constexpr int group_vectors = quantized::stretch_depth / group_size / unit_lanes;
  static constexpr int zero = bits == 8 && makes_unsigned ? 128 : format.zero;
  static constexpr int minimum_at = format.minimum_at.value_or(-1);
  static constexpr bool has_offsets = zero != 0 || minimum_at >= 0;

  /// Of the unit that starts at element `first`.
  DTENSOR_SIMD static UnitInts codes(const std::byte* stretch, int first) {
    const std::byte* block = stretch + first / size * bytes;
    const UnitInts low = field_of<format.low, 0>(block, first % size);
    if constexpr (format.high.bits > 0) return low | field_of<format.high, format.low.bits>(block, first % size);
    return zero == 128 ? low ^ static_cast<std::int32_t>(0x80808080U) : low;
  }

  /// The bytes whose lower four bits are that unit's.
  DTENSOR_SIMD static UnitInts bytes_of(const std::byte* stretch, int first) {
    constexpr int run = format.low.run;
    return load<UnitInts>(stretch + first / size * bytes + format.low.offset + first % size / run / 2 * run +
                          first % run);
  }

  struct Groups {
    UnitFloats scales;
    UnitFloats offsets;
  };

  /// Vector `index` of the groups of a stretch that is `depth` long. Those past its end are zeros.
  DTENSOR_SIMD static Groups groups(const std::byte* stretch, int index, int depth) {
    if constexpr (format.groups == detail::GroupScales::six_bits) {
      using Words = Vector<std::uint32_t, 4>;
      static_assert(format.groups_at == 4);
      const auto head = load<Words>(stretch);
      const Words low = __builtin_shufflevector(head, head, 1, 3, 2, 3) >> Words{0, 0, 0, 4};
      const Words high = __builtin_shufflevector(head, head, 1, 1, 2, 2) >> 2U;
      const Words multiples =
          (low & Words{0x3f3f3f3f, 0x0f0f0f0f, 0x3f3f3f3f, 0x0f0f0f0f}) | (high & Words{0, 0x30303030, 0, 0x30303030});
      return {floats_of_bytes(multiples, index) * repeated_half(stretch + format.scale_at),
              -(floats_of_bytes(multiples, index + group_vectors) * repeated_half(stretch + minimum_at))};
    } else if constexpr (format.groups == detail::GroupScales::signed_bytes) {
      const auto multiples = load<Vector<std::uint32_t, 4>>(stretch + format.groups_at);
      const UnitFloats scales = floats_of_bytes(multiples, index) * repeated_half(stretch + format.scale_at);
      return {scales, scales * static_cast<float>(-zero)};
    } else {
      const int first = index * unit_lanes;
      const auto halves = [&](int at) DTENSOR_BODY {
        return strided_halves(stretch + first * bytes + at, bytes, depth / size - first);
      };
      const UnitFloats scales = halves(format.scale_at);
      return {scales, minimum_at >= 0 ? halves(minimum_at) : scales * static_cast<float>(-zero)};
    }
  }
};

}  // namespace dtensor::cpu::DTENSOR_ISA::integer_dots
