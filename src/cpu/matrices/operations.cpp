// Factorize and TriangularSolve. Each matrix is copied to scratch memory in double precision, and worked on there.
#include <numeric>

#include "cpu/dense/operand.hpp"
#include "cpu/matrices/factorizer.hpp"

namespace dtensor::cpu {
namespace matrices {
namespace {

using backend::View;

/// The views of a task as batches of matrices. A vector is one column, and a number is 1 by 1.
class Batch {
 public:
  explicit Batch(const backend::Task& task)
      : views_(views_of(task)),
        rank_(task.inputs[0].shape.rank() - 2),
        nest_(slice(views_[0].shape, 0, rank_), batch_strides(), Nest::Order::row_major) {}

  [[nodiscard]] Index size() const { return nest_.size(); }

  /// The inputs and then the outputs.
  [[nodiscard]] detail::SmallVector<Matrix, 4> at(Index position, const backend::Frame& frame) const {
    Offsets offsets(views_.size(), 0);
    nest_.advance(position, offsets);
    detail::SmallVector<Matrix, 4> found;
    for (const View& view : views_) {
      const auto entry = [&](const Shape& list, int dim) { return rank_ + dim < list.rank() ? list[rank_ + dim] : 1; };
      found.push_back({frame.address(view) + offsets[found.size()] * size_of(view.dtype), view.dtype,
                       entry(view.shape, 0), entry(view.shape, 1), entry(view.strides, 0), entry(view.strides, 1)});
    }
    return found;
  }

 private:
  static std::vector<View> views_of(const backend::Task& task) {
    std::vector<View> views = task.inputs;
    views.insert(views.end(), task.outputs.begin(), task.outputs.end());
    return views;
  }
  [[nodiscard]] std::vector<Shape> batch_strides() const {
    std::vector<Shape> strides;
    for (const View& view : views_) strides.push_back(slice(view.strides, 0, rank_));
    return strides;
  }

  std::vector<View> views_;
  int rank_;
  Nest nest_;
};

constexpr DType working_dtype(DType dtype) { return is_complex(dtype) ? DType::c128 : DType::f64; }

/// Threads share the items, or if there is only one, its products.
void for_each_share(const Context& context, Index count, double cost,
                    detail::FunctionRef<void(Interval, const Context&)> body) {
  if (count == 1) return body({0, 1}, context);
  dense::for_each_range(context, count, cost, [&](Interval items) { body(items, Context()); });
}

class FactorizeOperation final : public Operation {
 public:
  FactorizeOperation(backend::Factorize::Kind kind, const backend::Task& task, const Loops& loops)
      : kind_(kind), batch_(task), multiplier_(loops) {
    const Shape& shape = task.inputs[0].shape;
    cost_ = 5 * dense::product_cost(DType::f64, shape[-2], shape[-1], shape[-1]);
  }

  void run(const backend::Frame& frame, const Context& context) const override {
    for_each_share(context, batch_.size(), cost_, [&](Interval items, const Context& threads) {
      for (Index item = items.start; item < items.stop; ++item) factor({multiplier_, threads}, batch_.at(item, frame));
    });
  }
  [[nodiscard]] double cost() const override { return cost_ * static_cast<double>(batch_.size()); }

 private:
  using Kind = backend::Factorize::Kind;

  void factor(const Factorizer& factorizer, std::span<const Matrix> views) const {
    const Columns a(working_dtype(views[0].dtype), views[0].rows, views[0].columns);
    factorizer.copy({kind_ == Kind::cholesky ? views[0].transposed() : views[0]}, a);
    const std::span<const Matrix> results = views.subspan(1);
    if (kind_ == Kind::cholesky) return cholesky(factorizer, a, results[0]);
    if (kind_ == Kind::lu) return lu(factorizer, a, results);
    if (kind_ == Kind::householder) return householder(factorizer, a, results);
    const Columns values(DType::f64, a.columns, 1);
    if (kind_ == Kind::svd) return svd(factorizer, a, values, results);
    factorizer.eigh(a, reinterpret_cast<double*>(values.data));
    multiplier_.copy(values, results[0]);
    multiplier_.copy(a, results[1]);
  }

  /// `a` is transposed, so its upper factor is the transpose of the one that is wanted.
  void cholesky(const Factorizer& factorizer, const Matrix& a, const Matrix& result) const {
    factorizer.cholesky(a);
    for (Index j = 0; j < a.columns; ++j) clear_columns(a.block({j + 1, a.rows}, {j, j + 1}));
    multiplier_.copy(a.transposed(), result);
  }

