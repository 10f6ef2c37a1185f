#pragma once
#include <dtensor/primitives/convolution.hpp>
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/index.hpp>
#include <dtensor/primitives/linalg.hpp>
#include <dtensor/primitives/reduce.hpp>
#include <dtensor/primitives/rows.hpp>
#include <dtensor/primitives/shape.hpp>
#include <dtensor/primitives/sliding.hpp>

namespace dtensor {

DTENSOR_INLINE std::string to_string(const Size2d& size) { return fmt::format("[{},{}]", size.height, size.width); }

DTENSOR_INLINE std::string to_string(const Pads2d& pads) {
  return fmt::format("[[{},{}],[{},{}]]", pads.before.height, pads.after.height, pads.before.width, pads.after.width);
}

}  // namespace dtensor

namespace dtensor::detail {

/// One of x, the weights and y from the other two, shaped and ordered as for the Convolution kernel. Each of the three
/// is linear in the others, so its gradients are the other two. Space has two axes, as the kernel's, or more.
struct Convolve final : Composite {
  using Role = backend::Convolution::Role;
  /// Labels for products. Those before the taps are also the factors.
  enum Dimension : std::uint8_t { image, group, channel, output, row, column, row_tap, column_tap };

  Convolve(Role computed, std::vector<Sliding> how, ValueType result)
      : role(computed), sliding(std::move(how)), type(std::move(result)) {}

  [[nodiscard]] std::string_view name() const override { return "convolution"; }
  void hash(Hasher& hasher) const override { hasher.add(role, sliding, type.dtype, type.shape); }
  [[nodiscard]] ValueTypes infer(ValueSpan /*operands*/) const override { return {type}; }

  void shard(ShardingRule& rule) const override {
    auto [x, weights, y] = named(rule.operands[0], rule.operands[1], rule.results[0]);
    // Space is cut as x is when that is the result, and else as y is. The other of the two brings a halo.
    const bool by_x = role == Role::input_gradient;
    const Shape& space = by_x ? x.shape : y.shape;
    rule.factors = {x.shape[0], x.shape[1], x.shape[2], y.shape[2]};
    x.dims = {{image}, {group}, {channel}};
    weights.dims = {{group}, {output}, {channel}};
    y.dims = {{image}, {group}, {output}};
    for (const Sliding& along : sliding) {
      const int factor = rule.factor(space[std::ssize(x.dims)]);
      x.dims.push_back({factor, by_x ? Window{} : along.reads()});
      weights.dims.push_back({});
      y.dims.push_back({factor, by_x ? along.readers() : Window{}});
    }
  }

  /// Examples that share their weights join the batch of images, and others are groups.
  [[nodiscard]] Values batch(const Batching& call) const override {
    const bool as_images = role != Role::weight_gradient && !call.is_batched[1];
    const auto axis_of = [&](bool is_weights) { return as_images || is_weights ? 0 : 1; };
    Values operands = call.operands;
    for (int i = 0; i < (as_images ? 1 : 2); ++i) {
      const int axis = axis_of(i == 1 && role != Role::weight_gradient);
      operands[i] = build::flatten(build::move_axis(call.batch_of(i), 0, axis), axis, axis + 1);
    }
    const int axis = axis_of(role == Role::weight_gradient);
    ValueType merged = type;
    merged.shape[axis] *= call.size;
    Shape apart = type.shape;
    apart.insert_at(axis, call.size);
    return {build::move_axis(build::reshape(emit_all(Convolve(role, sliding, merged), operands)[0], apart), axis, 0)};
  }

  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    const Values factors{build::conj(call.operands[0]), build::conj(call.operands[1])};
    const Value gradient = build::astype(backward.gradients[0], factors[0].dtype());
    const auto [x, weights, y] = named(factors[0], factors[1], gradient);
    const auto gradient_of = [&](Role wanted, Value like, Value a, Value b) {
      return emit(Convolve(wanted, sliding, like.type()), {a, b});
    };
    Values gradients(2);
    for (const int i : {0, 1}) {
      if (!backward.wanted[i]) continue;
      const Value* operand = &factors[i];
      if (operand == &x) gradients[i] = gradient_of(Role::input_gradient, x, y, weights);
      if (operand == &weights) gradients[i] = gradient_of(Role::weight_gradient, weights, x, y);
      if (operand == &y) gradients[i] = gradient_of(Role::forward, y, x, weights);
    }
    return gradients;
  }

