// NVRTC compiles every kernel that the corpus leads to. That needs no GPU.
#include <dtensor/backends/cpu.hpp>
#include <dtensor/backends/cuda.hpp>
#include <set>

#include "conformance/op_suites.hpp"
#include "cuda/launch.hpp"
#include "support/testing.hpp"

namespace {

namespace cuda = dt::cuda;

/// cuBLASLt declines every product here, so the kernels that stand in for it are generated too.
struct Collector final : cuda::Target {
  CUfunction load(dt::DeviceId /*device*/, const cuda::Source& source) override {
    sources.insert(source.text);
    return nullptr;
  }
  std::shared_ptr<const cuda::Matmul> plan(dt::DeviceId /*device*/, const cuda::MatmulSpec& /*spec*/) override {
    return {};
  }
  cuda::Reach reach(dt::DeviceId /*from*/, dt::DeviceId /*to*/) override { return cuda::Reach::same_gpu; }
  std::array<std::int64_t, 2> fault_site(dt::DeviceId /*device*/, const dt::backend::Step& /*step*/) override {
    return {};
  }

  std::set<std::string> sources;
};

/// Plans and lowers as Cuda does, and computes on the CPU.
struct Rehearsal : dt::Cpu {
  using Options = Collector*;

  Rehearsal(const dt::RuntimeOptions& options, Options target) : Cpu(options), collector(target) {}

  static bool supports(const dt::backend::Kernel& kernel) { return dt::Cuda::supports(kernel); }
  static int memory_of(dt::DeviceId device) { return device; }
  [[nodiscard]] Executable compile(dt::backend::Program program) const {
    for (const dt::backend::Step& step : program.steps) {
      for (const dt::backend::Task& task : step.tasks) cuda::lower(*collector, step, task);
    }
    return Cpu::compile(std::move(program));
  }

  Collector* collector;
};

}  // namespace

TEST_CASE("NVRTC compiles every kernel of the corpus", "[.][nvrtc]") {
  const std::string path = shared_path("conformance/ops.jsonl");
  if (skip_without(path)) return;
  Collector collector;
  const auto make = [&](int devices) -> dt::detail::AnyRuntime {
    return dt::Runtime<Rehearsal>({.devices = devices}, &collector);
  };
  for (const dt::conformance::Case& test : dt::conformance::op_suites(make, 0)[0].load(path)) {
    INFO(test.id);
    CHECK_NOTHROW(test.check());
  }
  fmt::print("{} kernels\n", collector.sources.size());
  for (const std::string& source : collector.sources) {
    INFO(source);
    CHECK_FALSE(cuda::compile_kernel(source, 90).empty());
  }
}
