// Gives a type an fmt formatter through its `to_string`.
#pragma once
#include <fmt/format.h>

#include <string>
#include <string_view>

namespace dtensor::detail {

struct TextFormatter : fmt::formatter<fmt::string_view> {
  template <class T, class Context>
  auto format(const T& value, Context& context) const {
    const std::string text{to_string(value)};
    return fmt::formatter<fmt::string_view>::format(text, context);
  }
};

/// The formatted elements of `range` with `separator` between them.
template <class Range>
std::string join(const Range& range, std::string_view separator = ",") {
  std::string text;
  std::string_view lead;
  for (const auto& element : range) {
    text += lead;
    text += fmt::format("{}", element);
    lead = separator;
  }
  return text;
}

}  // namespace dtensor::detail

/// Use at global scope, after declaring `to_string(Type)` in the type's namespace.
#define DTENSOR_FORMATTER(Type) \
  template <>                   \
  struct fmt::formatter<Type> : dtensor::detail::TextFormatter {}
