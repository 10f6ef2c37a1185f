// The instruction sets for which the code under kernels/ is built, and the choice among them.
//
// That code lives in dtensor::cpu::DTENSOR_ISA and holds only leaf loops over plain pointers. It must leave no copy of
// an inline function from outside that namespace in its object files (so no std::vector, Shape or Error), or the
// linker could hand AVX code to a machine without it. A test checks this.
#pragma once
#include <cstdint>
#include <string_view>

namespace dtensor::cpu {

enum class Isa : std::uint8_t { baseline, avx2, avx512 };

std::string_view to_string(Isa isa);

/// The best that is built, that the processor has, and that DTENSOR_ISA allows. Throws Error if there is none.
Isa choose_isa();

/// The one of three builds of a function that belongs to `isa`.
template <class Function>
Function* build_for(Isa isa, Function* baseline, Function* avx2, Function* avx512) {
  if (isa == Isa::baseline) return baseline;
  return isa == Isa::avx2 ? avx2 : avx512;
}

}  // namespace dtensor::cpu

/// Declares a function that each build of the kernels defines. Use it in dtensor::cpu.
#define DTENSOR_DECLARE_PER_ISA(...) \
  namespace baseline {               \
  __VA_ARGS__;                       \
  }                                  \
  namespace avx2 {                   \
  __VA_ARGS__;                       \
  }                                  \
  namespace avx512 {                 \
  __VA_ARGS__;                       \
  }

#ifdef DTENSOR_HAS_BASELINE
#define DTENSOR_BASELINE_BUILD(name) &baseline::name
#else
#define DTENSOR_BASELINE_BUILD(name) nullptr
#endif
#ifdef DTENSOR_HAS_AVX2
#define DTENSOR_AVX2_BUILD(name) &avx2::name
#else
#define DTENSOR_AVX2_BUILD(name) nullptr
#endif
#ifdef DTENSOR_HAS_AVX512
#define DTENSOR_AVX512_BUILD(name) &avx512::name
#else
#define DTENSOR_AVX512_BUILD(name) nullptr
#endif

/// A pointer to the build for `isa` of a function declared with DTENSOR_DECLARE_PER_ISA.
#define DTENSOR_FOR_ISA(isa, name)                                                                 \
  build_for<decltype(baseline::name)>(isa, DTENSOR_BASELINE_BUILD(name), DTENSOR_AVX2_BUILD(name), \
                                      DTENSOR_AVX512_BUILD(name))