  [[nodiscard]] std::optional<backend::Kernel> kernel(const Call& /*call*/) const override {
    if (!is_float(type.dtype) || sliding.size() != 2) return std::nullopt;
    const Sliding& rows = sliding[0];
    const Sliding& columns = sliding[1];
    return backend::Convolution{
        role, {rows.stride, columns.stride}, {rows.dilation, columns.dilation}, {rows.before, columns.before}};
  }

  [[nodiscard]] double flops(std::span<const Shape> operands, std::span<const Shape> results) const override {
    const auto [x, weights, y] = named(operands[0], operands[1], results[0]);
    return 2 * static_cast<double>(y.elements()) * static_cast<double>(weights[2] * weights[3] * weights[4]);
  }

  [[nodiscard]] Values decompose(ValueSpan operands, std::span<const Tiling> tilings) const override {
    if (sliding.size() > 2) return {by_planes(operands, !tilings.empty() && is_spread(tilings[0], depth))};
    const Labels taps{image, group, channel, row_tap, row, column_tap, column};
    const Labels weights{group, output, channel, row_tap, column_tap};
    const Labels y{image, group, output, row, column};
    if (role == Role::input_gradient) {
      const Value spread = build::contract({operands[0], y}, {operands[1], weights}, taps, widened(type.dtype));
      return {build::astype(build::fold(build::fold(spread, 5, sliding[1]), 3, sliding[0]), type.dtype)};
    }
    const Value unfolded = build::unfold(build::unfold(operands[0], 3, sliding[0]), 5, sliding[1]);
    const bool forward = role == Role::forward;
    return {build::contract({unfolded, taps}, {operands[1], forward ? weights : y}, forward ? y : weights, type.dtype)};
  }

  Role role;
  std::vector<Sliding> sliding;
  ValueType type;

 private:
  /// The first axis of space.
  static constexpr int depth = 3;

  /// With one axis fewer for each tap along the depth, whose places are images. Whichever of the depth and the batch
  /// leads stays split.
  [[nodiscard]] Value by_planes(ValueSpan operands, bool depth_leads) const {
    const Sliding& along = sliding[0];
    const int place = depth_leads ? 0 : 1;
    const auto planes = [&](Value v) { return build::flatten(build::move_axis(v, depth, place), 0, 1); };
    const auto stacked = [&](Value v) {
      Shape shape = v.shape();
      shape[0] = type.shape[0];
      shape.insert_at(place, along.places);
      return build::move_axis(build::reshape(v, shape), place, depth);
    };
    ValueType flat{widened(type.dtype), type.shape};
    flat.shape.erase_at(depth);
    if (role != Role::weight_gradient) flat.shape[0] *= along.places;
    const Convolve in_plane(role, {sliding.begin() + 1, sliding.end()}, flat);
    Values parts;
    for (std::int64_t tap = 0; tap < along.taps; ++tap) {
      Sliding one = along;
      std::tie(one.taps, one.before) = std::pair(1, along.before - tap * along.dilation);
      const Value first =
          role == Role::input_gradient ? operands[0] : build::squeeze(build::unfold(operands[0], depth, one), depth);
      if (role == Role::weight_gradient) {
        parts.push_back(emit(in_plane, {planes(first), planes(operands[1])}));
        continue;
      }
      const Value weights = build::squeeze(build::slice_axis(operands[1], depth, tap, tap + 1), depth);
      Value term = stacked(emit(in_plane, {planes(first), weights}));
      if (role == Role::input_gradient) term = build::fold(build::expand_dims(term, depth), depth, one);
      parts = {parts.empty() ? term : parts[0] + term};
    }
    return build::astype(role == Role::weight_gradient ? build::stack(parts, depth) : parts[0], type.dtype);
  }

  /// As x, weights and y.
  template <class T>
  [[nodiscard]] std::tuple<T&, T&, T&> named(T& first, T& second, T& result) const {
    if (role == Role::forward) return {first, second, result};
    if (role == Role::input_gradient) return {result, second, first};
    return {first, result, second};
  }
};

