// Map, and Move, which is a copy or a Map that combines its inputs.
#include <bit>
#include <dtensor/graph/scalar_functions.hpp>

#include "cpu/copy.hpp"
#include "cpu/mapping.hpp"

namespace dtensor::cpu {
namespace {

using backend::Expression;
using backend::ScalarOp;
using backend::Task;
using backend::View;

class MapOperation final : public Operation {
 public:
  MapOperation(Mapping mapping, const Shape& shape, const std::vector<Shape>& strides)
      : mapping_(std::move(mapping)),
        tiling_(shape, strides, mapping_.formula().cost()),
        cost_(mapping_.formula().cost() * static_cast<double>(shape.elements())) {}

  void run(const backend::Frame& frame, const Context& context) const override {
    context.parallel_for(tiling_.chunks(), [&](Index chunk) {
      Mapping::Runner runner(mapping_, frame);
      tiling_.for_each_tile(chunk, [&](Index rows, Index columns, const Offsets& offsets) {
        runner.aim(offsets.data(), tiling_.row_strides(), tiling_.column_strides());
        runner.run(rows, columns);
      });
    });
  }
  [[nodiscard]] double cost() const override { return cost_; }

 private:
  Mapping mapping_;
  Tiling tiling_;
  double cost_;
};

/// One op on arrays that have no gaps and one memory order: the usual eager call.
class SingleLoopOperation final : public Operation {
 public:
  SingleLoopOperation(const Formula::SingleLoop& single, const Task& task, double element_cost)
      : loop_(single.loop),
        stream_(task.outputs[0].shape.elements() * size_of(task.outputs[0].dtype) >= least_streamed_bytes
                    ? single.loop_past_caches
                    : nullptr),
        views_{task.outputs.data(), &task.inputs[single.inputs[0]], &task.inputs[single.inputs[1]],
               &task.inputs[single.inputs[2]]},
        elements_(task.outputs[0].shape.elements()),
        per_chunk_(detail::ceil_divide(items_per_chunk(element_cost), line) * line),
        chunks_(detail::ceil_divide(elements_, per_chunk_)),
        cost_(element_cost * static_cast<double>(elements_)) {}

  void run(const backend::Frame& frame, const Context& context) const override {
    context.parallel_for(chunks_, [&](Index chunk) {
      const Index first = chunk * per_chunk_;
      const Index count = std::min(per_chunk_, elements_ - first);
      const auto at = [&](int i) { return frame.address(*views_[i]) + first * size_of(views_[i]->dtype); };
      // What is written over an operand is in the cache already.
      const bool streams = stream_ != nullptr && at(0) != at(1) && at(0) != at(2) && count % line == 0 &&
                           std::bit_cast<std::uintptr_t>(at(0)) % line == 0;
      (streams ? stream_ : loop_)(count, at(0), at(1), at(2), at(3));
    });
  }
  [[nodiscard]] double cost() const override { return cost_; }

 private:
  static constexpr Index line = 64;

  BlockLoop loop_;
  BlockLoop stream_;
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
  Mapping mapping(kernel.expression, task, loops);
  const std::vector<Shape> strides = Mapping::strides_of(kernel.expression, task);
  const std::optional<Formula::SingleLoop> single = mapping.formula().as_single_loop();
  if (single && is_flat(Nest(task.outputs[0].shape, strides))) {
    return std::make_unique<SingleLoopOperation>(*single, task, mapping.formula().cost());
  }
  return std::make_unique<MapOperation>(std::move(mapping), task.outputs[0].shape, strides);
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
