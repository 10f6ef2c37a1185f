// Map, and Move, which is a copy or a Map that combines its inputs.
#include <dtensor/graph/scalar_functions.hpp>
#include <numeric>

#include "cpu/copy.hpp"
#include "cpu/formula.hpp"

namespace dtensor::cpu {
namespace {

using backend::Expression;
using backend::ScalarOp;
using backend::Task;
using backend::View;

Formula formula_of(const Expression& expression, const Task& task, const Loops& loops) {
  std::vector<Formula::Input> inputs;
  for (const View& view : task.inputs) {
    bool uniform = true;
    for (int d = 0; d < view.shape.rank(); ++d) uniform &= view.shape[d] == 1 || view.strides[d] == 0;
    inputs.push_back({view.dtype, uniform});
  }
  std::vector<DType> outputs;
  for (const View& view : task.outputs) outputs.push_back(view.dtype);
  return {expression, inputs, outputs, loops};
}

/// Of the outputs, the inputs, and the index terms, which walk like arrays.
std::vector<Shape> all_strides(const Expression& expression, const Task& task) {
  std::vector<Shape> strides;
  for (const View& view : task.outputs) strides.push_back(view.strides);
  for (const View& view : task.inputs) strides.push_back(view.strides);
  strides.insert(strides.end(), expression.index_weights.begin(), expression.index_weights.end());
  return strides;
}

class MapOperation final : public Operation {
 public:
  MapOperation(Formula formula, const Expression& expression, const Task& task)
      : task_(task),
        formula_(std::move(formula)),
        tiling_(task.outputs[0].shape, all_strides(expression, task), formula_.cost()) {
    const Shape& origin = task.outputs[0].origin;
    for (const Shape& weights : expression.index_weights) {
      index_starts_.push_back(std::inner_product(origin.begin(), origin.end(), weights.begin(), Index{0}));
    }
  }

  void run(const backend::Frame& frame, const Context& context) const override {
    context.parallel_for(tiling_.chunks(), [&](Index chunk) { run_chunk(frame, chunk); });
  }

  [[nodiscard]] double cost() const override {
    return formula_.cost() * static_cast<double>(task_.outputs[0].shape.elements());
  }

 private:
  void run_chunk(const backend::Frame& frame, Index chunk) const {
    const std::size_t views = task_.outputs.size() + task_.inputs.size();
    const Scratch scratch(static_cast<Index>(views * sizeof(Tile) + index_starts_.size() * sizeof(Ramp)));
    Tile* outputs = scratch.data<Tile>();
    Tile* inputs = outputs + task_.outputs.size();
    auto* ramps = reinterpret_cast<Ramp*>(outputs + views);
    std::optional<Evaluator> evaluator;
    tiling_.for_each_tile(chunk, [&](Index rows, Index columns, const Offsets& offsets) {
      int array = 0;
      for (const auto* list : {&task_.outputs, &task_.inputs}) {
        for (const View& view : *list) {
          outputs[array] = tiling_.tile(array, frame.address(view), view.dtype, offsets);
          ++array;
        }
      }
      for (std::size_t i = 0; i < index_starts_.size(); ++i, ++array) {
        ramps[i] = {index_starts_[i] + offsets[array], tiling_.row_stride(array), tiling_.column_stride(array)};
      }
      if (!evaluator) evaluator.emplace(formula_, frame.scalars, inputs);
      evaluator->run(rows, columns, inputs, outputs, ramps);
    });
  }

  const Task& task_;
  Formula formula_;
  Tiling tiling_;
  std::vector<Index> index_starts_;
};

/// One op on arrays that have no gaps and one memory order: the usual eager call.
class SingleLoopOperation final : public Operation {
 public:
  SingleLoopOperation(const Formula::SingleLoop& single, const Task& task, double element_cost)
      : loop_(single.loop),
        views_{task.outputs.data(), &task.inputs[single.inputs[0]], &task.inputs[single.inputs[1]],
               &task.inputs[single.inputs[2]]},
        elements_(task.outputs[0].shape.elements()),
        per_chunk_(detail::ceil_divide(items_per_chunk(element_cost), 64) * 64),
        chunks_(detail::ceil_divide(elements_, per_chunk_)),
        cost_(element_cost * static_cast<double>(elements_)) {}

  void run(const backend::Frame& frame, const Context& context) const override {
    context.parallel_for(chunks_, [&](Index chunk) {
      const Index first = chunk * per_chunk_;
      const auto at = [&](int i) { return frame.address(*views_[i]) + first * size_of(views_[i]->dtype); };
      loop_(std::min(per_chunk_, elements_ - first), at(0), at(1), at(2), at(3));
    });
  }
  [[nodiscard]] double cost() const override { return cost_; }

 private:
  BlockLoop loop_;
  std::array<const View*, 4> views_;
  Index elements_;
  Index per_chunk_;
  Index chunks_;
  double cost_;
};

bool is_flat(const Nest& nest) {
  const std::vector<Level>& levels = nest.levels();
  return levels.size() == 1 && std::ranges::all_of(levels[0].strides, [](Index stride) { return stride == 1; });
}

class CopyOperation final : public Operation {
 public:
  CopyOperation(const View& from, const View& to, const Loops& loops)
      : from_(from), to_(to), copy_(to.shape, from.dtype, from.strides, to.dtype, to.strides, loops) {}

  void run(const backend::Frame& frame, const Context& context) const override {
    copy_.run(frame.address(from_), frame.address(to_), context);
  }
  [[nodiscard]] double cost() const override { return copy_.cost(); }

 private:
  const View& from_;
  const View& to_;
  Copy copy_;
};

}  // namespace

OperationPtr prepare(const backend::Map& kernel, const Task& task, const Loops& loops) {
  const std::vector<backend::Term>& terms = kernel.expression.terms;
  if (terms.size() == 1 && terms[0].op == ScalarOp::input && task.outputs.size() == 1) {
    const View& input = task.inputs[terms[0].immediate.bits()];
    if (input.dtype == terms[0].dtype) return std::make_unique<CopyOperation>(input, task.outputs[0], loops);
  }
  Formula formula = formula_of(kernel.expression, task, loops);
  const std::optional<Formula::SingleLoop> single = formula.as_single_loop();
  if (single && is_flat(Nest(task.outputs[0].shape, all_strides(kernel.expression, task)))) {
    return std::make_unique<SingleLoopOperation>(*single, task, formula.cost());
  }
  return std::make_unique<MapOperation>(std::move(formula), kernel.expression, task);
}

OperationPtr prepare(const backend::Move& kernel, const Task& task, const Loops& loops) {
  Expression expression;
  std::vector<backend::Term>& terms = expression.terms;
  if (task.inputs.empty()) terms.push_back({ScalarOp::constant, task.outputs[0].dtype, {}, 0});
  for (std::size_t i = 0; i < task.inputs.size(); ++i) {
    const DType dtype = task.inputs[0].dtype;
    const auto input = static_cast<int>(terms.size());
    terms.push_back({ScalarOp::input, dtype, {}, i});
    if (i > 0) terms.push_back({backend::scalar_op_of(kernel.reduction), dtype, {input - 1, input}});
  }
  expression.results = {static_cast<int>(terms.size()) - 1};
  return prepare(backend::Map{std::move(expression)}, task, loops);
}

}  // namespace dtensor::cpu
