// Attention, shared among threads by tiles of queries and, where those are few, by stretches of keys.
#include <cmath>

#include "cpu/dense/attention.hpp"

namespace dtensor::cpu {
namespace dense {
namespace {

using backend::Frame;

template <class T>
class Forward final : public AttentionOperation<T> {
  using Base = AttentionOperation<T>;
  using Base::kernel_, Base::task_, Base::multiplier_, Base::steps_, Base::q_shape;
  using typename Base::Normalizers;

 public:
  Forward(const backend::GeneralAttention& kernel, const backend::Task& task, const Loops& loops)
      : Base(kernel, task, loops), tiles_{q_shape()[2], tile_size} {
    // Heads that read the same keys fill a tile together, and so read them once.
    const Index group = kernel.basic.group;
    const Index origin = task.inputs[0].origin[1];
    for (Index head = 0; head < q_shape()[1]; head = heads_.back().stop) {
      const Index end_of_group = (head + origin) / group * group + group - origin;
      heads_.push_back({head, std::min({head + tile_size / tiles_[0].size(), end_of_group, q_shape()[1]})});
    }
  }

  void run(const Frame& frame, const Context& context) const override {
    Index most_keys = 0;
    for (Index batch = 0; batch < q_shape()[0]; ++batch) {
      most_keys = std::max(most_keys, queries_of(batch * count() / q_shape()[0], frame).keys().size());
    }
    if (tiles_.count() == 1 && most_keys > stretch_keys && count() < enough_items) {
      return run_by_stretches(most_keys, frame, context);
    }
    const double cost = this->cost_of(heads_[0].size() * tiles_[0].size(), most_keys);
    for_each_range(context, count(), cost, [&](Interval items) {
      for (Index item = items.start; item < items.stop; ++item) {
        const Queries queries = queries_of(item, frame);
        const Temporary sums(dtype_of<T>, queries.count(), width());
        Normalizers normalizers;
        Upcoming upcoming = upcoming_after(item, queries, frame);
        take_in(queries, queries.keys(), normalizers, sums, upcoming);
        finish(queries, normalizers, sums);
      }
    });
  }

 private:
  /// The fewest keys that are worth a thread.
  static constexpr Index stretch_keys = 1024;
  static constexpr Index enough_items = 64;

  [[nodiscard]] Index width() const { return task_.inputs[2].shape[3]; }
  [[nodiscard]] Index count() const { return q_shape()[0] * std::ssize(heads_) * tiles_.count(); }

  /// The last queries see the most keys, so they go first.
  [[nodiscard]] Queries queries_of(Index item, const Frame& frame) const {
    const Index head = item / tiles_.count();
    return {kernel_,
            task_,
            frame,
            head / std::ssize(heads_),
            heads_[head % std::ssize(heads_)],
            tiles_[tiles_.count() - 1 - item % tiles_.count()]};
  }

  [[nodiscard]] Upcoming upcoming_after(Index item, const Queries& queries, const Frame& frame) const {
    Upcoming upcoming;
    if (queries.count() <= skinny_rows) return upcoming;
    upcoming.add(queries.rows(task_.outputs[0]));
    if (item + 1 == count()) return upcoming;
    upcoming.add(queries_of(item + 1, frame).rows(task_.inputs[0]));
    // The two tiles that end a head share the fetching of the next.
    const Index left = tiles_.count() - item % tiles_.count();
    if (left > 2 || item + left == count()) return upcoming;
    const Queries next = queries_of(item + left, frame);
    if (left == 2 || tiles_.count() == 1) upcoming.add(leading_rows(next.k(), next.keys()));
    if (left == 1) upcoming.add(leading_rows(next.v(), next.keys()));
    return upcoming;
  }

  void take_in(const Queries& queries, Interval keys, Normalizers& normalizers, const Matrix& sums,
               Upcoming& upcoming) const {
    if (queries.count() <= skinny_rows) return take_in_by_rows(queries, keys, normalizers, sums);
    const typename Base::Columns q(multiplier_, queries.count(), q_shape()[3]);
    queries.read(multiplier_, task_.inputs[0], q.transposed());
    this->scale(q);
    this->attend(queries, q, keys, normalizers, sums, upcoming);
  }

