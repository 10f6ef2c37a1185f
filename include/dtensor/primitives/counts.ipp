// What is found is brought to the front by sorting, which keeps a split tensor split.
#pragma once
#include <cmath>
#include <dtensor/primitives/control.hpp>
#include <dtensor/primitives/counts.hpp>
#include <dtensor/primitives/index.hpp>
#include <dtensor/primitives/ranks.hpp>
#include <dtensor/primitives/reduce.hpp>
#include <dtensor/primitives/split_sort.hpp>

namespace dtensor::detail {

/// Keys that put the elements that are `kept` first, in their order, and tell all apart.
inline Value kept_first(Value kept) {
  const std::int64_t size = kept.shape()[0];
  const Value numbers = build::record_numbers(kept, 0);
  return build::where(kept, numbers - size, numbers);
}

/// The i64 positions of what is `kept`, and then its length for each of the others.
inline Value kept_positions(Value kept) {
  const std::int64_t size = kept.shape()[0];
  const Value numbers = build::record_numbers(kept, 0);
  return build::astype(build::sort(build::where(kept, numbers, build::number(kept, size)), 0, false), DType::i64);
}

inline Value kept_slices(Value kept, Value x) {
  const Value keys = build::map_dims(kept_first(kept), x.shape(), prefixed(0, Shape::filled(x.rank() - 1, -1)));
  return build::sort_records(std::array{keys, x}, 0, {})[1];
}

/// `vectors` fitted to `room`, and then the count of `kept`. Only the first `filled` take its fill value, and others 0.
inline Values fitted(Values vectors, Value kept, const Room& room, std::size_t filled = 1) {
  Value found = build::sum(kept, 0);
  if (room.size) {
    const std::int64_t size = *room.size;
    if (size < 0) throw Error("size is {}. Use 0 or more.", size);
    if (size < kept.shape()[0]) {
      found =
          build::checked(found, found > size, ErrorCode::out_of_range,
                         fmt::format("there are {{}} results, but size is {}. Give a larger one.", size), {&found, 1});
    }
    for (std::size_t i = 0; i < vectors.size(); ++i) {
      const Value cut = build::slice_axis(vectors[i], 0, 0, size);
      const Value x = build::pad_axis(cut, 0, 0, size - cut.shape()[0]);
      const Value filler = build::checked_cast(build::number(x, i < filled ? room.fill_value : 0), x.dtype());
      vectors[i] = build::where(positions_along(x, 0) < found, x, filler);
    }
  }
  vectors.push_back(found);
  return vectors;
}

/// Whether each element of a sorted vector differs from the one before. All NaNs count as one value.
inline Value starts_a_run(Value sorted) {
  const Value before = build::slice_axis(build::pad_axis(sorted, 0, 1, 0), 0, 0, -1);
  const Value differs = build::logical_and(build::not_equal(sorted, before), build::equal(before, before));
  return build::logical_or(differs, positions_along(sorted, 0) < 1);
}

inline Value run_lengths(Value starts) {
  const Value first = kept_positions(starts);
  const std::int64_t size = first.shape()[0];
  return build::slice_axis(build::pad_axis(first, 0, 0, 1, build::number(first, size)), 0, 1, size + 1) - first;
}

/// The totals of `weights`, or of ones, by the i64 `bins`. What has no bin is left out.
inline Value totals_by_bin(Value bins, Value weights, std::int64_t length) {
  if (weights && weights.shape() != bins.shape())
    throw Error("the weights have shape {}, but need that of x, {}.", weights.shape(), bins.shape());
  const Value terms = weights ? build::astype(weights, total_dtype(weights.dtype()))
                              : build::full(bins.graph(), bins.shape(), 1, DType::i64);
  return build::scatter_sum(bins, terms, {}, {length});
}

/// The f64 ends of the range. By default they are those of the finite elements. A range of no width is widened.
inline std::pair<Value, Value> histogram_range(Value x, const EqualBins& bins) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const auto [first, last] = bins.range.value_or(std::array{0.0, 1.0});
  if (!(first <= last) || !std::isfinite(last - first))
    throw Error("the range [{}, {}] must be finite, and must not fall.", first, last);
  Value low = build::constant(x.graph(), first, DType::f64);
  Value high = build::constant(x.graph(), last, DType::f64);
  if (!bins.range && x.shape().elements() > 0) {
    const auto finite_or = [&](double other) { return build::where(build::isfinite(x), x, build::number(x, other)); };
    const Value least = build::astype(build::min(finite_or(infinity), all_axes), DType::f64);
    const Value most = build::astype(build::max(finite_or(-infinity), all_axes), DType::f64);
    std::tie(low, high) = std::pair(build::where(least <= most, least, low), build::where(least <= most, most, high));
  }
  return {build::where(low < high, low, low - 0.5), build::where(low < high, high, high + 0.5)};
}

/// The bin of each element, or -1, and the edges. Rounding may put an element one bin off, which its edges then show.
inline std::pair<Value, Value> equal_bins(Value x, const EqualBins& bins) {
  if (bins.count < 1) throw Error("there are {} bins. Use 1 or more.", bins.count);
  const auto [low, high] = histogram_range(x, bins);
  const Value width = (high - low) / bins.count;
  const auto edge = [&, first = low, last = high](Value i) {
    return build::astype(build::where(i < bins.count, build::astype(i, DType::f64) * width + first, last), x.dtype());
  };
  const Value top = build::number(x, bins.count - 1);
  const Value guess =
      build::clip(build::astype((build::astype(x, DType::f64) - low) / width, DType::i64), build::number(x, 0), top);
  const Value bin = build::minimum(guess - (x < edge(guess)) + (x >= edge(guess + 1)), top);
  const Value is_inside = build::logical_and(x >= build::astype(low, x.dtype()), x <= build::astype(high, x.dtype()));
  const Value numbers = build::iota(x.graph(), {bins.count}, 0);
  const Value rises = build::all(edge(numbers) < edge(numbers + 1), 0);
  return {build::checked(build::where(is_inside, bin, build::number(x, -1)), build::logical_not(rises),
                         ErrorCode::invalid_argument,
                         "the range cannot be cut into so many bins in this dtype. Use fewer bins or another range."),
          edge(build::iota(x.graph(), {bins.count + 1}, 0))};
}

