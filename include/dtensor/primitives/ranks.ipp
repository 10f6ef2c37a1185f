#pragma once
#include <dtensor/primitives/arrays.hpp>
#include <dtensor/primitives/control.hpp>
#include <dtensor/primitives/index.hpp>
#include <dtensor/primitives/ranks.hpp>
#include <dtensor/primitives/reduce.hpp>
#include <dtensor/primitives/split_sort.hpp>

namespace dtensor::detail {

/// (a sorted vector, values) to how many of its elements come before each value.
struct CountBefore final : Composite {
  explicit CountBefore(bool counts_equals) : with_equals(counts_equals) {}

  [[nodiscard]] std::string_view name() const override { return "searchsorted"; }
  void hash(Hasher& hasher) const override { hasher.add(with_equals); }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override { return {{DType::i64, operands[1].shape()}}; }
  [[nodiscard]] Values batch(const Batching& call) const override {
    return call.is_batched[0] ? Composite::batch(call) : emit_all(*this, call.operands);
  }

  void shard(ShardingRule& rule) const override {
    for (int dim = 0; dim < rule.results[0].shape.rank(); ++dim)
      rule.operands[1][dim].factor = rule.results[0][dim].factor = rule.factor(rule.results[0].shape[dim]);
  }
  [[nodiscard]] std::vector<ShardingRule> other_ways(const ShardingRule& blank) const override {
    ShardingRule rule = blank;
    shard(rule);
    rule.operands[0][0].factor = rule.factor(rule.operands[0].shape[0]);
    rule.decomposes = true;
    return {rule};
  }

  /// Few values go to each block of the vector. Many are sorted in among its elements.
  [[nodiscard]] Values decompose(ValueSpan operands, std::span<const Tiling> tilings) const override {
    const Value sorted = operands[0];
    const Value values = operands[1];
    if (tilings.empty() || !is_spread(tilings[0], 0)) return {by_halving(sorted, values, {})};
    const std::int64_t size = sorted.shape()[0];
    const std::int64_t blocks = blocks_along(tilings[0], 0);
    const std::int64_t block = ceil_divide(size, blocks);
    const Value flat = build::flatten(values);
    if (flat.shape()[0] > std::max(block, tilings[1].largest_shard()))
      return {build::reshape(by_merging(sorted, flat), values.shape())};
    const Value padded = build::pad_axis(sorted, 0, 0, blocks * block - size, last_in_order(sorted, false));
    const Layout rows = layout_of_parts(tilings[0], 0, 2, 0);
    const Value counts =
        by_halving(build::relayout(build::reshape(padded, {blocks, block}), rows),
                   build::relayout(build::broadcast_to(flat, {blocks, flat.shape()[0]}), rows), {1, true});
    return {build::reshape(build::minimum(build::sum(counts, 0), build::number(counts, size)), values.shape())};
  }

  bool with_equals;

 private:
  [[nodiscard]] Value by_halving(Value sorted, Value values, Picking picking) const {
    const std::int64_t size = sorted.shape().back();
    Value count = build::full(values.graph(), values.shape(), 0, DType::i64);
    for (auto step = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(size))); step > 0; step /= 2) {
      const Value probe = count + (step - 1);
      const Value found = build::gather(sorted, probe, picking);
      const Value is_before =
          with_equals ? build::logical_not(build::sorts_before(values, found)) : build::sorts_before(found, values);
      count = build::where(build::logical_and(is_before, probe < size), probe + 1, probe - (step - 1));
    }
    return count;
  }

  [[nodiscard]] Value by_merging(Value sorted, Value values) const {
    const std::int64_t first = with_equals ? sorted.shape()[0] : 0;
    const std::int64_t last = first + values.shape()[0];
    const Value all = build::concat(with_equals ? std::array{sorted, values} : std::array{values, sorted}, 0);
    const Value origins = build::sort_records(std::array{all, build::record_numbers(all, 0)}, 0, {1, false, true})[1];
    const Value counts =
        build::astype(build::cumsum(build::logical_or(origins < first, origins >= last), 0), origins.dtype());
    return build::astype(build::slice_axis(build::send_to_places(origins, {&counts, 1}, 0)[0], 0, first, last),
                         DType::i64);
  }
};

/// From `low` at 0 to `high` at 1, exactly at both ends and never past them.
inline Value part_way(Value low, Value high, Value share) {
  const Value gap = high - low;
  const Value near = build::where(share < 0.5, low + gap * share, high - gap * (1 - share));
  return build::where(build::isfinite(gap), near, build::where(share > 0, low * (1 - share) + high * share, low));
}

/// The elements at the f64 `places`, or between them, along the last axis of `sorted`.
inline Value at_places(Value sorted, Value places, QuantileMethod method) {
  const auto pick = [&](Value whole) {
    return build::gather(sorted, build::astype(whole, DType::i64), {sorted.rank() - 1});
  };
  if (method == QuantileMethod::nearest) return pick(build::round(places));
  if (method == QuantileMethod::higher) return pick(build::ceil(places));
  const Value below = build::floor(places);
  if (method == QuantileMethod::lower) return pick(below);
  const DType dtype = floating(sorted.dtype());
  const auto wide = [&](Value x) { return build::astype(x, is_float(sorted.dtype()) ? widened(dtype) : DType::f64); };
  const Value above = build::minimum(below + 1, build::number(below, sorted.shape().back() - 1));
  const Value share = method == QuantileMethod::linear ? places - below : (build::ceil(places) - below) / 2;
  return build::astype(part_way(wide(pick(below)), wide(pick(above)), wide(share)), dtype);
}

