// Attention and its gradient, a tile of scores at a time.
//
// A tile has a row for each key and a column for each query. Softmax then runs down the columns, in whole vectors, and
// only the queries and the gradient of the output are ever transposed.
#include <cmath>
#include <limits>

#include "cpu/dense/multiplier.hpp"
#include "cpu/dense/operand.hpp"

namespace dtensor::cpu {
namespace dense {
namespace {

using backend::Frame;
using backend::View;

constexpr Index tile_size = 64;

template <class T>
constexpr T minus_infinity = -std::numeric_limits<T>::infinity();

/// One head of one batch entry.
struct Head {
  Matrix q;
  Matrix k;
  Matrix v;
  /// A row for each key. It has no data if there is no mask.
  Matrix mask;
  double scale = 1;
  /// Query i sees the keys up to i + diagonal.
  Index diagonal = 0;

  [[nodiscard]] Index keys_seen_by(Interval queries) const {
    return std::clamp<Index>(queries.stop + diagonal, 0, k.rows);
  }
};

/// The views of a task in one run, with heads numbered through the batch.
class Heads {
 public:
  Heads(const backend::Attention& kernel, const backend::Task& task, const Frame& frame)
      : kernel_(kernel), inputs_(task.inputs), frame_(frame), diagonal_(k().shape[2]) {
    if (!kernel.causal) return;
    const Index offset =
        kernel.offset ? Scalar::load(DType::i64, frame.address(inputs_[kernel.masked ? 4 : 3])).bits() : 0;
    diagonal_ = q().origin[2] + std::clamp(offset, -q().origin[2] - q().shape[2], k().shape[2]);
  }

  [[nodiscard]] Index count() const { return q().shape[0] * q().shape[1]; }
  [[nodiscard]] Index keys_seen() const { return std::clamp<Index>(q().shape[2] + diagonal_, 0, k().shape[2]); }

  /// The matrix for `head` of a view that is laid out like q. One of rank 3 gives a single row.
  [[nodiscard]] Matrix of_queries(const View& view, Index head) const {
    return matrix_at(view, head, head % q().shape[1]);
  }
  /// Likewise for k.
  [[nodiscard]] Matrix of_keys(const View& view, Index head) const {
    return matrix_at(view, head, (head % q().shape[1] + q().origin[1]) / kernel_.group - k().origin[1]);
  }
  Head operator[](Index head) const {
    const Matrix mask = kernel_.masked ? of_queries(inputs_[3], head).transposed() : Matrix{};
    return {of_queries(q(), head), of_keys(k(), head), of_keys(inputs_[2], head), mask, kernel_.scale, diagonal_};
  }

 private:
  [[nodiscard]] const View& q() const { return inputs_[0]; }
  [[nodiscard]] const View& k() const { return inputs_[1]; }

  [[nodiscard]] Matrix matrix_at(const View& view, Index head, Index local_head) const {
    const Index offset = head / q().shape[1] * view.strides[0] + local_head * view.strides[1];
    std::byte* const data = frame_.address(view) + (view.shape.elements() == 0 ? 0 : offset * size_of(view.dtype));
    if (view.shape.rank() == 3) return {data, view.dtype, 1, view.shape[2], 0, view.strides[2]};
    return {data, view.dtype, view.shape[2], view.shape[3], view.strides[2], view.strides[3]};
  }

