#include <unistd.h>

#include <atomic>
#include <numeric>

#include "cuda/executable.hpp"
#include "cuda/nccl.hpp"
#include "mpi/launcher.hpp"

namespace dtensor {
namespace {

Cuda::Options with_gpus(Cuda::Options options) {
  const int count = cuda::Gpu::count();
  for (const int gpu : options.gpus) {
    if (gpu < 0 || gpu >= count)
      throw Error(ErrorCode::out_of_range, "Cuda: there is no GPU {}. Use 0 to {}.", gpu, count - 1);
  }
  if (options.gpus.empty()) {
    options.gpus.resize(count);
    std::iota(options.gpus.begin(), options.gpus.end(), 0);
  }
  return options;
}

/// Ranks outside the communicator count too, so that they keep their GPUs.
mpi::Seat seat_on_host(backend::ProcessGroup& processes) {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const std::vector<std::string> hosts = processes.all_gather("Cuda: finding hosts", name.data());
  const auto among_first = [&](int count) {
    return static_cast<int>(std::count(hosts.begin(), hosts.begin() + count, name.data()));
  };
  const mpi::Seat in_group{among_first(processes.index()), among_first(processes.count())};
  const mpi::Seat in_job = mpi::seat_in_job();
  return in_job.ranks > in_group.ranks ? in_job : in_group;
}

}  // namespace

struct Cuda::State {
  State(const RuntimeOptions& options, const Options& own) : machine(options, with_gpus(own)) {}

  /// Queues `work(stream)` on a device, and waits for it.
  template <class Work>
  void perform(DeviceId device, const Work& work) {
    if (link) link->wait();
    const cuda::Current current(*machine.devices()[device].gpu);
    work(machine.devices()[device].stream.get());
    machine.wait_for(device);
  }

  cuda::Machine machine;
  std::unique_ptr<cuda::NcclLink> link;
  std::atomic<std::int64_t> graph_launches = 0;
};

struct Cuda::Compiled : cuda::Executable {
  using cuda::Executable::Executable;
};

int Cuda::gpu_count() try { return cuda::Gpu::count(); } catch (const Error&) {
  return 0;
}

Cuda::Cuda(const RuntimeOptions& options, const Options& own) : state_(std::make_unique<State>(options, own)) {}

Cuda::Cuda(const RuntimeOptions& options) : Cuda(options, Options{}) {}

Cuda::Cuda(const RuntimeOptions& options, const Options& own, backend::ProcessGroup& processes) {
  const mpi::Seat seat = seat_on_host(processes);
  std::optional<Error> failure;
  try {
    Options chosen = own;
    const bool is_alone = processes.count() == 1 && seat.ranks == 1;
    if (chosen.gpus.empty() && !is_alone) chosen.gpus = {seat.place % cuda::Gpu::count()};
    state_ = std::make_unique<State>(options, chosen);
  } catch (const Error& error) {
    failure = error;
  }
  const std::vector<std::string> reasons = processes.all_gather("Cuda: starting", failure ? failure->what() : "");
  if (failure) throw Error(*failure);
  for (std::size_t process = 0; process < reasons.size(); ++process) {
    if (!reasons[process].empty()) throw Error(ErrorCode::communication, "on rank {}: {}", process, reasons[process]);
  }
  if (processes.count() > 1) state_->link = cuda::NcclLink::connect(state_->machine, processes);
}

Cuda::~Cuda() = default;

std::byte* Cuda::allocate(DeviceId device, std::size_t bytes) {
  const auto held = state_->machine.lock();
  return std::bit_cast<std::byte*>(state_->machine.allocate(device, bytes));
}

void Cuda::deallocate(DeviceId device, std::byte* address, std::size_t bytes) noexcept {
  const auto held = state_->machine.lock();
  state_->machine.deallocate(device, std::bit_cast<CUdeviceptr>(address), bytes);
}

void Cuda::write(DeviceId device, std::byte* address, std::span<const std::byte> host) {
  if (host.empty()) return;
  state_->perform(device, [&](CUstream stream) {
    cuda::driver().cuMemcpyHtoDAsync(std::bit_cast<CUdeviceptr>(address), host.data(), host.size(), stream);
  });
}

void Cuda::read(DeviceId device, const std::byte* address, std::span<std::byte> host) {
  synchronize();
  if (host.empty()) return;
  state_->perform(device, [&](CUstream stream) {
    cuda::driver().cuMemcpyDtoHAsync(host.data(), std::bit_cast<CUdeviceptr>(address), host.size(), stream);
  });
}

Cuda::Executable Cuda::compile(backend::Program program) {
  return std::make_shared<Compiled>(state_->machine, std::move(program));
}

void Cuda::run(const Executable& executable, const backend::Frame& frame) {
  const auto held = state_->machine.lock();
  if (executable->run(state_->machine, frame)) ++state_->graph_launches;
}

void Cuda::synchronize() {
  if (state_->link) state_->link->wait();
  state_->machine.synchronize();
}

bool Cuda::supports(const backend::Kernel& kernel) { return cuda::can_lower(kernel); }

Machine Cuda::machine() {
  return {.flops = 5e13,
          .memory_bandwidth = 2e12,
          .kernel_latency = 3e-6,
          .links = {{.devices = 8, .latency = 5e-6, .bandwidth = 1e11}, {.latency = 1.5e-5, .bandwidth = 1.25e10}}};
}

int Cuda::gpu_of(DeviceId device) const {
  const std::vector<cuda::Device>& devices = state_->machine.devices();
  if (device < 0 || device >= std::ssize(devices)) {
    throw Error(ErrorCode::out_of_range, "gpu_of: there is no device {}. Use 0 to {}.", device, devices.size() - 1);
  }
  return devices[device].gpu->number();
}

backend::Link* Cuda::link() const { return state_->link.get(); }

std::int64_t Cuda::pooled_bytes() const {
  const auto held = state_->machine.lock();
  return state_->machine.pooled_bytes();
}

std::int64_t Cuda::graph_launches() const { return state_->graph_launches; }

std::int64_t Cuda::kernels_compiled() { return cuda::Gpu::kernels_compiled(); }

}  // namespace dtensor
