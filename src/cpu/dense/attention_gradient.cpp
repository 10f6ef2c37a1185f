// The gradient of attention, which computes each tile of weights again.
#include <cmath>

#include "cpu/dense/attention.hpp"

namespace dtensor::cpu {
namespace dense {
namespace {

using backend::Frame;
using backend::View;

template <class T>
class Gradient final : public AttentionOperation<T> {
  using Base = AttentionOperation<T>;
  using Base::kernel_, Base::task_, Base::multiplier_, Base::steps_, Base::q_shape;
  using typename Base::Columns;
  using typename Base::Normalizers;

 public:
  using Base::Base;

  void run(const Frame& frame, const Context& context) const override {
    const double head_cost = cost() / static_cast<double>(heads());
    for_each_range(context, heads(), head_cost, [&](Interval items) {
      for (Index head = items.start; head < items.stop; ++head) run_head(head, frame);
    });
  }
  [[nodiscard]] double cost() const override { return passes * Base::cost(); }

 private:
  /// The work, as a multiple of the forward kernel's.
  static constexpr double passes = 2.5;
  /// Up to here, rounding a logsumexp changes the weights about as much as rounding the scores does.
  static constexpr T most_trusted = 64;

  [[nodiscard]] Index heads() const { return q_shape()[0] * q_shape()[1]; }
  [[nodiscard]] const View& output() const { return task_.inputs[task_.inputs.size() - 3]; }
  [[nodiscard]] const View& logsumexp() const { return task_.inputs[task_.inputs.size() - 2]; }
  [[nodiscard]] const View& output_gradient() const { return task_.inputs.back(); }

  [[nodiscard]] Queries queries_of(Index head, Interval positions, const Frame& frame) const {
    return {kernel_, task_, frame, head / q_shape()[1], {head % q_shape()[1], head % q_shape()[1] + 1}, positions};
  }

  /// The keys that a head's queries see, from key `first` on, and the gradients of all.
  struct Keys {
    Index first;
    Matrix k;
    Matrix v;
    Matrix k_sums;
    Matrix v_sums;
  };

  void run_head(Index head, const Frame& frame) const {
    const Interval positions{0, q_shape()[2]};
    const Queries all = queries_of(head, positions, frame);
    const Temporary k(multiplier_, all.k().row_range(all.keys()));
    const Temporary v(multiplier_, all.v().row_range(all.keys()));
    const Temporary k_sums(dtype_of<T>, all.k().rows, k.columns);
    const Temporary v_sums(dtype_of<T>, all.k().rows, v.columns);
    clear(k_sums);
    clear(v_sums);
    Upcoming upcoming;
    upcoming.add(leading_rows(all.rows(task_.outputs[0]), positions));
    for (const int i : {1, 2}) upcoming.add(leading_rows(all.key_rows(task_.outputs[i]), all.keys()));
    if (head + 1 < heads()) {
      const Queries next = queries_of(head + 1, positions, frame);
      for (const Matrix& matrix : {next.k(), next.v()}) upcoming.add(leading_rows(matrix, next.keys()));
      for (const View* view : {task_.inputs.data(), &output(), &output_gradient()}) {
        upcoming.add(leading_rows(next.rows(*view), positions));
      }
    }
    const Pieces tiles{positions.stop, tile_size};
    for (Index t = 0; t < tiles.count(); ++t) {
      run_tile(queries_of(head, tiles[t], frame), {all.keys().start, k, v, k_sums, v_sums}, upcoming);
    }
    multiplier_.copy(k_sums, all.key_rows(task_.outputs[1]));
    multiplier_.copy(v_sums, all.key_rows(task_.outputs[2]));
  }

  /// The two addends of each query's logsumexp.
  Normalizers normalizers_of(const Queries& queries, const Matrix& q, Upcoming& upcoming) const {
    Normalizers saved;
    const Matrix given = queries.rows(logsumexp());
    multiplier_.copy(given, saved.matrix(given.rows, given.columns));
    const auto is_coarse = [](T value) { return std::isfinite(value) && std::abs(value) > most_trusted; };
    if (given.columns == 2 || std::none_of(saved.tops(), saved.tops() + given.rows, is_coarse)) return saved;
    Normalizers found;
    this->attend(queries, q, queries.keys(), found, Temporary(dtype_of<T>, given.rows, 0), upcoming);
    found.take_logarithms(given.rows);
    return found;
  }

  void run_tile(const Queries& queries, const Keys& head, Upcoming& upcoming) const {
    const Index count = queries.count();
    const Temporary q_rows(multiplier_, queries.rows(task_.inputs[0]));
    this->scale(q_rows);
    const Columns q(multiplier_, count, q_rows.columns);
    multiplier_.copy(q_rows.transposed(), q.column_range({0, count}));
    const Temporary gradient_rows(multiplier_, queries.rows(output_gradient()));
    const Columns gradient(multiplier_, count, gradient_rows.columns);
    multiplier_.copy(gradient_rows.transposed(), gradient.column_range({0, count}));
    Normalizers addends = normalizers_of(queries, q, upcoming);
    // The output times its gradient is the mean that the softmax takes off the gradients of its weights.
    T means[tile_size] = {};
    steps_.dot_rows(Temporary(multiplier_, queries.rows(output())), gradient_rows, means);
    const Temporary weight_tile(dtype_of<T>, tile_size, q.columns);
    const Temporary slope_tile(dtype_of<T>, tile_size, q.columns);
    const Temporary q_sums(dtype_of<T>, count, q_rows.columns);
    clear(q_sums);

    queries.for_each_tile(queries.keys(), multiplier_.lanes(), [&](Interval keys, Index first) {
      const Interval held{keys.start - head.first, keys.stop - head.first};
      const Interval columns{first, q.columns};
      const Matrix weights = weight_tile.block({0, keys.size()}, columns);
      const Matrix slopes = slope_tile.block({0, keys.size()}, columns);
      multiplier_.multiply(head.k.row_range(held), q.column_range(columns), weights, {.upcoming = &upcoming});
      queries.hide(keys, first, weights);
      multiplier_.multiply(head.v.row_range(held), gradient.column_range(columns), slopes, {.upcoming = &upcoming});
      steps_.differentiate_columns(weights, slopes, addends.tops() + first, addends.totals() + first, means + first);
      const Interval rows{first, count};
      const Interval unpadded{0, rows.size()};
      const typename Base::Pairs by_key{queries, keys, first, false};
      this->add_weighted(by_key, weights.column_range(unpadded), gradient_rows.row_range(rows),
                         head.v_sums.row_range(keys), &upcoming);
      this->add_weighted(by_key, slopes.column_range(unpadded), q_rows.row_range(rows), head.k_sums.row_range(keys),
                         &upcoming);
      this->add_weighted({queries, keys, first}, slopes.column_range(unpadded).transposed(), head.k.row_range(held),
                         q_sums.row_range(rows), &upcoming);
    });
    this->scale(q_sums);
    multiplier_.copy(q_sums, queries.rows(task_.outputs[0]));
  }
};

}  // namespace
}  // namespace dense

OperationPtr prepare(const backend::GeneralAttentionGradient& kernel, const backend::Task& task, const Loops& loops) {
  return dense::prepare_pass<dense::Gradient>(kernel.forward, task, loops);
}

OperationPtr prepare(const backend::AttentionGradient& kernel, const backend::Task& task, const Loops& loops) {
  return prepare(backend::GeneralAttentionGradient{{kernel.forward}}, task, loops);
}

}  // namespace dtensor::cpu
