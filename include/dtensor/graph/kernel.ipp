#pragma once
#include <dtensor/graph/kernel.hpp>

namespace dtensor::backend {

DTENSOR_INLINE bool is_optional(const Kernel& kernel) {
  if (const auto* contract = std::get_if<Contract>(&kernel)) return contract->epilogue.has_value();
  return kernel.index() > Kernel(Sort{}).index();
}

}  // namespace dtensor::backend
