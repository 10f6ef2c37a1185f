// Skipping a test where its data is absent, so that both the output and ctest say so.
#pragma once
#include <string>

namespace dtensor::testing {

/// Whether the test that is running must return because there is nothing at `path`. If so, this prints why, and a run
/// with no failure exits with the code that ctest shows as "Skipped". Tag such a test [external].
[[nodiscard]] bool skip_without(const std::string& path);

}  // namespace dtensor::testing
