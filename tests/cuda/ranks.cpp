// Mpi<Cuda>, on two ranks.
#include <dtensor/backends/mpi.hpp>

#include "cuda/fixture.hpp"

namespace {

using Ranks = dt::Runtime<dt::Mpi<dt::Cuda>>;

/// As a program of its own would. Left to the runtimes, a job in which one broke would end as a failure.
void start_mpi() {
  int is_running = 0;
  MPI_Initialized(&is_running);
  if (is_running != 0) return;
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &level);
  std::atexit([] { MPI_Finalize(); });
}

}  // namespace

TEST_CASE("ranks exchange shards by NCCL, or through the host if they share a GPU", "[.][ranks]") {
  start_mpi();
  const dt::Runtime<dt::Mpi<dt::Cpu>> cpu({.devices = 4});
  const dt::Mesh mesh("x=4");
  const auto steps = [&](const auto& x) {
    return dt::relayout(dt::matmul(dt::transpose(x), x), dt::Layout(mesh, "-,x"));
  };
  for (const std::vector<int>& gpus : {std::vector<int>{}, std::vector{0}}) {
    const Ranks ranks({.devices = 4}, {.local = {.gpus = gpus}});
    const int gpu = gpus.empty() ? ranks.process_index() % dt::Cuda::gpu_count() : 0;
    CHECK(ranks.backend().gpu_of(2 * ranks.process_index() + 1) == gpu);
    CHECK((ranks.backend().local().link() != nullptr) == (gpus.empty() && dt::Cuda::gpu_count() > 1));
    if (gpus.empty() && ranks.process_index() == 0)
      fmt::print("NCCL was {}\n", ranks.backend().local().link() != nullptr ? "used" : "not used");
    for (int round = 0; round < 5; ++round) {
      const auto x = dt::distribute(cpu, counting({9, 6}), dt::Layout(mesh, "x,-")) + round;
      CHECK(dt::to_host(dt::copy_to_runtime(steps(dt::copy_to_runtime(x, ranks)), cpu)) == dt::to_host(steps(x)));
    }
  }
}

TEST_CASE("a rank on a communicator of its own leaves the others their GPUs", "[.][ranks]") {
  start_mpi();
  const int gpu = dt::Runtime<dt::Mpi<dt::Cpu>>().process_index() % dt::Cuda::gpu_count();
  const Ranks apart({.devices = 2}, {.communicator = MPI_COMM_SELF});
  CHECK(apart.backend().gpu_of(0) == gpu);
  CHECK(apart.backend().gpu_of(1) == gpu);
}

TEST_CASE("a rank that leaves says so at once, and waits for no other to close NCCL", "[.][ranks]") {
  start_mpi();
  const dt::Runtime<dt::Mpi<dt::Cpu>> witness;
  std::optional<Ranks> ranks(Ranks({.devices = 2}, {.timeout = std::chrono::seconds(60)}));
  CHECK(ranks->machine() == dt::Cuda::machine());
  if (witness.process_index() == 1) {
    ranks.reset();
  } else {
    CHECK_THROWS_WITH(ranks->synchronize(), mentions("rank 1 has finished"));
  }
  CHECK_NOTHROW(witness.synchronize());
}

TEST_CASE("if one rank cannot have its GPU, every rank throws", "[.][ranks]") {
  start_mpi();
  const int rank = dt::Runtime<dt::Mpi<dt::Cpu>>().process_index();
  CHECK(error_code_of([&] { Ranks({.devices = 2}, {.local = {.gpus = {rank == 0 ? 0 : -1}}}); }) ==
        (rank == 0 ? dt::ErrorCode::communication : dt::ErrorCode::out_of_range));
}
