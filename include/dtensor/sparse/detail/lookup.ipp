// Reading and adding to a split table at indices that are data. The table stays where it is. A lookup is the product of
// a sparse matrix of ids with it, and `take` and `scatter_add` on a vector follow a route.
#pragma once
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/picking.hpp>
#include <dtensor/primitives/reduce.hpp>
#include <dtensor/primitives/shape.hpp>
#include <dtensor/sparse/detail/route.hpp>
#include <dtensor/sparse/embedding.hpp>

namespace dtensor::detail {

/// Ids [bags, length], of which negative ones are left out, to the sparse matrix of how often each bag has each id:
/// [bags, rows], or if `by_id`, [rows, bags].
struct CountIds final : SparsePrimitive {
  CountIds(std::int64_t limit, DType counts, bool transposed) : rows(limit), dtype(counts), by_id(transposed) {}
  [[nodiscard]] std::string_view name() const override { return "count_ids"; }
  void hash(Hasher& hasher) const override { hasher.add(rows, dtype, by_id); }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override {
    const std::int64_t bags = operands[0].shape()[0];
    return {{dtype, by_id ? Shape{rows, bags} : Shape{bags, rows}, false, 2}};
  }
  void shard(ShardingRule& rule) const override {
    rule.results[0][by_id ? 1 : 0].factor = rule.operands[0][0].factor = rule.factor(rule.operands[0].shape[0]);
    rule.follows_operands = true;
  }
  [[nodiscard]] Pending run(Workbench& bench, Shards operands, const SparseShard& result) const override {
    const Shape& shape = operands[0].values.shape();
    const std::int64_t count = shape.elements();
    const Formula id = bench.packed(operands[0].values, DType::i64).reshaped({count});
    const Formula bag = Formula::position() / shape[1] + operands[0].box[0].start;
    const Formula key = by_id ? id * result.shape[1] + bag : bag * rows + id;
    const Array keys = bench.indices((id < 0).choose(-1, key), count);
    return coalesce(bench, {keys, bench.store(1, bench.allocate(dtype, {count}))});
  }

  std::int64_t rows;
  DType dtype;
  bool by_id;
};

/// For bags of ids and the gradient of their sums, the gradient of the rows of `table` that they name.
inline Value gradient_of_rows(Value table, Value ids, Value gradient) {
  const Value counts = emit(CountIds(table.shape()[0], widened(gradient.dtype()), true), {ids});
  return build::relayout_like(build::product_by_rows(counts, gradient), table);
}

/// Whether each bag has one id, and sorting the ids by their holders would take longer than having all of those answer.
inline bool is_plain_lookup(ValueSpan operands, const Tiling& table) {
  constexpr std::int64_t most_bytes_for_an_id = 32;
  const int holders = table.cuts[0].axes.count(table.mesh);
  return operands[1].shape()[1] == 1 &&
         (holders - 1) * (8 + table.shape[1] * size_of(operands[0].dtype())) <= most_bytes_for_an_id;
}

/// SumBags for such bags, which are split along `bags`.
inline Value look_up(ValueSpan operands, const Tiling& table, const AxisList& bags) {
  const Value ids = build::flatten(split_matrix(operands[1], bags.within(~table.split_axes()), {}));
  return split_matrix(build::gather(operands[0], ids, {0}), bags, table.cuts[1].axes.within(~bags.mask()));
}

/// (table [rows, width], ids [bags, length]) to the sum of each bag's rows. The table stays where it is. The result is
/// split as the bags are, and as the table's columns along any other axes.
struct SumBags final : Composite {
  [[nodiscard]] std::string_view name() const override { return "sum_bags"; }
  [[nodiscard]] Values batch(const Batching& call) const override {
    if (call.is_batched[0])
      return batch_function(call, [](ValueSpan in) { return Values{build::sum(build::gather(in[0], in[1], {0}), 1)}; });
    const Value ids = call.operands[1];
    const Value sums = emit(*this, {call.operands[0], build::flatten(ids, 0, 1)});
    return {build::reshape(sums, {call.size, ids.shape()[1], sums.shape()[1]})};
  }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override {
    return {{operands[0].dtype(), {operands[1].shape()[0], operands[0].shape()[1]}}};
  }
  void shard(ShardingRule& rule) const override {
    rule.results[0].dims = {{rule.factor(rule.results[0].shape[0])}, {rule.factor(rule.results[0].shape[1])}};
    rule.operands[0].dims = {{rule.factor(rule.operands[0].shape[0])}, {1}};
    rule.operands[1].dims = {{0}, {}};
    rule.follows_operands = true;
  }
  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    return {build::to_dense(gradient_of_rows(call.operands[0], call.operands[1], backward.gradients[0])), Value()};
  }
  [[nodiscard]] Values decompose(ValueSpan operands, std::span<const Tiling> tilings) const override {
    const AxisList& rows = tilings[0].cuts[0].axes;
    const AxisList& columns = tilings[0].cuts[1].axes;
    const AxisList& bags = tilings[1].cuts[0].axes;
    const AxisList kept = columns.within(~bags.mask());
    const Shape asked = tilings[1].largest_shape();
    if (asked[1] == 1 && asked[0] >= 2 * tilings[0].shape[0])  // All the rows are less to move than the answers.
      return {build::gather(split_matrix(operands[0], {}, kept), build::flatten(operands[1]), {0})};
    if (is_plain_lookup(operands, tilings[0])) return {look_up(operands, tilings[0], bags)};
    const Value counts = emit(CountIds(tilings[0].shape[0], widened(operands[0].dtype()), false), {operands[1]});
    const Value requests = split_matrix(counts, bags.within(~(rows.mask() | columns.mask())), rows);
    const Value sums = build::product_by_rows(requests, operands[0]);
    return {split_matrix(build::to_dense(split_matrix(sums, bags, kept)), bags, kept)};
  }
};

