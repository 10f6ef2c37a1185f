// Long runs and huge tensors. These take minutes and gigabytes, so they run only when asked for.
#include <unistd.h>

#include <dtensor/dtensor.hpp>
#include <fstream>

#include "support/testing.hpp"

namespace {

using Tensor = dt::TensorWithLayout<dt::Cpu>;

std::int64_t resident_bytes() {
  std::int64_t mapped_pages = 0;
  std::int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

/// The first fifth of the steps may fill the caches and pools.
void check_flat_memory(int steps, const std::function<void(int)>& step) {
  for (int i = 0; i < steps / 5; ++i) step(i);
  const std::int64_t early = resident_bytes();
  for (int i = steps / 5; i < steps; ++i) step(i);
  const std::int64_t late = resident_bytes();
  fmt::print("Resident bytes: {} after {} steps, {} after {}\n", early, steps / 5, late, steps);
  REQUIRE(early > 0);
  CHECK(late <= early + early / 20);
}

}  // namespace

TEST_CASE("a million eager ops over changing shapes leave memory flat", "[.][exhaustive]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 4});
  const dt::Layout layout(dt::Mesh("x=2,y=2"), "x,y");
  Random random(1);
  constexpr int ops_in_a_step = 4;
  check_flat_memory(1'000'000 / ops_in_a_step, [&](int) {
    const int rows = random.between(1, 200);
    const int columns = random.between(1, 200);
    const Tensor total = dt::sum(dt::relu(dt::ones(cpu, {rows, columns}, layout) + 1));
    if (dt::to_host(total).item<int>() != 2 * rows * columns) FAIL("wrong sum for " << rows << "x" << columns);
  });
}

TEST_CASE("ten thousand training steps leave memory flat", "[.][exhaustive]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 4});
  const dt::Mesh mesh("data=2,model=2");
  Random random(1);
  const auto drawn = [&](const dt::Shape& shape, std::string_view layout) {
    return dt::distribute(cpu, random_tensor(random, shape), dt::Layout(mesh, layout));
  };
  const dt::Optimizer optimizer(cpu, std::vector{drawn({32, 127}, "-,model"), drawn({127, 32}, "model,-")},
                                dt::AdamW{});
  const auto loss_of = [](const std::vector<Tensor>& weights, const Tensor& x) {
    const Tensor error = dt::matmul(dt::gelu(dt::matmul(x, weights[0])), weights[1]) - x;
    return dt::mean(error * error);
  };
  const auto step = dt::compile(cpu, [&](const Tensor& x, const Tensor& learning_rate) {
    const auto [loss, gradients] = dt::value_and_grad(loss_of)(optimizer.parameters(), x);
    optimizer.update(dt::clip_by_global_norm(gradients, 1.0), learning_rate);
    return loss;
  });
  float loss = 0;
  check_flat_memory(10'000, [&](int i) {
    loss = dt::to_host(step(drawn({63, 32}, "data,-"), 1e-2 * (1 - i / 1e4))).item<float>();
  });
  CHECK(loss < 1e-2);
}

TEST_CASE("a tensor may have more than 2^31 elements", "[.][exhaustive]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 3});
  const dt::Mesh mesh(GENERATE("x=1", "x=3"));
  constexpr std::int64_t rows = 65'537;
  constexpr std::int64_t columns = 32'771;
  constexpr std::int64_t last = rows * columns - 1;
  static_assert(last > std::int64_t{1} << 31U);
  const auto number = [](const Tensor& x) { return dt::to_host(x).item<std::int64_t>(); };

  // All ones, but for a 3 at the end.
  const auto fill = [](const dt::Box& box, std::span<std::uint8_t> out) {
    std::ranges::fill(out, 1);
    if (box.origin()[0] + box.shape()[0] == rows) out.back() = 3;
  };
  const Tensor x = dt::distribute(cpu, {rows, columns}, dt::DType::u8, dt::Layout(mesh, "x,-"), fill);
  CHECK(number(dt::sum(x + 1)) == 2 * last + 4);
  CHECK(number(dt::max(dt::sum(x, 0))) == rows + 2);
  CHECK(number(dt::sum(dt::relayout(x, dt::Layout(mesh, "-,x")))) == last + 3);

  const Tensor flat = dt::reshape(x, {-1});
  CHECK(number(dt::argmax(flat, 0)) == last);
  CHECK(number(dt::sum(dt::slice_axis(flat, 0, last - 9, last + 1))) == 12);
  const Tensor index = dt::full(cpu, {}, last, dt::DType::i64, dt::Layout(mesh, ""));
  CHECK(number(dt::take(flat, index, 0)) == 3);
}
