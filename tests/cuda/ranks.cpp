// Mpi<Cuda>, on two ranks.
#include <dtensor/backends/mpi.hpp>

#include "cuda/fixture.hpp"

namespace {

using Ranks = dt::Runtime<dt::Mpi<dt::Cuda>>;

}  // namespace

TEST_CASE("ranks exchange shards by NCCL, or through the host if they share a GPU", "[.][ranks]") {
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
    for (int round = 0; round < 5; ++round) {
      const auto x = dt::distribute(cpu, counting({9, 6}), dt::Layout(mesh, "x,-")) + round;
      CHECK(dt::to_host(dt::copy_to_runtime(steps(dt::copy_to_runtime(x, ranks)), cpu)) == dt::to_host(steps(x)));
    }
  }
}

TEST_CASE("if one rank cannot have its GPU, every rank throws", "[.][ranks]") {
  const int rank = dt::Runtime<dt::Mpi<dt::Cpu>>().process_index();
  CHECK(error_code_of([&] { Ranks({.devices = 2}, {.local = {.gpus = {rank == 0 ? 0 : -1}}}); }) ==
        (rank == 0 ? dt::ErrorCode::communication : dt::ErrorCode::out_of_range));
}
