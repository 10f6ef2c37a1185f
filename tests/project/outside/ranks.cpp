// A user's program for mpiexec. It exits with 0 if a sum over two ranks is right.
#include <dtensor/backends/mpi.hpp>
#include <dtensor/dtensor.hpp>

namespace dt = dtensor;

int main() {
  const dt::Runtime<dt::Mpi<dt::Cpu>> mpi({.devices = 2});
  const auto x = dt::distribute(mpi, dt::HostTensor({2}, std::vector<float>{3, 4}), dt::Layout(dt::Mesh("x=2"), "x"));
  return mpi.process_count() == 2 && dt::to_host(dt::sum(x)).item<float>() == 7 ? 0 : 1;
}
