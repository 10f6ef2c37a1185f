// What products hold in memory, and the way of bf16 pairs, which few processors take.
#include <dtensor/dtensor.hpp>
#include <thread>

#include "cpu/dense/multiplier.hpp"
#include "cpu/harness.hpp"

// With no flags of its own, this has the vectors and panels of the baseline build.
#define DTENSOR_ISA stand_in
#include "cpu/kernels/dense/panels.hpp"
#undef DTENSOR_ISA

namespace cpu_test {
namespace {

namespace dense = dt::cpu::dense;
namespace stand_in = dt::cpu::stand_in;

/// What vdpbf16ps does to normal numbers: each lane gains the product of the upper halves, and then of the lower.
struct PortablePairs {
  using Floats = stand_in::Floats;
  using Words = stand_in::UnsignedOf<Floats>;

  static Floats upper(Floats pairs) { return std::bit_cast<Floats>(std::bit_cast<Words>(pairs) & 0xffff0000U); }
  static Floats lower(Floats pairs) { return std::bit_cast<Floats>(std::bit_cast<Words>(pairs) << 16U); }
  static Floats add(Floats a, Floats b, Floats sums) {
    ++uses;
    return sums + upper(a) * upper(b) + lower(a) * lower(b);
  }
  static inline Index uses = 0;
};

/// Small whole numbers, so that sums are exact in any order.
struct WholeNumbers {
  WholeNumbers(Arrays& arrays, Index rows, Index columns, bool transposed) : elements(rows * columns) {
    for (dt::bf16& element : elements) element = dt::bf16(static_cast<float>(arrays.between(-3, 3)));
    matrix = {reinterpret_cast<std::byte*>(elements.data()),
              DType::bf16,
              rows,
              columns,
              transposed ? 1 : columns,
              transposed ? rows : 1};
  }
  float operator()(Index row, Index column) const {
    return static_cast<float>(elements[row * matrix.row_stride + column * matrix.column_stride]);
  }

  std::vector<dt::bf16> elements;
  dense::Matrix matrix;
};

TEST_CASE("bf16 products go by pairs where there is an instruction for them", "[contract]") {
  const Setting baseline("DTENSOR_ISA", "baseline");
  if (std::string_view(DTENSOR_BUILT_ISAS).find("baseline") == std::string_view::npos) return;
  const dt::cpu::Loops& loops = dt::cpu::loops_for(dt::cpu::choose_isa());
  dense::Routines routines = dense::Multiplier(loops).routines();
  REQUIRE(routines.vector_bytes == stand_in::vector_bytes);
  routines.multiply_pairs = stand_in::multiply_blocks<PortablePairs>;

  // Rows, columns and depth: several blocks of depth, several of columns, ragged edges, and an odd depth.
  const Shape size = GENERATE(Shape{7, 19, 1100}, Shape{13, 75, 34}, Shape{5, 16, 2}, Shape{8, 33, 35});
  const int flips = GENERATE(range(0, 4));
  CAPTURE(size, flips);
  Arrays arrays(flips);
  const WholeNumbers a(arrays, size[0], size[2], flips % 2 == 1);
  const WholeNumbers b(arrays, size[2], size[1], flips >= 2);
  std::vector<float> sums(size[0] * size[1], 5);
  std::vector<float> expected = sums;
  for_each_index(size,
                 [&](const Shape& at) { expected[at[0] * size[1] + at[1]] += a(at[0], at[2]) * b(at[2], at[1]); });

  PortablePairs::uses = 0;
  const dense::Matrix c{reinterpret_cast<std::byte*>(sums.data()), DType::f32, size[0], size[1], size[1], 1};
  dense::Multiplier(loops, routines).multiply(a.matrix, b.matrix, c, {.add = true});
  CHECK(sums == expected);
  CHECK((PortablePairs::uses > 0) == (size[2] % 2 == 0));
}

TEST_CASE("stats count the pool and the scratch memory, and using weights again adds to neither", "[memory]") {
  const dt::Runtime<dt::Cpu> cpu({.threads = 1});
  const dt::Layout whole(dt::Mesh("x=1"), "-,-");
  const auto x = dt::ones(cpu, {8, 1024}, whole);
  const auto weights = dt::ones(cpu, {1024, 1024}, DType::bf16, whole);
  dt::matmul(x, weights);
  const dt::Stats once = cpu.stats();
  CHECK(once.pooled_bytes >= 8 * 1024 * 4);
  CHECK(once.scratch_bytes > 0);
  dt::matmul(x, weights);
  CHECK(cpu.stats().pooled_bytes == once.pooled_bytes);
  CHECK(cpu.stats().scratch_bytes == once.scratch_bytes);
}

TEST_CASE("a thread keeps at most 32 MiB of scratch memory", "[memory]") {
  using dt::cpu::Scratch;
  constexpr Index mebibyte = 1 << 20;
  const Index before = Scratch::bytes_in_process();
  std::thread([&] {
    {
      const Scratch first(20 * mebibyte);
      const Scratch second(21 * mebibyte);
      const Scratch third(40 * mebibyte);
      CHECK(Scratch::bytes_in_process() == before + 81 * mebibyte);
    }
    CHECK(Scratch::bytes_in_process() == before + 20 * mebibyte);
  }).join();
  CHECK(Scratch::bytes_in_process() == before);
}

}  // namespace
}  // namespace cpu_test
