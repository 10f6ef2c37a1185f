#include "cpu/dense/winograd.hpp"

#include <atomic>

namespace dtensor::cpu::dense {
namespace {

constexpr Index window_taps = 9;
constexpr Index patch_tiles = 128;
/// These bound the working memory.
constexpr Index most_channels = 1024;
constexpr Index most_channel_pairs = 1 << 17;

Index tiles_along(const backend::View& result, int side) { return detail::ceil_divide(result.shape[height + side], 2); }

/// How a tile reads the source.
Window tile_axes(Window axes) {
  for (Axis& axis : axes) axis = {std::min(axis.source(0, 0), axis.source(0, 2)), 2, 4, 1};
  return axes;
}

}  // namespace

Winograd::Winograd(const Window& axes, const backend::View& source, const backend::View& result,
                   const Multiplier& multiplier)
    : source_(source),
      result_(result),
      multiplier_(multiplier),
      is_flipped_(axes[0].tap_step < 0),
      patches_(tiles_along(result, 0), tiles_along(result, 1), patch_tiles),
      pixels_(tile_axes(axes), patches_[0], multiplier.lanes()) {
  pixels_.number_rows({source.shape[2] * winograd_products, source.shape[2] * winograd_products});
}

std::optional<Winograd> Winograd::over(const Window& axes, const backend::View& source, const backend::View& result,
                                       const Multiplier& multiplier) {
  const auto fits = [&](const Axis& axis) {
    return axis.taps == 3 && axis.step == 1 && std::abs(axis.tap_step) == 1 && axis.tap_step == axes[0].tap_step;
  };
  const Index channels = source.shape[2];
  if (!std::ranges::all_of(axes, fits) || channels == 0 || channels > most_channels) return std::nullopt;
  Winograd method(axes, source, result, multiplier);
  // In multiplications for a pair of channels. Transforming a tile, or the weights, takes as long as so many.
  constexpr double tile_cost = 200;
  constexpr double weight_cost = 300;
  const auto real = [](Index count) { return static_cast<double>(count); };
  const double tiles = real(result.shape[0] * method.patches_.count() * method.pixels_.columns(method.patches_[0]));
  const double own = tiles * (winograd_products + tile_cost / real(channels) + tile_cost / real(result.shape[2]));
  const double direct = real(window_taps * result.shape[0] * result.shape[height] * result.shape[height + 1]);
  if (own + weight_cost > 0.85 * direct) return std::nullopt;
  return method;
}

void Winograd::transform(const Matrix& weights, const Matrix& transformed, const Context& context) const {
  const Index channels = source_.shape[2];
  for_each_range(context, weights.rows, 4 * static_cast<double>(channels), [&](Interval outputs) {
    const Temporary taps(DType::f32, window_taps, channels, spread_stride(channels));
    const Matrix in_order{taps.at(is_flipped_ ? window_taps - 1 : 0, 0), taps.dtype, window_taps, channels,
                          is_flipped_ ? -taps.row_stride : taps.row_stride};
    for (Index i = outputs.start; i < outputs.stop; ++i) {
      const Index step = weights.column_stride;
      multiplier_.copy({weights.at(i, 0), weights.dtype, window_taps, channels, step, window_taps * step}, taps);
      multiplier_.routines().winograd.transform_taps(
          in_order, reinterpret_cast<float*>(transformed.at(0, i * channels)), transformed.row_stride);
    }
  });
}

bool Winograd::run(const Matrix& weights, Index group, const backend::Frame& frame, const Context& context) const {
  const Index channels = source_.shape[2];
  const Index items = result_.shape[0] * patches_.count();
  const Pieces blocks = Pieces::at_most(weights.rows, most_channel_pairs / channels, register_rows);
  const Temporary transformed(DType::f32, winograd_products, spread_stride(blocks.length * channels));
  std::atomic<bool> is_finite = true;
  for (Index b = 0; b < blocks.count() && is_finite; ++b) {
    const Interval block = blocks[b];
    transform(weights.row_range(block), transformed, context);
    const Index shares = detail::ceil_divide(context.threads(), items);
    const Pieces parts = Pieces::at_most(block.size(), std::max<Index>(block.size() / shares, 48), register_rows);
    context.parallel_for(items * parts.count(), [&](Index job) {
      const Interval part = parts[job % parts.count()];
      const Index item = job / parts.count();
      const Index image = item / patches_.count();
      const Matrix first{transformed.at(0, part.start * channels), DType::f32, part.size(), channels, channels};
      if (!run_patch(Image(source_, frame, image, group), first, transformed.row_stride,
                     Image(result_, frame, image, group), {block.start + part.start, block.start + part.stop},
                     patches_[item % patches_.count()]))
        is_finite = false;
    });
  }
  return is_finite;
}

bool Winograd::run_patch(const Image& source, const Matrix& weights, Index weight_stride, const Image& result,
                         Interval outputs, const Patch& tiles) const {
  const Routines& routines = multiplier_.routines();
  const Index channels = weights.columns;
  const Index columns = pixels_.columns(tiles);
  const Index width = multiplier_.panel_width(DType::f32);
  const Temporary panels(DType::f32, winograd_products, spread_stride(channels * round_up(columns, width)));
  {
    std::optional<Temporary> room;
    routines.winograd.transform_pixels(
        pixels_.unfolded(source, {0, channels * winograd_products}, tiles, room, multiplier_),
        reinterpret_cast<float*>(panels.data), panels.row_stride);
  }
  const Temporary sums(DType::f32, winograd_products, spread_stride(outputs.size() * columns));
  for (Index i = 0; i < winograd_products; ++i) {
    Matrix factors = weights;
    factors.data += i * weight_stride * size_of(DType::f32);
    routines.multiply_panels(factors, {panels.at(i, 0), width, channels * width},
                             {sums.at(i, 0), DType::f32, outputs.size(), columns, columns}, false);
  }

  const Temporary halves(DType::f32, 2, 2 * columns);
  const auto pixels_of = [&](Interval some, int side) {
    return Interval{2 * some.start, std::min(2 * some.stop, result_.shape[height + side])};
  };
  for (Index i = 0; i < outputs.size(); ++i) {
    if (!routines.winograd.transform_sums(sums.column_range({i * columns, (i + 1) * columns}),
                                          reinterpret_cast<float*>(halves.data)))
      return false;
    const Matrix to = result.plane(outputs.start + i).block(pixels_of(tiles.down, 0), pixels_of(tiles.across, 1));
    for (const Index half : {0, 1}) {
      const Index rows = (to.rows + 1 - half) / 2;
      multiplier_.copy({halves.at(half, 0), DType::f32, rows, to.columns, 2 * pixels_.pitch()},
                       {to.at(half, 0), to.dtype, rows, to.columns, 2 * to.row_stride, to.column_stride});
    }
  }
  return true;
}

}  // namespace dtensor::cpu::dense
