// Convolution as matrix products: a bounded block of the image at a time is unfolded into a row for each channel and
// tap, and a column for each output pixel.
#include <deque>
#include <numeric>

#include "cpu/dense/multiplier.hpp"
#include "cpu/dense/operand.hpp"

namespace dtensor::cpu {
namespace dense {
namespace {

using backend::Frame;
using backend::View;

/// The dimension of the image's height in every view. The width follows.
constexpr int height = 3;

/// Along one side, output position i reads the source at start + i * step + tap * tap_step, for each of `taps`.
struct Axis {
  Index start = 0;
  Index step = 1;
  Index taps = 1;
  Index tap_step = 1;

  /// Those of `positions` whose tap falls inside a source of `size`.
  [[nodiscard]] Interval inside(Interval positions, Index tap, Index size) const {
    const Index first = start + tap * tap_step;
    return intersect(positions, {detail::ceil_divide(-first, step), detail::ceil_divide(size - first, step)});
  }
  [[nodiscard]] Index source(Index position, Index tap) const { return start + position * step + tap * tap_step; }
};
using Window = std::array<Axis, 2>;

/// Output pixels: whole rows, or a part of one.
struct Patch {
  Interval down;
  Interval across;

  [[nodiscard]] Index pixels() const { return down.size() * across.size(); }
};

/// Cuts the images of `view` into patches.
class Patches {
 public:
  /// For unfolded blocks of `depth` rows, which should be neither narrow nor large.
  Patches(const View& view, Index depth) {
    const Index pixels = std::clamp<Index>(8192 / std::max<Index>(depth, 1), 192, 1024);
    across_ = Pieces::at_most(view.shape[height + 1], pixels);
    down_ = Pieces::at_most(view.shape[height], pixels / across_.length);
  }
  [[nodiscard]] Index count() const { return down_.count() * across_.count(); }
  [[nodiscard]] Index most_pixels() const { return down_.length * across_.length; }
  Patch operator[](Index i) const { return {down_[i / across_.count()], across_[i % across_.count()]}; }

 private:
  Pieces down_;
  Pieces across_;
};

/// The channels of one image and group.
class Image {
 public:
  Image(const View& view, const Frame& frame, Index image, Index group) : view_(view), data_(frame.address(view)) {
    if (view.shape.elements() > 0) data_ += (image * view.strides[0] + group * view.strides[1]) * size_of(view.dtype);
  }

  [[nodiscard]] Matrix plane(Index channel) const {
    return {data_ + channel * view_.strides[2] * size_of(view_.dtype),
            view_.dtype,
            view_.shape[height],
            view_.shape[height + 1],
            view_.strides[height],
            view_.strides[height + 1]};
  }

  /// A row for each of `channels`, and a column for each pixel of `patch`, if the strides allow that.
  [[nodiscard]] std::optional<Matrix> flat(Interval channels, const Patch& patch) const {
    const Matrix first = plane(channels.start).block(patch.down, patch.across);
    if (first.rows > 1 && first.row_stride != first.columns * first.column_stride) return std::nullopt;
    return Matrix{first.data, first.dtype, channels.size(), patch.pixels(), view_.strides[2], first.column_stride};
  }