  void lu(const Factorizer& factorizer, const Matrix& a, std::span<const Matrix> results) const {
    const Columns numbers(DType::i64, a.rows + a.columns, 1);
    auto* const rows = reinterpret_cast<Index*>(numbers.data);
    Index* const pivots = rows + a.rows;
    factorizer.lu(a, pivots);
    std::iota(rows, pivots, 0);
    Index swaps = 0;
    for (Index j = 0; j < a.columns; ++j) {
      std::swap(rows[j], rows[pivots[j]]);
      swaps += pivots[j] != j ? 1 : 0;
    }
    multiplier_.copy(a, results[0]);
    multiplier_.copy(numbers.row_range({0, a.rows}), results[1]);
    *reinterpret_cast<Index*>(results[2].data) = swaps;
  }

  void householder(const Factorizer& factorizer, const Matrix& a, std::span<const Matrix> results) const {
    const Columns t(a.dtype, a.columns, a.columns);
    const Columns r(a.dtype, a.columns, a.columns);
    clear_columns(t);
    clear_columns(r);
    factorizer.householder(a, t, r);
    multiplier_.copy(a, results[0]);
    multiplier_.copy(t, results[1]);
    multiplier_.copy(r, results[2]);
  }

  void svd(const Factorizer& factorizer, const Matrix& a, const Matrix& values, std::span<const Matrix> results) const {
    const Columns v(a.dtype, a.columns, a.columns);
    factorizer.svd(a, reinterpret_cast<double*>(values.data), v);
    multiplier_.copy(a, results[0]);
    multiplier_.copy(values, results[1]);
    factorizer.copy(adjoint(v), a);
    multiplier_.copy(a, results[2]);
  }

  Kind kind_;
  Batch batch_;
  dense::Multiplier multiplier_;
  double cost_;
};

/// An item is a run of the columns of one b.
class SolveOperation final : public Operation {
 public:
  SolveOperation(const backend::TriangularSolve& triangle, const backend::Task& task, const Loops& loops)
      : triangle_(triangle),
        batch_(task),
        multiplier_(loops),
        size_(task.inputs[1].shape[-2]),
        runs_(dense::Pieces::at_most(task.inputs[1].shape[-1], std::max<Index>(256, 32768 / size_), 8)) {}

  void run(const backend::Frame& frame, const Context& context) const override {
    for_each_share(context, batch_.size() * runs_.count(), item_cost(), [&](Interval items, const Context& threads) {
      const Factorizer factorizer(multiplier_, threads);
      for (Index item = items.start; item < items.stop; ++item) {
        const auto views = batch_.at(item / runs_.count(), frame);
        const Interval run = runs_[item % runs_.count()];
        solve(factorizer, views[0], views[1].column_range(run), views[2].column_range(run));
      }
    });
  }
  [[nodiscard]] double cost() const override {
    return item_cost() * static_cast<double>(batch_.size() * runs_.count());
  }

 private:
  [[nodiscard]] double item_cost() const { return 2 * dense::product_cost(DType::f64, size_, runs_[0].size(), size_); }

  void solve(const Factorizer& factorizer, const Matrix& a, const Matrix& b, const Matrix& result) const {
    const Columns x(working_dtype(b.dtype), b.rows, b.columns);
    std::optional<Columns> widened;
    if (a.dtype != x.dtype) factorizer.copy({a}, widened.emplace(x.dtype, a.rows, a.columns));
    factorizer.copy({b}, x);
    factorizer.solve({widened ? *widened : a}, x, triangle_);
    multiplier_.copy(x, result);
  }

  backend::TriangularSolve triangle_;
  Batch batch_;
  dense::Multiplier multiplier_;
  Index size_;
  dense::Pieces runs_;
};

}  // namespace
}  // namespace matrices

OperationPtr prepare(const backend::Factorize& kernel, const backend::Task& task, const Loops& loops) {
  return std::make_unique<matrices::FactorizeOperation>(kernel.kind, task, loops);
}

OperationPtr prepare(const backend::TriangularSolve& kernel, const backend::Task& task, const Loops& loops) {
  return std::make_unique<matrices::SolveOperation>(kernel, task, loops);
}

}  // namespace dtensor::cpu
