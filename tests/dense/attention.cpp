#include <numeric>

#include "dense/arrays.hpp"

namespace dense_test {
namespace {

using dt::backend::Attention;

constexpr double infinity = std::numeric_limits<double>::infinity();

/// A random call, and what the textbook formulas give for it.
struct Case {
  Case(Arrays& arrays, bool grouped)
      : dtype(arrays.pick(float_dtypes)),
        batch(arrays.between(1, 2)),
        heads(arrays.between(1, 3)),
        queries(arrays.pick<Index>({1, 1, 3, 5, 16, 37, 70})),
        keys(arrays.pick<Index>({1, 4, 19, 64, 67, 135})),
        depth(arrays.pick<Index>({1, 5, 16})),
        width(arrays.pick<Index>({2, 9, 16})),
        kernel{0.3, grouped ? arrays.between(1, 3) : 1, arrays.one_in(2), arrays.one_in(2), false} {
    first_head = arrays.between(0, 4);
    const Index key_heads = key_head(heads - 1) + 1;
    task.inputs = {arrays.filled(arrays.place_anyhow(dtype, {batch, heads, queries, depth}), 16, 0.125),
                   arrays.filled(arrays.place_anyhow(dtype, {batch, key_heads, keys, depth}), 16, 0.125),
                   arrays.filled(arrays.place_anyhow(dtype, {batch, key_heads, keys, width}), 16, 0.125)};
    task.inputs[0].origin = {0, first_head, arrays.between(0, 3), 0};
    task.inputs[1].origin[1] = task.inputs[2].origin[1] = first_head / kernel.group;
    kernel.offset = kernel.causal && arrays.one_in(2);
    const Index offset = kernel.offset ? arrays.between(0, keys) : 0;
    diagonal = kernel.causal ? task.inputs[0].origin[2] + offset : keys;
    added.assign(batch * heads * queries * keys, 0);
    if (kernel.masked) add_mask(arrays);
    if (kernel.offset)
      arrays.write(task.inputs.emplace_back(arrays.place(DType::i64, {}, {})), {static_cast<double>(offset)});
    q = arrays.read(task.inputs[0]);
    k = hide_unseen(arrays, task.inputs[1]);
    v = hide_unseen(arrays, task.inputs[2]);
  }

  [[nodiscard]] Index key_head(Index head) const {
    return (first_head + head) / kernel.group - first_head / kernel.group;
  }
  [[nodiscard]] Index seen_by(Index row) const { return std::min(keys, row % queries + diagonal + 1); }
  [[nodiscard]] Index rows() const { return batch * heads * queries; }
  /// The row of k and v with the first key for a row of q.
  [[nodiscard]] Index first_key(Index row) const {
    return (row / queries / heads * task.inputs[1].shape[1] + key_head(row / queries % heads)) * keys;
  }
  [[nodiscard]] double tolerance() const {
    return dtype == DType::f64 ? 1e-12 : dtype == DType::f32 ? 1e-5 : dtype == DType::f16 ? 1e-3 : 8e-3;
  }

  /// Hides half the keys, or all but the last that a query sees, so that whole tiles are hidden.
  void add_mask(Arrays& arrays) {
    const DType mask_dtype = arrays.pick({DType::boolean, DType::boolean, dtype, DType::f32});
    const bool is_bool = mask_dtype == DType::boolean;
    for (Index row = 0; row < rows(); ++row) {
      const bool sparse = arrays.one_in(2);
      for (Index j = 0; j < keys; ++j) {
        const bool hidden = j != seen_by(row) - 1 && (sparse || arrays.one_in(2));
        added[row * keys + j] = hidden ? -infinity : is_bool ? 0 : static_cast<double>(arrays.between(-2, 2));
      }
    }
    Values mask = added;
    for (double& entry : mask) entry = is_bool ? std::exp(entry) : entry;
    arrays.write(task.inputs.emplace_back(arrays.place_anyhow(mask_dtype, {batch, heads, queries, keys})), mask);
  }

  /// Puts NaN where no query looks, as the unused part of a cache may hold.
  Values hide_unseen(Arrays& arrays, const View& view) const {
    Values values = arrays.read(view);
    for (Index i = 0; i < std::ssize(values); ++i) {
      if (i / view.shape[3] % keys >= seen_by(queries - 1)) values[i] = std::nan("");
    }
    arrays.write(view, values);
    return values;
  }

