// Ops that read between the pixels of an image.
#include <cmath>
#include <dtensor/ops/index_nd.hpp>
#include <dtensor/ops/resize.hpp>

#include "../call.hpp"

namespace dtensor::onnx::detail {
namespace {

Interpolation interpolation_named(std::string_view mode) {
  if (mode == "nearest") return Interpolation::nearest;
  return mode.ends_with("linear") ? Interpolation::linear : Interpolation::cubic;
}

/// What Resize does to one axis.
struct ResizedAxis {
  int axis = 0;
  std::int64_t count = 0;
  double scale = 1;
  /// The part that is cropped, as fractions.
  double start = 0;
  double stop = 1;
};

std::vector<ResizedAxis> resized_axes(const Call& c) {
  const auto is_given = [&](int input) { return c.has(input) && c.shape(input).elements() > 0; };
  const bool is_old = c.opset < 11;
  const Shape axes = c.attribute<Shape>("axes", numbers(0, c.rank(0)));
  const bool by_sizes = !is_old && is_given(3);
  const std::vector<double> given = c.opset < 9 ? c.attribute<std::vector<double>>("scales")
                                                : c.reals(is_old     ? 1
                                                          : by_sizes ? 3
                                                                     : 2);
  const bool crops = c.find<std::string>("coordinate_transformation_mode") == "tf_crop_and_resize";
  const std::vector<double> region = crops ? c.reals(1) : std::vector<double>();
  if (given.size() != axes.size() || (crops && region.size() != 2 * axes.size())) {
    throw Error("it needs a scale or a size, and to crop two bounds, for each of the axes {}.", axes);
  }
  std::vector<ResizedAxis> all;
  for (int i = 0; i < axes.rank(); ++i) {
    const auto size = static_cast<double>(c.shape(0)[axes[i]]);
    // In f32, as the scale is, so that 10 times 0.7 is 7.
    const double count =
        by_sizes ? given[i] : std::floor(size < 0x1p24 ? static_cast<float>(size * given[i]) : size * given[i]);
    if (!(count >= 0 && count < 0x1p53)) throw Error("no axis has the size {}.", count);
    all.push_back({axis_within(axes[i], c.rank(0)), static_cast<std::int64_t>(count),
                   by_sizes ? count / size : given[i], crops ? region[i] : 0, crops ? region[axes.size() + i] : 1});
  }
  const std::string policy = c.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (!by_sizes || policy == "stretch") return all;
  const auto [least, most] = std::ranges::minmax(all, {}, &ResizedAxis::scale);
  for (ResizedAxis& each : all) {
    each.scale = policy == "not_larger" ? least.scale : most.scale;
    each.count = std::llround(each.scale * static_cast<double>(c.shape(0)[each.axis]));
  }
  return all;
}

/// Where in the input each element of the result lies. For the nearest one that is in f32, as the scale is and as in
/// ONNX Runtime: 6 / 1.2 is then 5, and not just under it.
Tensor source_coordinates(const Call& c, const ResizedAxis& to, std::string_view mode, bool is_nearest) {
  const bool fits_f32 = std::max(to.count, c.shape(0)[to.axis]) < 1 << 22;
  const Tensor i = c.counting(to.count, 0, 1, is_nearest && fits_f32 ? DType::f32 : DType::f64);
  const auto size = static_cast<double>(c.shape(0)[to.axis]);
  const auto count = static_cast<double>(to.count);
  if (mode == "asymmetric") return i / to.scale;
  if (mode == "tf_half_pixel_for_nn") return (i + 0.5) / to.scale;
  if (mode == "tf_crop_and_resize" && to.count == 1) return i + (to.start + to.stop) * (size - 1) / 2;
  if (mode == "tf_crop_and_resize" || mode == "align_corners") {
    return i * (to.stop - to.start) * (size - 1) / std::max(count - 1, 1.0) + to.start * (size - 1);
  }
  if (mode == "pytorch_half_pixel" && to.count == 1) return i;
  const double offset = mode == "half_pixel_symmetric" ? size / 2 * (1 - count / (to.scale * size)) : 0;
  return offset + (i + 0.5) / to.scale - 0.5;
}

Tensor nearest_of(const Call& c, const Tensor& coordinates, double scale) {
  // Before opset 11 there is no attribute, and this is what ONNX Runtime does.
  const std::string rule = c.opset < 11
                               ? (scale < 1 ? "ceil" : "floor")
                               : c.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
  if (rule == "floor") return floor(coordinates);
  if (rule == "round_prefer_ceil") return floor(coordinates + 0.5);
  return ceil(rule == "ceil" ? coordinates : coordinates - 0.5);
}

Tensor resized(const Call& c) {
  const std::string mode = c.opset < 11
                               ? "asymmetric"
                               : c.choice("coordinate_transformation_mode",
                                          {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                           "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"});
  ResampleOptions options{interpolation_named(c.choice("mode", {"nearest", "linear", "bilinear", "cubic"})), 1,
                          c.flag("exclude_outside"), c.real("cubic_coeff_a", -0.75)};
  const bool is_nearest = options.interpolation == Interpolation::nearest;
  Tensor x = c[0];
  for (const ResizedAxis& to : resized_axes(c)) {
    const std::int64_t size = x.size(to.axis);
    if (to.count == size && (to.scale == 1 || size == 0) && to.start == 0 && to.stop == 1) continue;
    const Tensor coordinates = source_coordinates(c, to, mode, is_nearest);
    options.stretch = c.flag("antialias") && to.count > 0 ? std::max(1 / to.scale, 1.0) : 1;
    x = resample(x, is_nearest ? nearest_of(c, coordinates, to.scale) : coordinates, to.axis, options);
    if (mode != "tf_crop_and_resize") continue;
    const Tensor is_outside = along_axis(coordinates < 0 || coordinates > size - 1, to.axis, x.rank());
    x = where(is_outside, Scalar(c.real("extrapolation_value", 0)).cast(x.dtype()), x);
  }
  if (is_nearest || !is_integer(c.dtype(0))) return x;
  return astype(clip(round(x), extreme_value(c.dtype(0)), extreme_value(c.dtype(0), true)), c.dtype(0));
}

Tensor grid_sampled(const Call& c) {
  const std::string mode = c.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  const std::string padding = c.choice("padding_mode", {"zeros", "border", "reflection"});
  const Outside outside = padding == "zeros"    ? Outside::zeros
                          : padding == "border" ? Outside::border
                                                : Outside::reflection;
  return astype(grid_sample(c[0], c[1], {interpolation_named(mode), outside, c.flag("align_corners")}), c.dtype(0));
}

Tensor affine_grid(const Call& c) {
  const Shape space = sizes(c.integers(1), 2);
  const int dims = space.rank();
  const Tensor theta = expand_dims(c[0], numbers(1, 1 + dims));
  const auto column = [&](int i) { return squeeze(slice_axis(theta, -1, i, i + 1), -1); };
  Tensor grid = column(dims);
  for (int i = 0; i < dims; ++i) {
    const Tensor index = c.counting(space[i], 1 + i, 2 + dims, DType::f64);
    const Tensor place =
        c.flag("align_corners") ? index * 2 / std::max<std::int64_t>(space[i] - 1, 1) : (index * 2 + 1) / space[i];
    grid += column(dims - 1 - i) * astype(place - 1, theta.dtype());
  }
  return grid;
}

/// The samples of RoiAlign along one axis: [regions, bins, samples, the two pixels beside each].
struct RegionSamples {
  RegionSamples(const Call& c, int side, std::int64_t bins) {
    const bool is_centred = c.opset >= 16 && c.choice("coordinate_transformation_mode",
                                                      {"half_pixel", "output_half_pixel"}) == "half_pixel";
    const auto bound = [&](int i) {
      return expand_dims(slice_axis(c[1], 1, i, i + 1), {2, 3}) * c.real("spatial_scale", 1) - (is_centred ? 0.5 : 0.0);
    };
    const Tensor length = bound(2 + side) - bound(side);
    const Tensor bin = (is_centred ? length : maximum(length, 1)) / bins;
    std::int64_t most = c.integer("sampling_ratio", 0);
    count = most > 0 ? full_like(bin, most) : ceil(bin);
    if (most <= 0) {
      const Tensor largest = max(pad(flatten(count), {{0, 1}}, {1}));
      most = c.place.read(largest, "its regions, since its sampling_ratio is 0").item<std::int64_t>();
    }
    const std::int64_t size = c.shape(0)[3 - side];
    const Tensor sample = c.counting(most, 2, 4, bin.dtype());
    const Tensor at = bound(side) + c.counting(bins, 1, 4) * bin + (sample + 0.5) * bin / maximum(count, 1);
    const Tensor inside = clip(at, 0, size - 1);
    const Tensor is_later = c.counting(2, 3, 4);
    pixels = minimum(astype(inside, DType::i64) + is_later, size - 1);
    is_taken = sample < count;
    weights = where(is_taken && at >= -1 && at <= size,
                    where(is_later, inside - floor(inside), 1 - (inside - floor(inside))), 0);
  }

