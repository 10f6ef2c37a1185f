#pragma once
#include <dtensor/graph/graph.hpp>
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/linalg.hpp>
#include <dtensor/primitives/shape.hpp>
#include <dtensor/primitives/structure.hpp>

namespace dtensor::detail {

/// Labels are the factors. One that is in a single tensor is summed over or repeated, which makes the gradient for an
/// operand the same contraction with the tensors' places changed.
struct Contraction final : Composite {
  Contraction(Shape label_sizes, std::array<Labels, 3> tensor_labels, DType result_dtype)
      : sizes(std::move(label_sizes)), labels(std::move(tensor_labels)), dtype(result_dtype) {}

  [[nodiscard]] std::string_view name() const override { return "contract"; }
  void hash(Hasher& hasher) const override { hasher.add(sizes, labels, dtype); }
  [[nodiscard]] Values batch(const Batching& call) const override {
    Contraction batched = *this;
    batched.sizes.push_back(call.size);
    for (int t = 0; t < 3; ++t) {
      if (t == 2 || call.is_batched[t]) batched.labels[t].insert_at(0, sizes.rank());
    }
    return emit_all(std::move(batched), call.operands);
  }
  [[nodiscard]] ValueTypes infer(ValueSpan /*operands*/) const override {
    return {{dtype, permuted(sizes, labels[2])}};
  }

  void shard(ShardingRule& rule) const override {
    rule.factors = sizes;
    for (int t = 0; t < 3; ++t) {
      ShardingRule::Tensor& tensor = t < 2 ? rule.operands[t] : rule.results[0];
      for (int dim = 0; dim < labels[t].rank(); ++dim) tensor[dim].factor = static_cast<int>(labels[t][dim]);
    }
  }

  /// For few results of long sums, as in decoding, where the sums of blocks are less to move than the operands.
  [[nodiscard]] std::vector<ShardingRule> ordered_ways(const ShardingRule& blank) const override {
    constexpr std::int64_t most_blocks = 256;
    const Labels depth = roles().depth;
    if (!is_float(dtype) || depth.rank() != 1 || !labels[0].contains(depth[0]) || !labels[1].contains(depth[0]))
      return {};
    const std::int64_t blocks = ceil_divide(sizes[depth[0]], backend::ordered_block);
    const std::int64_t larger = std::max(blank.operands[0].shape.elements(), blank.operands[1].shape.elements());
    const bool has_room = std::ranges::max({labels[0].rank(), labels[1].rank(), labels[2].rank()}) < max_rank;
    if (blocks < 2 || blocks > most_blocks || blank.results[0].shape.elements() > larger / blocks / 8 || !has_room)
      return {};
    ShardingRule rule = blank;
    shard(rule);
    rule.decomposes = true;
    return {std::move(rule)};
  }

  /// The kernel's chain through each block, and then its sum of the blocks in turn.
  [[nodiscard]] Values decompose(ValueSpan operands, std::span<const Tiling> tilings) const override {
    const std::int64_t length = sizes[roles().depth[0]];
    const std::int64_t whole = length / backend::ordered_block * backend::ordered_block;
    Value total;
    for (const Interval terms : {Interval{0, whole}, Interval{whole, length}}) {
      if (terms.size() == 0) continue;
      const Value split = sums_of_blocks(operands, terms);
      const Value sums = build::relayout(split, Layout::replicated(tilings[0].mesh, split.rank()));
      for (std::int64_t i = 0; i < sums.shape()[0]; ++i) {
        const Value block = build::squeeze(build::slice_axis(sums, 0, i, i + 1), 0);
        total = total ? total + block : block;
      }
    }
    return {build::astype(total, dtype)};
  }

  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    const Value gradient = backward.gradients[0];
    const Value a = build::conj(call.operands[0]);
    const Value b = build::conj(call.operands[1]);
    Values gradients(2);
    if (backward.wanted[0]) {
      gradients[0] = emit(Contraction(sizes, {labels[2], labels[1], labels[0]}, a.dtype()), {gradient, b});
    }
    if (backward.wanted[1]) {
      gradients[1] = emit(Contraction(sizes, {labels[0], labels[2], labels[1]}, b.dtype()), {a, gradient});
    }
    return gradients;
  }

  [[nodiscard]] std::optional<backend::Kernel> kernel(const Call& /*call*/) const override {
    const auto [batch, rows, columns, depth] = roles();
    return backend::Contract{batch.rank(), rows.rank(), columns.rank(), depth.rank()};
  }

