#pragma once
#include <cmath>
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/index.hpp>
#include <dtensor/primitives/reduce.hpp>
#include <dtensor/primitives/resize.hpp>
#include <dtensor/primitives/shape.hpp>

namespace dtensor::detail {

inline Value clamped_indices(Value indices, std::int64_t size) {
  if (size == 0) throw Error("an axis that is empty has nothing to read between. Pass at least one element.");
  return build::clip(indices, build::number(indices, 0), build::number(indices, size - 1));
}

/// The elements that each coordinate reads, along a new first axis. Indices may lie past the edges.
struct FilterTaps {
  FilterTaps(Value coordinates, const ResampleOptions& options) {
    constexpr double farthest = 0x1p62;  // So that no index wraps.
    coordinates = build::clip(coordinates, build::number(coordinates, -farthest), build::number(coordinates, farthest));
    const bool is_cubic = options.interpolation == Interpolation::cubic;
    const int radius = is_cubic ? 2 : 1;
    const auto reach = static_cast<std::int64_t>(std::ceil(radius * options.stretch));
    const Value steps = build::iota(coordinates.graph(), prefixed(2 * reach, Shape::filled(coordinates.rank(), 1)), 0);
    const Value below = build::floor(coordinates);
    indices = build::astype(below, DType::i64) + (steps - (reach - 1));
    const Value offsets = build::astype(steps - (reach - 1), coordinates.dtype());
    // Neither `abs` nor `relu`, whose slopes of 0 at 0 would leave a whole coordinate without a gradient.
    const Value ahead = offsets - (coordinates - below);
    const Value d = build::where(offsets > 0, ahead, -ahead) / options.stretch;
    const double a = options.cubic_slope;
    weights =
        is_cubic ? build::where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a) : 1 - d;
    is_read = build::number(d, true);
    keep_only(build::logical_not(d > radius));
  }

  void keep_only(Value kept) {
    is_read = build::logical_and(is_read, kept);
    weights = build::where(kept, weights, build::number(weights, 0));
  }
  void drop_outside(std::int64_t size) { keep_only(build::logical_and(indices >= 0, indices < size)); }

  /// Within the edges, or -1 for a tap that was dropped, since a weight of 0 would not hide a NaN.
  [[nodiscard]] Value places(std::int64_t size) const {
    return build::where(is_read, clamped_indices(indices, size), build::number(indices, -1));
  }

  Value indices;
  Value weights;
  Value is_read;
};

/// Mirrors coordinates or indices at `low` and `low + span`, until they lie between the two.
inline Value mirrored_between(Value x, double low, double span) {
  const Value within = build::remainder(x - low, build::number(x, std::max(2 * span, 1.0)));
  return span == 0 ? x * 0 : span + low - build::abs(within - span);
}

/// The taps of one spatial axis of `grid_sample`.
inline FilterTaps grid_taps(Value coordinates, std::int64_t size, const GridSampleOptions& options) {
  const double low = options.align_corners ? 0 : -0.5;
  const double span = static_cast<double>(size) - (options.align_corners ? 1 : 0);
  const auto inside = [&](Value x) {
    return options.outside == Outside::reflection ? mirrored_between(x, low, span) : x;
  };
  if (options.normalized) coordinates = (coordinates + 1) * (span / 2) + low;
  FilterTaps taps(coordinates, {.interpolation = options.interpolation});
  if (options.interpolation == Interpolation::nearest) {
    taps.indices = build::expand_dims(build::astype(build::round(inside(coordinates)), DType::i64), 0);
    taps.weights = build::full(coordinates.graph(), taps.indices.shape(), 1, coordinates.dtype());
    taps.is_read = build::number(coordinates, true);
  } else if (options.outside == Outside::reflection) {
    taps.indices = build::astype(inside(build::astype(taps.indices, DType::f64)), DType::i64);
  }
  if (options.outside == Outside::zeros) taps.drop_outside(size);
  return taps;
}