  /// The softmax weights of a row of q. Appends their logsumexp.
  Values weights_of(Index row, Values& logsumexps) const {
    Values weights(seen_by(row));
    const double* const first = &k[first_key(row) * depth];
    for (Index j = 0; j < std::ssize(weights); ++j) {
      weights[j] = std::exp(kernel.scale * dot(&q[row * depth], first + j * depth, depth) + added[row * keys + j]);
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (double& weight : weights) weight /= total;
    logsumexps.push_back(std::log(total));
    return weights;
  }

  static double dot(const double* a, const double* b, Index count) { return std::inner_product(a, a + count, b, 0.0); }
  static void add_scaled(double* to, double factor, const double* from, Index count) {
    for (Index i = 0; i < count; ++i) to[i] += factor * from[i];
  }

  Values output(Values& logsumexps) const {
    Values result(rows() * width);
    for (Index row = 0; row < rows(); ++row) {
      Index key = first_key(row);
      for (const double weight : weights_of(row, logsumexps))
        add_scaled(&result[row * width], weight, &v[key++ * width], width);
    }
    return result;
  }

  [[nodiscard]] std::array<Values, 3> gradients(const Values& result, const Values& slope) const {
    std::array<Values, 3> sums{Values(q.size()), Values(k.size()), Values(v.size())};
    Values logsumexps;
    for (Index row = 0; row < rows(); ++row) {
      const double* const incoming = &slope[row * width];
      const double mean = dot(incoming, &result[row * width], width);
      Index key = first_key(row);
      for (const double weight : weights_of(row, logsumexps)) {
        const double score_slope = kernel.scale * weight * (dot(incoming, &v[key * width], width) - mean);
        add_scaled(&sums[0][row * depth], score_slope, &k[key * depth], depth);
        add_scaled(&sums[1][key * depth], score_slope, &q[row * depth], depth);
        add_scaled(&sums[2][key++ * width], weight, incoming, width);
      }
    }
    return sums;
  }

  DType dtype;
  Index batch, heads, queries, keys, depth, width;
  Attention kernel;
  Index first_head = 0;
  Index diagonal = 0;
  dt::backend::Task task;
  Values q, k, v, added;
};

TEST_CASE("attention is the softmax of the visible scores times the values", "[attention]") {
  const int seed = GENERATE(range(0, 80));
  Arrays arrays(seed);
  Case call(arrays, /*grouped=*/true);
  CAPTURE(seed, call.dtype, call.queries, call.keys, call.kernel.causal, call.kernel.masked);
  const Shape rows{call.batch, call.heads, call.queries};
  call.task.outputs = {arrays.place_anyhow(call.dtype, {call.batch, call.heads, call.queries, call.width}),
                       arrays.place_anyhow(dt::detail::widened(call.dtype), rows)};
  arrays.run(call.kernel, call.task);
  Values logsumexps;
  arrays.check(call.task.outputs[0], call.output(logsumexps), call.tolerance());
  arrays.check(call.task.outputs[1], logsumexps, std::min(call.tolerance(), 1e-5));
}

TEST_CASE("the gradient of attention follows the chain rule, and is zero for unseen keys", "[attention]") {
  const int seed = GENERATE(range(100, 140));
  Arrays arrays(seed);
  Case call(arrays, /*grouped=*/false);
  CAPTURE(seed, call.dtype, call.queries, call.keys, call.kernel.causal, call.kernel.masked);
  const DType wide = dt::detail::widened(call.dtype);
  const View output = arrays.place_anyhow(call.dtype, {call.batch, call.heads, call.queries, call.width});
  const View logsumexp = arrays.place_anyhow(wide, {call.batch, call.heads, call.queries});
  const View slope = arrays.filled(arrays.place_anyhow(call.dtype, output.shape, true), 8, 0.125);
  Values logsumexps;
  arrays.write(output, call.output(logsumexps));
  arrays.write(logsumexp, logsumexps);
  auto& inputs = call.task.inputs;
  call.task.outputs = {arrays.place_anyhow(call.dtype, inputs[0].shape),
                       arrays.place_anyhow(arrays.pick({call.dtype, wide}), inputs[1].shape),
                       arrays.place_anyhow(arrays.pick({call.dtype, wide}), inputs[2].shape)};
  inputs.insert(inputs.end(), {output, logsumexp, slope});
  arrays.run(dt::backend::AttentionGradient{call.kernel}, call.task);
  const auto expected = call.gradients(arrays.read(output), arrays.read(slope));
  for (int i = 0; i < 3; ++i) arrays.check(call.task.outputs[i], expected[i], call.tolerance());
}

TEST_CASE("attention over no keys gives zeros", "[attention]") {
  const Index queries = GENERATE(1, 9);
  Arrays arrays(0);
  const View none = arrays.place_anyhow(DType::f32, {1, 1, 0, 4});
  const View q = arrays.filled(arrays.place_anyhow(DType::f32, {1, 1, queries, 4}), 2);
  const View output = arrays.place_anyhow(DType::f32, q.shape);
  const View logsumexp = arrays.place_anyhow(DType::f32, {1, 1, queries});
  arrays.run(Attention{}, {.inputs = {q, none, none}, .outputs = {output, logsumexp}});
  arrays.check(output, Values(queries * 4, 0));
  arrays.check(logsumexp, Values(queries, infinity));
}

}  // namespace
}  // namespace dense_test
