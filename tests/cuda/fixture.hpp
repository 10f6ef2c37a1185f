// What the tests of the Cuda backend share. They pass on GPUs, and on the emulator.
#pragma once
#include <dtensor/backends/cuda.hpp>

#include "contract/harness.hpp"

using contract::Tensor;
using contract::Tensors;
using dt::DType;
using Gpus = dt::Runtime<dt::Cuda>;

template <dt::Backend B>
contract::Runtime erased(const dt::Runtime<B>& runtime) {
  return contract::Runtime(engine_of(runtime));
}
