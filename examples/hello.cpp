#include <dtensor/dtensor.hpp>
namespace dt = dtensor;

int main() {
  dt::Runtime<dt::Cpu> cpu({.devices = 4});
  dt::HostTensor host({2, 2}, std::vector<float>{1, 2, 3, 4});
  auto x = dt::distribute(cpu, host, dt::Layout(dt::Mesh("x=2,y=2"), "x,y"));  // one element on each device
  auto y = dt::relu(dt::matmul(x, x) - 10.0);                                  // written as for one device
  fmt::print("{}\n{}\n{} bytes moved\n", y, dt::to_host(y), cpu.stats().bytes_moved);
}