  const backend::Attention& kernel_;
  const std::vector<View>& inputs_;
  const Frame& frame_;
  Index diagonal_;
};

template <class T>
const SoftmaxSteps<T>& softmax_steps(const Multiplier& multiplier) {
  if constexpr (std::is_same_v<T, float>) {
    return multiplier.routines().softmax_f32;
  } else {
    return multiplier.routines().softmax_f64;
  }
}

template <class T>
T* row_of(const Matrix& matrix, Index row = 0) {
  return reinterpret_cast<T*>(matrix.data) + row * matrix.row_stride;
}

template <class T>
void scale_by(const Multiplier& multiplier, const Matrix& matrix, double scale) {
  const auto factor = static_cast<T>(scale);
  softmax_steps<T>(multiplier).scale_rows(matrix, &factor, 0);
}

template <class T, class M>
void apply_mask(const Matrix& mask, const Matrix& scores) {
  for (Index j = 0; j < mask.rows; ++j) {
    const M* const entries = row_of<const M>(mask, j);
    T* const row = row_of<T>(scores, j);
    for (Index i = 0; i < mask.columns; ++i) {
      const M entry = entries[i * mask.column_stride];
      T& score = row[i * scores.column_stride];
      if constexpr (std::is_same_v<M, bool>) {
        score = entry ? score : minus_infinity<T>;
      } else {
        score += detail::convert<T>(entry);
      }
    }
  }
}

/// Applies the mask and causality to `scores`, which has a row for each of `keys` and a column for each of `queries`.
template <class T>
void hide(const Head& head, Interval keys, Interval queries, const Matrix& scores) {
  if (head.mask.data != nullptr) {
    visit_dtype(head.mask.dtype, [&]<class M>(M) {
      if constexpr (!is_integer(dtype_of<M>)) apply_mask<T, M>(head.mask.block(keys, queries), scores);
    });
  }
  for (Index key = std::max(keys.start, queries.start + head.diagonal + 1); key < keys.stop; ++key) {
    T* const row = row_of<T>(scores, key - keys.start);
    const Index blind = std::min(queries.size(), key - head.diagonal - queries.start);
    for (Index i = 0; i < blind; ++i) row[i * scores.column_stride] = minus_infinity<T>;
  }
}

/// Calls `visit(keys, seeing, columns)` for each tile of keys that some of `queries` see. It leaves out leading queries
/// that see none of them, in whole vectors: `seeing` are the rest, and `columns` their place in rows of whole vectors.
template <class Visit>
void for_each_visible_tile(const Head& head, Interval queries, Index lanes, const Visit& visit) {
  const Index seen = head.keys_seen_by(queries);
  const Index seen_by_all = queries.start + head.diagonal + 1;
  for (Interval keys; keys.stop < seen;) {
    // Shorter tiles follow the diagonal more closely.
    const Index length = keys.stop + tile_size <= seen_by_all ? tile_size : tile_size / 2;
    keys = {keys.stop, std::min(seen, keys.stop + length)};
    const Index blind = std::max<Index>(0, keys.start + 1 - seen_by_all) / lanes * lanes;
    visit(keys, Interval{queries.start + blind, queries.stop}, Interval{blind, round_up(queries.size(), lanes)});
  }
}

/// As much of a head as is worth fetching ahead. A longer one has so much work that waiting for the rest costs little.
Matrix leading_rows(const Matrix& matrix) { return matrix.row_range({0, std::min(matrix.rows, 2 * tile_size)}); }

/// A widened copy of `from`, whose rows are padded with zeros to whole vectors.
class Padded : public Temporary {
 public:
  Padded(const Multiplier& multiplier, const Matrix& from)
      : Temporary(detail::widened(from.dtype), from.rows, round_up(from.columns, multiplier.routines().lanes)) {
    if (columns != from.columns) clear(*this);
    multiplier.copy(from, column_range({0, from.columns}));
  }
};

/// Writes a query's logsumexp, and returns what its sum of weighted values is multiplied by.
template <class T>
T finish_query(T maximum, T total, std::byte* logsumexp) {
  const bool is_blind = total == 0;
  *reinterpret_cast<T*>(logsumexp) = is_blind ? -minus_infinity<T> : maximum + std::log(total);
  return is_blind ? 0 : 1 / total;
}

/// For a few queries, as in decoding: whole rows of scores, with keys and values streamed once.
template <class T>
void attend_few(const Multiplier& multiplier, const Head& head, const Matrix& output, const Matrix& logsumexp) {
  const Interval queries{0, head.q.rows};
  const Interval keys{0, head.keys_seen_by(queries)};
  const Temporary q(multiplier, head.q);
  const Temporary scores(dtype_of<T>, q.rows, round_up(keys.stop, multiplier.routines().lanes));
  const Temporary sums(dtype_of<T>, q.rows, head.v.columns);
  scale_by<T>(multiplier, q, head.scale);
  multiplier.multiply(q, head.k.row_range(keys).transposed(), scores.column_range(keys), {});
  hide<T>(head, keys, queries, scores.transposed());
  T factors[skinny_rows];
  for (Index i = 0; i < q.rows; ++i) {
    T* const row = row_of<T>(scores, i);
    std::fill(row + keys.stop, row + scores.columns, minus_infinity<T>);
    const auto [maximum, total] = softmax_steps<T>(multiplier).exponentiate_row(row, scores.columns);
    factors[i] = finish_query(maximum, total, logsumexp.at(0, i));
  }
  multiplier.multiply(scores.column_range(keys), head.v.row_range(keys), sums, {});
  softmax_steps<T>(multiplier).scale_rows(sums, factors, 1);
  multiplier.copy(sums, output);
}

template <class T>
void attend_tile(const Multiplier& multiplier, const Head& head, Interval queries, const Matrix& output,
                 const Matrix& logsumexp, Upcoming& upcoming) {
  const SoftmaxSteps<T>& steps = softmax_steps<T>(multiplier);
  const Padded q(multiplier, head.q.row_range(queries).transposed());
  const Temporary tile(dtype_of<T>, tile_size, q.columns);
  const Temporary sums(dtype_of<T>, queries.size(), head.v.columns);
  scale_by<T>(multiplier, q, head.scale);
  clear(sums);
  T maxima[tile_size];
  T totals[tile_size] = {};
  T factors[tile_size];
  std::fill_n(maxima, tile_size, minus_infinity<T>);

  const Multiplier::Options setting{.upcoming = &upcoming};
  const Multiplier::Options adding{.add = true, .upcoming = &upcoming};
  const auto add_tile = [&](Interval keys, Interval seeing, Interval columns) {
    const Matrix scores = tile.block({0, keys.size()}, columns);
    const Matrix changed = sums.row_range({columns.start, sums.rows});
    multiplier.multiply(head.k.row_range(keys), q.column_range(columns), scores, setting);
    hide<T>(head, keys, seeing, scores);
    steps.exponentiate_columns(scores, maxima + columns.start, totals + columns.start, factors);
    if (keys.start > 0) steps.scale_rows(changed, factors, 1);
    multiplier.multiply(scores.column_range({0, seeing.size()}).transposed(), head.v.row_range(keys), changed, adding);
  };
  for_each_visible_tile(head, queries, multiplier.routines().lanes, add_tile);

  for (Index i = 0; i < queries.size(); ++i) {
    factors[i] = finish_query(maxima[i], totals[i], logsumexp.at(0, queries.start + i));
  }
  steps.scale_rows(sums, factors, 1);
  multiplier.copy(sums, output.row_range(queries));
}

/// What the gradient of one head reads beside the head, and what it adds to.
struct Backward {
  Matrix output;
  Matrix logsumexp;
  Matrix output_gradient;
  Matrix q_gradient;
  Matrix k_sums;
  Matrix v_sums;
};

template <class T>
void differentiate_tile(const Multiplier& multiplier, const Head& head, Interval queries, const Backward& backward,
                        Upcoming& upcoming) {
  const SoftmaxSteps<T>& steps = softmax_steps<T>(multiplier);
  const Temporary q_rows(multiplier, head.q.row_range(queries));
  scale_by<T>(multiplier, q_rows, head.scale);
  const Padded q(multiplier, q_rows.transposed());
  const Temporary gradient_rows(multiplier, backward.output_gradient.row_range(queries));
  const Padded gradient(multiplier, gradient_rows.transposed());
  const Padded logsumexp(multiplier, backward.logsumexp.column_range(queries));
  // The output times its gradient is the mean that the softmax takes off the gradients of its weights.
  T means[tile_size] = {};
  steps.dot_rows(Temporary(multiplier, backward.output.row_range(queries)), gradient_rows, means);
  const Temporary weight_tile(dtype_of<T>, tile_size, q.columns);
  const Temporary slope_tile(dtype_of<T>, tile_size, q.columns);
  const Temporary q_sums(dtype_of<T>, q_rows.rows, q_rows.columns);
  clear(q_sums);

  const Multiplier::Options setting{.upcoming = &upcoming};
  const Multiplier::Options adding{.add = true, .upcoming = &upcoming};
  const auto add_tile = [&](Interval keys, Interval seeing, Interval columns) {
    const Matrix weights = weight_tile.block({0, keys.size()}, columns);
    const Matrix slopes = slope_tile.block({0, keys.size()}, columns);
    multiplier.multiply(head.k.row_range(keys), q.column_range(columns), weights, setting);
    hide<T>(head, keys, seeing, weights);
    multiplier.multiply(head.v.row_range(keys), gradient.column_range(columns), slopes, setting);
    steps.differentiate_columns(weights, slopes, row_of<T>(logsumexp) + columns.start, means + columns.start);
    const Interval unpadded{0, seeing.size()};
    const Interval rows{columns.start, queries.size()};
    multiplier.multiply(weights.column_range(unpadded), gradient_rows.row_range(rows), backward.v_sums.row_range(keys),
                        adding);
    multiplier.multiply(slopes.column_range(unpadded), q_rows.row_range(rows), backward.k_sums.row_range(keys), adding);
    multiplier.multiply(slopes.column_range(unpadded).transposed(), head.k.row_range(keys), q_sums.row_range(rows),
                        adding);
  };
  for_each_visible_tile(head, queries, multiplier.routines().lanes, add_tile);
  scale_by<T>(multiplier, q_sums, head.scale);
  multiplier.copy(q_sums, backward.q_gradient.row_range(queries));
}

class AttentionOperation : public Operation {
 public:
  AttentionOperation(const backend::Attention& kernel, const backend::Task& task, const Loops& loops)
      : kernel_(kernel), task_(task), multiplier_(loops) {}

