#pragma once
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/picking.hpp>
#include <dtensor/primitives/sliding.hpp>

namespace dtensor::detail {

inline Sliding with_places(Sliding s, bool ceil_mode) {
  const std::int64_t room = s.size + s.before + s.after - s.reach() - 1;
  s.places = (ceil_mode ? ceil_divide(room, s.stride) : floor_divide(room, s.stride)) + 1;
  if (ceil_mode && (s.places - 1) * s.stride >= s.size + s.before) --s.places;
  if (s.places < 1) {
    throw Error("a window that spans {} does not fit a padded size of {}. Pad more, or use a smaller window.",
                s.reach() + 1, s.size + s.before + s.after);
  }
  return s;
}

/// An entry for each of `axes`, from `values`, which may have one for all.
inline Shape for_each_axis(std::string_view name, const Shape& values, int axes, std::int64_t least) {
  constexpr std::int64_t most = std::int64_t{1} << 30;  // So that no product of two overflows.
  if (values.rank() != 1 && values.rank() != axes) {
    throw Error("{} {} must be one number, or one for each of {} axes of space.", name, values, axes);
  }
  if (std::ranges::min(values) < least || std::ranges::max(values) > most) {
    throw Error("{} {} must lie between {} and {}.", name, values, least, most);
  }
  return values.rank() == axes ? values : Shape::filled(axes, values[0]);
}

/// With no size and no places yet.
inline std::vector<Sliding> windows_of(const Shape& window, const Stepping& stepping) {
  const int axes = window.rank();
  const Shape taps = for_each_axis("the window's sizes", window, axes, 1);
  const Shape strides = for_each_axis("strides", stepping.strides.values, axes, 1);
  const Shape dilations = for_each_axis("dilations", stepping.dilations.values, axes, 1);
  const Shape before = for_each_axis("pads", stepping.pads.before, axes, 0);
  const Shape after = for_each_axis("pads", stepping.pads.after, axes, 0);
  std::vector<Sliding> all(axes);
  for (int i = 0; i < axes; ++i) all[i] = {0, taps[i], strides[i], dilations[i], before[i], after[i]};
  return all;
}

DTENSOR_INLINE std::vector<Sliding> Sliding::over(const Shape& image, const Shape& window, const Stepping& stepping) {
  std::vector<Sliding> all = windows_of(window, stepping);
  for (int i = 0; i < window.rank(); ++i) {
    all[i].size = image[i - window.rank()];
    all[i] = with_places(all[i], stepping.ceil_mode);
  }
  return all;
}

DTENSOR_INLINE std::vector<Sliding> Sliding::giving(const Shape& places, const Shape& window, const Stepping& stepping,
                                                    const PerAxis& extra) {
  std::vector<Sliding> all = windows_of(window, stepping);
  const Shape more = for_each_axis("output_pads", extra.values, window.rank(), 0);
  for (int i = 0; i < window.rank(); ++i) {
    Sliding& s = all[i];
    s.places = places[i - window.rank()];
    checked_bytes({s.places, s.stride}, DType::i64);
    s.size = (s.places - 1) * s.stride + s.reach() + 1 + more[i] - s.before - s.after;
    if (s.places < 1 || s.size < 1) {
      throw Error("an axis of size {} with pads [{},{}] leaves no output. Pad less, or use a larger input.", s.places,
                  s.before, s.after);
    }
  }
  return all;
}

/// The rule of a gather or scatter of taps: one factor for each dimension of `plain`, with `axis` tied to the places.
inline void tie_taps(ShardingRule& rule, ShardingRule::Tensor& plain, ShardingRule::Tensor& indices,
                     ShardingRule::Tensor& taps, int axis, Window to_places) {
  rule.factors = plain.shape;
  for (int dim = 0; dim < plain.shape.rank(); ++dim) plain[dim].factor = taps[dim < axis ? dim : dim + 1].factor = dim;
  taps[axis + 1].window = to_places;
  indices[1] = taps[axis + 1];
}

/// A gather whose indices are known, so that a block of places needs only a halo of the table.
struct Unfold final : GatherPicks {
  Unfold(int axis, const Sliding& how) : GatherPicks({axis}), sliding(how) {}

  [[nodiscard]] std::string_view name() const override { return "unfold"; }
  [[nodiscard]] Values batch(const Batching& call) const override {
    return {build::unfold(call.operands[0], picking.axis + 1, sliding)};
  }
  void hash(Hasher& hasher) const override { hasher.add(picking.axis, sliding); }
  void shard(ShardingRule& rule) const override {
    tie_taps(rule, rule.operands[0], rule.operands[1], rule.results[0], picking.axis, {});
    rule.factors[picking.axis] = sliding.places;
    rule.operands[0][picking.axis].window = sliding.reads();
  }
  [[nodiscard]] Values vjp(const Call& /*call*/, const Backward& backward) const override {
    return {build::fold(backward.gradients[0], picking.axis, sliding), Value()};
  }

  Sliding sliding;
};

/// Likewise a block of the table needs only a halo of places.
struct Fold final : SumPicks {
  Fold(int axis, const Sliding& how, Shape table) : SumPicks({axis}, std::move(table)), sliding(how) {}

  [[nodiscard]] std::string_view name() const override { return "fold"; }
  [[nodiscard]] Values batch(const Batching& call) const override {
    return {build::fold(call.operands[1], picking.axis + 1, sliding)};
  }
  void hash(Hasher& hasher) const override { hasher.add(picking.axis, sliding); }
  void shard(ShardingRule& rule) const override {
    tie_taps(rule, rule.results[0], rule.operands[0], rule.operands[1], picking.axis, sliding.readers());
  }
  [[nodiscard]] Values vjp(const Call& /*call*/, const Backward& backward) const override {
    return {Value(), build::unfold(backward.gradients[0], picking.axis, sliding)};
  }

  Sliding sliding;
};

namespace build {

DTENSOR_INLINE Value tap_indices(Graph& graph, const Sliding& sliding) {
  const Value indices =
      index_sum(graph, {sliding.taps, sliding.places}, {sliding.dilation, sliding.stride}) - sliding.before;
  return sliding.repeats_edges ? clip(indices, number(indices, 0), number(indices, sliding.size - 1)) : indices;
}

DTENSOR_INLINE Value unfold(Value x, int axis, const Sliding& sliding) {
  return emit(Unfold(axis, sliding), {x, tap_indices(x.graph(), sliding)});
}

DTENSOR_INLINE Value fold(Value taps, int axis, const Sliding& sliding) {
  Shape shape = taps.shape();
  shape.erase_at(axis);
  shape[axis] = sliding.size;
  return astype(emit(Fold(axis, sliding, shape), {tap_indices(taps.graph(), sliding), widen(taps)}), taps.dtype());
}

}  // namespace build
}  // namespace dtensor::detail
