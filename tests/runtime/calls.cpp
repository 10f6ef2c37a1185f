// The cache of plans, calls from many threads, and faults on a device.
#include <dtensor/dtensor.hpp>
#include <future>
#include <latch>

#include "support/testing.hpp"
#include "support/toy_backend.hpp"

namespace {

namespace backend = dt::backend;
using dt::Layout;
using dt::Mesh;
using Tensor = dt::TensorWithLayout<dt::Cpu>;

/// Fails on device 2 when it reaches a reduce-scatter, by slipping in a task whose index is out of range.
template <class Inner>
struct Faulty : Inner {
  using Inner::Inner;

  auto compile(backend::Program program) {
    int tasks_before = 0;
    for (auto step = program.steps.begin(); step != program.steps.end(); ++step) {
      const auto* move = std::get_if<backend::Move>(&step->kernel);
      if (move != nullptr && move->pattern == dt::Pattern::reduce_scatter) {
        const auto task =
            std::find_if(step->tasks.begin(), step->tasks.end(), [](const auto& t) { return t.device == 2; });
        const backend::Term zero{backend::ScalarOp::constant, dt::DType::i64};
        const backend::Map fail{{{zero, {backend::ScalarOp::check_range, dt::DType::i64}}, {1}}};
        program.steps.insert(step, {step->op, fail, {{2, {}, task->outputs, task->waits}}});
        renumber(program, tasks_before);
        break;
      }
      tasks_before += static_cast<int>(step->tasks.size());
    }
    return Inner::compile(std::move(program));
  }