  void arrange(backend::Task task, std::vector<backend::Task>& tasks) const override {
    const auto [batch, rows, columns, depth] = roles();
    const Shape local = local_sizes({task.inputs[0].shape, task.inputs[1].shape, task.outputs[0].shape});
    reorder(task.inputs[0], labels[0], {batch, rows, depth}, local);
    reorder(task.inputs[1], labels[1], {batch, depth, columns}, local);
    reorder(task.outputs[0], labels[2], {batch, rows, columns}, local);
    tasks.push_back(std::move(task));
  }

  /// A kernel writes whole matrices, so rows and columns whose dimensions alternate would cost it a copy.
  [[nodiscard]] MemoryOrder preferred_order(int /*result*/) const override {
    const auto [batch, rows, columns, depth] = roles();
    const Labels& own = labels[2];
    const auto is_run = [&](const Labels& group) {
      return std::search(own.begin(), own.end(), group.begin(), group.end()) != own.end();
    };
    if (own.empty() || batch.contains(own.back()) || (is_run(rows) && is_run(columns))) return {};
    const bool ends_in_row = rows.contains(own.back());
    Shape dims;
    for (const Labels& group : {batch, ends_in_row ? columns : rows, ends_in_row ? rows : columns}) {
      for (const std::int64_t label : group) dims.push_back(std::find(own.begin(), own.end(), label) - own.begin());
    }
    return MemoryOrder(dims);
  }

  [[nodiscard]] double flops(std::span<const Shape> operands, std::span<const Shape> results) const override {
    double count = is_complex(dtype) ? 8 : 2;
    for (const std::int64_t size : local_sizes({operands[0], operands[1], results[0]})) {
      count *= static_cast<double>(size);
    }
    return count;
  }

  Shape sizes;
  std::array<Labels, 3> labels;  // Of the two operands and the result.
  DType dtype;

 private:
  struct Roles {
    Labels batch, rows, columns, depth;
  };

  [[nodiscard]] Roles roles() const {
    Roles found;
    for (const std::int64_t label : labels[2]) {
      Labels& in_b = labels[0].contains(label) ? found.batch : found.columns;
      (labels[1].contains(label) ? in_b : found.rows).push_back(label);
    }
    for (int label = 0; label < sizes.rank(); ++label) {
      if (!labels[2].contains(label)) found.depth.push_back(label);
    }
    return found;
  }

  /// The result for each block of `terms`, which are whole blocks or less than one, along a new first dimension.
  [[nodiscard]] Value sums_of_blocks(ValueSpan operands, Interval terms) const {
    const std::int64_t summed = roles().depth[0];
    Contraction blocked(sizes, labels, widened(dtype));
    blocked.sizes[summed] = std::min(terms.size(), backend::ordered_block);
    blocked.sizes.push_back(terms.size() / blocked.sizes[summed]);
    blocked.labels[2].insert_at(0, sizes.rank());
    Values cut;
    for (const int t : {0, 1}) {
      const auto dim = static_cast<int>(std::ranges::find(labels[t], summed) - labels[t].begin());
      blocked.labels[t].insert_at(dim, sizes.rank());
      cut.push_back(build::reshape(build::slice_axis(operands[t], dim, terms.start, terms.stop),
                                   permuted(blocked.sizes, blocked.labels[t])));
    }
    return emit_all(std::move(blocked), cut)[0];
  }

  [[nodiscard]] Shape local_sizes(const std::array<Shape, 3>& shapes) const {
    Shape local = sizes;
    for (int t = 0; t < 3; ++t) {
      for (int dim = 0; dim < labels[t].rank(); ++dim) local[labels[t][dim]] = shapes[t][dim];
    }
    return local;
  }

  /// Gives `view` a dimension for each label of `groups`, repeating it along those that it lacks.
  static void reorder(backend::View& view, const Labels& own, std::initializer_list<Labels> groups,
                      const Shape& local) {
    Shape strides = Shape::filled(local.rank(), 0);
    Shape origin = strides;
    for (int dim = 0; dim < own.rank(); ++dim) {
      strides[own[dim]] = view.strides[dim];
      origin[own[dim]] = view.origin[dim];
    }
    Labels order;
    for (const Labels& group : groups) order.append(group);
    view.shape = permuted(local, order);
    view.strides = permuted(strides, order);
    view.origin = permuted(origin, order);
  }
};