struct ReplaceRows final : SparsePrimitive {
  [[nodiscard]] std::string_view name() const override { return "replace_rows"; }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override { return {operands[0].type()}; }
  void shard(ShardingRule& rule) const override {
    rule.pass_all();
    rule.follows_operands = true;
  }
  [[nodiscard]] bool updates_operand() const override { return true; }
  [[nodiscard]] Pending run(Workbench& bench, Shards operands, const SparseShard& result) const override {
    bench.scatter(operands[1].values, operands[1].keys, result.values, false);
    return {};
  }
};

/// A lookup's ids, checked, as the bags that SumBags takes.
struct Bags {
  Bags(Value table, Value given, const LookupOptions& options) : result_shape(given.shape()) {
    if (table.rank() != 2 || !is_float(table.dtype()))
      throw Error("the table is {}{}, but must be floats of shape [rows, width].", table.dtype(), table.shape());
    build::require_integers(given, "ids");
    const bool pools = options.pooling != Pooling::none;
    if (pools && given.rank() == 0) throw Error("ids of rank 0 hold no bag. Give them a dimension, or do not pool.");
    const std::int64_t length = pools ? result_shape.back() : 1;
    if (pools) result_shape.pop_back();
    ids = build::reshape(build::astype(given, DType::i64), {result_shape.elements(), length});
    result_shape.push_back(table.shape()[1]);

    const Value padded = options.padding_id ? build::equal(ids, build::number(ids, *options.padding_id)) : Value();
    if (padded) ids = build::where(padded, build::number(ids, 0), ids);
    ids = build::check_range(ids, 0, table.shape()[0]);
    if (padded) ids = build::where(padded, build::number(ids, -1), ids);
    if (options.pooling == Pooling::mean) sizes = build::maximum(build::sum(ids >= 0, 1, true), build::number(ids, 1));
  }

  /// Takes sums to means, and the gradient of means to that of sums.
  [[nodiscard]] Value scaled(Value x) const { return sizes ? build::astype(build::widen(x) / sizes, x.dtype()) : x; }

  Value ids;
  /// Null unless bags are averaged.
  Value sizes;
  Shape result_shape;
};

