#include "cpu/pool.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

namespace dtensor::cpu {
namespace {

constexpr std::size_t huge_page = std::size_t{2} << 20U;

std::align_val_t alignment_for(std::size_t bytes) { return std::align_val_t{bytes >= huge_page ? huge_page : 64}; }

/// Class 4 p + q holds blocks of (5 + q) 2^p bytes.
int class_of(std::size_t bytes) {
  const std::size_t last = std::max<std::size_t>(bytes, 64) - 1;
  const int power = static_cast<int>(std::bit_width(last)) - 3;
  return 4 * power + static_cast<int>(last >> power) - 4;
}

std::size_t bytes_of(int size_class) { return static_cast<std::size_t>(5 + size_class % 4) << (size_class / 4); }

}  // namespace

std::byte* allocate_block(std::size_t bytes, [[maybe_unused]] std::size_t used) {
  void* block = ::operator new(bytes, alignment_for(bytes), std::nothrow);
#ifdef MADV_HUGEPAGE
  if (block != nullptr && used >= huge_page) madvise(block, used / huge_page * huge_page, MADV_HUGEPAGE);
#endif
  return static_cast<std::byte*>(block);
}

void free_block(std::byte* block, std::size_t bytes) noexcept { ::operator delete(block, alignment_for(bytes)); }

Pool::Pool(const Placement& placement, std::size_t max_pooled, std::size_t capacity)
    : placement_(placement), max_pooled_(max_pooled), capacity_(capacity), free_(placement.nodes()) {}

Pool::~Pool() { trim_to(0); }

std::byte* Pool::allocate(int node, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  // The system would promise more than it has, and kill the process when that is touched.
  if (bytes > capacity_ - in_use_) return nullptr;
  const int size_class = class_of(bytes);
  const std::size_t size = bytes_of(size_class);
  std::byte* block = nullptr;
  if (Free*& first = free_[node][size_class]; first != nullptr) {
    block = reinterpret_cast<std::byte*>(std::exchange(first, first->next));
    pooled_ -= size;
  } else {
    trim_to(capacity_ - in_use_ - bytes);
    block = allocate_block(size, bytes);
    if (block == nullptr) {
      trim_to(0);
      block = allocate_block(size, bytes);
    }
    if (block == nullptr) return nullptr;
    if (size >= huge_page) placement_.bind_memory(block, size, node);
  }
  in_use_ += bytes;
  return block;
}

void Pool::deallocate(int node, std::byte* block, std::size_t bytes) noexcept {
  const int size_class = class_of(bytes);
  const std::size_t size = bytes_of(size_class);
  const std::lock_guard lock(mutex_);
  in_use_ -= bytes;
  if (size > max_pooled_) return free_block(block, size);
  trim_to(max_pooled_ - size);
  free_[node][size_class] = new (block) Free{free_[node][size_class]};
  pooled_ += size;
}

std::size_t Pool::pooled_bytes() const {
  const std::lock_guard lock(mutex_);
  return pooled_;
}

void Pool::trim_to(std::size_t bytes) noexcept {
  for (int size_class = size_classes - 1; pooled_ > bytes; --size_class) {
    for (auto& lists : free_) {
      for (Free*& first = lists[size_class]; first != nullptr && pooled_ > bytes;) {
        free_block(reinterpret_cast<std::byte*>(std::exchange(first, first->next)), bytes_of(size_class));
        pooled_ -= bytes_of(size_class);
      }
    }
  }
}

}  // namespace dtensor::cpu
