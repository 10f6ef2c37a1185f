// A single number of any kind, and conversion between element types.
#pragma once
#include <cstddef>
#include <cstring>
#include <dtensor/core/dtype.hpp>
#include <limits>

namespace dtensor {
namespace detail {

/// Converts as `astype` does. Floats truncate toward zero; out of range they saturate at i32 or i64, and NaN gives 0.
template <class To, class From>
constexpr To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (!std::is_arithmetic_v<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Wide = std::conditional_t<sizeof(To) == 8, std::int64_t, std::int32_t>;
    constexpr auto lowest = static_cast<From>(std::numeric_limits<Wide>::min());
    if (value >= -lowest) return static_cast<To>(std::numeric_limits<Wide>::max());
    if (value >= lowest) return static_cast<To>(static_cast<Wide>(value));
    return static_cast<To>(value < lowest ? std::numeric_limits<Wide>::min() : 0);
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace detail

/// A C++ number: any arithmetic type, `f16` or `bf16`.
template <class T>
concept Number = std::is_arithmetic_v<T> || Element<T>;

/// A bool, a 64-bit integer or a double. As an operand it is weakly typed: it takes the tensor's dtype.
class Scalar {
 public:
  constexpr Scalar() = default;
  /// Throws Error for an unsigned value that i64 cannot hold.
  template <Number T>
  constexpr Scalar(T value) {
    if constexpr (std::is_unsigned_v<T> && sizeof(T) == sizeof(bits_)) {
      if (static_cast<std::int64_t>(value) < 0) {
        throw Error(ErrorCode::out_of_range, "The number {} is too large for i64. Pass it as a double.", value);
      }
    }
    if constexpr (std::is_integral_v<T>) {
      dtype_ = std::is_same_v<T, bool> ? DType::boolean : DType::i64;
      bits_ = static_cast<std::int64_t>(value);
    } else {
      dtype_ = DType::f64;
      bits_ = std::bit_cast<std::int64_t>(static_cast<double>(value));
    }
  }

  /// The element of type `dtype` at `address`, which need not be aligned.
  static Scalar load(DType dtype, const std::byte* address) {
    return visit_dtype(dtype, [&]<class T>(T value) -> Scalar {
      std::memcpy(static_cast<void*>(&value), address, sizeof(T));
      return value;
    });
  }
  /// Writes this number, converted to `dtype`, at `address`.
  void store(DType dtype, std::byte* address) const {
    visit_dtype(dtype, [&]<class T>(T) {
      const T value = as<T>();
      std::memcpy(address, &value, sizeof(T));
    });
  }

  /// f64, i64 or boolean.
  [[nodiscard]] constexpr DType dtype() const { return dtype_; }
  template <Number T>
  [[nodiscard]] constexpr T as() const {
    return dtype_ == DType::f64 ? detail::convert<T>(std::bit_cast<double>(bits_)) : detail::convert<T>(bits_);
  }
  /// This number as an element of `dtype` would hold it.
  [[nodiscard]] constexpr Scalar cast(DType dtype) const {
    return visit_dtype(dtype, [&]<class T>(T) -> Scalar { return as<T>(); });
  }
  /// The integer, or the double's bit pattern.
  [[nodiscard]] constexpr std::int64_t bits() const { return bits_; }

  /// Same kind and same bits.
  friend constexpr bool operator==(const Scalar&, const Scalar&) = default;

 private:
  std::int64_t bits_ = 0;
  DType dtype_ = DType::i64;
};

std::string to_string(const Scalar& value);

}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::Scalar);
