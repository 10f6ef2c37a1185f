// A user's file. It exits with 0 if sharded ops, a compiled gradient and a checkpoint all give the right answer.
#include <dtensor/dtensor.hpp>

namespace dt = dtensor;
using Tensor = dt::TensorWithLayout<dt::Cpu>;

int main() {
  const dt::Runtime<dt::Cpu> cpu({.devices = 4});
  const dt::Mesh mesh("x=2,y=2");
  const Tensor a = dt::distribute(cpu, dt::HostTensor({2, 2}, std::vector<float>{1, 2, 3, 4}), dt::Layout(mesh, "x,y"));

  const auto slope = dt::compile(cpu, dt::grad([](const Tensor& x) { return dt::sum(dt::relu(dt::matmul(x, x))); }));
  dt::save("checkpoint", {{"slope", slope(a) * 2.0}});
  const dt::HostTensor got = dt::to_host(dt::Checkpoint("checkpoint").load(cpu, "slope", dt::Layout(mesh, "y,-")));

  fmt::print("{}\n", got);
  return got == dt::HostTensor({2, 2}, std::vector<float>{14, 22, 18, 26}) ? 0 : 1;
}
