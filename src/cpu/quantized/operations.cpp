// Dequantize and QuantizedLinear. Both read the blocks where they lie, and keep nothing from call to call.
#include "cpu/dense/matrix.hpp"
#include "cpu/operation.hpp"
#include "cpu/quantized/routines.hpp"

namespace dtensor::cpu {
namespace quantized {
namespace {

using backend::Frame;
using backend::View;
using dense::Pieces;

/// A view as a list of lines, each of which is its last one or two dimensions.
class Lines {
 public:
  Lines(const View& view, int dims) : view_(view), leading_(view.shape.rank() - dims) {
    const Shape shape(std::span(view.shape).subspan(leading_));
    outer_ = dims == 2 ? shape[0] : 1;
    outer_stride_ = dims == 2 ? view.strides[-2] : 0;
    is_dense_ = (shape[-1] <= 1 || view.strides[-1] == 1) && (outer_ <= 1 || outer_stride_ == shape[-1]);
    count_ = Shape(std::span(view.shape).first(leading_)).elements();
    bytes_ = shape.elements() * size_of(view.dtype);
  }

  [[nodiscard]] Index count() const { return count_; }
  [[nodiscard]] Index bytes() const { return bytes_; }
  [[nodiscard]] bool is_dense() const { return is_dense_; }
  /// The room that `read` needs for one line.
  [[nodiscard]] Index spare_bytes() const { return is_dense_ ? 0 : bytes_; }

  [[nodiscard]] std::byte* start(const Frame& frame, Index line) const {
    Index offset = 0;
    for (int dim = leading_ - 1; dim > 0; line /= view_.shape[dim--])
      offset += line % view_.shape[dim] * view_.strides[dim];
    if (leading_ > 0) offset += line * view_.strides[0];
    return frame.address(view_) + offset * size_of(view_.dtype);
  }

  /// The line's elements side by side, in `spare` unless they lie so.
  const std::byte* read(const Frame& frame, Index line, std::byte* spare) const {
    const std::byte* first = start(frame, line);
    if (is_dense_) return first;
    const Index width = size_of(view_.dtype);
    for (Index i = 0; i < bytes_ / width; ++i) std::copy_n(first + place_of(i) * width, width, spare + i * width);
    return spare;
  }

  /// Sets the elements `range` of a line of f32.
  void write(const Frame& frame, Index line, Interval range, const float* values) const {
    auto* first = reinterpret_cast<float*>(start(frame, line));
    if (is_dense_) return void(std::copy_n(values, range.size(), first + range.start));
    for (Index i = range.start; i < range.stop; ++i) first[place_of(i)] = *values++;
  }

 private:
  [[nodiscard]] Index place_of(Index i) const {
    return i / view_.shape[-1] * outer_stride_ + i % view_.shape[-1] * view_.strides[-1];
  }

  const View& view_;
  int leading_;
  Index outer_;
  Index outer_stride_;
  Index count_;
  Index bytes_;
  bool is_dense_;
};

/// Rows in runs that are each worth a turn of a thread, where one takes `nanoseconds`.
Pieces runs_of(Index rows, double nanoseconds, Index unit = 1) {
  constexpr double least_cost = 12e3;
  return Pieces::at_most(rows, static_cast<Index>(least_cost / std::max(nanoseconds, 1.0)) + 1, unit);
}

class DequantizeOperation final : public Operation {
 public:
  DequantizeOperation(Quantization quantization, const backend::Task& task)
      : quantization_(quantization),
        blocks_(task.inputs[0], std::min(2, task.inputs[0].shape.rank())),
        values_(task.outputs[0], std::min(2, task.inputs[0].shape.rank())),
        length_(values_.bytes() / size_of(DType::f32)) {}

  void run(const Frame& frame, const Context& context) const override {
    const Pieces runs = runs_of(blocks_.count(), line_cost());
    context.parallel_for(runs.count(), [&](Index run) {
      const Scratch bytes(blocks_.spare_bytes());
      const Scratch floats(values_.spare_bytes());
      for (Index line = runs[run].start; line < runs[run].stop; ++line) {
        auto* to = values_.is_dense() ? reinterpret_cast<float*>(values_.start(frame, line)) : floats.data<float>();
        detail::decode_blocks(quantization_, blocks_.read(frame, line, bytes.data()),
                              length_ / block_size(quantization_), to);
        if (!values_.is_dense()) values_.write(frame, line, {0, length_}, to);
      }
    });
  }

  [[nodiscard]] double cost() const override { return line_cost() * static_cast<double>(blocks_.count()); }

 private:
  [[nodiscard]] double line_cost() const { return 0.4 * static_cast<double>(length_); }

