#include "cpu/dense/attention.hpp"

#include <cmath>

namespace dtensor::cpu::dense {
namespace {

using backend::View;

/// Past any position, and small enough to add up.
constexpr Index far = Index{1} << 61;

template <class T, class M>
T masked(T score, M entry) {
  if constexpr (std::is_same_v<M, bool>) {
    return entry ? score : minus_infinity<T>;
  } else {
    const T added = detail::convert<T>(entry);
    return added == minus_infinity<T> ? added : score + added;
  }
}

template <class T, class M>
void apply_mask(const Matrix& mask, const Matrix& scores) {
  for (Index j = 0; j < mask.rows; ++j) {
    const M* const entries = row_of<const M>(mask, j);
    // A mask of padding is the same for all queries, and changes few keys.
    if (mask.column_stride == 0 && masked(T{0}, *entries) == 0) continue;
    T* const row = row_of<T>(scores, j);
    for (Index i = 0; i < mask.columns; ++i) {
      T& score = row[i * scores.column_stride];
      score = masked(score, entries[i * mask.column_stride]);
    }
  }
}

template <class T>
const SoftmaxSteps<T>& softmax_steps(const Routines& routines) {
  if constexpr (std::is_same_v<T, float>) {
    return routines.softmax_f32;
  } else {
    return routines.softmax_f64;
  }
}

}  // namespace

Queries::Queries(const backend::GeneralAttention& kernel, const backend::Task& task, const backend::Frame& frame,
                 Index batch, Interval heads, Interval positions)
    : kernel_(kernel.basic),
      task_(task),
      frame_(frame),
      batch_(batch),
      heads_(heads),
      positions_(positions),
      diagonal_(task.inputs[1].shape[2]),
      window_(2 * far) {
  if (!kernel_.causal) return;
  diagonal_ = task.inputs[0].origin[2] - task.inputs[1].origin[2];
  window_ = std::min(window_, kernel.window.value_or(window_));
  if (!kernel_.offset) return;
  const View& offsets = task.inputs[kernel_.masked ? 4 : 3];
  const Index at = offsets.shape.empty() ? 0 : batch * offsets.strides[0];
  diagonal_ += std::clamp(reinterpret_cast<const Index*>(frame.address(offsets))[at], -far, far);
}

Interval Queries::keys() const {
  const Index stop = std::clamp<Index>(positions_.stop + diagonal_, 0, task_.inputs[1].shape[2]);
  return {std::clamp<Index>(positions_.start + diagonal_ + 1 - window_, 0, stop), stop};
}

bool Queries::may_miss(Interval keys) const {
  return kernel_.masked || keys.stop > positions_.start + diagonal_ + 1 ||
         keys.start < positions_.stop + diagonal_ - window_;
}

Matrix Queries::matrix_at(const View& view, Index head) const {
  const Index offset = batch_ * view.strides[0] + head * view.strides[1];
  std::byte* const data = frame_.address(view) + (view.shape.elements() == 0 ? 0 : offset * size_of(view.dtype));
  if (view.shape.rank() == 3) return {data, view.dtype, view.shape[2], 1, view.strides[2], 1};
  return {data, view.dtype, view.shape[2], view.shape[3], view.strides[2], view.strides[3]};
}

Matrix Queries::rows(const View& view, Index head) const {
  return matrix_at(view, heads_.start + head).row_range(positions_);
}

Matrix Queries::key_rows(const View& view) const {
  return matrix_at(view, (heads_.start + task_.inputs[0].origin[1]) / kernel_.group - task_.inputs[1].origin[1]);
}

void Queries::read(const Multiplier& multiplier, const View& view, const Matrix& to) const {
  const Pieces parts{count(), positions_.size()};
  for (Index head = 0; head < heads_.size(); ++head) multiplier.copy(rows(view, head), to.row_range(parts[head]));
}

void Queries::write(const Multiplier& multiplier, const Matrix& from, const View& view) const {
  const Pieces parts{count(), positions_.size()};
  for (Index head = 0; head < heads_.size(); ++head) multiplier.copy(from.row_range(parts[head]), rows(view, head));
}

template <class T>
void Queries::hide_in_head(Index head, Interval keys, Interval positions, const Matrix& scores) const {
  if (kernel_.masked) {
    const Matrix mask = matrix_at(task_.inputs[3], head).block(positions, keys).transposed();
    visit_dtype(mask.dtype, [&]<class M>(M) {
      if constexpr (is_float(dtype_of<M>) || std::is_same_v<M, bool>) apply_mask<T, M>(mask, scores);
    });
  }
  const auto hide_from = [&](Index key, Index start, Index stop) {
    T* const row = row_of<T>(scores, key - keys.start);
    for (Index i = std::max(start, positions.start); i < std::min(stop, positions.stop); ++i) {
      row[(i - positions.start) * scores.column_stride] = minus_infinity<T>;
    }
  };
  for (Index key = std::max(keys.start, positions.start + diagonal_ + 1); key < keys.stop; ++key) {
    hide_from(key, 0, key - diagonal_);
  }
  for (Index key = keys.start; key < std::min(keys.stop, positions.stop + diagonal_ - window_); ++key) {
    hide_from(key, key - diagonal_ + window_, positions.stop);
  }
}

void Queries::hide(Interval keys, Index first, const Matrix& scores) const {
  if (!may_miss(keys)) return;
  const Interval positions{positions_.start + first, positions_.stop};
  const Pieces parts{count() - first, positions.size()};
  const auto in_head = scores.dtype == DType::f64 ? &Queries::hide_in_head<double> : &Queries::hide_in_head<float>;
  for (Index i = 0; i < heads_.size(); ++i)
    (this->*in_head)(heads_.start + i, keys, positions, scores.column_range(parts[i]));
}

void Queries::for_each_tile(Interval all, Index lanes, detail::FunctionRef<void(Interval, Index)> visit) const {
  const Index seen_by_first = positions_.start + diagonal_ + 1;
  for (Interval keys{all.start, all.start}; keys.stop < all.stop;) {
    // Shorter tiles follow the diagonal more closely.
    const Index length = keys.stop + tile_size <= seen_by_first ? tile_size : tile_size / 2;
    keys = {keys.stop, std::min(all.stop, keys.stop + length)};
    visit(keys, heads_.size() > 1 ? 0 : std::max<Index>(0, keys.start + 1 - seen_by_first) / lanes * lanes);
  }
}

template <class T>
AttentionOperation<T>::AttentionOperation(const backend::GeneralAttention& kernel, const backend::Task& task,
                                          const Loops& loops)
    : kernel_(kernel), task_(task), multiplier_(loops), steps_(softmax_steps<T>(multiplier_.routines())) {}

template <class T>
double AttentionOperation<T>::cost() const {
  return static_cast<double>(q_shape()[0] * q_shape()[1]) * cost_of(q_shape()[2], task_.inputs[1].shape[2]);
}

template <class T>
double AttentionOperation<T>::cost_of(Index queries, Index keys) const {
  return 300 + product_cost(dtype_of<T>, queries, keys, q_shape()[3] + task_.inputs[2].shape[3] + 16);
}

template <class T>
void AttentionOperation<T>::Normalizers::take_logarithms(Index count) {
  for (Index i = 0; i < count; ++i) {
    if (totals()[i] == 0) {
      tops()[i] = -minus_infinity<T>;
    } else {
      totals()[i] = std::log(totals()[i]);
    }
  }
}

template <class T>
AttentionOperation<T>::Columns::Columns(const Multiplier& multiplier, Index count, Index depth)
    : Temporary(dtype_of<T>, depth, round_up(count, multiplier.lanes())) {
  if (columns != count) clear(*this);
}

template <class T>
void AttentionOperation<T>::scale(const Matrix& matrix) const {
  const auto factor = static_cast<T>(kernel_.basic.scale);
  steps_.scale_rows(matrix, &factor, 0);
}

template <class T>
void AttentionOperation<T>::attend(const Queries& queries, const Matrix& q, Interval keys, Normalizers& normalizers,
                                   const Matrix& sums, Upcoming& upcoming) const {
  const Matrix k = queries.k();
  const Matrix v = queries.v().column_range({0, sums.columns});
  const Temporary tile(dtype_of<T>, tile_size, q.columns);
  T shrinks[tile_size];
  clear(sums);
  queries.for_each_tile(keys, multiplier_.lanes(), [&](Interval some, Index first) {
    const Matrix scores = tile.block({0, some.size()}, {first, q.columns});
    const Matrix changed = sums.row_range({first, sums.rows});
    multiplier_.multiply(k.row_range(some), q.column_range({first, q.columns}), scores, {.upcoming = &upcoming});
    queries.hide(some, first, scores);
    steps_.exponentiate_columns(scores, normalizers.tops() + first, normalizers.totals() + first, shrinks);
    if (some.start > keys.start) steps_.scale_rows(changed, shrinks, 1);
    add_weighted({queries, some, first}, scores.column_range({0, changed.rows}).transposed(), v.row_range(some),
                 changed, &upcoming);
  });
}

template <class T>
void AttentionOperation<T>::add_weighted(const Pairs& pairs, const Matrix& weights, const Matrix& rows,
                                         const Matrix& sums, Upcoming* upcoming) const {
  const Multiplier::Options adding{.add = true, .upcoming = upcoming};
  const bool is_plain = rows.dtype == dtype_of<T> && rows.column_stride == 1;
  if (!pairs.queries.may_miss(pairs.keys) || (is_plain && steps_.is_finite(rows))) {
    return multiplier_.multiply(weights, rows, sums, adding);
  }
  const Temporary finite(multiplier_, rows);
  if (!steps_.is_finite(finite)) {
    const Temporary hidden(dtype_of<T>, weights.rows, weights.columns);
    clear(hidden);
    pairs.queries.hide(pairs.keys, pairs.first, pairs.by_query ? hidden.transposed() : Matrix(hidden));
    for (Index j = 0; j < finite.rows; ++j) {
      const Matrix row = finite.row_range({j, j + 1});
      if (steps_.is_finite(row)) continue;
      for (Index i = 0; i < sums.rows; ++i) {
        if (row_of<T>(hidden, i)[j] == minus_infinity<T>) continue;
        multiplier_.multiply(weights.block({i, i + 1}, {j, j + 1}), row, sums.row_range({i, i + 1}), adding);
      }
      clear(row);
    }
  }
  multiplier_.multiply(weights, finite, sums, adding);
}

template class AttentionOperation<float>;
template class AttentionOperation<double>;

}  // namespace dtensor::cpu::dense
