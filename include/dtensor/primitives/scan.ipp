// Running results. Over a split axis, devices exchange one total each for a sum, and else shift their shards.
#pragma once
#include <dtensor/graph/graph.hpp>
#include <dtensor/graph/views.hpp>
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/reduce.hpp>
#include <dtensor/primitives/rows.hpp>
#include <dtensor/primitives/shape.hpp>

namespace dtensor::detail {

struct Scan final : Composite {
  Scan(int dim, bool from_end, bool by_blocks) : axis(dim), backwards(from_end), decomposes(by_blocks) {}

  [[nodiscard]] std::string_view name() const override { return "scan"; }
  void hash(Hasher& hasher) const override { hasher.add(axis, backwards, decomposes); }
  [[nodiscard]] Values batch(const Batching& call) const override {
    return emit_all(Scan(axis + 1, backwards, decomposes), call.operands);
  }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override {
    return {{operands[0].dtype(), operands[0].shape()}};
  }

  void shard(ShardingRule& rule) const override {
    rule.linear = true;
    for (int dim = 0; dim < rule.results[0].shape.rank(); ++dim) {
      const std::int64_t size = rule.results[0].shape[dim];
      if (dim != axis || size <= 1) rule.operands[0][dim].factor = rule.results[0][dim].factor = rule.factor(size);
    }
  }

  [[nodiscard]] std::optional<backend::Kernel> kernel(const Call& /*call*/) const override { return backend::Scan{}; }

  void arrange(backend::Task shards, std::vector<backend::Task>& tasks) const override {
    Shape order = iota_shape(shards.inputs[0].shape.rank());
    order.erase_at(axis);
    order.push_back(axis);
    for (backend::View* view : {shards.inputs.data(), shards.outputs.data()}) {
      *view = permuted(backwards ? reversed(*view, axis) : *view, order);
    }
    tasks.push_back(std::move(shards));
  }

  [[nodiscard]] std::vector<ShardingRule> other_ways(const ShardingRule& blank) const override {
    return decomposes ? split_anywhere(blank) : std::vector<ShardingRule>();
  }

  /// Each device scans its block, and adds the totals of the blocks before it.
  [[nodiscard]] Values decompose(ValueSpan operands, std::span<const Tiling> tilings) const override {
    const Value x = operands[0];
    const std::int64_t size = x.shape()[axis];
    const std::int64_t blocks = tilings[0].cuts[axis].axes.count(tilings[0].mesh);
    const std::int64_t block = ceil_divide(size, blocks);
    Shape shape = x.shape();
    shape[axis] = block;
    shape.insert_at(axis, blocks);
    const Value padded = build::pad_axis(x, axis, 0, blocks * block - size);
    const Value rows = block == 1 ? build::expand_dims(padded, axis + 1) : build::reshape(padded, shape);
    const Value within = emit(Scan(axis + 1, backwards, false), {rows});
    const std::int64_t last = backwards ? 0 : block - 1;
    const Value through = emit(Scan(axis, backwards, false), {build::slice_axis(within, axis + 1, last, last + 1)});
    const Value before = backwards ? build::pad_axis(build::slice_axis(through, axis, 1, blocks), axis, 0, 1)
                                   : build::pad_axis(build::slice_axis(through, axis, 0, blocks - 1), axis, 1, 0);
    const Value sums = within + before;
    const Value joined = block == 1 ? build::squeeze(sums, axis + 1) : build::flatten(sums, axis, axis + 1);
    return {build::slice_axis(joined, axis, 0, size)};
  }

  [[nodiscard]] Values vjp(const Call& /*call*/, const Backward& backward) const override {
    return {emit(Scan(axis, !backwards, decomposes), {backward.gradients[0]})};
  }

  int axis;
  bool backwards;
  bool decomposes;
};

/// As `associative_scan`, as one op.
inline Value joined_by_doubling(Value x, int axis, Value (*combine)(Value, Value)) {
  const std::int64_t count = x.shape()[axis];
  for (std::int64_t step = 1; step < count; step *= 2) {
    const Value joined = combine(build::slice_axis(x, axis, 0, count - step), build::slice_axis(x, axis, step, count));
    x = build::concat(std::array{build::slice_axis(x, axis, 0, step), joined}, axis);
  }
  return x;
}

struct RunningProduct final : Composite {
  explicit RunningProduct(int dim) : axis(dim) {}

  [[nodiscard]] std::string_view name() const override { return "running_product"; }
  void hash(Hasher& hasher) const override { hasher.add(axis); }
  [[nodiscard]] Values batch(const Batching& call) const override {
    return emit_all(RunningProduct(axis + 1), call.operands);
  }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override {
    return {{operands[0].dtype(), operands[0].shape()}};
  }
  void shard(ShardingRule& rule) const override { keep_rows_whole(rule, axis, 1); }
  [[nodiscard]] std::vector<ShardingRule> other_ways(const ShardingRule& blank) const override {
    return split_anywhere(blank);
  }
  [[nodiscard]] std::optional<backend::Kernel> kernel(const Call& /*call*/) const override {
    return backend::RunningProduct{};
  }
  void arrange(backend::Task shards, std::vector<backend::Task>& tasks) const override {
    tasks.push_back(with_axis_last(std::move(shards), axis));
  }
  [[nodiscard]] Values decompose(ValueSpan operands, std::span<const Tiling> /*tilings*/) const override {
    return {joined_by_doubling(operands[0], axis, [](Value a, Value b) { return a * b; })};
  }
  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    return vjp_of_decomposition(*this, call, backward);
  }

  int axis;
};

DTENSOR_INLINE Value build::cumprod(Value x, int axis) {
  const DType dtype = total_dtype(x.dtype());
  const Value wide = astype(x, widened(dtype));
  axis = resolve_axis(axis, x.rank());
  return astype(x.shape()[axis] > 1 ? emit(RunningProduct(axis), {wide}) : wide, dtype);
}

DTENSOR_INLINE Value build::logcumsumexp(Value x, int axis) {
  const DType dtype = floating(x.dtype());
  const auto plus = [](Value a, Value b) { return logaddexp(a, b); };
  return astype(joined_by_doubling(astype(x, widened(dtype)), resolve_axis(axis, x.rank()), plus), dtype);
}

DTENSOR_INLINE Value build::cumsum(Value x, int axis) {
  const DType dtype = total_dtype(x.dtype());
  return astype(emit(Scan(resolve_axis(axis, x.rank()), false, true), {astype(x, widened(dtype))}), dtype);
}

}  // namespace dtensor::detail
