// All that a test file needs: Catch2 and the helpers.
#pragma once
#include "support/catch.hpp"
#include "support/helpers.hpp"
#include "support/skip.hpp"

using namespace dtensor::testing;

/// CHECK_CLOSE(got, want) on HostTensors, with an optional `{.rtol = 1e-3, .atol = 1e-4}` after them.
#define CHECK_CLOSE(...)                                                    \
  do {                                                                      \
    const std::string difference = dtensor::testing::mismatch(__VA_ARGS__); \
    INFO(difference);                                                       \
    CHECK(difference.empty());                                              \
  } while (false)

/// The code of the Error that `call` throws. Fails the test if it throws none.
template <class Call>
dt::ErrorCode error_code_of(const Call& call) {
  try {
    call();
  } catch (const dt::Error& error) {
    return error.code();
  }
  throw std::logic_error("the call threw no Error");
}
