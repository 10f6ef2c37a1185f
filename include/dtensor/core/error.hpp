// The one exception type.
#pragma once
#include <cstdint>
#include <dtensor/core/format.hpp>
#include <stdexcept>

namespace dtensor {

enum class ErrorCode : std::uint8_t {
  invalid_argument,     ///< The call is wrong whatever the state: shapes, axes, dtypes, text.
  out_of_range,         ///< An index or size lies outside what is allowed.
  out_of_memory,        ///< Memory could not be had.
  failed_precondition,  ///< The call is wrong in this state, such as reading a variable too early.
  not_found,            ///< No such file or tensor.
  corrupt_data,         ///< A file is truncated, damaged or not what it claims to be.
  io,                   ///< The operating system refused a read or a write.
  unsupported,          ///< Valid, but beyond this backend or format.
  device_failure,       ///< A device or a user's kernel failed.
  communication,        ///< Processes disagree, or one is lost or late.
};

constexpr std::string_view to_string(ErrorCode code) {
  constexpr std::string_view names[] = {
      "invalid_argument", "out_of_range", "out_of_memory", "failed_precondition", "not_found",
      "corrupt_data",     "io",           "unsupported",   "device_failure",      "communication"};
  return names[static_cast<int>(code)];
}

/// Whatever a caller can get wrong. The message names the op, the values at fault and the way out.
class Error : public std::runtime_error {
 public:
  template <class... Args>
  Error(ErrorCode code, fmt::format_string<Args...> message, Args&&... args)
      : std::runtime_error(fmt::format(message, std::forward<Args>(args)...)), code_(code) {}

  /// An `invalid_argument`.
  template <class... Args>
  explicit Error(fmt::format_string<Args...> message, Args&&... args)
      : Error(ErrorCode::invalid_argument, message, std::forward<Args>(args)...) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::ErrorCode);
