#include "cpu/scratch.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "cpu/machine.hpp"
#include "cpu/pool.hpp"

namespace dtensor::cpu {
namespace {

struct Block {
  void release() {
    if (data != nullptr) free_block(data, bytes);
    *this = {};
  }
  std::byte* data = nullptr;
  std::int64_t bytes = 0;
};

struct Stack {
  ~Stack() {
    for (Block& block : blocks) block.release();
  }
  std::vector<Block> blocks;
  std::size_t depth = 0;
};

/// A larger block is given back after each use.
constexpr std::int64_t most_kept = std::int64_t{32} << 20U;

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
    block.data = allocate_block(size);
    if (block.data == nullptr) throw std::bad_alloc();
    block.bytes = size;
  }
  data_ = block.data;
  ++own.depth;
}

Scratch::~Scratch() {
  Block& block = own_stack->blocks[--own_stack->depth];
  if (block.bytes > most_kept) block.release();
}

}  // namespace dtensor::cpu
