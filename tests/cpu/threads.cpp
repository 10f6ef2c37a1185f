// The scheduler, the pool, and what the backend learns about its machine.
#include <sys/resource.h>

#include <atomic>
#include <dtensor/runtime/observer.hpp>
#include <filesystem>
#include <fstream>
#include <future>
#include <latch>
#include <mutex>
#include <set>
#include <thread>

#include "cpu/machine.hpp"
#include "cpu/pool.hpp"
#include "harness.hpp"

namespace cpu_test {
namespace {

/// Long enough that a few tasks are worth other threads.
constexpr Index length = 40'000;

class Listener final : public Observer {
 public:
  explicit Listener(std::function<void(const Step&, dt::DeviceId)> hear) : hear_(std::move(hear)) {}
  void record(const Step& step, dt::DeviceId device, Time /*start*/, Time /*stop*/) override { hear_(step, device); }

 private:
  std::function<void(const Step&, dt::DeviceId)> hear_;
};

/// In each round, each device stores 1 + its own value + that of another device, checked against the call's scalar.
struct Relay {
  Relay(int devices, int rounds, Index size = length) : arrays(devices), want(devices, 0) {
    const Expression add{{{ScalarOp::input, DType::i64, {}, 0},
                          {ScalarOp::input, DType::i64, {}, 1},
                          {ScalarOp::add, DType::i64, {0, 1}},
                          {ScalarOp::constant, DType::i64, {}, 1},
                          {ScalarOp::parameter, DType::i64, {}, 0},
                          {ScalarOp::check_range, DType::i64, {3, 3, 4}},
                          {ScalarOp::add, DType::i64, {2, 5}}},
                         {6}};
    View zeros = arrays.dense(DType::i64, {1});
    arrays.set(zeros, {0}, 0);
    zeros.shape = {size};
    zeros.strides = {0};
    last.assign(devices, zeros);
    for (int round = 0; round < rounds; ++round) {
      Step& step = program.steps.emplace_back(Step{fmt::format("round {}", round), Map{add}});
      const std::vector<View> views = last;
      const std::vector<Index> values = want;
      for (int device = 0; device < devices; ++device) {
        const auto other = static_cast<int>(arrays.between(0, devices - 1));
        last[device] = arrays.dense(DType::i64, {size});
        want[device] = 1 + values[device] + values[other];
        Task& task = step.tasks.emplace_back(Task{device, {views[device], views[other]}, {last[device]}});
        if (round > 0 && other != device) task.waits = {(round - 1) * devices + other};
      }
    }
  }

  /// Returns whether the results are right.
  bool run(dt::Cpu& cpu, const dt::Cpu::Executable& executable, Observer* observer = nullptr, Scalar limit = 2) {
    Frame frame = arrays.frame({&limit, 1});
    frame.observer = observer;
    for (const Step& step : program.steps) {
      for (const Task& task : step.tasks) std::memset(frame.address(task.outputs[0]), 0, 8 * last[0].shape[0]);
    }
    cpu.run(executable, frame);
    bool right = true;
    for (std::size_t device = 0; device < last.size(); ++device) {
      for (Index i = last[0].shape[0] - 1; i >= 0; i -= 997) right &= arrays.get(last[device], {i}) == want[device];
    }
    return right;
  }