inline Value bins_between(Value x, Value edges) {
  if (edges.rank() != 1 || edges.shape()[0] < 2)
    throw Error("the edges have shape {}, but must be a vector of 2 or more.", edges.shape());
  const std::int64_t count = edges.shape()[0] - 1;
  const Value last = build::squeeze(build::slice_axis(edges, 0, count, count + 1), 0);
  const Value rises = build::all(build::slice_axis(edges, 0, 0, count) <= build::slice_axis(edges, 0, 1, count + 1), 0);
  const Value after = build::searchsorted(build::checked(edges, build::logical_not(rises), ErrorCode::invalid_argument,
                                                         "the edges must not fall. Sort them."),
                                          x, SearchSide::right);
  // Comparing in the dtype of the edges would round an integer onto the last one.
  const bool is_mixed = is_float(x.dtype()) != is_float(edges.dtype());
  const Value is_last = build::equal(is_mixed ? build::astype(x, DType::f64) : x, last);
  return build::where(is_last, build::number(x, count - 1), after - 1);
}

namespace build {

DTENSOR_INLINE Values nonzero(Value x, const Room& room) {
  if (x.rank() == 0) throw Error("x has rank 0, and so no indices. Reshape it to {{1}}.");
  const Value kept = flatten(astype(x, DType::boolean));
  const Value flat = kept_positions(kept);
  const Shape strides = row_major_strides(x.shape());
  Values indices;
  for (int dim = 0; dim < x.rank(); ++dim) {
    const Value outer = dim + 1 < x.rank() ? floor_divide(flat, number(x, strides[dim])) : flat;
    indices.push_back(dim > 0 ? remainder(outer, number(x, x.shape()[dim])) : outer);
  }
  return fitted(indices, kept, room, indices.size());
}

DTENSOR_INLINE Values extract(Value mask, Value x, const Room& room) {
  if (mask.rank() == 0 || mask.rank() > x.rank() ||
      !std::equal(mask.shape().begin(), mask.shape().end(), x.shape().begin()))
    throw Error("the mask has shape {}, but needs that of x, {}, or of its first axes.", mask.shape(), x.shape());
  const Value kept = flatten(astype(mask, DType::boolean));
  return fitted({kept_slices(kept, flatten(x, 0, mask.rank() - 1))}, kept, room);
}

DTENSOR_INLINE Values unique(Value x, const Room& room) {
  const Value sorted = sort(flatten(x), 0, false);
  const Value starts = starts_a_run(sorted);
  if (is_complex(x.dtype()) || x.dtype() == DType::u64) return fitted({kept_slices(starts, sorted)}, starts, room);
  return fitted({sort(where(starts, sorted, last_in_order(x, false)), 0, false)}, starts, room);
}

DTENSOR_INLINE Values unique_counts(Value x, const Room& room) {
  const Value starts = starts_a_run(sort(flatten(x), 0, false));
  return fitted({unique(x, {})[0], run_lengths(starts)}, starts, room);
}

DTENSOR_INLINE Values unique_all(Value x, const Room& room) {
  const Values sorted = top_k(flatten(x), x.shape().elements(), 0, false);
  const Value starts = starts_a_run(sorted[0]);
  const Values firsts = sort_records(std::array{kept_first(starts), sorted[0], sorted[1]}, 0, {});
  const Value runs = cumsum(starts, 0) - 1;
  Values results = fitted({firsts[1], firsts[2], run_lengths(starts)}, starts, room);
  results.insert(results.end() - 1, reshape(send_to_places(sorted[1], {&runs, 1}, 0)[0], x.shape()));
  return results;
}

DTENSOR_INLINE Value bins_needed(Value x) {
  if (x.dtype() != DType::boolean) require_integers(x, "x");
  return x.shape().elements() == 0 ? sum(astype(x, DType::i64), all_axes) : astype(max(x, all_axes), DType::i64) + 1;
}

DTENSOR_INLINE Value bincount(Value x, Value weights, std::int64_t length) {
  if (x.dtype() == DType::boolean) x = astype(x, DType::u8);
  require_integers(x, "x");
  if (length < 0) throw Error("the length is {}. Use 0 or more.", length);
  return totals_by_bin(check_range(x, 0, length), weights, length);
}

DTENSOR_INLINE Values histogram(Value x, Value edges, const EqualBins& bins, Value weights, bool density) {
  require_real(x.dtype());
  x = stop_gradient(x);
  Value bin;
  if (edges) {
    bin = bins_between(x, edges);
  } else {
    std::tie(bin, edges) = equal_bins(astype(x, is_float(x.dtype()) ? widened(x.dtype()) : DType::f64), bins);
  }
  const std::int64_t count = edges.shape()[0] - 1;
  const Value totals = totals_by_bin(bin, weights, count);
  if (!density) return {totals, edges};
  const Value wide = astype(edges, DType::f64);
  const Value widths = slice_axis(wide, 0, 1, count + 1) - slice_axis(wide, 0, 0, count);
  return {astype(totals / widths / sum(totals, 0), promote(floating(edges.dtype()), totals.dtype())), edges};
}

}  // namespace build
}  // namespace dtensor::detail