  /// For a few queries, as in decoding: whole rows of scores, with keys and values streamed once.
  void take_in_by_rows(const Queries& queries, Interval keys, Normalizers& normalizers, const Matrix& sums) const {
    const Temporary q(dtype_of<T>, queries.count(), q_shape()[3]);
    const Temporary padded(dtype_of<T>, q.rows, round_up(keys.size(), multiplier_.lanes()));
    const Matrix scores = padded.column_range({0, keys.size()});
    queries.read(multiplier_, task_.inputs[0], q);
    this->scale(q);
    multiplier_.multiply(q, queries.k().row_range(keys).transposed(), scores, {});
    queries.hide(keys, 0, scores.transposed());
    for (Index i = 0; i < q.rows; ++i) {
      T* const row = row_of<T>(padded, i);
      std::fill(row + scores.columns, row + padded.columns, minus_infinity<T>);
      const auto [top, total] = steps_.exponentiate_row(row, padded.columns);
      normalizers.tops()[i] = total == 0 ? minus_infinity<T> : top;
      normalizers.totals()[i] = total;
    }
    multiplier_.multiply(scores, queries.v().row_range(keys), sums, {});
    if (!queries.may_miss(keys) || steps_.is_finite(sums)) return;
    clear(sums);
    queries.for_each_tile(keys, tile_size, [&](Interval some, Index /*first*/) {
      this->add_weighted({queries, some}, scores.column_range({some.start - keys.start, some.stop - keys.start}),
                         queries.v().row_range(some), sums, nullptr);
    });
  }

  /// The cut depends on sizes and positions alone, and so does the rounding.
  void run_by_stretches(Index most_keys, const Frame& frame, const Context& context) const {
    const Index length = std::max(stretch_keys, round_up(most_keys * count() / (2 * enough_items), tile_size));
    const Index stretches = detail::ceil_divide(most_keys, length);
    const Index rows = std::min(tile_size, kernel_.basic.group * q_shape()[2]);
    const Temporary all_sums(dtype_of<T>, count() * stretches * rows, width());
    const Scratch room(count() * stretches * Index{sizeof(Normalizers)});
    auto* const parts = room.data<Normalizers>();
    const auto sums_of = [&](Index part, const Queries& queries) {
      return all_sums.row_range({part * rows, part * rows + queries.count()});
    };
    context.parallel_for(count() * stretches, [&](Index part) {
      const Queries queries = queries_of(part / stretches, frame);
      const Index start = std::min(queries.keys().start + part % stretches * length, queries.keys().stop);
      Upcoming upcoming;
      take_in(queries, {start, std::min(start + length, queries.keys().stop)}, *std::construct_at(parts + part),
              sums_of(part, queries), upcoming);
    });
    const double cost = static_cast<double>(stretches * rows * width()) / 4;
    for_each_range(context, count(), cost, [&](Interval items) {
      for (Index item = items.start; item < items.stop; ++item) {
        const Queries queries = queries_of(item, frame);
        const Index first = item * stretches;
        for (Index part = first + 1; part < first + stretches; ++part) {
          join(parts[first], sums_of(first, queries), parts[part], sums_of(part, queries));
        }
        finish(queries, parts[first], sums_of(first, queries));
      }
    });
  }

  static void join(Normalizers& all, const Matrix& sums, Normalizers& more, const Matrix& more_sums) {
    for (Index i = 0; i < sums.rows; ++i) {
      if (more.totals()[i] == 0) continue;
      const T top = std::max(all.tops()[i], more.tops()[i]);
      const T shrink = std::exp(all.tops()[i] - top);
      const T factor = std::exp(more.tops()[i] - top);
      all.tops()[i] = top;
      all.totals()[i] = all.totals()[i] * shrink + more.totals()[i] * factor;
      T* const row = row_of<T>(sums, i);
      for (Index j = 0; j < sums.columns; ++j) row[j] = row[j] * shrink + row_of<T>(more_sums, i)[j] * factor;
    }
  }

  void finish(const Queries& queries, Normalizers& normalizers, const Matrix& sums) const {
    T factors[tile_size];
    for (Index i = 0; i < sums.rows; ++i) factors[i] = normalizers.totals()[i] == 0 ? 0 : 1 / normalizers.totals()[i];
    steps_.scale_rows(sums, factors, 1);
    queries.write(multiplier_, sums, task_.outputs[0]);

    normalizers.take_logarithms(sums.rows);
    const bool keeps_addends = task_.outputs[1].shape.rank() == 4;
    for (Index i = 0; i < sums.rows && !keeps_addends; ++i) normalizers.tops()[i] += normalizers.totals()[i];
    queries.write(multiplier_, normalizers.matrix(sums.rows, keeps_addends ? 2 : 1), task_.outputs[1]);
  }

  Pieces tiles_;
  std::vector<Interval> heads_;
};

}  // namespace
}  // namespace dense

OperationPtr prepare(const backend::GeneralAttention& kernel, const backend::Task& task, const Loops& loops) {
  return dense::prepare_pass<dense::Forward>(kernel, task, loops);
}

OperationPtr prepare(const backend::Attention& kernel, const backend::Task& task, const Loops& loops) {
  return prepare(backend::GeneralAttention{kernel}, task, loops);
}

}  // namespace dtensor::cpu