  Arrays arrays;
  Program program;
  std::vector<View> last;
  std::vector<Index> want;
};

std::chrono::microseconds processor_time() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return std::chrono::seconds(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
         std::chrono::microseconds(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec);
}

}  // namespace

TEST_CASE("any number of devices on any number of threads honours every wait", "[scheduler]") {
  const int devices = GENERATE(1, 2, 3, 16);
  const int threads = GENERATE(1, 2, 5);
  CAPTURE(devices, threads);
  dt::Cpu cpu({.devices = devices, .threads = threads});
  Relay relay(devices, 5);
  const auto executable = cpu.compile(relay.program);
  std::mutex mutex;
  std::set<std::thread::id> seen;
  int tasks = 0;
  Listener listener([&](const Step&, dt::DeviceId) {
    const std::lock_guard lock(mutex);
    seen.insert(std::this_thread::get_id());
    ++tasks;
  });
  for (int i = 0; i < 8; ++i) REQUIRE(relay.run(cpu, executable, &listener));
  CHECK(tasks == 8 * 5 * devices);
  CHECK(std::ssize(seen) <= threads);
}

TEST_CASE("devices run at the same time", "[scheduler]") {
  dt::Cpu cpu({.devices = 3, .threads = 3});
  Relay relay(3, 1);
  std::latch all(3);
  Listener listener([&](const Step&, dt::DeviceId) { all.arrive_and_wait(); });
  CHECK(relay.run(cpu, cpu.compile(relay.program), &listener));
}

TEST_CASE("a tiny program runs on the caller", "[scheduler]") {
  dt::Cpu cpu({.devices = 2, .threads = 2});
  Relay relay(2, 2, 2048);
  const auto executable = cpu.compile(relay.program);
  std::atomic<int> elsewhere = 0;
  Listener listener([&, caller = std::this_thread::get_id()](const Step&, dt::DeviceId) {
    if (std::this_thread::get_id() != caller) ++elsewhere;
  });
  for (int i = 0; i < 50; ++i) REQUIRE(relay.run(cpu, executable, &listener));
  CHECK(elsewhere == 0);
}

TEST_CASE("a failure reaches the caller, stops the other devices, and leaves the backend usable", "[scheduler]") {
  dt::Cpu cpu({.devices = 4, .threads = GENERATE(1, 3)});
  Relay relay(4, 4);
  for (int device = 0; device < 4; ++device) {
    if (device != 2) relay.program.steps[2].tasks[device].waits.push_back(4 + 2);
  }
  const auto executable = cpu.compile(relay.program);
  std::atomic<int> too_late = 0;
  Listener saboteur([&](const Step& step, dt::DeviceId device) {
    if (step.op == "round 1" && device == 2) throw std::logic_error("broken");
    if (step.op > "round 1") ++too_late;
  });
  for (int i = 0; i < 5; ++i) {
    CHECK_THROWS_WITH(relay.run(cpu, executable, &saboteur), "round 1 on device 2: broken");
    CHECK_THROWS_WITH(relay.run(cpu, executable, nullptr, 1), mentions("round 0") && mentions("outside [1, 1)"));
    CHECK(relay.run(cpu, executable));
  }
  CHECK(too_late == 0);
}

TEST_CASE("several threads may run programs at once, and a task may run another", "[scheduler]") {
  dt::Cpu cpu({.devices = 3, .threads = 2});
  const auto executable = cpu.compile(Relay(3, 3).program);
  const auto client = [&] {
    Relay outer(3, 3);
    Relay inner(3, 3);
    bool right = true;
    Listener reenter([&](const Step& step, dt::DeviceId device) {
      if (step.op == "round 1" && device == 1 && !inner.run(cpu, executable)) throw std::logic_error("wrong");
    });
    for (int i = 0; i < 10; ++i) right &= outer.run(cpu, executable, &reenter);
    return right;
  };
  std::vector<std::future<bool>> clients(4);
  for (auto& result : clients) result = std::async(std::launch::async, client);
  for (auto& result : clients) CHECK(result.get());
}

TEST_CASE("an idle backend uses no processor time", "[scheduler]") {
  dt::Cpu cpu({.devices = 2, .threads = 2});
  Relay relay(2, 2);
  REQUIRE(relay.run(cpu, cpu.compile(relay.program)));
  const auto before = processor_time();
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  CHECK(processor_time() - before < std::chrono::milliseconds(40));
}

TEST_CASE("a task that waits for a later one is refused", "[scheduler]") {
  Relay relay(2, 1, 1);
  relay.program.steps[0].tasks[0].waits = {1};
  CHECK_THROWS_WITH(dt::Cpu({.devices = 2}).compile(relay.program), mentions("task 0 waits for task 1"));
}

TEST_CASE("freed buffers are reused, up to the cap", "[pool]") {
  dt::Cpu cpu({.max_pooled_bytes = 100'000});
  std::byte* first = cpu.allocate(0, 1000);
  cpu.deallocate(0, first, 1000);
  CHECK(cpu.pooled_bytes() == 1024);
  CHECK(cpu.allocate(0, 1010) == first);
  cpu.deallocate(0, first, 1010);
  for (std::size_t bytes = 1; bytes < 9'000'000; bytes += bytes / 7 + 1) {
    std::byte* block = cpu.allocate(0, bytes);
    REQUIRE(reinterpret_cast<std::uintptr_t>(block) % 64 == 0);
    block[bytes - 1] = block[0] = std::byte{1};
    cpu.deallocate(0, block, bytes);
    REQUIRE(cpu.pooled_bytes() <= 100'000);
  }
}

TEST_CASE("memory that the machine lacks is refused at once", "[pool]") {
  CHECK(dt::Cpu().allocate(0, std::size_t{1} << 50U) == nullptr);
  CHECK(dt::Cpu().allocate(0, SIZE_MAX) == nullptr);

  const dt::cpu::Placement placement(1, 1);
  dt::cpu::Pool pool(placement, 1 << 20, /*capacity=*/10'000);
  std::byte* block = pool.allocate(0, 8192);
  CHECK(pool.allocate(0, 4096) == nullptr);
  pool.deallocate(0, block, 8192);
  block = pool.allocate(0, 4096);
  CHECK(pool.pooled_bytes() == 0);
  REQUIRE(block != nullptr);
  pool.deallocate(0, block, 4096);
}

TEST_CASE("DTENSOR_ISA takes any case, and bad settings are errors", "[machine]") {
  const std::string_view best = dt::Cpu().instruction_set();
  std::string shouted = fmt::format(" {}\r\n", best);
  for (char& c : shouted) c = static_cast<char>(std::toupper(c));
  const Setting upper("DTENSOR_ISA", shouted);
  CHECK(dt::Cpu().instruction_set() == best);
  CHECK_THROWS_WITH(dt::Cpu({.threads = -1}), mentions("threads is -1"));
  const Setting wrong("DTENSOR_ISA", "sse9");
  CHECK_THROWS_WITH(dt::Cpu(), mentions("'sse9'") && mentions("baseline, avx2 or avx512"));
}

TEST_CASE("the tightest limits of a control group and its ancestors count", "[machine]") {
  const auto root = std::filesystem::temp_directory_path() / fmt::format("dtensor-groups-{}", std::random_device{}());
  const auto write = [&](const std::string& path, const std::string& text) {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  };
  write("version2", "0::/a/b\n");
  write("a/b/cpu.max", "max 100000\n");
  write("a/b/memory.max", "5000\n");
  write("a/cpu.max", "250000 100000\n");
  write("a/memory.max", "max\n");
  write("version1", "4:cpu,cpuacct:/unmounted\n3:memory:/\n");
  write("cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
  write("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  write("memory/memory.limit_in_bytes", "7000\n");
  const auto limits = [&](const char* name) {
    const dt::cpu::GroupLimits found = dt::cpu::read_group_limits(root / name, root);
    return Shape{found.cores, found.bytes};
  };
  CHECK(limits("version2") == Shape{3, 5000});
  CHECK(limits("version1") == Shape{1, 7000});
  CHECK(limits("absent") == Shape{INT64_MAX, INT64_MAX});
  std::filesystem::remove_all(root);
}

TEST_CASE("devices and threads spread over NUMA nodes", "[machine]") {
  const Setting topology("HWLOC_SYNTHETIC", "package:4 numa:1 core:4 pu:1");
  if (!dt::cpu::Placement::knows_nodes()) {
    WARN("skipped: this build has no hwloc");
    return;
  }
  const auto each_device = [](int devices, int threads, int (dt::cpu::Placement::*property)(int) const) {
    const dt::cpu::Placement placement(devices, threads);
    Shape values;
    for (int device = 0; device < devices; ++device) values.push_back((placement.*property)(device));
    return values;
  };
  CHECK(each_device(8, 16, &dt::cpu::Placement::node_of_device) == Shape{0, 0, 1, 1, 2, 2, 3, 3});
  CHECK(each_device(8, 16, &dt::cpu::Placement::home_of) == Shape{0, 1, 4, 5, 8, 9, 12, 13});
  CHECK(each_device(2, 16, &dt::cpu::Placement::home_of) == Shape{0, 8});
  CHECK(each_device(5, 2, &dt::cpu::Placement::node_of_device) == Shape{0, 0, 0, 1, 1});

  dt::Cpu cpu({.devices = 4, .threads = 4});
  CHECK(cpu.memory_of(3) == 3);
  Relay relay(4, 3);
  CHECK(relay.run(cpu, cpu.compile(relay.program)));
}

}  // namespace cpu_test