  [[nodiscard]] double cost() const override {
    const Shape& q = task_.inputs[0].shape;
    return static_cast<double>(q[0] * q[1]) * cost_of(queries(), task_.inputs[1].shape[2]);
  }

 protected:
  [[nodiscard]] Index queries() const { return task_.inputs[0].shape[2]; }
  [[nodiscard]] double cost_of(Index query_count, Index keys) const {
    const Index depth = task_.inputs[0].shape[3] + task_.inputs[2].shape[3];
    return 300 + product_cost(detail::widened(task_.inputs[0].dtype), query_count, keys, depth + 16);
  }

  const backend::Attention& kernel_;
  const backend::Task& task_;
  Multiplier multiplier_;
};

template <class T>
class Forward final : public AttentionOperation {
 public:
  using AttentionOperation::AttentionOperation;

  void run(const Frame& frame, const Context& context) const override {
    const Heads heads(kernel_, task_, frame);
    const Pieces tiles{queries(), tile_size};
    const auto run_items = [&](Interval items) {
      for (Index item = items.start; item < items.stop; ++item) {
        // The last queries see the most keys, so they go first.
        run_tile(heads, item / tiles.count(), tiles[tiles.count() - 1 - item % tiles.count()]);
      }
    };
    for_each_range(context, heads.count() * tiles.count(), cost_of(tiles[0].size(), heads.keys_seen()), run_items);
  }

