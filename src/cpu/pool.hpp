// Buffers that are kept for reuse, in sizes that step by a quarter at most.
#pragma once
#include <array>
#include <mutex>

#include "cpu/placement.hpp"

namespace dtensor::cpu {

/// Memory aligned to 64 bytes, or null if there is none. Only huge pages that the `used` bytes fill are asked for.
std::byte* allocate_block(std::size_t bytes, std::size_t used);
void free_block(std::byte* block, std::size_t bytes) noexcept;

class Pool {
 public:
  /// Keeps at most `max_pooled` freed bytes, and never holds more than `capacity` in all.
  Pool(const Placement& placement, std::size_t max_pooled, std::size_t capacity);
  ~Pool();

  /// Null if the memory cannot be had.
  [[nodiscard]] std::byte* allocate(int node, std::size_t bytes);
  void deallocate(int node, std::byte* block, std::size_t bytes) noexcept;
  [[nodiscard]] std::size_t pooled_bytes() const;

 private:
  /// The start of a block that waits for reuse.
  struct Free {
    Free* next;
  };
  static constexpr int size_classes = 4 * 64;

  /// Frees blocks, the largest first, until at most `bytes` are pooled.
  void trim_to(std::size_t bytes) noexcept;

  const Placement& placement_;
  std::size_t max_pooled_;
  std::size_t capacity_;
  mutable std::mutex mutex_;
  std::size_t pooled_ = 0;
  std::size_t in_use_ = 0;
  /// By node and size class.
  std::vector<std::array<Free*, size_classes>> free_;
};

}  // namespace dtensor::cpu