namespace build {

DTENSOR_INLINE Value resample(Value x, Value coordinates, int axis, const ResampleOptions& options) {
  axis = resolve_axis(axis, x.rank());
  const std::int64_t size = x.shape()[axis];
  if (coordinates.rank() != 1) throw Error("coordinates has shape {}, but needs rank 1.", coordinates.shape());
  if (!(options.stretch >= 1 && options.stretch <= 0x1p30)) {
    throw Error("stretch is {}, but must be from 1 to 2^30.", options.stretch);
  }
  coordinates = widen(to_float(coordinates));
  if (options.interpolation == Interpolation::nearest) {
    return gather(x, clamped_indices(astype(floor(coordinates + 0.5), DType::i64), size), {axis});
  }
  FilterTaps taps(coordinates, options);
  if (options.exclude_outside) taps.drop_outside(size);
  if (options.exclude_outside || options.stretch > 1) {
    const Value total = sum(taps.weights, 0, true);
    taps.weights = taps.weights / where(equal(total, number(total, 0)), number(total, 1), total);
  }
  Shape spread = taps.weights.shape();
  spread.resize(x.rank() - axis + 1, 1);
  const Value inexact = to_inexact(x);
  const Value read = widen(gather(inexact, taps.places(size), {axis}));
  return astype(sum(read * reshape(astype(taps.weights, real_dtype(read.dtype())), spread), axis), inexact.dtype());
}

DTENSOR_INLINE Value resize(Value x, const Shape& shape, Interpolation interpolation, bool align_corners,
                            bool antialias) {
  if (shape.rank() != x.rank()) throw Error("shape {} needs a size for each axis of x {}.", shape, x.shape());
  if (interpolation != Interpolation::nearest) x = to_inexact(x);
  checked_bytes(shape, x.dtype());
  Value y = widen(x);
  // An inner axis is read element by element, so its turn comes when the tensor is smallest.
  for (int turn = 0; turn < 2 * x.rank(); ++turn) {
    const int axis = std::min(turn, 2 * x.rank() - 1 - turn);
    if (turn < x.rank() ? shape[axis] >= x.shape()[axis] : shape[axis] <= x.shape()[axis]) continue;
    const auto from = static_cast<double>(x.shape()[axis] - (align_corners ? 1 : 0));
    const auto to = static_cast<double>(std::max<std::int64_t>(shape[axis] - (align_corners ? 1 : 0), 1));
    const double centre = align_corners ? 0 : 0.5;
    const Value places = astype(iota(x.graph(), {shape[axis]}, 0), DType::f64);
    const ResampleOptions filter = antialias ? ResampleOptions{interpolation, std::max(from / to, 1.0), true, -0.5}
                                             : ResampleOptions{interpolation};
    y = resample(y, (places + centre) * from / to - centre, axis, filter);
  }
  return astype(y, x.dtype());
}

DTENSOR_INLINE Value grid_sample(Value x, Value grid, const GridSampleOptions& options) {
  const int dims = x.rank() - 2;
  if (dims < 1 || grid.rank() < 2 || grid.shape().back() != dims || grid.shape()[0] != x.shape()[0]) {
    throw Error("x {} must be [batch, channels, sizes...], and the grid {} [batch, points..., one for each size].",
                x.shape(), grid.shape());
  }
  Shape result = std::span(grid.shape()).first(grid.rank() - 1);
  const std::int64_t points = Shape(std::span(result).subspan(1)).elements();
  const auto [batch, channels] = std::pair(x.shape()[0], x.shape()[1]);
  const Value inexact = to_inexact(x);
  grid = reshape(widen(to_float(grid)), {batch, points, dims});

  // Each is [taps, batch, points], with a tap for every combination of those of the axes so far.
  Value indices = full(x.graph(), {1, batch, points}, 0, DType::i64);
  Value weights = full(x.graph(), {1, batch, points}, 1, grid.dtype());
  for (int dim = 0; dim < dims; ++dim) {
    const std::int64_t size = x.shape()[2 + dim];
    const FilterTaps taps = grid_taps(squeeze(slice_axis(grid, 2, dims - 1 - dim, dims - dim), 2), size, options);
    const Value outer = expand_dims(indices, 1);
    const Value inner = taps.places(size);
    indices = flatten(where(minimum(outer, inner) < 0, number(x, -1), outer * size + inner), 0, 1);
    weights = flatten(expand_dims(weights, 1) * taps.weights, 0, 1);
  }
  const std::int64_t count = indices.shape()[0];
  const Value wanted = reshape(move_axis(indices, 0, 1), {batch, 1, count * points});
  const Value picks = gather(flatten(inexact, 2), broadcast_to(wanted, {batch, channels, count * points}), {2, true});
  const Value read = widen(reshape(picks, {batch, channels, count, points}));
  const Value mixed = sum(read * expand_dims(move_axis(astype(weights, real_dtype(read.dtype())), 0, 1), 1), 2);
  result.insert_at(1, channels);
  return reshape(astype(mixed, inexact.dtype()), result);
}

}  // namespace build
}  // namespace dtensor::detail