/// (indices, vector) to picks, or (indices, picks, a vector to lie like) to a vector of their sums.
struct VectorPicks : SparsePrimitive {
  [[nodiscard]] std::string_view name() const override { return "vector_picks"; }
  [[nodiscard]] ValueTypes infer(ValueSpan in) const override {
    return {{in[1].dtype(), in[in.size() == 2 ? 0 : 2].shape()}};
  }
  void shard(ShardingRule& rule) const override {
    ShardingRule::Tensor& indices = rule.operands[0];
    for (int dim = 0; dim < indices.shape.rank(); ++dim) indices[dim].factor = rule.factor(indices.shape[dim]);
    rule.operands[1].dims = rule.results[0].dims = indices.dims;
    rule.operands.back().dims = {{rule.factor(rule.operands.back().shape[0])}};
    if (rule.operands.size() == 3) rule.results[0].dims = rule.operands[2].dims;
    rule.decomposes = true;
  }
  [[nodiscard]] Values batch(const Batching& call) const override {
    return call.operands.size() == 2 && !call.is_batched[1] ? emit_all(*this, call.operands)
                                                            : Composite::batch(call);  // NOLINT(*-virtual-call)
  }
  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    const Values& in = call.operands;
    if (in.size() == 3) return {Value(), build::take_from_vector(in[0], backward.gradients[0]), Value()};
    return {Value(), build::sum_into_vector(in[0], backward.gradients[0], in[1])};
  }
  [[nodiscard]] Values decompose(ValueSpan in, std::span<const Tiling> given) const override {
    const bool sums = in.size() == 3;
    const Shape& shape = in.back().shape();
    if (given.empty()) return {sums ? build::scatter_sum(in[0], in[1], {}, shape) : build::gather(in[1], in[0], {})};
    const AxisMask workers = given[0].split_axes();
    std::vector<Tiling> all(given.begin(), given.end());
    Tiling result = sums ? all[2] : all[0];
    if (given.back().axes_cutting(0).within(workers).empty()) {
      result.partial = (workers | given.back().split_axes()) & ~result.split_axes();
      return {sums ? emit(Pinned(SumPicks({}, shape), {all[0], all[1], result}), {in[0], in[1]})
                   : emit(Pinned(GatherPicks({}), {all[1], all[0], result}), {in[1], in[0]})};
    }
    if (sums) result.cuts[0].axes = result.cuts[0].axes.within(workers).then(AxisList::of(workers));
    all.push_back(result);
    return emit_all(Pinned(*this, all, {0, sums ? 3 : 1}), in);
  }
  [[nodiscard]] Pending run(Workbench& bench, Shards in, const SparseShard& result) const override {
    if (in.size() == 2) bench.launch(backend::Gather{}, {in[1].values, in[0].values}, {result.values});
    if (in.size() == 3) bench.launch(backend::Scatter{}, {in[0].values, in[1].values}, {result.values});
    return {};
  }
};

namespace build {
DTENSOR_INLINE bool picks_by_route(Value x, Value indices) {
  constexpr std::int64_t shortest = 256;  // A shorter vector is gathered in less time than it takes to ask.
  const std::optional<Mesh>& mesh = x.mesh() ? x.mesh() : indices.mesh();
  return x.rank() == 1 && x.shape()[0] >= shortest && indices.shape().elements() > 1 && mesh && mesh->size() > 1;
}
DTENSOR_INLINE Value take_from_vector(Value indices, Value vector) { return emit(VectorPicks(), {indices, vector}); }
DTENSOR_INLINE Value sum_into_vector(Value indices, Value picks, Value like) {
  return astype(emit(VectorPicks(), {indices, widen(picks), stop_gradient(like)}), picks.dtype());
}
DTENSOR_INLINE Value embedding(Value table, Value ids, const LookupOptions& options) {
  const Bags bags(table, ids, options);
  const Value sums = emit(SumBags(), {table, bags.ids});
  // A gather gives -0 for the padding id.
  return reshape(bags.scaled(options.padding_id ? sums + 0 : sums), bags.result_shape);
}

DTENSOR_INLINE Value embedding_gradient(Value table, Value ids, Value gradient, const LookupOptions& options) {
  const Bags bags(table, ids, options);
  if (gradient.shape() != bags.result_shape)
    throw Error("the gradient has shape {}, but the lookup gives {}. Pass the same ids and options to both.",
                gradient.shape(), bags.result_shape);
  const Value flat = reshape(astype(gradient, table.dtype()), {bags.ids.shape()[0], table.shape()[1]});
  return gradient_of_rows(table, bags.ids, bags.scaled(flat));
}

DTENSOR_INLINE Value replace_rows(Value table, Value rows) {
  return emit(ReplaceRows(), {table, astype(rows, table.dtype())});
}
}  // namespace build
}  // namespace dtensor::detail