  Tensor count, pixels, weights, is_taken;
};

Tensor regions_aligned(const Call& c) {
  require_rank(c, 0, 4);
  const RegionSamples rows(c, 1, c.count("output_height", 1));
  const RegionSamples columns(c, 0, c.count("output_width", 1));
  const auto down = [](const Tensor& x) { return expand_dims(x, {4, 5, 6, 7}); };
  const auto across = [](const Tensor& x) { return expand_dims(x, {1, 2, 3, 7}); };
  const Tensor weights = down(rows.weights) * across(columns.weights);
  const auto everywhere = [&](const Tensor& x) { return broadcast_to(x, weights.shape()); };
  const Tensor tuples = concat({everywhere(along_axis(astype(c[2], DType::i64), 0, 8)), everywhere(down(rows.pixels)),
                                everywhere(across(columns.pixels))},
                               -1);
  const Tensor terms = gather_nd(moveaxis(c[0], 1, -1), tuples) * weights;
  const Tensor pooled =
      c.choice("mode", {"avg", "max"}) == "avg"
          ? sum(terms, {2, 3, 5, 6}) / maximum(rows.count * columns.count, 1)
          : max(where(down(rows.is_taken) && across(columns.is_taken), terms, -infinity), {2, 3, 5, 6});
  return moveaxis(where(rows.count > 0 && columns.count > 0, pooled, 0), -1, 1);
}

}  // namespace

Ops sampling_ops() {
  return {
      {"AffineGrid", 20, affine_grid, {.steering = {1}, .widens = true}},
      {"GridSample", 16, grid_sampled},
      {"Resize", 10, resized, {.steering = {1, 2, 3}, .widens = true}},
      {"RoiAlign", 10, regions_aligned, {.widens = true, .note = "Runs op by op if `sampling_ratio` is 0"}},
      {"Upsample", 7, resized, {.steering = {1}, .widens = true}},
  };
}

}  // namespace dtensor::onnx::detail
