// The same bits on any mesh.
#include <cstdlib>
#include <dtensor/backends/cpu.hpp>

#include "plan/same_bits.hpp"
#include "support/testing.hpp"
#include "support/toy_backend.hpp"

namespace {

using Ordered = dt::TensorWithLayout<dt::Cpu>;

/// On AVX2 where the processor has more, so that the others are compared with it.
dt::Runtime<dt::Cpu> one_device() {
  const bool has_more = dt::Cpu().instruction_set() == "avx512";
  if (has_more) setenv("DTENSOR_ISA", "avx2", 1);  // NOLINT(concurrency-mt-unsafe)
  const dt::Runtime<dt::Cpu> one({.threads = 1, .max_cached_plans = 256, .reproducible = true});
  if (has_more) unsetenv("DTENSOR_ISA");  // NOLINT(concurrency-mt-unsafe)
  return one;
}

void check_bits_on_many_runtimes(std::uint64_t first, std::uint64_t count) {
  const dt::Runtime<dt::Cpu> one = one_device();
  for (const auto& [devices, threads] : {std::pair(1, 3), {5, 1}, {12, 2}}) {
    const dt::Runtime<dt::Cpu> cpu(
        {.devices = devices, .threads = threads, .max_cached_plans = 256, .reproducible = true});
    for (const std::uint64_t end = first + count; first < end; ++first) {
      check_bits_of_random_program(cpu, one, first);
      if (first % 2 == 0) check_bits_of_long_sums(cpu, one, first / 2);
    }
  }
}

TEST_CASE("a reproducible runtime gives the bits of one device and one thread", "[reproducible]") {
  check_bits_on_many_runtimes(0, 44);
}
TEST_CASE("a reproducible runtime gives those bits for many more programs", "[reproducible][long]") {
  check_bits_on_many_runtimes(1000, 1000);
}

TEST_CASE("a row's bits depend neither on its batch, nor on chunks, nor on a memory limit", "[reproducible]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 3, .reproducible = true});
  const dt::Mesh mesh("x=3");
  Random random(5);
  const Ordered x = dt::distribute(cpu, random_tensor(random, {3, 1, 300, 40}), dt::Layout(mesh, "x,-,-,-"));
  const Ordered w = dt::distribute(cpu, random_tensor(random, {40, 40}), dt::Layout(mesh, "x,-"));
  const auto model = [&](const Ordered& tokens, std::int64_t from) {
    const Ordered h = dt::linear(dt::rms_norm(tokens), w);
    return dt::softmax(dt::attention(dt::slice_axis(h, 2, from, h.size(2)), h, h, {.query_offset = from}), -1);
  };
  const dt::HostTensor all = dt::to_host(model(x, 0));
  for (const auto& [start, stop] : {std::pair(0, 1), {7, 100}, {270, 271}}) {
    const Ordered alone = model(dt::slice_axis(dt::slice_axis(x, 0, 1, 2), 2, 0, stop), start);
    CHECK(dt::to_host(alone) == part_of(all, {{1, 2}, {0, 1}, {start, stop}, {0, 40}}));
  }

  const auto slope = dt::grad([&](Ordered h) {
    for (int i = 0; i < 8; ++i) h = dt::sin(dt::linear(dt::layer_norm(h), w));
    return dt::sum(h);
  });
  const std::int64_t peak = dt::explain(slope, x).devices[0].peak_bytes;
  CHECK(dt::to_host(dt::compile(cpu, slope, {.memory_limit = peak * 2 / 3})(x)) == dt::to_host(slope(x)));
}

TEST_CASE("a gradient through work that repeats has the same bits eager and compiled", "[reproducible]") {
  const dt::Runtime<dt::Cpu> cpu({.reproducible = true});
  Random random(6);
  const Ordered x = dt::broadcast(cpu, random_tensor(random, {100}), dt::Mesh(""));
  const auto slope = dt::grad([](const Ordered& v) { return dt::sum(dt::sin(v * 0.3) + dt::exp(v * 0.3)); });
  CHECK(dt::to_host(slope(x)) == dt::to_host(dt::compile(cpu, slope)(x)));
}

TEST_CASE("reproducible sums move little, and err at most twice as much as the usual ones", "[reproducible]") {
  const dt::Runtime<dt::Cpu> exact({.devices = 4, .reproducible = true});
  const dt::Runtime<dt::Cpu> usual({.devices = 4});
  const dt::Mesh mesh("x=4");
  const auto total = [](const Ordered& x) { return dt::sum(x); };
  CHECK(dt::explain(total, dt::zeros(exact, {1'000'003}, dt::Layout(mesh, "x"))).bytes_moved < 20'000);

  Random random(9);
  const dt::HostTensor a = random_tensor(random, {64, 3000});
  const std::function<Ordered(const Ordered&)> ops[] = {
      [](const Ordered& x) { return dt::sum(x, {1}); },
      [](const Ordered& x) { return dt::matmul(x, dt::transpose(dt::flip(x, {1}))); },
      [](const Ordered& x) { return dt::layer_norm(x); }, [](const Ordered& x) { return dt::softmax(x, 1); }};
  for (const auto& op : ops) {
    const auto error = [&](const dt::Runtime<dt::Cpu>& cpu) {
      const Ordered x = dt::distribute(cpu, a, dt::Layout(mesh, "x,-"));
      return dt::to_host(dt::norm(op(x) - op(dt::astype(x, dt::DType::f64)))).item<double>();
    };
    CHECK(error(exact) <= 2 * error(usual));
  }
}

TEST_CASE("a reproducible product for a few rows leaves split weights where they lie", "[reproducible]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 3, .reproducible = true});
  const dt::Mesh mesh("x=3");
  const std::int64_t depth = GENERATE(1536, 1500, 700);
  const dt::DType dtype = GENERATE(dt::DType::f32, dt::DType::bf16, dt::DType::f64);
  Random random(depth);
  const dt::HostTensor x = random_tensor(random, {2, depth}, dtype);
  const dt::HostTensor w = random_tensor(random, {depth, 900}, dtype);
  const auto product = [&](const char* x_layout, const char* w_layout) {
    const Ordered left = dt::distribute(cpu, x, dt::Layout(mesh, x_layout));
    const Ordered right = dt::distribute(cpu, w, dt::Layout(mesh, w_layout));
    const std::int64_t before = cpu.stats().bytes_moved;
    const Ordered result = dt::matmul(left, right);
    if (depth == 1536) CHECK(cpu.stats().bytes_moved - before < std::ssize(w.bytes()) / 10);
    return dt::to_host(result);
  };
  CHECK(product("-,x", "x,-") == product("-,-", "-,-"));
}

TEST_CASE("quantized and sparse products have the same bits for any layout and any batch", "[reproducible]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 3, .reproducible = true});
  const dt::Mesh mesh("x=3");
  Random random(3);
  const dt::HostTensor x = random_tensor(random, {9, 768});
  const dt::HostTensor w = random_tensor(random, {50, 768});
  const auto products = [&](const char* layout, std::int64_t rows) {
    const Ordered some = dt::slice_axis(dt::broadcast(cpu, x, mesh), 0, 0, rows);
    const Ordered weights = dt::distribute(cpu, w, dt::Layout(mesh, layout));
    const auto first_row = [](const Ordered& y) { return dt::to_host(dt::slice_axis(y, 0, 0, 1)); };
    return std::vector{first_row(dt::linear(some, dt::quantize(weights, dt::Quantization::q4_k))),
                       first_row(dt::linear(some, dt::quantize(weights, dt::Quantization::q8_0))),
                       first_row(dt::transpose(dt::matmul(
                           dt::SparseTensorWithLayout<dt::Cpu>::from_dense(dt::relu(weights)), dt::transpose(some))))};
  };
  const std::vector<dt::HostTensor> want = products("-,-", 9);
  for (const char* layout : {"-,-", "x,-", "-,x"}) {
    for (const std::int64_t rows : {1, 2, 9}) CHECK(products(layout, rows) == want);
  }
}

TEST_CASE("a backend that does not promise the order refuses the mode", "[reproducible]") {
  CHECK_THROWS_WITH(dt::Runtime<toy::Toy>({.reproducible = true}), Catch::Contains("no reproducible mode"));
}

}  // namespace
