#include "cpu/operation.hpp"

namespace dtensor::cpu {
namespace {

class HostCall final : public Operation {
 public:
  HostCall(int function, const backend::Task& task) : function_(function), task_(task) {}

  void run(const backend::Frame& frame, const Context& /*context*/) const override {
    frame.host_functions[function_](task_, frame);
  }
  /// Nothing is known of a user's kernel, so it counts as worth a thread.
  [[nodiscard]] double cost() const override { return 1e5; }

 private:
  int function_;
  const backend::Task& task_;
};

}  // namespace

OperationPtr prepare(const backend::HostCall& kernel, const backend::Task& task, const Loops& /*loops*/) {
  return std::make_unique<HostCall>(kernel.function, task);
}

}  // namespace dtensor::cpu