/// `outputs` and `channels` are those that the weights are for.
inline void require_channels(const Shape& x, Value bias, std::int64_t outputs, std::int64_t channels,
                             std::int64_t groups) {
  if (groups < 1 || x[1] % groups != 0 || outputs % groups != 0) {
    throw Error("groups is {}, but must be positive and divide {} channels and {} outputs.", groups, x[1], outputs);
  }
  if (channels != x[1]) {
    throw Error("the weights are for {} channels in {} groups, but x has {} channels.", channels, groups, x[1]);
  }
  if (bias && bias.shape() != Shape{outputs}) {
    throw Error("the bias has shape {}, but needs one value for each of {} outputs.", bias.shape(), outputs);
  }
}

/// The sizes of the window. `leading` names the first two dimensions of the weights.
inline Shape window_of(Value x, Value weights, int axes, std::string_view leading) {
  if (x.rank() != axes + 2 || weights.rank() != axes + 2) {
    throw Error("x {} must be [batch, channels, ...], and the weights {} [{}, ...], each with {} axes of space.",
                x.shape(), weights.shape(), leading, axes);
  }
  return std::span(weights.shape()).subspan(2);
}

/// A window of one tap with no padding makes a plain product, onto which elementwise ops can fuse.
inline Value mix_channels(Value x, Value weights, const std::vector<Sliding>& sliding, DType dtype) {
  for (int axis = 2; axis < x.rank(); ++axis)
    x = build::slice_axis(x, axis, 0, sliding[axis - 2].size, sliding[axis - 2].stride);
  Labels result = iota_shape(x.rank());
  result[1] = x.rank();
  const Value matrix = build::reshape(weights, {weights.shape()[0], weights.shape()[1]});
  return build::contract({matrix, {x.rank(), 1}}, {x, iota_shape(x.rank())}, result, dtype);
}

/// A convolution as users shape it: the groups are among the channels, and space may have one axis.
inline Value convolve_in_groups(Convolve::Role role, Value x, Value weights, std::vector<Sliding> sliding,
                                std::int64_t groups, DType dtype) {
  const bool forward = role == Convolve::Role::forward;
  const auto is_pointwise = [](const Sliding& along) {
    return along.taps == 1 && along.before == 0 && along.after == 0;
  };
  if (forward && groups == 1 && is_float(dtype) && std::ranges::all_of(sliding, is_pointwise))
    return mix_channels(x, weights, sliding, dtype);
  Shape shape{x.shape()[0], forward ? weights.shape()[0] : weights.shape()[1] * groups};
  for (const Sliding& along : sliding) shape.push_back(forward ? along.places : along.size);
  const bool is_line = sliding.size() == 1;
  if (is_line) sliding.insert(sliding.begin(), {.size = 1, .places = 1});
  const auto grouped = [&](Shape sizes, int axis) {
    if (is_line) sizes.insert_at(2, 1);
    sizes[axis] /= groups;
    sizes.insert_at(axis, groups);
    return sizes;
  };
  const Values operands{build::reshape(x, grouped(x.shape(), 1)), build::reshape(weights, grouped(weights.shape(), 0))};
  return build::reshape(emit_all(Convolve(role, std::move(sliding), {dtype, grouped(shape, 1)}), operands)[0], shape);
}

inline Value convolve_with_bias(Convolve::Role role, Value x, Value weights, Value bias, std::vector<Sliding> sliding,
                                std::int64_t groups) {
  // With a bias, the sums of 16-bit floats stay f32 so that they round once.
  const DType dtype = build::common_dtype(bias ? Values{x, weights, bias} : Values{x, weights});
  const Value y = convolve_in_groups(role, build::promote_to(x, dtype), build::promote_to(weights, dtype),
                                     std::move(sliding), groups, bias ? widened(dtype) : dtype);
  return bias ? build::astype(y + build::expand_dims(bias, after_batch(iota_shape(x.rank() - 2))), dtype) : y;
}

/// Operand 0, whose gradient goes to operand 1: the same value, computed in a way that is slower but says from where.
struct GradientThrough final : IdentityPrimitive {
  [[nodiscard]] std::string_view name() const override { return "gradient_through"; }
  [[nodiscard]] Values vjp(const Call& /*call*/, const Backward& backward) const override {
    return {Value(), backward.gradients[0]};
  }
};