  /// Rows `depth` of the unfolded image, for the pixels of `patch`. They are written to `room` unless they exist
  /// already.
  [[nodiscard]] Matrix unfolded(const Window& axes, Interval depth, const Patch& patch, const Matrix& room,
                                const Multiplier& multiplier) const {
    const Index taps = axes[0].taps * axes[1].taps;
    if (taps == 1 && axes[0].step == 1 && axes[1].step == 1 && inside(axes, patch, 0, 0).pixels() == patch.pixels()) {
      const Patch shifted{{axes[0].source(patch.down.start, 0), axes[0].source(patch.down.stop, 0)},
                          {axes[1].source(patch.across.start, 0), axes[1].source(patch.across.stop, 0)}};
      if (const auto matrix = flat(depth, shifted)) return *matrix;
    }
    const Matrix block = room.block({0, depth.size()}, {0, patch.pixels()});
    for (Index row = 0; row < std::min(taps, depth.size()); ++row) {
      const Index tap = (depth.start + row) % taps;
      const Index tap_down = tap / axes[1].taps;
      const Index tap_across = tap % axes[1].taps;
      const Patch read = inside(axes, patch, tap_down, tap_across);
      Index channel = (depth.start + row) / taps;
      for (Index same_tap = row; same_tap < depth.size(); same_tap += taps, ++channel) {
        if (read.pixels() < patch.pixels()) clear(block.row_range({same_tap, same_tap + 1}));
        if (read.pixels() == 0) continue;
        const Matrix source = plane(channel);
        const Matrix from{
            source.at(axes[0].source(read.down.start, tap_down), axes[1].source(read.across.start, tap_across)),
            source.dtype,
            read.down.size(),
            read.across.size(),
            source.row_stride * axes[0].step,
            source.column_stride * axes[1].step};
        const Index pixel =
            (read.down.start - patch.down.start) * patch.across.size() + read.across.start - patch.across.start;
        multiplier.copy(from,
                        {block.at(same_tap, pixel), block.dtype, from.rows, from.columns, patch.across.size(), 1});
      }
    }
    return block;
  }

 private:
  [[nodiscard]] Patch inside(const Window& axes, const Patch& patch, Index tap_down, Index tap_across) const {
    return {axes[0].inside(patch.down, tap_down, view_.shape[height]),
            axes[1].inside(patch.across, tap_across, view_.shape[height + 1])};
  }

  const View& view_;
  std::byte* data_;
};

/// result[n, g, o, i, j] sums weights[g, o, c, ki, kj] times the source[n, g, c] where `axes` say.
class Correlation {
 public:
  Correlation(View source, View weights, View result, const Window& axes, const Loops& loops)
      : multiplier_(loops),
        source_(std::move(source)),
        weight_view_(std::move(weights)),
        result_(std::move(result)),
        axes_(axes),
        weights_(weight_view_, 1, 2, loops),
        depth_(Pieces::at_most(weights_.matrix().columns, Multiplier::block_depth)),
        channels_(Pieces::at_most(result_.shape[2], 256, register_rows)),
        patches_(result_, depth_.length) {}

  void run(const Frame& frame, const Context& context) const {
    const MatrixInput::Bound weights(weights_, frame, context);
    for_each_range(context, count(), cost() / static_cast<double>(count()), [&](Interval items) {
      for (Index item = items.start; item < items.stop; ++item) run_item(frame, weights.data(), item);
    });
  }

  [[nodiscard]] double cost() const {
    return static_cast<double>(count()) *
           product_cost(dtype(), channels_[0].size(), patches_.most_pixels(), depth_.size);
  }

 private:
  [[nodiscard]] DType dtype() const { return detail::widened(source_.dtype); }
  [[nodiscard]] Index count() const {
    return result_.shape[0] * result_.shape[1] * channels_.count() * patches_.count();
  }

  void run_item(const Frame& frame, std::byte* weight_data, Index item) const {
    const Patch patch = patches_[item % patches_.count()];
    const Interval channels = channels_[item / patches_.count() % channels_.count()];
    const Index planes = item / patches_.count() / channels_.count();
    const Index group = planes % result_.shape[1];
    const Image source(source_, frame, planes / result_.shape[1], group);
    const Image result(result_, frame, planes / result_.shape[1], group);
    Matrix weights = weights_.matrix();
    weights.data = weight_data + group * weights_.batch_strides()[0] * size_of(weights.dtype);

    const std::optional<Matrix> flat = result.flat(channels, patch);
    std::optional<Temporary> staged;
    const bool in_place =
        flat && flat->dtype == dtype() && flat->column_stride == 1 && flat->row_stride >= flat->columns;
    const Matrix sums = in_place ? *flat : staged.emplace(dtype(), channels.size(), patch.pixels());
    const Temporary room(dtype(), depth_.length, patch.pixels());
    if (depth_.size == 0) clear(sums);
    for (Index d = 0; d < depth_.count(); ++d) {
      multiplier_.multiply(weights.block(channels, depth_[d]),
                           source.unfolded(axes_, depth_[d], patch, room, multiplier_), sums, {.add = d > 0});
    }
    for (Index i = 0; i < channels.size() && !in_place; ++i) {
      const Matrix to = result.plane(channels.start + i).block(patch.down, patch.across);
      multiplier_.copy({sums.at(i, 0), sums.dtype, to.rows, to.columns, to.columns, 1}, to);
    }
  }