  static void renumber(backend::Program& program, int inserted) {
    for (backend::Step& step : program.steps) {
      for (backend::Task& task : step.tasks) {
        for (int& wait : task.waits) wait += wait >= inserted ? 1 : 0;
      }
    }
  }
};

/// Runs `work(index)` on eight threads that start together. Throws what one of them threw.
void on_eight_threads(const std::function<void(int)>& work) {
  std::latch start(8);
  std::vector<std::future<void>> threads(8);
  for (int index = 0; index < 8; ++index) {
    threads[index] = std::async(std::launch::async, [&, index] {
      start.arrive_and_wait();
      work(index);
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

TEST_CASE("empty braces give a runtime its default options", "[runtime]") {
  const dt::Runtime<dt::Cpu> cpu({});
  CHECK(cpu.device_count() == 1);
}

}  // namespace

TEST_CASE("the least recently used plan goes first", "[cache]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 2, .max_cached_plans = 3});
  const auto builds_a_plan = [&](std::int64_t size) {
    const std::int64_t before = cpu.stats().plans_built;
    dt::zeros(cpu, {size}, Layout(Mesh("x=2"), "x"));
    return cpu.stats().plans_built > before;
  };
  for (const int size : {1, 2, 3}) CHECK(builds_a_plan(size));
  CHECK_FALSE(builds_a_plan(1));
  CHECK(builds_a_plan(4));
  for (const int size : {3, 1, 4}) CHECK_FALSE(builds_a_plan(size));
  CHECK(builds_a_plan(2));
  CHECK(cpu.stats().plans_cached == 3);
}

TEST_CASE("ops and functions work with no room for plans", "[cache]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 2, .max_cached_plans = 0});
  const dt::ResourceWithLayout<dt::Cpu> total(dt::zeros(cpu, {3}, Layout(Mesh("x=2"), "x")));
  const auto add = dt::compile(cpu, [&](const Tensor& amount) { total.assign_add(amount); });
  add(1);
  add(2);
  CHECK(dt::to_host(dt::sum(total.read())).item<int>() == 9);
  CHECK(cpu.stats().plans_cached == 0);
}

TEST_CASE("a function's plans, and what they captured, go with its last copy", "[cache]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 2});
  const Tensor x = dt::distribute(cpu, counting({4}), Layout(Mesh("x=2"), "x"));
  const dt::Stats before = cpu.stats();
  {
    const auto add =
        dt::compile(cpu, [y = dt::distribute(cpu, counting({4}), x.layout())](const Tensor& t) { return t + y; });
    add(x);
    CHECK(cpu.stats().plans_cached == before.plans_cached + 1);
  }
  CHECK(cpu.stats().plans_cached == before.plans_cached);
  CHECK(cpu.stats().bytes_held == before.bytes_held);
}

TEST_CASE("eight threads share a runtime, its tensors, a function and variables", "[threads]") {
  // The small cache drops plans while other threads run them.
  const dt::Runtime<dt::Cpu> cpu({.devices = 4, .threads = 3, .max_cached_plans = GENERATE(4096, 3)});
  const Mesh mesh("x=2,y=2");
  constexpr int rounds = 12;
  std::atomic<int> wrong = 0;
  {
    const Tensor ones = dt::ones(cpu, {160, 160}, Layout(mesh, "x,y"));
    const dt::ResourceWithLayout<dt::Cpu> up(dt::zeros(cpu, {5}, Layout(mesh, "x")));
    const dt::ResourceWithLayout<dt::Cpu> down(up.read());
    const auto product =
        dt::compile(cpu, [&](const Tensor& scale) { return dt::mean(dt::matmul(ones * scale, ones)); });
    const auto transfer = dt::compile(cpu, [&] {
      up.assign_add(1);
      down.assign_sub(1);
      return dt::sum(up.read() + down.read());
    });
    on_eight_threads([&](int index) {
      for (int round = 0; round < rounds; ++round) {
        const int size = 2 + (index + round) % 5;
        const Tensor own = dt::distribute(cpu, counting({size}), Layout(mesh, index % 2 == 0 ? "x" : "(y,x)"));
        wrong += dt::to_host(dt::sum(own)).item<int>() == size * (size - 1) / 2 ? 0 : 1;
        wrong += std::abs(dt::to_host(product(index)).item<double>() - 160 * index) < 0.1 ? 0 : 1;
        wrong += dt::to_host(transfer()).item<int>() == 0 ? 0 : 1;
        const dt::HostValues<float> seen = dt::to_host(up.read()).values<float>();
        wrong += seen[0] == seen[4] ? 0 : 1;
      }
    });
    CHECK(dt::to_host(up.read()) == dt::HostTensor({5}, std::vector<float>(5, 8 * rounds)));
  }
  CHECK(wrong.load() == 0);
  CHECK(cpu.stats().bytes_held == std::vector<std::int64_t>(4, 0));
}

TEST_CASE("one thread's fault does not reach the others", "[threads]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 4, .threads = 3});
  const Tensor table = dt::ones(cpu, {8, 20000}, Layout(Mesh("x=4"), "-,x"));
  std::array<int, 8> faults{};
  on_eight_threads([&](int index) {
    const Tensor row = dt::full(cpu, {4}, 2 * index, Layout(table.mesh(), "-"));
    for (int round = 0; round < 10; ++round) {
      try {
        dt::to_host(dt::take(table, row, 0));
      } catch (const dt::Error&) {
        ++faults[index];
      }
    }
  });
  CHECK(faults == std::array{0, 0, 0, 0, 10, 10, 10, 10});
}

TEMPLATE_TEST_CASE("an error on a device during a reduce-scatter reaches the caller", "[pitfalls][pitfall21]", dt::Cpu,
                   toy::Toy) {
  using Faulted = dt::TensorWithLayout<Faulty<TestType>>;
  const dt::Runtime<Faulty<TestType>> runtime({.devices = 4, .threads = 4});
  const Mesh mesh("x=4");
  // Large enough for the CPU's threads to take part.
  const std::int64_t size = std::is_same_v<TestType, dt::Cpu> ? 1 << 18 : 8;
  const Faulted pending = dt::pack(runtime, std::vector(4, counting({size})), Layout(mesh, "-;partial=x"));
  // The other devices would go on to wait for device 2's part.
  const auto scatter_then_gather = [&](const Faulted& x) {
    return dt::relayout(dt::relu(dt::relayout(x, Layout(mesh, "x"))), Layout(mesh, "-"));
  };
  CHECK_THROWS_WITH(dt::compile(runtime, scatter_then_gather)(pending), mentions("relayout") && mentions("device 2"));
  const Faulted split = dt::arange(runtime, 8.0, Layout(mesh, "x"));
  CHECK(dt::to_host(dt::relayout(split, Layout(mesh, "-"))) == counting({8}));
}
