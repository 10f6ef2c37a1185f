// Eigenvalues of a large real symmetric matrix: reflections make it tridiagonal, and rotations make that diagonal.
#include <cmath>
#include <numeric>

#include "cpu/matrices/factorizer.hpp"

namespace dtensor::cpu::matrices {
namespace {

/// The reflections that are applied together.
constexpr Index reflections_at_once = 32;

double& entry_of(const Matrix& m, Index row, Index column = 0) { return *reinterpret_cast<double*>(m.at(row, column)); }

/// Turns the columns of a matrix. Rotations are collected, and each thread takes them all through a few rows at a time.
class Rotator {
 public:
  Rotator(const dense::Multiplier& multiplier, const Context& context, const Matrix& z)
      : multiplier_(multiplier),
        context_(context),
        rows_{z.rows, multiplier.panel_width(DType::f64)},
        columns_(z.columns),
        panels_(DType::f64, rows_.count(), z.columns * rows_.length) {
    multiplier.routines().pack(z.transposed(), panels_.data, panels_.row_stride);
  }

  /// The rotations that are added next turn columns `last - 1` and `last`, and then each pair before.
  void begin_sweep(Index last) {
    constexpr std::size_t cached = 16384;
    if (rotations_.size() >= cached) flush();
    sweeps_.push_back({last, 0});
  }
  void add(dense::Rotation rotation) {
    rotations_.push_back(rotation);
    ++sweeps_.back().count;
  }

  /// Column j of `to` becomes column `order[j]`.
  void finish(const std::vector<Index>& order, const Matrix& to) {
    flush();
    for (Index j = 0; j < columns_; ++j) {
      for (Index i = 0; i < rows_.count(); ++i)
        std::copy_n(&entry_of(panels_, i, order[j] * rows_.length), rows_[i].size(), &entry_of(to, rows_[i].start, j));
    }
  }

 private:
  struct Sweep {
    Index last;
    Index count;
  };

  void flush() {
    context_.parallel_for(rows_.count(), [&](Index i) {
      const dense::Rotation* next = rotations_.data();
      for (const Sweep& sweep : sweeps_) {
        multiplier_.routines().rotate(&entry_of(panels_, i, sweep.last * rows_.length), next, sweep.count);
        next += sweep.count;
      }
    });
    rotations_.clear();
    sweeps_.clear();
  }

