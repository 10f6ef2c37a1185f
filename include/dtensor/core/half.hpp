// The two 16-bit floating-point element types.
#pragma once
#include <bit>
#include <cstdint>
#include <dtensor/core/format.hpp>
#include <type_traits>

namespace dtensor {
namespace detail {

/// Rounds to float such that rounding once more, to 16 bits, equals rounding `value` directly.
template <class T>
constexpr float round_to_odd(T value) {
  const auto nearest = static_cast<float>(value);
  if constexpr (std::is_same_v<T, float>) {
    return nearest;
  } else {
    using Wide = std::conditional_t<std::is_integral_v<T>, long double, T>;
    const auto exact = static_cast<Wide>(value);
    const auto rounded = static_cast<Wide>(nearest);
    if (!(rounded < exact) && !(rounded > exact)) return nearest;
    const bool overshot = exact > 0 ? rounded > exact : rounded < exact;
    return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - (overshot ? 1U : 0U)) | 1U);
  }
}

struct Binary16 {
  static constexpr std::uint16_t encode(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t sign = (bits >> 16U) & 0x8000U;
    const std::uint32_t size = bits & 0x7fffffffU;
    std::uint32_t code = 0;
    if (size > 0x7f800000U) {
      code = 0x7e00U;
    } else if (size >= 0x47800000U) {
      code = 0x7c00U;
    } else if (size < 0x38800000U) {  // Adding 0.5 leaves a subnormal's rounded mantissa in the low bits.
      code = std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) + 0.5F) - 0x3f000000U;
    } else {
      code = (size - 0x38000000U + 0xfffU + ((size >> 13U) & 1U)) >> 13U;
    }
    return static_cast<std::uint16_t>(sign | code);
  }
  static constexpr float decode(std::uint16_t code) {
    const std::uint32_t size = code & 0x7fffU;
    std::uint32_t bits = (size << 13U) + 0x38000000U;
    if (size >= 0x7c00U) bits = (size << 13U) | 0x7f800000U;
    if (size < 0x400U) bits = std::bit_cast<std::uint32_t>(static_cast<float>(size) * 0x1p-24F);
    return std::bit_cast<float>(bits | ((code & 0x8000U) << 16U));
  }
};

struct Brain16 {
  static constexpr std::uint16_t encode(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    if ((bits & 0x7fffffffU) > 0x7f800000U) return static_cast<std::uint16_t>((bits >> 16U) | 0x40U);
    return static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
  }
  static constexpr float decode(std::uint16_t code) { return std::bit_cast<float>(std::uint32_t{code} << 16U); }
};

template <class Encoding>
struct Half {
  std::uint16_t bits = 0;

  constexpr Half() = default;
  /// Rounds to nearest, ties to even.
  template <class T>
    requires std::is_arithmetic_v<T>
  constexpr explicit Half(T value) : bits(Encoding::encode(round_to_odd(value))) {}
  static constexpr Half from_bits(std::uint16_t bits) { return std::bit_cast<Half>(bits); }

  constexpr operator float() const { return Encoding::decode(bits); }
  friend std::string to_string(Half value) { return fmt::format("{}", static_cast<float>(value)); }
};

}  // namespace detail

/// IEEE 754 half precision. Converts from any number explicitly, and to float implicitly.
using f16 = detail::Half<detail::Binary16>;
/// The upper half of a float. Converts like `f16`.
using bf16 = detail::Half<detail::Brain16>;

}  // namespace dtensor

/// Takes the formats of a float, such as "{:.2f}".
template <class Encoding>
struct fmt::formatter<dtensor::detail::Half<Encoding>> : fmt::formatter<float> {
  template <class Context>
  auto format(dtensor::detail::Half<Encoding> value, Context& context) const {
    return fmt::formatter<float>::format(static_cast<float>(value), context);
  }
};
