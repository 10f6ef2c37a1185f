// Products whose rows or columns do not fold into one dimension, as when channels lie between images and pixels.
#include <dtensor/core/limits.hpp>

#include "cpu/dense/contract.hpp"

namespace dtensor::cpu::dense {
namespace {

using backend::Frame;
using backend::View;

/// How many leading dimensions of `run`, the rows or the columns of the results, are better taken as a batch than
/// copied to make them fold with the rest. They are those from `first` on in `operand`, and meet `others` in the
/// product.
int dimensions_to_peel(const std::vector<View>& results, Dimensions run, const View& operand, int first, Index others) {
  constexpr Index least_left = 48;
  std::optional<int> for_results;
  for (int count = 0; count < run.last - run.first; ++count) {
    const Dimensions rest{run.first + count, run.last};
    const Index left = size_of_dimensions(results[0].shape, rest);
    if (left < (for_results ? std::max(others, least_left) : least_left)) break;
    if (!std::ranges::all_of(results, [&](const View& view) { return folds(view, rest); })) continue;
    if (folds(operand, {first + count, first + run.last - run.first})) return count;
    if (!for_results) for_results = count;
  }
  return for_results.value_or(0);
}

/// A product whose leading rows and columns have joined the batch. The operand that lacks them repeats along them.
class PeeledProducts final : public Operation {
 public:
  PeeledProducts(backend::Contract kernel, backend::Task task, int rows, int columns, const Loops& loops)
      : kernel_(std::move(kernel)), task_(std::move(task)) {
    for (int i = 0; i < rows; ++i, ++kernel_.batch, --kernel_.rows) peel(0, kernel_.batch, kernel_.batch);
    for (int i = 0; i < columns; ++i, ++kernel_.batch, --kernel_.columns)
      peel(1, kernel_.batch + kernel_.depth, kernel_.batch + kernel_.rows);
    products_ = prepare(kernel_, task_, loops);
  }

  void run(const Frame& frame, const Context& context) const override { products_->run(frame, context); }
  [[nodiscard]] double cost() const override { return products_->cost(); }

 private:
  void peel(int operand, int in_operand, int in_results) {
    const auto insert = [&](View& view, Index size, Index stride) {
      view.shape.insert_at(kernel_.batch, size);
      view.strides.insert_at(kernel_.batch, stride);
    };
    const auto move = [&](View& view, int dim) {
      insert(view, Index{view.shape[dim]}, Index{view.strides[dim]});
      view.shape.erase_at(dim + 1);
      view.strides.erase_at(dim + 1);
    };
    insert(task_.inputs[1 - operand], task_.inputs[operand].shape[in_operand], 0);
    move(task_.inputs[operand], in_operand);
    for (View& view : std::span(task_.inputs).subspan(2)) move(view, in_results);
    for (View& view : task_.outputs) move(view, in_results);
  }

  backend::Contract kernel_;
  backend::Task task_;
  OperationPtr products_;
};

}  // namespace

OperationPtr prepare_peeled(const backend::Contract& kernel, const backend::Task& task, const Loops& loops) {
  const std::vector<View> results = results_of(task);
  const auto size = [&](Dimensions run) { return size_of_dimensions(results[0].shape, run); };
  const int rows = dimensions_to_peel(results, rows_of(kernel), task.inputs[0], kernel.batch, size(columns_of(kernel)));
  const int columns = dimensions_to_peel(results, columns_of(kernel), task.inputs[1], kernel.batch + kernel.depth,
                                         size(rows_of(kernel)));
  const bool fits = std::max(task.inputs[0].shape.rank() + columns, task.inputs[1].shape.rank() + rows) <= max_rank;
  return rows + columns > 0 && fits ? std::make_unique<PeeledProducts>(kernel, task, rows, columns, loops) : nullptr;
}

}  // namespace dtensor::cpu::dense
