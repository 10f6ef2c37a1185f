#pragma once
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/shape.hpp>
#include <dtensor/sparse/detail/entries.hpp>
#include <dtensor/sparse/detail/primitives.hpp>

namespace dtensor::detail {

/// Relates a sparse value to one with fewer dimensions, or with the same in another order. Sample reads through it and
/// Project sums through it, so each is the other's gradient.
struct ProjectionPrimitive : SparsePrimitive {
  explicit ProjectionPrimitive(Shape sources) : dims(std::move(sources)) {}

  void tie(ShardingRule& rule, ShardingRule::Tensor& full, ShardingRule::Tensor& projected) const {
    for (int dim = 0; dim < full.shape.rank(); ++dim) full[dim].factor = rule.factor(full.shape[dim]);
    for (int dim = 0; dim < dims.rank(); ++dim) {
      if (dims[dim] >= 0) projected[dim].factor = static_cast<int>(dims[dim]);
    }
  }

  /// For each dimension of the full value, the stride of the projected one's that stands for it, or 0.
  [[nodiscard]] Shape spread_strides(const Shape& strides, int full_rank) const {
    Shape spread = Shape::filled(full_rank, 0);
    for (int dim = 0; dim < strides.rank(); ++dim) {
      if (dims[dim] >= 0) spread[dims[dim]] = strides[dim];
    }
    return spread;
  }

  /// The keys of `full` as those of a sparse `projected`.
  [[nodiscard]] Array projected_keys(Workbench& bench, const SparseShard& full, const SparseShard& projected) const {
    const Shape weights = spread_strides(row_major_strides(projected.indexed()), full.sparse_rank);
    return weigh_coordinates(bench, full.keys, full.indexed(), weights, 0);
  }

  /// Where the entries of `full` start in a dense shard with `strides`, spread as above.
  static Array offsets_of(Workbench& bench, const SparseShard& full, const Shape& strides) {
    const Shape weights = std::span(strides.data(), full.sparse_rank);
    std::int64_t start = 0;
    for (int dim = 0; dim < full.sparse_rank; ++dim) start -= full.box[dim].start * weights[dim];
    return weigh_coordinates(bench, full.keys, full.indexed(), weights, start);
  }