/// The dtype of the kernel's product. Bools are counted, and the count compared with zero. Integers wrap alike in any
/// type that has all their bits, so those wider than a byte use i32 or i64.
constexpr DType multiplied_in(DType dtype) {
  if (dtype == DType::boolean) return DType::i64;
  if (!is_integer(dtype) || size_of(dtype) == 1) return dtype;
  return size_of(dtype) <= size_of(DType::i32) ? DType::i32 : DType::i64;
}

/// `x` ready for a product in `dtype`. The kernel itself mixes f32 with the 16-bit floats.
inline Value as_factor(Value x, DType dtype) {
  return is_half(x.dtype()) && dtype == DType::f32 ? x : build::promote_to(x, dtype);
}

namespace build {

DTENSOR_INLINE Value contract(const Labelled& a, const Labelled& b, const Labels& result, DType dtype) {
  Labels used;
  Shape sizes;
  for (const Labelled* operand : {&a, &b}) {
    for (int dim = 0; dim < operand->labels.rank(); ++dim) {
      if (used.contains(operand->labels[dim])) continue;
      used.push_back(operand->labels[dim]);
      sizes.push_back(operand->value.shape()[dim]);
    }
  }
  std::array<Labels, 3> labels{a.labels, b.labels, result};
  for (Labels& tensor : labels) {
    for (std::int64_t& label : tensor) label = std::find(used.begin(), used.end(), label) - used.begin();
  }
  const DType counted = multiplied_in(dtype);
  const Value product = emit(Contraction(sizes, labels, counted),
                             {as_factor(a.value, widened(counted)), as_factor(b.value, widened(counted))});
  return astype(product, dtype);
}

DTENSOR_INLINE Value matmul(Value x, Value y) {
  if (x.rank() == 0 || y.rank() == 0) throw Error("an operand has rank 0. Use multiply to scale by a scalar.");
  const int x_batch = std::max(x.rank() - 2, 0);
  const int y_batch = std::max(y.rank() - 2, 0);
  if (x.shape().back() != y.shape()[y_batch]) {
    throw Error("the contracted sizes {} and {} differ. Transpose or reshape an operand so that they agree.",
                x.shape().back(), y.shape()[y_batch]);
  }
  enum : std::uint8_t { row, depth, column, first_free };
  Labelled a{x, x.rank() == 1 ? Labels{depth} : Labels{row, depth}};
  Labelled b{y, y.rank() == 1 ? Labels{depth} : Labels{depth, column}};
  Labels result;
  if (x.rank() > 1) result.push_back(row);
  if (y.rank() > 1) result.push_back(column);
  for (int back = 1; back <= std::max(x_batch, y_batch); ++back) {
    const std::int64_t label = first_free + 2 * back;
    const std::int64_t x_size = back <= x_batch ? x.shape()[x_batch - back] : y.shape()[y_batch - back];
    const std::int64_t y_size = back <= y_batch ? y.shape()[y_batch - back] : x_size;
    if (x_size != y_size && x_size != 1 && y_size != 1) {
      throw Error("the batch sizes {} and {} do not broadcast. They must be equal, or one must be 1.", x_size, y_size);
    }
    // A dimension that broadcasts gets a label of its own, and so is summed over its one element.
    if (back <= x_batch) a.labels.insert_at(0, x_size == 1 && y_size != 1 ? label + 1 : label);
    if (back <= y_batch) b.labels.insert_at(0, y_size == 1 && x_size != 1 ? label + 1 : label);
    result.insert_at(0, label);
  }
  return contract(a, b, result, common_dtype(Values{x, y}));
}

DTENSOR_INLINE Value linear(Value x, Value weight, Value bias) {
  if (x.rank() == 0 || weight.rank() != 2 || weight.shape()[1] != x.shape().back()) {
    throw Error("x {} and weight {} do not have the shapes [..., in] and [out, in]. Use matmul for a weight [in, out].",
                x.shape(), weight.shape());
  }
  if (bias && bias.shape() != Shape{weight.shape()[0]}) {
    throw Error("the bias has shape {}, but needs one value for each of {} outputs.", bias.shape(), weight.shape()[0]);
  }
  const DType dtype = common_dtype(bias ? Values{x, weight, bias} : Values{x, weight});
  const Labelled inputs{x, iota_shape(x.rank())};
  const Labelled weights{weight, {x.rank(), x.rank() - 1}};
  Labels result = inputs.labels;
  result.back() = x.rank();
  if (!bias) return contract(inputs, weights, result, dtype);
  return astype(contract(inputs, weights, result, widened(dtype)) + bias, dtype);
}

}  // namespace build
}  // namespace dtensor::detail