 private:
  void run_tile(const Heads& heads, Index index, Interval tile) const {
    const Head head = heads[index];
    const Matrix output = heads.of_queries(task_.outputs[0], index);
    const Matrix logsumexp = heads.of_queries(task_.outputs[1], index);
    if (queries() <= skinny_rows) return attend_few<T>(multiplier_, head, output, logsumexp);
    Upcoming upcoming;
    upcoming.add(output.row_range(tile));
    if (tile.start > 0) upcoming.add(head.q.row_range({tile.start - tile_size, tile.start}));
    // The two tiles that end a head share the fetching of the next.
    if (tile.start <= tile_size && index + 1 < heads.count()) {
      const Head next = heads[index + 1];
      if (tile.start == 0) upcoming.add(next.q.row_range({(queries() - 1) / tile_size * tile_size, queries()}));
      if (tile.stop == queries() || tile.start > 0) upcoming.add(leading_rows(next.k));
      if (tile.start == 0) upcoming.add(leading_rows(next.v));
    }
    attend_tile<T>(multiplier_, head, tile, output, logsumexp, upcoming);
  }
};

template <class T>
class Gradient final : public AttentionOperation {
 public:
  using AttentionOperation::AttentionOperation;

  void run(const Frame& frame, const Context& context) const override {
    const Heads heads(kernel_, task_, frame);
    for_each_range(context, heads.count(), passes * cost_of(queries(), heads.keys_seen()), [&](Interval items) {
      for (Index head = items.start; head < items.stop; ++head) run_head(heads, head);
    });
  }
  [[nodiscard]] double cost() const override { return passes * AttentionOperation::cost(); }

