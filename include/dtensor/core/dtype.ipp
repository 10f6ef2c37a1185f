#pragma once
#include <dtensor/core/dtype.hpp>
#include <dtensor/core/text.hpp>

namespace dtensor {

DTENSOR_INLINE DType parse_dtype(std::string_view text) {
  const std::string name = detail::lower_case(detail::trim(text));
  for (const DType dtype : all_dtypes) {
    if (name == to_string(dtype)) return dtype;
  }
  throw Error("'{}' is not a dtype. Use one of {}.", text, detail::join(all_dtypes, ", "));
}

}  // namespace dtensor
