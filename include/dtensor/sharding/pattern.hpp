// Names for the regular ways in which data crosses devices.
#pragma once
#include <cstdint>
#include <dtensor/core/format.hpp>

namespace dtensor {

enum class Pattern : std::uint8_t { local, all_gather, all_reduce, reduce_scatter, all_to_all, permute, general };

constexpr std::string_view to_string(Pattern pattern) {
  constexpr std::string_view names[] = {"local",      "all-gather", "all-reduce", "reduce-scatter",
                                        "all-to-all", "permute",    "general"};
  return names[static_cast<int>(pattern)];
}

}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::Pattern);
