#pragma once
#include <dtensor/core/scalar.hpp>

namespace dtensor {

DTENSOR_INLINE std::string to_string(const Scalar& value) {
  if (value.dtype() == DType::boolean) return value.as<bool>() ? "true" : "false";
  return value.dtype() == DType::f64 ? fmt::format("{}", value.as<double>()) : fmt::format("{}", value.bits());
}

}  // namespace dtensor
