#include "mpi/world.hpp"

#include <dtensor/runtime/process_group.hpp>
#include <filesystem>
#include <numeric>
#include <thread>

#include "contract/suite.hpp"
#include "mpi/mock_device.hpp"

namespace {

constexpr int data_tag = 0;

template <class Local>
dt::detail::AnyRuntime shared_runtime() {
  world();
  static const dt::Runtime<dt::Mpi<Local>> runtime({.devices = contract::devices});
  return runtime;
}

const contract::Registration on_cpu({"Mpi<Cpu>", shared_runtime<dt::Cpu>, /*threads=*/false});
const contract::Registration staged({"Mpi<MockDevice>", shared_runtime<MockDevice>, /*threads=*/false});

std::int64_t bytes_from_others(const int* counts, MPI_Comm communicator) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(communicator, &rank);
  MPI_Comm_size(communicator, &size);
  return std::accumulate(counts, counts + size, std::int64_t{0}) - counts[rank];
}

}  // namespace

const World& world() {
  static const World started = [] {
    World made;
    int level = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &level);
    std::atexit([] { MPI_Finalize(); });
    MPI_Comm_rank(MPI_COMM_WORLD, &made.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &made.size);
    return made;
  }();
  return started;
}

Runtime make_runtime(const Backend::Options& options) { return {{.devices = world().size}, options}; }

void wait_for(MPI_Request& request) {
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

void wait_for_all_ranks() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  wait_for(request);
}

SharedFolder::SharedFolder(const Runtime& runtime)
    : path(std::filesystem::temp_directory_path() / "dtensor-mpi-XXXXXX") {
  if (world().rank == 0) REQUIRE(mkdtemp(path.data()) != nullptr);
  path = runtime.backend().processes()->all_gather("folder", path)[0];
}

SharedFolder::~SharedFolder() {
  wait_for_all_ranks();
  std::error_code ignored;
  if (world().rank == 0) std::filesystem::remove_all(path, ignored);
}

Traffic& traffic() {
  static Traffic counted;
  return counted;
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): MPI's own names.
int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm ranks, MPI_Request* request) {
  if (tag == data_tag) ++traffic().sends;
  return PMPI_Isend(data, count, type, to, tag, ranks, request);
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int from, int tag, MPI_Comm ranks, MPI_Request* request) {
  if (tag == data_tag) traffic().bytes_received += count;
  return PMPI_Irecv(data, count, type, from, tag, ranks, request);
}

int MPI_Ialltoallv(const void* out, const int* out_counts, const int* out_offsets, MPI_Datatype out_type, void* in,
                   const int* counts, const int* offsets, MPI_Datatype type, MPI_Comm ranks, MPI_Request* request) {
  ++traffic().all_to_alls;
  traffic().bytes_received += bytes_from_others(counts, ranks);
  return PMPI_Ialltoallv(out, out_counts, out_offsets, out_type, in, counts, offsets, type, ranks, request);
}

int MPI_Iallgatherv(const void* out, int out_count, MPI_Datatype out_type, void* in, const int* counts,
                    const int* offsets, MPI_Datatype type, MPI_Comm ranks, MPI_Request* request) {
  ++traffic().all_gathers;
  traffic().bytes_received += bytes_from_others(counts, ranks);
  return PMPI_Iallgatherv(out, out_count, out_type, in, counts, offsets, type, ranks, request);
}

int MPI_Comm_create_group(MPI_Comm parent, MPI_Group group, int tag, MPI_Comm* made) {
  ++traffic().communicators_made;
  return PMPI_Comm_create_group(parent, group, tag, made);
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
