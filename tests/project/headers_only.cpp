// A user's backend with no library but dtensor::core. Here all definitions share a file, so their names must not clash.
#include <dtensor/dtensor.hpp>

#include "support/toy_backend.hpp"

namespace dt = dtensor;
using Tensor = dt::TensorWithLayout<toy::Toy>;

int main() {
  const dt::Runtime<toy::Toy> runtime({.devices = 3});
  const dt::Layout rows(dt::Mesh("x=3"), "x,-");
  const Tensor a = dt::distribute(runtime, dt::HostTensor({2, 2}, std::vector<float>{1, 0, 3, 4}), rows);
  const auto sparse = dt::SparseTensorWithLayout<toy::Toy>::from_dense(a);

  const auto loss = [&](const Tensor& x) {
    const Tensor squares = dt::map_shards([](const Tensor& part) { return part * part; }, x, rows);
    return dt::sum(dt::matmul(sparse, squares));
  };
  const dt::HostTensor got = dt::to_host(dt::compile(runtime, dt::grad(loss))(a));

  fmt::print("{}\n", got);
  return got == dt::HostTensor({2, 2}, std::vector<float>{8, 0, 24, 32}) ? 0 : 1;
}