  Multiplier multiplier_;
  View source_;
  View weight_view_;
  View result_;
  Window axes_;
  MatrixInput weights_;
  Pieces depth_;
  Pieces channels_;
  Patches patches_;
};

/// How the positions of the view `y` read the view `x`.
Window forward_axes(const backend::Convolution& kernel, const View& x, const View& weights, const View& y) {
  Window axes;
  for (int side = 0; side < 2; ++side) {
    const int d = height + side;
    axes[side] = {y.origin[d] * kernel.strides[side] - kernel.pads[side] - x.origin[d], kernel.strides[side],
                  weights.shape[d], kernel.dilations[side]};
  }
  return axes;
}

/// Keeps every `step`-th index of dimension `d`, from `first` on.
void thin_out(View& view, int d, Index first, Index step) {
  view.offset += first * view.strides[d] * size_of(view.dtype);
  view.shape[d] = detail::ceil_divide(view.shape[d] - first, step);
  view.strides[d] *= step;
}

/// Along one side, the positions of x that are `first` past a multiple of the stride. They read y without gaps, through
/// every `tap_step`-th tap from `first_tap` on.
struct Phase {
  Index first = 0;
  Index first_tap = 0;
  Index tap_step = 1;
  Axis axis;
};

/// The phases that some tap reaches, for an x of `size`.
std::vector<Phase> phases_of(const Axis& forward, Index size) {
  const Index common = std::gcd(forward.step, forward.tap_step);
  const Index tap_step = forward.step / common;
  std::vector<Phase> phases;
  for (Index tap = 0; tap < std::min(forward.taps, tap_step); ++tap) {
    const Index start = -detail::floor_divide(forward.source(0, tap), forward.step);
    const Index first = forward.source(start, tap);
    const Axis axis{start, 1, detail::ceil_divide(forward.taps - tap, tap_step), -forward.tap_step / common};
    if (first < size) phases.push_back({first, tap, tap_step, axis});
  }
  return phases;
}

/// The forward product, which is one correlation, or the gradient of the input, which is one for each phase.
class Correlations final : public Operation {
 public:
  Correlations(const backend::Convolution& kernel, const backend::Task& task, const Loops& loops) {
    const View& source = task.inputs[0];
    const View& result = task.outputs[0];
    View weights = task.inputs[1];
    if (kernel.role == backend::Convolution::Role::forward) {
      parts_.emplace_back(source, weights, result, forward_axes(kernel, source, weights, result), loops);
      return;
    }
    const Window forward = forward_axes(kernel, result, weights, source);
    std::swap(weights.shape[1], weights.shape[2]);
    std::swap(weights.strides[1], weights.strides[2]);
    const std::vector<Phase> phases[] = {phases_of(forward[0], result.shape[height]),
                                         phases_of(forward[1], result.shape[height + 1])};
    // Positions that no tap reaches are zero, as is a correlation without taps.
    const auto reaches_all = [&](int side) {
      return std::ssize(phases[side]) == std::min(kernel.strides[side], result.shape[height + side]);
    };
    if (!reaches_all(0) || !reaches_all(1)) {
      View none = weights;
      none.shape[height] = 0;
      parts_.emplace_back(source, none, result, Window{}, loops);
    }
    detail::for_each_index({std::ssize(phases[0]), std::ssize(phases[1])}, [&](const Shape& index) {
      View x = result;
      View taps = weights;
      Window axes;
      for (int side = 0; side < 2; ++side) {
        const Phase& phase = phases[side][index[side]];
        thin_out(x, height + side, phase.first, kernel.strides[side]);
        thin_out(taps, height + side, phase.first_tap, phase.tap_step);
        axes[side] = phase.axis;
      }
      parts_.emplace_back(source, taps, x, axes, loops);
    });
  }

  void run(const Frame& frame, const Context& context) const override {
    for (const Correlation& part : parts_) part.run(frame, context);
  }
  [[nodiscard]] double cost() const override {
    return std::accumulate(parts_.begin(), parts_.end(), 0.0,
                           [](double sum, const Correlation& part) { return sum + part.cost(); });
  }

