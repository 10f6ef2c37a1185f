// SparseContract. Keys are turned into rows and offsets a block at a time, and a leaf loop does the arithmetic.
#include <algorithm>

#include "cpu/operation.hpp"

namespace dtensor::cpu {
namespace {

using backend::View;

/// Small enough for a block's offsets to stay in the first cache.
constexpr Index block_entries = 1024;

class SparseOperation final : public Operation {
 public:
  SparseOperation(const backend::SparseContract& kernel, const backend::Task& task, const Loops& loops)
      : kernel_(kernel),
        keys_(task.inputs[0]),
        values_(task.inputs[1]),
        dense_(task.inputs[2]),
        output_(task.outputs[0]),
        by_row_(kernel.transposed ? dense_ : output_),
        by_column_(kernel.transposed ? output_ : dense_),
        loop_(kernel.transposed ? loops.sparse[output_.dtype].spread : loops.sparse[output_.dtype].combine) {}

  void run(const backend::Frame& frame, const Context& context) const override {
    const auto* keys = reinterpret_cast<const Index*>(frame.address(keys_));
    const Index count = keys_.shape[0];
    if (kernel_.transposed) {  // Any entry may add to any row.
      clear(frame, 0, output_.shape[0]);
      return multiply(frame, 0, count);
    }
    constexpr double chunk_cost = 200'000;
    const Index chunks = std::clamp<Index>(static_cast<Index>(cost() / chunk_cost), 1, count + 1);
    const auto first_row = [&](Index chunk) {
      if (chunk == 0 || chunk == chunks) return chunk == 0 ? 0 : output_.shape[0];
      return keys[count / chunks * chunk] / kernel_.width - output_.origin[0];
    };
    const auto first_entry = [&](Index row) {
      return std::lower_bound(keys, keys + count, (row + output_.origin[0]) * kernel_.width) - keys;
    };
    context.parallel_for(chunks, [&](Index chunk) {
      const Index first = first_row(chunk);
      const Index last = first_row(chunk + 1);
      clear(frame, first, last);
      multiply(frame, first_entry(first), first_entry(last));
    });
  }

  [[nodiscard]] double cost() const override {
    return static_cast<double>(keys_.shape[0] + output_.shape[0]) * (2 + 0.15 * static_cast<double>(output_.shape[1]));
  }

 private:
  void clear(const backend::Frame& frame, Index first, Index last) const {
    const Index element = size_of(output_.dtype);
    const Index together = output_.strides[0] == output_.shape[1] ? last - first : 1;
    for (Index row = first; row < last; row += together) {
      std::fill_n(frame.address(output_) + row * output_.strides[0] * element, together * output_.shape[1] * element,
                  std::byte{0});
    }
  }

  /// Adds the products of the entries from `first` to `last`.
  void multiply(const backend::Frame& frame, Index first, Index last) const {
    const auto* keys = reinterpret_cast<const Index*>(frame.address(keys_));
    const Index width = kernel_.width;
    const Index column_origin = by_column_.origin[0];
    const Index column_stride = by_column_.strides[0];
    Index offsets[block_entries + sparse_lookahead];
    SparseRow rows[block_entries + sparse_lookahead];
    for (; first < last; first += block_entries) {
      const Index count = std::min(block_entries, last - first);
      const Index known = std::min(count + sparse_lookahead, last - first);
      Index row_count = 0;
      for (Index i = 0; i < known;) {
        const Index row = keys[first + i] / width;
        const Index start = row * width;
        const bool is_in_block = i < count;
        for (; i < known && keys[first + i] - start < width; ++i)
          offsets[i] = (keys[first + i] - start - column_origin) * column_stride;
        if (is_in_block) rows[row_count++] = {(row - by_row_.origin[0]) * by_row_.strides[0], std::min(i, count)};
      }
      std::fill(offsets + known, offsets + count + sparse_lookahead, 0);
      loop_({rows, row_count, offsets, frame.address(values_) + first * size_of(values_.dtype), frame.address(by_row_),
             frame.address(by_column_), output_.shape[1]});
    }
  }

  const backend::SparseContract& kernel_;
  const View& keys_;
  const View& values_;
  const View& dense_;
  const View& output_;
  // The matrices whose rows the entries' rows and columns name.
  const View& by_row_;
  const View& by_column_;
  SparseLoop loop_;
};

}  // namespace

OperationPtr prepare(const backend::SparseContract& kernel, const backend::Task& task, const Loops& loops) {
  return std::make_unique<SparseOperation>(kernel, task, loops);
}

}  // namespace dtensor::cpu
