// A task made ready to run: shapes are analysed once, and each run only follows pointers.
#pragma once
#include <dtensor/core/detail/function_ref.hpp>
#include <dtensor/runtime/backend.hpp>

#include "cpu/loops.hpp"
#include "cpu/scratch.hpp"

namespace dtensor::cpu {

class Scheduler;

/// The threads that an operation can call on.
class Context {
 public:
  /// Only the calling thread.
  Context() = default;
  Context(Scheduler& scheduler, int seat);

  /// The most threads that may take part in `parallel_for`.
  [[nodiscard]] int threads() const { return threads_; }

  /// Calls `body` for each of 0..count-1, on this thread and any idle ones. Each takes a run of ascending indices.
  /// Rethrows what a call threw. A call should be worth ten microseconds or more, and must not use this context.
  void parallel_for(Index count, detail::FunctionRef<void(Index)> body) const {
    if (count > 1 && threads_ > 1) return share(count, body);
    for (Index i = 0; i < count; ++i) body(i);
  }

 private:
  void share(Index count, detail::FunctionRef<void(Index)> body) const;

  Scheduler* scheduler_ = nullptr;
  int seat_ = 0;
  int threads_ = 1;
};

class Operation {
 public:
  virtual ~Operation() = default;
  /// Several threads may run one operation at once, on different frames.
  virtual void run(const backend::Frame& frame, const Context& context) const = 0;
  /// Roughly the nanoseconds that one thread needs. Programs that cost little wake no thread.
  [[nodiscard]] virtual double cost() const = 0;
};

using OperationPtr = std::unique_ptr<const Operation>;

/// One operation after another.
class Sequence : public Operation {
 public:
  void add(OperationPtr operation) {
    cost_ += operation->cost();
    operations_.push_back(std::move(operation));
  }
  void run(const backend::Frame& frame, const Context& context) const final {
    for (const OperationPtr& operation : operations_) operation->run(frame, context);
  }
  [[nodiscard]] double cost() const final { return cost_; }

 private:
  std::vector<OperationPtr> operations_;
  double cost_ = 0;
};

// The kernel and the task outlive the operation. At least one output has elements.
OperationPtr prepare(const backend::Move& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Map& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Reduce& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::MapReduce& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::JoinedMap& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Scan& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::RunningProduct& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Gather& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Scatter& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::JoinedGather& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::ScatterAdd& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Sort& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::SortValues& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Fourier& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::ArgReduce& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Softmax& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Normalize& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::NormalizeGradient& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::HostCall& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Contract& kernel, const backend::Task& task, const Loops& loops);
/// For complex operands, and no epilogue.
OperationPtr prepare_complex(const backend::Contract& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Attention& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::AttentionGradient& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::GeneralAttention& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::GeneralAttentionGradient& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Factorize& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::TriangularSolve& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Convolution& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::Dequantize& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::QuantizedLinear& kernel, const backend::Task& task, const Loops& loops);
OperationPtr prepare(const backend::SparseContract& kernel, const backend::Task& task, const Loops& loops);

}  // namespace dtensor::cpu