 private:
  /// The work, as a multiple of the forward kernel's.
  static constexpr double passes = 2.5;

  void run_head(const Heads& heads, Index index) const {
    Head head = heads[index];
    const Temporary k(multiplier_, head.k.row_range({0, heads.keys_seen()}));
    const Temporary v(multiplier_, head.v.row_range({0, heads.keys_seen()}));
    const auto saved = std::span(task_.inputs).last(3);
    const Temporary k_sums(dtype_of<T>, head.k.rows, head.k.columns);
    const Temporary v_sums(dtype_of<T>, head.v.rows, head.v.columns);
    clear(k_sums);
    clear(v_sums);
    std::tie(head.k, head.v) = std::pair<Matrix, Matrix>(k, v);
    const Backward backward{heads.of_queries(saved[0], index),
                            heads.of_queries(saved[1], index),
                            heads.of_queries(saved[2], index),
                            heads.of_queries(task_.outputs[0], index),
                            k_sums,
                            v_sums};
    Upcoming upcoming;
    upcoming.add(leading_rows(backward.q_gradient));
    for (const int i : {1, 2}) upcoming.add(leading_rows(heads.of_keys(task_.outputs[i], index)));
    if (index + 1 < heads.count()) {
      const Head next = heads[index + 1];
      for (const Matrix& matrix : {next.k, next.v, next.q}) upcoming.add(leading_rows(matrix));
      for (const int i : {0, 2}) upcoming.add(leading_rows(heads.of_queries(saved[i], index + 1)));
    }
    const Pieces tiles{queries(), tile_size};
    for (Index t = 0; t < tiles.count(); ++t) differentiate_tile<T>(multiplier_, head, tiles[t], backward, upcoming);
    multiplier_.copy(k_sums, heads.of_keys(task_.outputs[1], index));
    multiplier_.copy(v_sums, heads.of_keys(task_.outputs[2], index));
  }
};

template <template <class> class Pass>
OperationPtr prepare_pass(const backend::Attention& kernel, const backend::Task& task, const Loops& loops) {
  if (task.inputs[0].dtype == DType::f64) return std::make_unique<Pass<double>>(kernel, task, loops);
  return std::make_unique<Pass<float>>(kernel, task, loops);
}

}  // namespace
}  // namespace dense

OperationPtr prepare(const backend::Attention& kernel, const backend::Task& task, const Loops& loops) {
  return dense::prepare_pass<dense::Forward>(kernel, task, loops);
}

OperationPtr prepare(const backend::AttentionGradient& kernel, const backend::Task& task, const Loops& loops) {
  return dense::prepare_pass<dense::Gradient>(kernel.forward, task, loops);
}

}  // namespace dtensor::cpu