  Quantization quantization_;
  Lines blocks_;
  Lines values_;
  Index length_;
};

class LinearOperation final : public Operation {
 public:
  LinearOperation(Quantization quantization, const backend::Task& task, const Loops& loops)
      : routines_(DTENSOR_FOR_ISA(loops.isa, quantized_routines)(quantization)),
        x_(task.inputs[0], 1),
        blocks_(task.inputs[1], 2),
        y_(task.outputs[0], 1),
        depth_(task.inputs[0].shape[-1]),
        row_stride_(task.inputs[1].strides[0]),
        uses_panels_(x_.count() > most_streamed_rows || loops.keeps_order),
        padded_rows_(uses_panels_ ? dense::round_up(x_.count(), routines_.tile_rows) : x_.count()),
        x_runs_(Pieces::at_most(padded_rows_, most_panel_rows, uses_panels_ ? routines_.tile_rows : 1)),
        weight_runs_(runs_of(blocks_.count(), weight_row_cost(x_runs_.length), routines_.panel_rows)) {}

  void run(const Frame& frame, const Context& context) const override {
    const Index stretches = detail::ceil_divide(depth_, stretch_depth);
    const Scratch scratch(stretches * padded_rows_ * Index{sizeof(Stretch)});
    const Rounded rounded{scratch.data<Stretch>(), padded_rows_};
    round_rows(frame, context, rounded, stretches);
    context.parallel_for(x_runs_.count() * weight_runs_.count(), [&](Index job) {
      multiply(frame, rounded, x_runs_[job / weight_runs_.count()], weight_runs_[job % weight_runs_.count()]);
    });
  }

  [[nodiscard]] double cost() const override {
    return weight_row_cost(x_.count()) * static_cast<double>(blocks_.count());
  }

 private:
  /// Up to so many rows of x, unpacking the weights costs more than it saves.
  static constexpr Index most_streamed_rows = 3;
  /// The products of so many rows of x with a panel stay in the first-level cache.
  static constexpr Index most_panel_rows = 256;

  [[nodiscard]] double weight_row_cost(Index x_rows) const {
    return static_cast<double>(depth_) * (0.02 + 0.007 * static_cast<double>(x_rows));
  }

  void round_rows(const Frame& frame, const Context& context, Rounded rounded, Index stretches) const {
    for (Index s = 0; s < stretches; ++s)
      std::fill(rounded.data + s * padded_rows_ + x_.count(), rounded.data + (s + 1) * padded_rows_, Stretch{});
    const Pieces runs = runs_of(depth_ > 0 ? x_.count() : 0, 0.2 * static_cast<double>(depth_));
    context.parallel_for(runs.count(), [&](Index run) {
      const Scratch spare(x_.spare_bytes());
      for (Index row = runs[run].start; row < runs[run].stop; ++row) {
        routines_.round_row(reinterpret_cast<const float*>(x_.read(frame, row, spare.data())), depth_,
                            {rounded.data + row, rounded.stride});
      }
    });
  }

  void multiply(const Frame& frame, Rounded rounded, Interval x_rows, Interval outputs) const {
    const Index step = uses_panels_ ? routines_.panel_rows : outputs.size();
    const Scratch products(x_rows.size() * step * Index{sizeof(float)});
    const Scratch spare(step * blocks_.spare_bytes());
    rounded.data += x_rows.start;
    for (Index top = outputs.start; top < outputs.stop; top += step) {
      const Interval panel{top, std::min(top + step, outputs.stop)};
      const Weights weights = weights_of(frame, panel, spare.data());
      if (uses_panels_) routines_.multiply_panel(weights, rounded, x_rows.size(), products.data<float>());
      for (Index i = 0; i < x_rows.size() && x_rows.start + i < x_.count(); ++i) {
        float* row = products.data<float>() + i * step;
        if (!uses_panels_) routines_.dot_rows(weights, {rounded.data + i, rounded.stride}, row);
        y_.write(frame, x_rows.start + i, panel, row);
      }
    }
  }

  Weights weights_of(const Frame& frame, Interval rows, std::byte* spare) const {
    if (depth_ == 0) return {nullptr, rows.size(), 0, 0};
    if (blocks_.is_dense()) return {blocks_.start(frame, rows.start), rows.size(), row_stride_, depth_};
    for (Index i = 0; i < rows.size(); ++i) blocks_.read(frame, rows.start + i, spare + i * blocks_.bytes());
    return {spare, rows.size(), blocks_.bytes(), depth_};
  }

  Routines routines_;
  Lines x_;
  Lines blocks_;
  Lines y_;
  Index depth_;
  Index row_stride_;
  bool uses_panels_;
  Index padded_rows_;
  Pieces x_runs_;
  Pieces weight_runs_;
};

}  // namespace
}  // namespace quantized

OperationPtr prepare(const backend::Dequantize& kernel, const backend::Task& task, const Loops& /*loops*/) {
  return std::make_unique<quantized::DequantizeOperation>(kernel.quantization, task);
}

OperationPtr prepare(const backend::QuantizedLinear& kernel, const backend::Task& task, const Loops& loops) {
  return std::make_unique<quantized::LinearOperation>(kernel.quantization, task, loops);
}

}  // namespace dtensor::cpu
