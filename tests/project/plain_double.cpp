// Must not compile: a number reaches a compiled function as a tensor.
#include <dtensor/dtensor.hpp>

using Tensor = dtensor::TensorWithLayout<dtensor::Cpu>;

Tensor scaled(const Tensor& x) {
  return dtensor::compile(x.runtime(), [](const Tensor& a, double k) { return a * k; })(x, 2.0);
}
