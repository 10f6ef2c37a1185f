#pragma once
#include <dtensor/core/format.hpp>

namespace dtensor::detail {

DTENSOR_INLINE const char* TextFormatter::parse_at_run_time(fmt::format_parse_context& context) {
  return text_.parse(context);
}

DTENSOR_INLINE fmt::format_context::iterator TextFormatter::write(const std::string& text,
                                                                  fmt::format_context& context) const {
  return text_.format(text, context);
}

}  // namespace dtensor::detail
