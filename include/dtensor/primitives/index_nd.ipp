#pragma once
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/index.hpp>
#include <dtensor/primitives/index_nd.hpp>
#include <dtensor/primitives/shape.hpp>
#include <dtensor/primitives/sort.hpp>

namespace dtensor::detail {

/// A tensor as a table, and tuples of indices as its row numbers.
struct TupleRows {
  /// The first `batch_dims` dimensions of both go together, and the tuples index those of `x` that follow.
  TupleRows(Value x, Value indices, int batch_dims) {
    build::require_integers(indices, "indices");
    if (batch_dims < 0 || batch_dims >= indices.rank() || indices.shape().back() > x.rank() - batch_dims) {
      throw Error("indices {} must end in a tuple's length, which with {} batch dimensions fits the rank of x {}.",
                  indices.shape(), batch_dims, x.shape());
    }
    const int indexed = batch_dims + static_cast<int>(indices.shape().back());
    picks = std::span(indices.shape()).first(indices.rank() - 1);
    rows = build::full(x.graph(), picks, 0, DType::i64);
    for (int dim = 0; dim < indexed; ++dim) {
      const std::int64_t size = x.shape()[dim];
      if (dim < batch_dims && picks[dim] != size) {
        throw Error("indices {} and x {} must agree in their {} batch dimensions.", indices.shape(), x.shape(),
                    batch_dims);
      }
      const auto entry = [&](int i) { return build::squeeze(build::slice_axis(indices, -1, i, i + 1), -1); };
      rows = rows * size + (dim < batch_dims ? build::iota(x.graph(), picks, dim)
                                             : build::checked_indices(entry(dim - batch_dims), size));
    }
    const Shape row = std::span(x.shape()).subspan(indexed);
    table = build::reshape(x, prefixed(Shape(std::span(x.shape()).first(indexed)).elements(), row));
    picks.append(row);
  }

  Value table;
  Value rows;
  /// The shape of the rows that are picked.
  Shape picks;
};

inline Value combine_update(ScatterReduction reduction, Value a, Value b) {
  if (reduction == ScatterReduction::multiply) return a * b;
  return reduction == ScatterReduction::max ? build::maximum(a, b) : build::minimum(a, b);
}

/// Each of `values` combined with the earlier ones along `axis` that have its key. Equal keys are neighbours.
inline Value running_by_key(Value keys, Value values, int axis, ScatterReduction reduction) {
  const std::int64_t count = keys.shape()[axis];
  for (std::int64_t step = 1; step < count; step *= 2) {
    const auto earlier = [&](Value x) { return build::slice_axis(x, axis, 0, count - step); };
    const auto later = [&](Value x) { return build::slice_axis(x, axis, step, count); };
    const Value joined = build::where(build::equal(earlier(keys), later(keys)),
                                      combine_update(reduction, earlier(values), later(values)), later(values));
    values = build::concat(Values{build::slice_axis(values, axis, 0, step), joined}, axis);
  }
  return values;
}

namespace build {

DTENSOR_INLINE Value gather_nd(Value x, Value indices, int batch_dims) {
  const TupleRows tuples(x, indices, batch_dims);
  return gather(tuples.table, tuples.rows, {0});
}

DTENSOR_INLINE Value scatter_nd(Value x, Value indices, Value updates, ScatterReduction reduction) {
  const TupleRows tuples(x, indices, 0);
  if (updates.shape() != tuples.picks) {
    throw Error("updates has shape {}, but needs {}: a slice of x for each tuple.", updates.shape(), tuples.picks);
  }
  Shape slices = tuples.table.shape();
  slices[0] = tuples.rows.shape().elements();
  const Value rows = reshape(tuples.rows, {slices[0]});
  updates = reshape(updates, slices);
  if (reduction == ScatterReduction::replace) return reshape(scatter(tuples.table, rows, updates, 0), x.shape());
  Shape sources = Shape::filled(slices.rank(), -1);
  sources[0] = 0;
  return reshape(scatter_reduce(tuples.table, map_dims(rows, slices, sources), updates, 0, reduction), x.shape());
}

DTENSOR_INLINE Value scatter_reduce(Value x, Value indices, Value updates, int axis, ScatterReduction reduction) {
  axis = resolve_axis(axis, x.rank());
  // This also checks the operands of the other reductions.
  const Value replaced = put_along_axis(x, indices, updates, axis);
  if (reduction == ScatterReduction::replace) return replaced;
  updates = astype(updates, x.dtype());
  indices = checked_indices(indices, x.shape()[axis]);
  if (reduction == ScatterReduction::add) return x + scatter_sum(indices, updates, {axis, true}, x.shape());
  // Once the updates are sorted by index, the last of each run holds all of them, and it is the one that is kept.
  const Value order = argsort(indices, axis, false);
  const Value keys = gather(indices, order, {axis, true});
  const Value totals = running_by_key(keys, gather(updates, order, {axis, true}), axis, reduction);
  return put_along_axis(x, keys, combine_update(reduction, gather(x, keys, {axis, true}), totals), axis);
}

}  // namespace build
}  // namespace dtensor::detail
