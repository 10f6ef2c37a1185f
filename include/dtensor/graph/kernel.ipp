#pragma once
#include <dtensor/graph/kernel.hpp>

namespace dtensor::detail {

template <class... Kernels>
bool holds_any(const backend::Kernel& kernel) {
  return (std::holds_alternative<Kernels>(kernel) || ...);
}

}  // namespace dtensor::detail

namespace dtensor::backend {

DTENSOR_INLINE bool is_optional(const Kernel& kernel) {
  if (const auto* contract = std::get_if<Contract>(&kernel)) return contract->epilogue.has_value();
  return !detail::holds_any<Move, Map, Reduce, Scan, Gather, Scatter, Sort>(kernel);
}

DTENSOR_INLINE bool has_fixed_order(const Kernel& kernel) {
  return !is_optional(kernel) || detail::holds_any<Contract, MapReduce, JoinedMap, JoinedGather, ArgReduce, Dequantize,
                                                   SortValues, HostCall, SparseContract, QuantizedLinear>(kernel);
}

}  // namespace dtensor::backend
