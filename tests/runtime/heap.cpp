#include "runtime/heap.hpp"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace {

std::atomic<std::int64_t> live = 0;
/// Negative when no failure is due.
thread_local std::int64_t until_failure = -1;

void* take(std::size_t bytes, std::align_val_t alignment = std::align_val_t{alignof(std::max_align_t)}) noexcept {
  if (until_failure >= 0 && until_failure-- == 0) return nullptr;
  void* block = nullptr;
  if (posix_memalign(&block, std::max(static_cast<std::size_t>(alignment), sizeof(void*)), bytes) != 0) return nullptr;
  live.fetch_add(1, std::memory_order_relaxed);
  return block;
}

void* or_throw(void* block) {
  if (block == nullptr) throw std::bad_alloc();
  return block;
}

void give_back(void* block) noexcept {
  if (block != nullptr) live.fetch_sub(1, std::memory_order_relaxed);
  std::free(block);
}

}  // namespace

std::int64_t heap::live_blocks() { return live; }
heap::FailureAt::FailureAt(std::int64_t index) { until_failure = index; }
heap::FailureAt::~FailureAt() { until_failure = -1; }
bool heap::FailureAt::happened() { return until_failure < 0; }

// The sanitizers have their own of each form, so no form may be left to its default.
#define DTENSOR_REPLACE(new_, delete_)                                                                          \
  void* operator new_(std::size_t n) { return or_throw(take(n)); }                                              \
  void* operator new_(std::size_t n, std::align_val_t a) { return or_throw(take(n, a)); }                       \
  void* operator new_(std::size_t n, const std::nothrow_t&) noexcept { return take(n); }                        \
  void* operator new_(std::size_t n, std::align_val_t a, const std::nothrow_t&) noexcept { return take(n, a); } \
  void operator delete_(void* block) noexcept { give_back(block); }                                             \
  void operator delete_(void* block, std::size_t) noexcept { give_back(block); }                                \
  void operator delete_(void* block, std::align_val_t) noexcept { give_back(block); }                           \
  void operator delete_(void* block, std::size_t, std::align_val_t) noexcept { give_back(block); }

DTENSOR_REPLACE(new, delete)
DTENSOR_REPLACE(new[], delete[])
