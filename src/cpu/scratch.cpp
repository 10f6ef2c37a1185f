#include "cpu/scratch.hpp"

#include <algorithm>
#include <atomic>
#include <new>
#include <utility>

#include "cpu/machine.hpp"
#include "cpu/pool.hpp"

namespace dtensor::cpu {
namespace {

/// What a thread keeps between uses, at most.
constexpr std::int64_t most_kept = std::int64_t{32} << 20U;

std::atomic<std::int64_t> all_scratch_bytes = 0;

struct Block {
  void release() {
    if (data != nullptr) free_block(data, bytes);
    all_scratch_bytes -= bytes;
    *this = {};
  }
  std::byte* data = nullptr;
  std::int64_t bytes = 0;
};

struct Stack {
  ~Stack() {
    for (Block& block : blocks) block.release();
  }
  /// Gives back the largest blocks until the rest may be kept. None is in use.
  void trim() {
    has_grown = false;
    std::int64_t kept = 0;
    for (const Block& block : blocks) kept += block.bytes;
    while (kept > most_kept) {
      Block& largest = *std::ranges::max_element(blocks, {}, &Block::bytes);
      kept -= largest.bytes;
      largest.release();
    }
  }

  std::vector<Block> blocks;
  std::size_t depth = 0;
  bool has_grown = false;
};

// A plain pointer stays usable while static objects are destroyed, and those may still run operations.
thread_local Stack* own_stack = nullptr;

Stack& stack() {
  if (own_stack != nullptr) return *own_stack;
  thread_local const struct Owner {
    ~Owner() { delete std::exchange(own_stack, nullptr); }
  } owner;
  return *(own_stack = new Stack);
}

}  // namespace

Scratch::Scratch(std::int64_t bytes) {
  Stack& own = stack();
  if (own.depth == own.blocks.size()) own.blocks.emplace_back();
  Block& block = own.blocks[own.depth];
  if (block.bytes < bytes || block.data == nullptr) {
    if (bytes > most_kept && bytes > usable_bytes()) throw std::bad_alloc();
    // Growing by half keeps a need that creeps up from allocating at every call.
    const std::int64_t size = std::max(bytes, std::clamp<std::int64_t>(block.bytes * 3 / 2, 1024, most_kept));
    block.release();
    block.data = allocate_block(size, size);
    if (block.data == nullptr) throw std::bad_alloc();
    block.bytes = size;
    all_scratch_bytes += size;
    own.has_grown = true;
  }
  data_ = block.data;
  ++own.depth;
}

Scratch::~Scratch() {
  if (--own_stack->depth == 0 && own_stack->has_grown) own_stack->trim();
}

std::int64_t Scratch::bytes_in_process() { return all_scratch_bytes; }

}  // namespace dtensor::cpu
