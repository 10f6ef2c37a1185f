// Packed copies of weights, which live as long as the version of the buffer that they were made from.
#pragma once
#include "cpu/dense/multiplier.hpp"
#include "cpu/operation.hpp"

namespace dtensor::cpu::dense {

/// The packed form of `b`, which lies in the constant `buffer`, or none. It is made when a device asks for the second
/// time, so that weights that change with every call cost nothing extra. Any thread may call this.
Packed packed_weights(backend::Buffer& buffer, const Matrix& b, DeviceId device, const Multiplier& multiplier,
                      const Context& context);

}  // namespace dtensor::cpu::dense
