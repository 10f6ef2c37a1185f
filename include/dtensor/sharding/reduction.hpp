// The ways in which several values combine into one.
#pragma once
#include <dtensor/core/scalar.hpp>

namespace dtensor::backend {

/// Integers wrap. In `max` and `min` NaN wins. On bools `sum` and `max` are or, `product` and `min` are and.
enum class Reduction : std::uint8_t { sum, product, max, min };

constexpr std::string_view to_string(Reduction reduction) {
  constexpr std::string_view names[] = {"sum", "product", "max", "min"};
  return names[static_cast<int>(reduction)];
}

/// The result of reducing nothing.
constexpr Scalar identity_of(Reduction reduction, DType dtype) {
  if (reduction == Reduction::sum) return 0;
  if (reduction == Reduction::product) return 1;
  return visit_dtype(dtype, [&]<class T>(T) -> Scalar {
    if constexpr (std::is_integral_v<T>) {
      return reduction == Reduction::max ? std::numeric_limits<T>::min() : std::numeric_limits<T>::max();
    } else {
      return (reduction == Reduction::max ? -1 : 1) * std::numeric_limits<double>::infinity();
    }
  });
}

}  // namespace dtensor::backend

DTENSOR_FORMATTER(dtensor::backend::Reduction);
