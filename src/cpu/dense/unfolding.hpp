// Patches of images as matrices, with a row for each channel and tap, and a column for each output pixel.
#pragma once
#include <dtensor/runtime/backend.hpp>
#include <numeric>

#include "cpu/dense/multiplier.hpp"

namespace dtensor::cpu::dense {

/// The dimension of the image's height in every view. The width follows.
inline constexpr int height = 3;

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

/// Cuts images into patches.
class Patches {
 public:
  Patches(Index rows, Index columns, Index most_pixels)
      : across_(Pieces::at_most(columns, most_pixels)), down_(Pieces::at_most(rows, most_pixels / across_.length)) {}
  /// Of about `pixels` each, but neither narrow nor large.
  Patches(const backend::View& view, Index pixels)
      : Patches(view.shape[height], view.shape[height + 1], std::clamp<Index>(pixels, 192, 1024)) {}

  [[nodiscard]] Index count() const { return down_.count() * across_.count(); }
  [[nodiscard]] Index most_pixels() const { return down_.length * across_.length; }
  Patch operator[](Index i) const { return {down_[i / across_.count()], across_[i % across_.count()]}; }

 private:
  Pieces across_;
  Pieces down_;
};

/// The channels of one image and group.
class Image {
 public:
  Image(const backend::View& view, const backend::Frame& frame, Index image, Index group)
      : view_(view), data_(frame.address(view)) {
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
    unfold(axes, depth, patch, block, multiplier);
    return block;
  }

  /// Writes those rows to `block`.
  void unfold(const Window& axes, Interval depth, const Patch& patch, const Matrix& block,
              const Multiplier& multiplier) const {
    const Index taps = axes[0].taps * axes[1].taps;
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
  }

 private:
  [[nodiscard]] Patch inside(const Window& axes, const Patch& patch, Index tap_down, Index tap_across) const {
    return {axes[0].inside(patch.down, tap_down, view_.shape[height]),
            axes[1].inside(patch.across, tap_across, view_.shape[height + 1])};
  }

  const backend::View& view_;
  std::byte* data_;
};

/// Taps that lie whole steps apart read the same pixels, shifted. So it is enough to unfold one tap of each such phase,
/// for a patch with a halo, and to take every row of the matrix as a shifted run of those. Its columns then include the
/// halo's, which give nothing of use.
class ShiftedTaps {
 public:
  /// For patches of at most `extent`. Call `number_rows` before use.
  ShiftedTaps(const Window& axes, const Patch& extent, Index lanes) : axes_(axes), phases_(axes), lanes_(lanes) {
    for (Axis& axis : phases_) axis.taps = std::min(axis.taps, axis.step / std::gcd(axis.step, axis.tap_step));
    const auto with_halo = [&](int side, Interval positions) {
      const Index last = shift_of(side, axes[side].taps - 1);
      return Interval{std::min<Index>(last, 0), positions.size() + std::max<Index>(last, 0)};
    };
    halo_ = {with_halo(0, extent.down), with_halo(1, extent.across)};
  }

  /// For blocks `depth` of the unfolded rows.
  void number_rows(const Pieces& depth) {
    const Index taps = axes_[0].taps * axes_[1].taps;
    for (Index row = 0; row < depth.size; ++row) {
      const Index channel = row / taps - depth[row / depth.length].start / taps;
      offsets_.push_back(offset_of(channel, row % taps / axes_[1].taps, row % axes_[1].taps));
    }
  }

  /// Ready for use, or nothing if it would not pay.
  static std::optional<ShiftedTaps> over(const Window& axes, const Patch& extent, const Pieces& depth, Index lanes) {
    const Index taps = axes[0].taps * axes[1].taps;
    if (depth.size == 0) return std::nullopt;
    ShiftedTaps shifted(axes, extent, lanes);
    // In double, as dilations may be huge.
    const double widened = static_cast<double>(shifted.halo_.down.size()) * static_cast<double>(shifted.pitch());
    const bool saves_copies =
        3 * widened * static_cast<double>(shifted.phases()) <= 2 * static_cast<double>(taps * extent.pixels());
    if (!saves_copies || 4 * shifted.columns(extent) > 5 * round_up(extent.pixels(), lanes)) return std::nullopt;
    shifted.number_rows(depth);
    return shifted;
  }

  /// The columns from one row of a patch to the next.
  [[nodiscard]] Index pitch() const { return halo_.across.size(); }
  [[nodiscard]] Index columns(const Patch& patch) const {
    return round_up((patch.down.size() - 1) * pitch() + patch.across.size(), lanes_);
  }

  /// Rows `depth` of the unfolded image, for the pixels of `patch`.
  [[nodiscard]] Shifted unfolded(const Image& image, Interval depth, const Patch& patch, std::optional<Temporary>& room,
                                 const Multiplier& multiplier) const {
    const Index taps = axes_[0].taps * axes_[1].taps;
    const Interval planes{depth.start / taps * phases(), detail::ceil_divide(depth.stop, taps) * phases()};
    const Index filled = planes.size() * halo_.pixels();
    const Matrix all = room.emplace(DType::f32, 1, filled + lanes_);
    clear(all.column_range({filled, all.columns}));
    const auto moved = [](Interval halo, Index by) { return Interval{halo.start + by, halo.stop + by}; };
    image.unfold(phases_, planes, {moved(halo_.down, patch.down.start), moved(halo_.across, patch.across.start)},
                 {all.data, all.dtype, planes.size(), halo_.pixels(), halo_.pixels(), 1}, multiplier);
    return {reinterpret_cast<const float*>(all.data), offsets_.data() + depth.start, depth.size(), columns(patch)};
  }

 private:
  [[nodiscard]] Index phases() const { return phases_[0].taps * phases_[1].taps; }
  /// In positions, from the first tap of its phase.
  [[nodiscard]] Index shift_of(int side, Index tap) const {
    return (tap - tap % phases_[side].taps) * axes_[side].tap_step / axes_[side].step;
  }
  [[nodiscard]] Index offset_of(Index channel, Index tap_down, Index tap_across) const {
    const Index plane =
        channel * phases() + tap_down % phases_[0].taps * phases_[1].taps + tap_across % phases_[1].taps;
    return plane * halo_.pixels() + (shift_of(0, tap_down) - halo_.down.start) * pitch() + shift_of(1, tap_across) -
           halo_.across.start;
  }

  Window axes_;
  /// With only the first tap of each phase.
  Window phases_;
  Index lanes_;
  /// What is unfolded for a patch at the origin.
  Patch halo_;
  /// For each row, within the planes of its block.
  std::vector<Index> offsets_;
};

}  // namespace dtensor::cpu::dense
