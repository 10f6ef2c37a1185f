#pragma once
#include <dtensor/core/detail/text.hpp>
#include <dtensor/primitives/shape.hpp>
#include <dtensor/primitives/subscript.hpp>
#include <dtensor/primitives/whole_axis.hpp>

namespace dtensor::detail {

/// A slice, and the shape that it is then given.
struct Subscript {
  Subscript(std::string_view text, const Shape& whole) {
    std::vector<std::string_view> items = split_fields(unwrap(text, '[', ']'), ',');
    if (!items.empty() && items.back().empty()) items.pop_back();
    const auto ellipses = std::ranges::count(items, "...");
    const auto named = std::ssize(items) - ellipses - std::ranges::count_if(items, is_new_axis);
    if (ellipses > 1 || named > whole.rank()) {
      throw Error("\"{}\" does not suit rank {}. Give at most one item for each axis, and one \"...\".", text,
                  whole.rank());
    }
    if (ellipses == 0) items.emplace_back("...");
    for (const std::string_view item : items) {
      if (is_new_axis(item)) {
        shape.push_back(1);
      } else if (item != "...") {
        add(item, whole[starts.rank()]);
      }
      for (auto left = whole.rank() - named; item == "..." && left > 0; --left) add(":", whole[starts.rank()]);
    }
  }

  Shape starts;
  Shape stops;
  Shape steps;
  Shape shape;

 private:
  static bool is_new_axis(std::string_view item) { return item == "None" || item == "newaxis"; }

  void add(std::string_view item, std::int64_t size) {
    const std::vector<std::string_view> parts = split_fields(item, ':');
    const auto part = [&](std::size_t i, std::int64_t usual) {
      if (parts.size() > 1 && parts.size() <= 3 && (i >= parts.size() || parts[i].empty())) return usual;
      const auto number = parts.empty() || parts.size() > 3 ? std::nullopt : parse_integer(parts[i]);
      if (!number) throw Error("\"{}\" is not an index, start:stop:step, \"...\" or None. Mend it.", item);
      return *number;
    };
    if (parts.size() <= 1) {
      const std::int64_t index = part(0, 0);
      if (index < -size || index >= size)
        throw Error(ErrorCode::out_of_range, "the index {} is outside axis {}, of size {}.", index, starts.rank(),
                    size);
      return append(index, index == -1 ? size : index + 1, 1);
    }
    const std::int64_t step = part(2, 1);
    if (step == 0) throw Error("\"{}\" has step 0. Use a positive step, or a negative one to go backwards.", item);
    append(part(0, step > 0 ? 0 : -1), part(1, step > 0 ? size : -size - 1), step);
    shape.push_back(Progression::of(starts.back(), stops.back(), step, size).count);
  }

  void append(std::int64_t start, std::int64_t stop, std::int64_t step) {
    starts.push_back(start);
    stops.push_back(stop);
    steps.push_back(step);
  }
};

DTENSOR_INLINE Shape subscript_shape(std::string_view text, const Shape& whole) { return Subscript(text, whole).shape; }

namespace build {

DTENSOR_INLINE Value subscript(Value x, std::string_view text) {
  const Subscript parsed(text, x.shape());
  return slice(x, parsed.starts, parsed.stops, parsed.steps);
}

DTENSOR_INLINE Value with_subscript(Value x, std::string_view text, Value update) {
  const Subscript parsed(text, x.shape());
  if (kind_of(update.dtype()) > kind_of(x.dtype()))
    throw Error("x is {} and cannot hold {} updates. Convert one of them with astype.", x.dtype(), update.dtype());
  update = astype(promote_to(update, x.dtype()), x.dtype());
  const Value spread = broadcast_to(update, parsed.shape);
  if (parsed.shape.elements() == 0) return x;
  SlicedGradient placed;
  Shape counts;
  Shape falling;
  Value is_taken = number(x, true);
  for (int dim = 0; dim < x.rank(); ++dim) {
    const Progression taken = Progression::of(parsed.starts[dim], parsed.stops[dim], parsed.steps[dim], x.shape()[dim]);
    placed.starts.push_back(taken.lowest);
    placed.steps.push_back(taken.spacing);
    counts.push_back(taken.count);
    if (taken.falls) falling.push_back(dim);
    if (taken.count == x.shape()[dim]) continue;
    const Value offset = positions_along(x, dim) - taken.lowest;
    is_taken = logical_and(is_taken, logical_and(offset >= 0, offset < taken.count * taken.spacing));
    if (taken.spacing > 1) is_taken = logical_and(is_taken, logical_not(remainder(offset, number(x, taken.spacing))));
  }
  if (update.rank() == 0) return where(is_taken, update, x);
  placed.gradient = flip(reshape(spread, counts), falling);
  return where(is_taken, sum_of_slices({placed}, x.shape()), x);
}

}  // namespace build
}  // namespace dtensor::detail
