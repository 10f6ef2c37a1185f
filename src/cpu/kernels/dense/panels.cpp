// The instructions by which panels are multiplied.
#include "cpu/kernels/dense/panels.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

struct FloatProducts {
  template <class V>
  DTENSOR_SIMD static V add(V a, V b, V sums) {
#ifdef __AVX2__
    // Given the intrinsic, GCC moves the sums from register to register, and spills one.
    if constexpr (sizeof(LaneOf<V>) == 4) asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    if constexpr (sizeof(LaneOf<V>) == 8) asm("vfmadd231pd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    return multiply_add(a, b, sums);
#endif
  }
};

#ifdef __AVX512F__
struct PairProducts {
  DTENSOR_SIMD static Floats add(Floats a, Floats b, Floats sums) {
    // An intrinsic would need a build of its own for this one instruction.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};
#endif

}  // namespace

void multiply_panels(const Matrix& a, const dense::Panels& b, const Matrix& c, bool add) {
  if (c.dtype == DType::f64) return multiply_blocks<FloatProducts, double, true>(a, b, c, add);
  multiply_blocks<FloatProducts, float, true>(a, b, c, add);
}

decltype(dense::Routines::multiply_pairs) pair_multiplier() {
#ifdef __AVX512F__
  // Intel's later processors, those with AMX, have the instruction too, but are reported to run it at half the rate of
  // f32.
  const bool is_quick = __builtin_cpu_is("amd") || __builtin_cpu_is("cooperlake");
  if (is_quick && __builtin_cpu_supports("avx512bf16")) return multiply_blocks<PairProducts>;
#endif
  return nullptr;
}

}  // namespace dtensor::cpu::DTENSOR_ISA
