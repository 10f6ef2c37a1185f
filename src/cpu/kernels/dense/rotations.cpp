// Plane rotations of the neighbouring rows of a panel. The row that each passes on to the next stays in registers.
#include "cpu/kernels/dense/leaves.hpp"

namespace dtensor::cpu::DTENSOR_ISA {

void rotate_rows(double* last, const dense::Rotation* rotations, Index count) {
  using V = Vector<double>;
  V carried[panel_vectors];
#pragma GCC unroll 4
  for (int j = 0; j < panel_vectors; ++j) carried[j] = read(last + j * lanes<double>);
  for (Index i = 0; i < count; ++i, last -= panel_width<double>) {
    const auto cosine = splat<V>(rotations[i].cosine);
    const auto sine = splat<V>(rotations[i].sine);
#pragma GCC unroll 4
    for (int j = 0; j < panel_vectors; ++j) {
      const V before = read(last - panel_width<double> + j * lanes<double>);
      store(last + j * lanes<double>, multiply_add(cosine, carried[j], sine * before));
      carried[j] = multiply_add(-sine, carried[j], cosine * before);
    }
  }
#pragma GCC unroll 4
  for (int j = 0; j < panel_vectors; ++j) store(last + j * lanes<double>, carried[j]);
}

}  // namespace dtensor::cpu::DTENSOR_ISA