  /// For each dimension of the projected value, the full one's that it is, or -1 for one of size 1. Those that come
  /// from indexed dimensions come first.
  Shape dims;
};

/// (pattern, x) to x at the entries of the pattern.
struct Sample final : ProjectionPrimitive {
  using ProjectionPrimitive::ProjectionPrimitive;
  [[nodiscard]] std::string_view name() const override { return "sample"; }
  void hash(Hasher& hasher) const override { hasher.add(dims); }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override {
    return {{operands[1].dtype(), operands[0].shape(), false, operands[0].type().sparse_rank}};
  }
  void shard(ShardingRule& rule) const override {
    tie(rule, rule.operands[0], rule.operands[1]);
    rule.results[0].dims = rule.operands[0].dims;
  }
  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override;
  [[nodiscard]] bool keeps_pattern() const override { return true; }
  [[nodiscard]] Pending run(Workbench& bench, Shards operands, const SparseShard& result) const override {
    const SparseShard& pattern = operands[0];
    const SparseShard& x = operands[1];
    if (x.sparse_rank > 0 && dims == iota_shape(result.shape.rank()) && pattern.shares_keys_with(x)) return Entries(x);
    Shape strides = x.values.view.strides;
    for (int dim = 1; dim < x.sparse_rank; ++dim) strides.insert_at(0, 0);
    strides = spread_strides(strides, result.shape.rank());
    Shape row_strides{x.sparse_rank > 0 ? x.values.view.strides[0] : 1};
    row_strides.append(std::span(strides).subspan(result.sparse_rank));
    if (x.sparse_rank > 0) {
      const Array rows = x.values.strided(result.values_shape(x.keys.length()), row_strides);
      return Entries{pattern.keys, bench.gather(rows, locate(bench, projected_keys(bench, pattern, x), x.keys))};
    }
    // Every offset in the dense shard starts a row. They overlap, which an input may.
    Interval reach{0, 1};
    for (int dim = 0; dim < result.sparse_rank; ++dim)
      (strides[dim] < 0 ? reach.start : reach.stop) += (result.box[dim].size() - 1) * strides[dim];
    const Array rows = x.values.strided(result.values_shape(0), row_strides).part(reach.start, reach.stop);
    return Entries{pattern.keys, bench.gather(rows.numbered_from(reach.start), offsets_of(bench, pattern, strides))};
  }
};

/// A sparse value summed over the dimensions that `dims` lacks.
struct Project final : ProjectionPrimitive {
  Project(Shape sources, bool is_sparse) : ProjectionPrimitive(std::move(sources)), sparse(is_sparse) {}
  [[nodiscard]] std::string_view name() const override { return sparse ? "sparse_project" : "to_dense"; }
  void hash(Hasher& hasher) const override { hasher.add(dims); }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override {
    ValueType type{operands[0].dtype()};
    for (const std::int64_t dim : dims) {
      type.shape.push_back(dim < 0 ? 1 : operands[0].shape()[dim]);
      if (sparse && dim < operands[0].type().sparse_rank) ++type.sparse_rank;
    }
    return {type};
  }
  void shard(ShardingRule& rule) const override { tie(rule, rule.operands[0], rule.results[0]); }
  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    return {emit(Sample(dims), {call.operands[0], backward.gradients[0]})};
  }
  [[nodiscard]] Pending run(Workbench& bench, Shards operands, const SparseShard& result) const override {
    const SparseShard& x = operands[0];
    Shape kept{0};
    for (const std::int64_t dim : dims) {
      if (dim >= x.sparse_rank) kept.push_back(dim - x.sparse_rank + 1);
    }
    const Array values = bench.sum_to(x.values, kept);
    if (sparse) return coalesce(bench, {projected_keys(bench, x, result), values});

    Shape indexed_sizes = result.values.shape();
    bool is_one_row = true;  // On all devices together, so that the order of the sum does not depend on the layout.
    for (int dim = 0; dim < dims.rank(); ++dim) {
      if (dims[dim] >= x.sparse_rank) indexed_sizes[dim] = 1;
      is_one_row = is_one_row && (dims[dim] >= x.sparse_rank || result.shape[dim] == 1);
    }
    const Array rows = result.values.reshaped(with_length(values.shape(), indexed_sizes.elements()));
    if (!is_one_row) {
      const Array positions = offsets_of(bench, x, spread_strides(row_major_strides(indexed_sizes), x.shape.rank()));
      bench.scatter(values, positions, rows, true);
      return {};
    }
    const Shape within = iota_shape(values.shape().rank());
    bench.copy(bench.sum_to(values, std::span(within).subspan(1)).reshaped(rows.shape()), rows);
    return {};
  }

  bool sparse;
};

DTENSOR_INLINE Values Sample::vjp(const Call& call, const Backward& backward) const {
  const Value x = call.operands[1];
  const Value gradient = backward.gradients[0];
  if (!backward.wanted[1]) return {};
  if (!is_sparse(x)) return {Value(), emit(Project(dims, false), {gradient})};
  const bool is_whole = dims == iota_shape(gradient.rank());
  return {Value(), build::sample(x, is_whole ? gradient : emit(Project(dims, true), {gradient}))};
}

/// Two sparse values of one type to a third.
struct PatternPrimitive : SparsePrimitive {
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override { return {operands[0].type()}; }
  void shard(ShardingRule& rule) const override { rule.pass_all(); }
};

struct SparseAdd final : PatternPrimitive {
  [[nodiscard]] std::string_view name() const override { return "sparse_add"; }
  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    const Value gradient = backward.gradients[0];
    return {build::sample(call.operands[0], gradient), build::sample(call.operands[1], gradient)};
  }
  [[nodiscard]] Count most_entries(Count x, Count y) const override { return saturating_add(x, y); }
  [[nodiscard]] double work(double x, double y, const Shape& /*box*/) const override { return x + y; }
  [[nodiscard]] Pending run(Workbench& bench, Shards operands, const SparseShard& /*result*/) const override {
    const SparseShard& x = operands[0];
    const SparseShard& y = operands[1];
    if (!x.shares_keys_with(y) || bench.is_reproducible())
      return coalesce(bench, {bench.join(x.keys, y.keys), bench.join(x.values, y.values)});
    const Array sums = bench.allocate(x.values.dtype(), x.values.shape());
    return Entries{x.keys, bench.store(Formula(x.values) + y.values, sums)};
  }
};

