// What the tests under mpirun share. They pass on any number of ranks from 2.
#pragma once
#include <dtensor/backends/mpi.hpp>
#include <dtensor/dtensor.hpp>

#include "support/testing.hpp"

using Backend = dt::Mpi<dt::Cpu>;
using Runtime = dt::Runtime<Backend>;
using Tensor = dt::TensorWithLayout<Backend>;
using Tensors = std::vector<Tensor>;

struct World {
  int rank = 0;
  int size = 0;

  /// "x=<size>".
  [[nodiscard]] dt::Mesh line() const { return dt::Mesh(fmt::format("x={}", size)); }
  [[nodiscard]] bool is_last() const { return rank == size - 1; }
};

/// Starts MPI as a program of its own would.
const World& world();

/// One device on each rank.
Runtime make_runtime(const Backend::Options& options = {});

/// Sleeps between looks, to spare the other ranks' cores.
void wait_for(MPI_Request& request);
void wait_for_all_ranks();

/// What this rank has asked of MPI, seen through its profiling interface. Stamps that compare calls are left out.
struct Traffic {
  int sends = 0;
  int all_to_alls = 0;
  int all_gathers = 0;
  int communicators_made = 0;
  std::int64_t bytes_received = 0;

  [[nodiscard]] int operations() const { return sends + all_to_alls + all_gathers; }
};
Traffic& traffic();

/// A new folder with the same path on every rank.
class SharedFolder {
 public:
  explicit SharedFolder(const Runtime& runtime);
  ~SharedFolder();
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;

  std::string path;
};