/// Which taps read an index in [low, high), shaped to broadcast against an unfolded value with `inner` later
/// dimensions.
inline Value taps_within(Graph& graph, const Sliding& sliding, std::int64_t low, std::int64_t high, int inner) {
  Value indices = build::tap_indices(graph, sliding);
  if (inner != 0) indices = build::expand_dims(indices, -1);
  return build::logical_and(indices >= low, indices < high);
}

inline Value max_pool_along(Value x, int axis, Sliding sliding) {
  Graph& graph = x.graph();
  // A repeated element changes no maximum, and needs no mask.
  sliding.repeats_edges = sliding.dilation == 1;
  Value taps = build::unfold(x, axis, sliding);
  if (!sliding.repeats_edges) {
    const Value inside = taps_within(graph, sliding, 0, sliding.size, x.rank() - 1 - axis);
    taps =
        build::where(inside, taps, build::constant(graph, identity_of(backend::Reduction::max, x.dtype()), x.dtype()));
  }
  return emit(GradientThrough(),
              {build::max(taps, axis), build::gather(taps, build::argmax(taps, axis), {axis, true})});
}

inline Value avg_pool_along(Value x, int axis, const Sliding& sliding, bool count_include_pad) {
  const std::int64_t low = count_include_pad ? -sliding.before : 0;
  const std::int64_t high = sliding.size + (count_include_pad ? sliding.after : 0);
  const Value counted = taps_within(x.graph(), sliding, low, high, x.rank() - 1 - axis);
  return build::sum(build::unfold(x, axis, sliding), axis) / build::sum(counted, 0);
}

inline std::array<Sliding, 2> pooling_windows(Value x, Size2d window, const Stepping& stepping) {
  if (x.rank() < 2 || x.shape()[x.rank() - 2] == 0 || x.shape().back() == 0) {
    throw Error("x has shape {}, but must end in a height and a width, both positive.", x.shape());
  }
  const auto sliding = Sliding::over(x.shape(), PerAxis(window).values, stepping);
  for (const Sliding& along : sliding) {
    if (2 * std::max(along.before, along.after) > along.taps) {
      throw Error("pads [{},{}] must be at most half the window {}. Call pad for more.", along.before, along.after,
                  window);
    }
  }
  return {sliding[0], sliding[1]};
}

namespace build {

DTENSOR_INLINE Value conv(Value x, Value weights, Value bias, int axes, const Stepping& stepping, std::int64_t groups) {
  const Shape window = window_of(x, weights, axes, "outputs, channels / groups");
  require_channels(x.shape(), bias, weights.shape()[0], saturating_multiply(weights.shape()[1], groups), groups);
  return convolve_with_bias(Convolve::Role::forward, x, weights, bias, Sliding::over(x.shape(), window, stepping),
                            groups);
}

DTENSOR_INLINE Value conv_transpose(Value x, Value weights, Value bias, int axes, const Stepping& stepping,
                                    std::int64_t groups, const PerAxis& output_pads) {
  const Shape window = window_of(x, weights, axes, "channels, outputs / groups");
  require_channels(x.shape(), bias, saturating_multiply(weights.shape()[1], groups), weights.shape()[0], groups);
  return convolve_with_bias(Convolve::Role::input_gradient, x, weights, bias,
                            Sliding::giving(x.shape(), window, stepping, output_pads), groups);
}

// Both pool within each row and then across rows, which finds the first maximum in row-major order.

DTENSOR_INLINE Value max_pool2d(Value x, Size2d window, const Stepping& stepping) {
  require_real(x.dtype());
  const auto [rows, columns] = pooling_windows(x, window, stepping);
  return max_pool_along(max_pool_along(x, x.rank() - 1, columns), x.rank() - 2, rows);
}

DTENSOR_INLINE Value avg_pool2d(Value x, Size2d window, const Stepping& stepping, bool count_include_pad) {
  const auto [rows, columns] = pooling_windows(x, window, stepping);
  const Value across = avg_pool_along(widen(to_float(x)), x.rank() - 1, columns, count_include_pad);
  return astype(avg_pool_along(across, x.rank() - 2, rows, count_include_pad), floating(x.dtype()));
}

}  // namespace build
}  // namespace dtensor::detail
