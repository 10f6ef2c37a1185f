#include "cpu/operations/row_walk.hpp"

#include "cpu/copy.hpp"

namespace dtensor::cpu {
namespace {

using backend::View;
using detail::ceil_divide;

/// Presents a batch of one view's rows as dense rows of `dtype`, through scratch memory if they are not already.
class Operand {
 public:
  Operand(const View& view, bool is_output, DType dtype, int outer_rank, Index row_stride, const Loops& loops)
      : view_(view), loops_(loops), is_output_(is_output), dtype_(dtype), row_stride_(row_stride) {
    const Shape shape = slice(view.shape, outer_rank, view.shape.rank());
    const Shape strides = slice(view.strides, outer_rank, view.shape.rank());
    length_ = shape.elements();
    const Nest row(shape, {strides}, Nest::Order::row_major);
    if (!row.levels().empty()) column_stride_ = row.levels().back().strides[0];
    if (row.levels().size() > 1) {
      const Shape dense = detail::row_major_strides(shape);
      row_copy_ = is_output ? Copy(shape, dtype, dense, view.dtype, strides, loops)
                            : Copy(shape, view.dtype, strides, dtype, dense, loops);
    }
    staged_ = row_copy_ || column_stride_ != 1 || dtype != view.dtype;
  }

  [[nodiscard]] Index length() const { return length_; }
  [[nodiscard]] bool is_transposed() const { return Tile{nullptr, row_stride_, column_stride_}.is_transposed(); }
  [[nodiscard]] Index staging_bytes(Index rows) const {
    return staged_ ? ceil_divide(rows * pitch() * size_of(dtype_), 64) * 64 : 0;
  }
  /// The bytes from one presented row to the next.
  [[nodiscard]] Index step() const { return (staged_ && row_stride_ != 0 ? pitch() : row_stride_) * size_of(dtype_); }

  /// Returns the first of the presented rows.
  std::byte* open(const backend::Frame& frame, Index offset, Index rows, std::byte* staging) const {
    if (!staged_) return address(frame, offset);
    if (!is_output_) transfer(address(frame, offset), row_stride_ == 0 ? 1 : rows, staging);
    return staging;
  }

  void close(const backend::Frame& frame, Index offset, Index rows, std::byte* staging) const {
    if (staged_ && is_output_) transfer(address(frame, offset), rows, staging);
  }

 private:
  /// Long rows are padded, so that they do not share cache sets.
  [[nodiscard]] Index pitch() const { return length_ % 256 == 0 ? length_ + 16 : length_; }
  [[nodiscard]] std::byte* address(const backend::Frame& frame, Index offset) const {
    return frame.address(view_) + offset * size_of(view_.dtype);
  }

  void transfer(std::byte* data, Index rows, std::byte* staging) const {
    std::pair from{view_.dtype, Tile{data, row_stride_, column_stride_}};
    std::pair to{dtype_, Tile{staging, pitch(), 1}};
    if (is_output_) std::swap(from, to);
    if (!row_copy_) return copy_tile(loops_, rows, length_, from.first, from.second, to.first, to.second);
    for (Index r = 0; r < rows; ++r) {
      row_copy_->run(from.second.from(r, 0, from.first).data, to.second.from(r, 0, to.first).data);
    }
  }

  const View& view_;
  const Loops& loops_;
  bool is_output_;
  DType dtype_;
  Index row_stride_;
  Index column_stride_ = 1;
  Index length_ = 1;
  bool staged_ = false;
  /// For a row that no single stride describes.
  std::optional<Copy> row_copy_;
};

Nest outer_nest(const backend::Task& task, int rank) {
  std::vector<Shape> strides;
  for (const View& view : task.inputs) strides.push_back(slice(view.strides, 0, rank));
  for (const View& view : task.outputs) strides.push_back(slice(view.strides, 0, rank));
  return {slice(task.inputs[0].shape, 0, rank), strides};
}

class RowOperation final : public Operation {
 public:
  RowOperation(const backend::Task& task, RowWork work, const Loops& loops)
      : work_(std::move(work)), outer_(outer_nest(task, work_.outer_rank)), rows_(outer_.take_innermost()) {
    for (const auto* views : {&task.inputs, &task.outputs}) {
      for (const View& view : *views) {
        const auto i = std::ssize(operands_);
        operands_.emplace_back(view, views == &task.outputs, work_.dtypes[i], work_.outer_rank, rows_.strides[i],
                               loops);
      }
    }
    const Index length = std::max<Index>(1, operands_[0].length());
    row_cost_ = 20 + work_.cost * static_cast<double>(length);
    // A transposed view is read a cache line of rows at a time, unless that takes too much memory.
    const bool transposed = std::ranges::any_of(operands_, &Operand::is_transposed);
    const Index least = transposed ? std::clamp<Index>((Index{1} << 22U) / length, 1, 32) : 1;
    batch_ = std::min(rows_.size, std::max(least, 2048 / length));
    for (const Operand& operand : operands_) staging_bytes_ += operand.staging_bytes(batch_);
  }

  void run(const backend::Frame& frame, const Context& context) const override {
    const Index batches = outer_.size() * ceil_divide(rows_.size, batch_);
    const Index per_chunk = items_per_chunk(row_cost_ * static_cast<double>(batch_));
    context.parallel_for(ceil_divide(batches, per_chunk), [&](Index chunk) {
      const Scratch staging(staging_bytes_);
      for (Index batch = chunk * per_chunk; batch < std::min(batches, (chunk + 1) * per_chunk); ++batch) {
        run_batch(frame, batch, staging.data());
      }
    });
  }

  [[nodiscard]] double cost() const override { return row_cost_ * static_cast<double>(outer_.size() * rows_.size); }

 private:
  void run_batch(const backend::Frame& frame, Index batch, std::byte* staging) const {
    const Index down = ceil_divide(rows_.size, batch_);
    const Index first = batch % down * batch_;
    const Index rows = std::min(batch_, rows_.size - first);
    const auto count = std::ssize(operands_);
    Offsets offsets(count, 0);
    outer_.advance(batch / down, offsets);
    rows_.advance(first, offsets);

    detail::SmallVector<std::byte*> starts;
    for (Index i = 0; i < count; ++i) {
      starts.push_back(operands_[i].open(frame, offsets[i], rows, staging));
      staging += operands_[i].staging_bytes(batch_);
    }
    detail::SmallVector<std::byte*> row = starts;
    for (Index r = 0; r < rows; ++r) {
      for (Index i = 0; i < count; ++i) row[i] = starts[i] + r * operands_[i].step();
      work_.body(row.data());
    }
    for (Index i = 0; i < count; ++i) operands_[i].close(frame, offsets[i], rows, starts[i]);
  }

  RowWork work_;
  Nest outer_;
  Level rows_;
  std::vector<Operand> operands_;
  Index batch_ = 1;
  Index staging_bytes_ = 0;
  double row_cost_ = 0;
};

}  // namespace

OperationPtr walk_rows(const backend::Task& task, RowWork work, const Loops& loops) {
  return std::make_unique<RowOperation>(task, std::move(work), loops);
}

}  // namespace dtensor::cpu