 private:
  /// They refer to their own members, so they must not move.
  std::deque<Correlation> parts_;
};

/// Each block of the weights sums over all patches. Small weights are summed in several shares of the patches, whose
/// number depends on sizes alone.
class WeightGradient final : public Operation {
 public:
  WeightGradient(const backend::Convolution& kernel, const backend::Task& task, const Loops& loops)
      : multiplier_(loops),
        x_(task.inputs[0]),
        y_(task.inputs[1]),
        weights_(task.outputs[0]),
        dtype_(detail::widened(x_.dtype)),
        axes_(forward_axes(kernel, x_, weights_, y_)),
        depth_(Pieces::at_most(size_of_dimensions(weights_.shape, {2, 5}), Multiplier::block_columns, 16)),
        channels_(Pieces::at_most(weights_.shape[1], 256, register_rows)),
        patches_(y_, depth_.length),
        shares_(std::clamp<Index>(y_.shape[0] * patches_.count() / 8, 1, detail::ceil_divide(32, blocks()))),
        store_(weights_.shape, dtype_, detail::row_major_strides(weights_.shape), weights_.dtype, weights_.strides,
               loops) {}

  void run(const Frame& frame, const Context& context) const override {
    const Temporary sums(dtype_, shares_ == 1 ? 1 : shares_ + 1, weights_.shape.elements());
    const Index count = shares_ * blocks();
    for_each_range(context, count, cost() / static_cast<double>(count), [&](Interval items) {
      for (Index item = items.start; item < items.stop; ++item)
        run_block(frame, sums, item / blocks(), item % blocks());
    });
    if (shares_ > 1) multiplier_.sum_rows(sums.row_range({0, shares_}), sums.row_range({shares_, shares_ + 1}));
    store_.run(sums.at(sums.rows - 1, 0), frame.address(weights_), context);
  }

  [[nodiscard]] double cost() const override {
    const Index pixels = y_.shape[0] * y_.shape[height] * y_.shape[height + 1];
    return static_cast<double>(y_.shape[1]) * product_cost(dtype_, channels_.size, depth_.size, pixels);
  }

 private:
  [[nodiscard]] Index blocks() const { return weights_.shape[0] * channels_.count() * depth_.count(); }

  void run_block(const Frame& frame, const Matrix& all_sums, Index share, Index block) const {
    const Interval depth = depth_[block % depth_.count()];
    const Interval channels = channels_[block / depth_.count() % channels_.count()];
    const Index group = block / depth_.count() / channels_.count();
    const Matrix of_group{
        all_sums.at(share, group * channels_.size * depth_.size), dtype_, channels_.size, depth_.size, depth_.size, 1};
    const Matrix sums = of_group.block(channels, depth);
    const Temporary x_room(dtype_, depth.size(), patches_.most_pixels());
    const Temporary y_room(dtype_, channels.size(), patches_.most_pixels());
    clear(sums);
    const Interval steps = detail::block_of(y_.shape[0] * patches_.count(), shares_, share);
    for (Index step = steps.start; step < steps.stop; ++step) {
      const Index image = step / patches_.count();
      const Patch patch = patches_[step % patches_.count()];
      const Matrix x = Image(x_, frame, image, group).unfolded(axes_, depth, patch, x_room, multiplier_);
      const Matrix y = Image(y_, frame, image, group).unfolded({}, channels, patch, y_room, multiplier_);
      multiplier_.multiply(y, x.transposed(), sums, {.add = true});
    }
  }

  Multiplier multiplier_;
  const View& x_;
  const View& y_;
  const View& weights_;
  DType dtype_;
  Window axes_;
  Pieces depth_;
  Pieces channels_;
  Patches patches_;
  Index shares_;
  Copy store_;
};

}  // namespace
}  // namespace dense

OperationPtr prepare(const backend::Convolution& kernel, const backend::Task& task, const Loops& loops) {
  if (kernel.role == backend::Convolution::Role::weight_gradient)
    return std::make_unique<dense::WeightGradient>(kernel, task, loops);
  return std::make_unique<dense::Correlations>(kernel, task, loops);
}

}  // namespace dtensor::cpu