/// The entries of the first operand that the second has too.
struct Intersect final : PatternPrimitive {
  [[nodiscard]] std::string_view name() const override { return "intersect"; }
  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    return {build::sample(call.operands[0], backward.gradients[0]), Value()};
  }
  [[nodiscard]] Pending run(Workbench& bench, Shards operands, const SparseShard& /*result*/) const override {
    const Entries& x = operands[0];
    if (x.shares_keys_with(operands[1])) return x;
    const auto pick = [&bench, x](auto& at) { return Entries{bench.gather(x.keys, at), bench.gather(x.values, at)}; };
    return positions_where(bench, Formula(-1) < locate(bench, x.keys, operands[1].keys), x.keys.length(), pick);
  }
};

struct NonZeros final : SparsePrimitive {
  [[nodiscard]] std::string_view name() const override { return "to_sparse"; }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override {
    if (operands[0].rank() == 0) throw Error("a sparse tensor needs rank 1 or more. Reshape it first.");
    return {{operands[0].dtype(), operands[0].shape(), false, operands[0].rank()}};
  }
  void shard(ShardingRule& rule) const override { rule.pass_all(); }
  [[nodiscard]] Values vjp(const Call& /*call*/, const Backward& backward) const override {
    return {build::to_dense(backward.gradients[0])};
  }
  [[nodiscard]] Pending run(Workbench& bench, Shards operands, const SparseShard& result) const override {
    const Array& dense = operands[0].values;
    const Array flat = bench.packed(dense, dense.dtype()).reshaped({dense.shape().elements()});
    const Shape strides = row_major_strides(result.shape);
    const std::int64_t first = offset_in(Box::whole(result.shape), strides, result.box);
    const auto finish = [&bench, flat, strides, first, sizes = dense.shape()](const Array& positions) {
      return Entries{weigh_coordinates(bench, positions, sizes, strides, first), bench.gather(flat, positions)};
    };
    return positions_where(bench, Formula(flat).differs_from({0, flat.dtype()}), flat.length(), finish);
  }
};

/// The earliest value that is known to have the pattern of `x`.
inline ValueId pattern_source(Value x) {
  const Graph& graph = x.graph();
  for (ValueId value = graph.source_of(x.id());; value = graph.source_of(value)) {
    const Node& node = graph.node(graph.producer(value));
    const auto* sparse = node.as<SparsePrimitive>();
    if (sparse != nullptr ? !sparse->keeps_pattern() : !node.primitive->is_elementwise()) return value;
    value = *std::ranges::find_if(node.operands, [&](ValueId operand) { return graph.type(operand).sparse_rank > 0; });
  }
}

inline void require_same_form(Value x, Value y) {
  if (x.shape() != y.shape())
    throw Error("sparse tensors do not broadcast, and these are {} and {}. Make them equal.", x.shape(), y.shape());
  if (x.type().sparse_rank != y.type().sparse_rank)
    throw Error("one sparse tensor indexes {} of its dimensions, and the other {}. Build both in one way.",
                x.type().sparse_rank, y.type().sparse_rank);
}

inline Value sparse_union(Value x, Value y) {
  require_same_form(x, y);
  const DType dtype = promote(x.dtype(), y.dtype());
  return emit(SparseAdd(), {build::astype(x, dtype), build::astype(y, dtype)});
}

inline Value as_dense(Value x) { return is_sparse(x) ? build::to_dense(x) : x; }

/// `op` wherever either operand has a value.
inline Value over_either(Value (*op)(Value, Value), Value x, Value y) {
  if (!is_sparse(x) || !is_sparse(y)) return op(as_dense(x), as_dense(y));
  return op(build::sample(build::stop_gradient(sparse_union(x, y)), x), y);
}