  const dense::Multiplier& multiplier_;
  const Context& context_;
  dense::Pieces rows_;
  Index columns_;
  dense::Temporary panels_;
  std::vector<dense::Rotation> rotations_;
  std::vector<Sweep> sweeps_;
};

/// One QL step with Wilkinson's shift on the rows `first` to `last`. `below[i]` joins rows i and i + 1.
void chase_bulge(double* diagonal, double* below, Index first, Index last, Rotator& rotator) {
  const double gap = (diagonal[first + 1] - diagonal[first]) / (2 * below[first]);
  double lead = diagonal[last] - diagonal[first] + below[first] / (gap + std::copysign(std::hypot(gap, 1.0), gap));
  dense::Rotation turn{1, 1};
  double moved = 0;
  rotator.begin_sweep(last);
  for (Index i = last - 1; i >= first; --i) {
    const double bulge = turn.sine * below[i];
    const double kept = turn.cosine * below[i];
    double length = std::sqrt(bulge * bulge + lead * lead);
    if (length < 1e-140) length = std::hypot(bulge, lead);
    below[i + 1] = i + 1 == last ? 0 : length;
    diagonal[i + 1] -= moved;
    if (length == 0) return;  // The matrix has fallen apart here.
    turn = {lead / length, bulge / length};
    rotator.add(turn);
    const double mixed = (diagonal[i] - diagonal[i + 1]) * turn.sine + 2 * turn.cosine * kept;
    moved = turn.sine * mixed;
    diagonal[i + 1] += moved;
    lead = turn.cosine * mixed - kept;
  }
  diagonal[first] -= moved;
  below[first] = lead;
}

/// For entries of at most about `size`. Returns whether it converged.
bool diagonalize(double* diagonal, double* below, Index size, Rotator& rotator) {
  constexpr double epsilon = std::numeric_limits<double>::epsilon();
  const auto is_negligible = [&](Index i) {
    return std::abs(below[i]) <= epsilon * (std::abs(diagonal[i]) + std::abs(diagonal[i + 1]) + epsilon) / 2;
  };
  for (Index first = 0, steps_left = 30 * size; first + 1 < size;) {
    Index last = first;
    while (last + 1 < size && !is_negligible(last)) ++last;
    if (last == first) {
      ++first;
    } else {
      if (steps_left-- == 0) return false;
      chase_bulge(diagonal, below, first, last, rotator);
    }
  }
  return true;
}

}  // namespace

/// The reflection of column j is left below its diagonal. Within a block of columns, the matrix is a - pairs swappedᵀ.
void Factorizer::tridiagonalize(const Matrix& a, double* diagonal, const Matrix& below, const Matrix& scales) const {
  const Index n = a.rows;
  const Columns pairs(DType::f64, n, 2 * reflections_at_once);
  const Columns swapped(DType::f64, n, 2 * reflections_at_once);
  const Columns dots(DType::f64, 2 * reflections_at_once, 1);
  for (Index start = 0; start < n; start += reflections_at_once) {
    const Index stop = std::min(n, start + reflections_at_once);
    for (Index j = start; j < stop; ++j) {
      const Interval done{0, 2 * (j - start)};
      const Interval rest{j + 1, n};
      multiply({pairs.block({j, n}, done)}, swapped.block({j, j + 1}, done).transposed(), a.block({j, n}, {j, j + 1}),
               Update::subtract);
      diagonal[j] = entry_of(a, j, j);
      if (rest.size() == 0) return;
      const Matrix v = a.block(rest, {j, j + 1});
      const Matrix w = pairs.block(rest, {done.stop + 1, done.stop + 2});
      small_householder(v, scales.row_range({j, j + 1}), below.row_range({j, j + 1}));
      multiply({a.block(rest, rest).transposed()}, v, w, Update::assign);
      multiply({swapped.block(rest, done).transposed()}, v, dots.row_range(done), Update::assign);
      multiply({pairs.block(rest, done)}, dots.row_range(done), w, Update::subtract);
      const double scale = entry_of(scales, j);
      const double* const along = &entry_of(v, 0);
      double* const image = &entry_of(w, 0);
      const double share = scale / 2 * std::inner_product(along, along + v.rows, image, 0.0);
      for (Index i = 0; i < v.rows; ++i) image[i] = scale * (image[i] - share * along[i]);
      copy({v}, pairs.block(rest, {done.stop, done.stop + 1}));
      copy({w}, swapped.block(rest, {done.stop, done.stop + 1}));
      copy({v}, swapped.block(rest, {done.stop + 1, done.stop + 2}));
    }
    const Interval later{stop, n};
    multiply({pairs.row_range(later)}, swapped.row_range(later).transposed(), a.block(later, later), Update::subtract);
  }
}

/// Each block of reflections is 1 - v t vᵀ.
void Factorizer::multiply_reflections(const Matrix& a, const Matrix& scales, const Matrix& q) const {
  const Index n = a.rows;
  clear_columns(q);
  for (Index j = 0; j < n; ++j) entry_of(q, j, j) = 1;
  const dense::Pieces blocks{n - 1, reflections_at_once};
  for (Index b = blocks.count(); b-- > 0;) {
    const Interval rest{blocks[b].start + 1, n};
    const Matrix v = a.block(rest, blocks[b]);
    for (Index j = 0; j < v.columns; ++j) clear_columns(v.block({0, j}, {j, j + 1}));
    const Columns gram(DType::f64, v.columns, v.columns);
    const Columns t(DType::f64, v.columns, v.columns);
    multiply({v.transposed()}, v, gram, Update::assign);
    clear_columns(t);
    for (Index j = 0; j < v.columns; ++j) {
      const double scale = entry_of(t, j, j) = entry_of(scales, blocks[b].start + j);
      for (Index k = 0; k < j; ++k) {
        for (Index i = 0; i <= k; ++i) entry_of(t, i, j) -= scale * entry_of(t, i, k) * entry_of(gram, k, j);
      }
    }
    const Columns dots(DType::f64, v.columns, rest.size());
    const Columns weights(DType::f64, v.columns, rest.size());
    multiply({v.transposed()}, q.block(rest, rest), dots, Update::assign);
    multiply({t}, dots, weights, Update::assign);
    multiply({v}, weights, q.block(rest, rest), Update::subtract);
  }
}

void Factorizer::eigh(const Matrix& a, double* values) const {
  const Index n = a.rows;
  if (is_complex(a.dtype) || n <= small_triangle) return small_eigh(a, values);
  for (Index j = 0; j + 1 < n; ++j)
    multiplier_.copy(a.block({j + 1, n}, {j, j + 1}).transposed(), a.block({j, j + 1}, {j + 1, n}));
  const std::span entries(&entry_of(a, 0), n * n);
  const auto give_up = [&] {
    std::ranges::fill(entries, std::numeric_limits<double>::quiet_NaN());
    std::fill_n(values, n, entries[0]);
  };
  if (!std::ranges::all_of(entries, [](double x) { return std::isfinite(x); })) return give_up();
  const int exponent = normalize(a);
  const Columns diagonal(DType::f64, n, 1);
  const Columns below(DType::f64, n, 1);
  const Columns scales(DType::f64, n, 1);
  const Columns q(DType::f64, n, n);
  tridiagonalize(a, &entry_of(diagonal, 0), below, scales);
  multiply_reflections(a, scales, q);
  Rotator rotator(multiplier_, context_, q);
  if (!diagonalize(&entry_of(diagonal, 0), &entry_of(below, 0), n, rotator)) return give_up();
  std::vector<Index> order(n);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](Index j) { return entry_of(diagonal, j); });
  for (Index j = 0; j < n; ++j) values[j] = std::ldexp(entry_of(diagonal, order[j]), exponent);
  rotator.finish(order, a);
}

}  // namespace dtensor::cpu::matrices
