// Convolution as matrix products: a bounded block of the image at a time is unfolded into a row for each channel and
// tap, and a column for each output pixel.
#include <deque>
#include <numeric>

#include "cpu/dense/winograd.hpp"

namespace dtensor::cpu {
namespace dense {
namespace {

using backend::Frame;
using backend::View;

/// An unfolded block of this size stays in the first-level cache.
constexpr Index unfolded_elements = 8192;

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
        patches_(result_, unfolded_elements / depth_.length),
        winograd_(dtype() == DType::f32 ? Winograd::over(axes, source_, result_, multiplier_) : std::nullopt) {
    if (dtype() != DType::f32) return;
    // Long runs are written faster, as long as the sums stay in cache and there are patches for all threads.
    const Patches large(result_, std::min<Index>(65536, result_.shape.elements() / 32) / channels_.length);
    shifted_ = ShiftedTaps::over(axes, large[0], depth_, multiplier_.lanes());
    if (shifted_) patches_ = large;
  }

  void run(const Frame& frame, const Context& context) const {
    const MatrixInput::Bound weights(weights_, frame, context);
    bool is_done = winograd_.has_value();
    for (Index group = 0; winograd_ && is_done && group < result_.shape[1]; ++group)
      is_done = winograd_->run(weights_of(weights.data(), group), group, frame, context);
    if (is_done) return;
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

  [[nodiscard]] Matrix weights_of(std::byte* data, Index group) const {
    Matrix weights = weights_.matrix();
    weights.data = data + group * weights_.batch_strides()[0] * size_of(weights.dtype);
    return weights;
  }

  void run_item(const Frame& frame, std::byte* weight_data, Index item) const {
    const Patch patch = patches_[item % patches_.count()];
    const Interval channels = channels_[item / patches_.count() % channels_.count()];
    const Index planes = item / patches_.count() / channels_.count();
    const Index group = planes % result_.shape[1];
    const Image source(source_, frame, planes / result_.shape[1], group);
    const Image result(result_, frame, planes / result_.shape[1], group);
    const Matrix weights = weights_of(weight_data, group);

    if (shifted_) return run_shifted(source, weights.row_range(channels), result, channels, patch);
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
    if (!in_place) store(sums, patch.across.size(), result, channels, patch);
  }

  void run_shifted(const Image& source, const Matrix& weights, const Image& result, Interval channels,
                   const Patch& patch) const {
    const Temporary sums(DType::f32, channels.size(), shifted_->columns(patch));
    for (Index d = 0; d < depth_.count(); ++d) {
      std::optional<Temporary> room;
      multiplier_.multiply(weights.column_range(depth_[d]),
                           shifted_->unfolded(source, depth_[d], patch, room, multiplier_), sums, d > 0);
    }
    store(sums, shifted_->pitch(), result, channels, patch);
  }

  /// `sums` has a row for each channel, in which the rows of the patch are `pitch` apart.
  void store(const Matrix& sums, Index pitch, const Image& result, Interval channels, const Patch& patch) const {
    for (Index i = 0; i < channels.size(); ++i) {
      const Matrix to = result.plane(channels.start + i).block(patch.down, patch.across);
      multiplier_.copy({sums.at(i, 0), sums.dtype, to.rows, to.columns, pitch, 1}, to);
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
  std::optional<Winograd> winograd_;
  std::optional<ShiftedTaps> shifted_;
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
        patches_(y_, unfolded_elements / depth_.length),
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
