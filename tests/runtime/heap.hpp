// This program's operator new, which counts and can be told to fail.
#pragma once
#include <cstdint>

namespace heap {

/// Blocks that any thread has allocated and not freed.
std::int64_t live_blocks();

/// While this lives, this thread's allocation number `index`, counted from 0, fails.
class FailureAt {
 public:
  explicit FailureAt(std::int64_t index);
  FailureAt(const FailureAt&) = delete;
  FailureAt& operator=(const FailureAt&) = delete;
  ~FailureAt();

  [[nodiscard]] static bool happened();
};

}  // namespace heap