namespace build {

DTENSOR_INLINE Value searchsorted(Value sorted, Value values, SearchSide side) {
  if (sorted.rank() != 1)
    throw Error("the sorted tensor has shape {}, but needs rank 1. Use vmap for several.", sorted.shape());
  require_real(promote(sorted.dtype(), values.dtype()));
  if (is_integer(sorted.dtype()) && is_integer(values.dtype()) && is_float(promote(sorted.dtype(), values.dtype()))) {
    // No dtype holds both u64 and a signed one. A value with its top bit set lies beyond all that is sorted.
    const bool is_below = sorted.dtype() == DType::u64;
    const DType common = is_below ? DType::u64 : DType::i64;
    return where(astype(values, DType::i64) < 0, number(values, is_below ? 0 : sorted.shape()[0]),
                 searchsorted(sorted, astype(values, common), side));
  }
  // Integers meet other numbers in a dtype that holds both.
  const bool is_mixed = is_float(sorted.dtype()) != is_float(values.dtype());
  DType dtype = is_mixed ? DType::f64 : promote(sorted.dtype(), values.dtype());
  if (values.type().weak && is_float(sorted.dtype())) dtype = sorted.dtype();
  const auto key = [&](Value x) {
    x = astype(x, dtype);
    return dtype == DType::u64 ? astype(x + (std::uint64_t{1} << 63U), DType::i64) : stop_gradient(x);
  };
  return emit(CountBefore(side == SearchSide::right), {key(sorted), key(values)});
}

DTENSOR_INLINE Value quantile(Value x, Value q, double whole, const Axes& axes, bool keepdims, QuantileMethod method) {
  require_real(promote(x.dtype(), q.dtype()));
  if (q.rank() > 1) throw Error("q has shape {}, but needs rank 0 or 1. Flatten it.", q.shape());
  const Shape reduced = axes.resolve(x.rank());
  Shape order;
  Shape shape = q.shape();
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (!reduced.contains(dim)) order.push_back(dim);
    if (!reduced.contains(dim) || keepdims) shape.push_back(reduced.contains(dim) ? 1 : x.shape()[dim]);
  }
  const int axis = order.rank();
  const std::int64_t size = permuted(x.shape(), reduced).elements();
  if (size == 0) return full(x.graph(), shape, std::numeric_limits<double>::quiet_NaN(), floating(x.dtype()));
  Shape rows = permuted(x.shape(), order);
  rows.push_back(size);
  order.append(reduced);
  const Value sorted = sort(reshape(transpose(x, order), rows), axis, false);

  Value share = astype(q, DType::f64) / whole;
  const std::optional<Scalar> known = constant_value(q);
  if (!known || !(known->as<double>() >= 0 && known->as<double>() <= whole)) {
    share = checked(x.mesh() && !share.mesh() ? x.graph().on_mesh(share, *x.mesh()) : share,
                    logical_not(all(logical_and(share >= 0, share <= 1), all_axes)), ErrorCode::out_of_range,
                    fmt::format("q must lie between 0 and {}.", whole));
  }
  Value result = at_places(sorted, share * (size - 1), method);
  if (is_float(x.dtype())) {
    const Value last = slice_axis(sorted, axis, size - 1, size);
    const Value top = q.rank() == 0 ? squeeze(last, axis) : last;
    result = where(isnan(top), top, result);
  }
  return reshape(q.rank() == 0 ? result : move_axis(result, axis, 0), shape);
}

DTENSOR_INLINE Value median(Value x, const Axes& axes, bool keepdims) {
  return quantile(x, number(x, 0.5), 1, axes, keepdims, QuantileMethod::linear);
}

DTENSOR_INLINE Value interp(Value x, Value xp, Value fp) {
  if (xp.rank() != 1 || fp.shape() != xp.shape() || xp.shape()[0] == 0) {
    throw Error("xp {} and fp {} must be vectors of one length, and not empty.", xp.shape(), fp.shape());
  }
  const DType dtype = promote(floating(common_dtype(std::array{to_float(xp), x})), fp.dtype());
  // f32 does not tell large integers apart, such as times.
  const bool has_integers = !is_float(xp.dtype()) || (!is_float(x.dtype()) && !x.type().weak);
  const DType wide = has_integers ? DType::f64 : widened(real_dtype(dtype));
  const std::int64_t size = xp.shape()[0];
  require_real(x.dtype());
  std::tie(x, xp, fp) = std::tuple(astype(x, wide), astype(xp, wide), astype(fp, promote(wide, dtype)));
  const Value widths = diff(xp, 1, 0);
  // An infinity lasts until the next point.
  const Value rises = where(isfinite(slice_axis(fp, 0, 0, -1)), diff(fp, 1, 0), slice_axis(fp, 0, 1, size));
  const Value slopes = pad_axis(rises / where(widths > 0, widths, number(x, 1)), 0, 0, 1);
  const Value piece = searchsorted(slice_axis(xp, 0, 1, size), x, SearchSide::right);
  const auto point = [&](std::int64_t i) { return squeeze(slice_axis(xp, 0, i, i + 1), 0); };
  const Value offset = clip(x, point(0), point(size - 1)) - gather(xp, piece, {});
  const Value slope = gather(slopes, piece, {});
  const Value rise = where(logical_or(offset > 0, isfinite(slope)), slope, number(x, 0)) * offset;
  return astype(gather(fp, piece, {}) + rise, dtype);
}

}  // namespace build
}  // namespace dtensor::detail