namespace build {
DTENSOR_INLINE Value sample(Value pattern, Value x) {
  if (is_sparse(x)) {
    require_same_form(pattern, x);
    const bool one_mesh = x.graph().mesh(x.id()) == x.graph().mesh(pattern.id());
    if (one_mesh && pattern_source(pattern) == pattern_source(x)) return x;
  } else if (broadcast_shapes(pattern.shape(), x.shape()) != pattern.shape()) {
    throw Error("shape {} does not broadcast to the sparse tensor's {}, and that one cannot grow.", x.shape(),
                pattern.shape());
  }
  const int lead = pattern.rank() - x.rank();
  Shape dims;
  for (int dim = 0; dim < x.rank(); ++dim)
    dims.push_back(x.shape()[dim] == pattern.shape()[dim + lead] ? dim + lead : -1);
  return emit(Sample(dims), {pattern, x});
}

DTENSOR_INLINE Values on_one_pattern(ValueSpan operands) {
  Values aligned(operands.begin(), operands.end());
  const auto pattern = std::ranges::find_if(operands, is_sparse);
  for (Value& operand : aligned) {
    if (pattern != operands.end() && operand.rank() > 0) operand = sample(*pattern, operand);
  }
  return aligned;
}

DTENSOR_INLINE Value zeros_like(Value x) {
  return is_sparse(x) ? sample(x, constant(x.graph(), 0, x.dtype())) : full(x.graph(), x.shape(), 0, x.dtype());
}
DTENSOR_INLINE Value to_dense(Value x) { return emit(Project(iota_shape(x.rank()), false), {x}); }
DTENSOR_INLINE Value to_sparse(Value x) { return emit(NonZeros(), {x}); }

DTENSOR_INLINE Value sparse_transpose(Value x, const Axes& axes) {
  Shape perm = axes.is_all() ? iota_shape(x.rank()) : axes.listed();
  if (axes.is_all()) std::reverse(perm.begin(), perm.end());
  if (axes.resolve(x.rank()).rank() != x.rank())
    throw Error("perm {} must name each of the {} dimensions once.", perm, x.rank());
  const int indexed = x.type().sparse_rank;
  for (std::int64_t& axis : perm) axis = resolve_axis(axis, x.rank());
  if (std::ranges::max(std::span(perm).first(indexed)) >= indexed)
    throw Error("perm {} puts a dense dimension among the {} indexed ones. Keep those in front.", perm, indexed);
  return perm == iota_shape(x.rank()) ? x : emit(Project(perm, true), {x});
}

DTENSOR_INLINE Value sum_entries(Value x, const Axes& axes, bool keepdims, bool sparse) {
  const Shape summed = axes.resolve(x.rank());
  Shape dims;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (keepdims || !summed.contains(dim)) dims.push_back(summed.contains(dim) ? -1 : dim);
  }
  if (sparse && (dims.empty() || dims[0] >= x.type().sparse_rank))
    throw Error("axes {} leave no indexed dimension, so the result cannot be sparse. Use sum.", axes);
  x = astype(x, total_dtype(x.dtype()));
  return sparse && summed.empty() ? x : emit(Project(dims, sparse), {x});
}

DTENSOR_INLINE Value entry_count(Value x) {
  const Shape block = std::span(x.shape()).subspan(x.type().sparse_rank);
  const Value elements = sum_entries(sample(x, constant(x.graph(), 1, DType::i64)), all_axes, false, false);
  return floor_divide(elements, number(x, block.elements()));
}
DTENSOR_INLINE Value sparse_add(Value x, Value y) {
  return is_sparse(x) && is_sparse(y) ? sparse_union(x, y) : as_dense(x) + as_dense(y);
}
DTENSOR_INLINE Value sparse_subtract(Value x, Value y) {
  if (!is_sparse(x) || !is_sparse(y)) return as_dense(x) - as_dense(y);
  return sparse_union(x, -astype(y, promote(x.dtype(), y.dtype())));
}
DTENSOR_INLINE Value sparse_maximum(Value x, Value y) { return over_either(maximum, x, y); }
DTENSOR_INLINE Value sparse_minimum(Value x, Value y) { return over_either(minimum, x, y); }

DTENSOR_INLINE Value sparse_multiply(Value x, Value y) {
  if (!is_sparse(x) || !is_sparse(y) || pattern_source(x) == pattern_source(y)) return x * y;
  require_same_form(x, y);
  return emit(Intersect(), {x, y}) * y;
}
}  // namespace build
}  // namespace dtensor::detail
