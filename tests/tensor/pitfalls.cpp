// The ways in which sharded tensors are known to go wrong, each with its smallest example.
#include <dtensor/dtensor.hpp>

#include "support/testing.hpp"

namespace {

using dt::DType;
using dt::HostTensor;
using dt::Layout;
using dt::Mesh;
using Tensor = dt::TensorWithLayout<dt::Cpu>;
using Variable = dt::ResourceWithLayout<dt::Cpu>;

HostTensor number(double value, DType dtype = DType::f32) { return tensor_of({}, {value}, dtype); }

HostTensor list(const std::vector<double>& values, DType dtype = DType::f32) {
  return tensor_of({std::ssize(values)}, values, dtype);
}

/// first, first + step and so on.
HostTensor steps(const dt::Shape& shape, double first, double step) {
  std::vector<double> values(shape.elements());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = first + step * static_cast<double>(i);
  return tensor_of(shape, values);
}

struct Devices {
  dt::Runtime<dt::Cpu> cpu{{.devices = 8}};

  [[nodiscard]] Tensor put(const HostTensor& host, const char* mesh, const char* layout) const {
    return dt::distribute(cpu, host, Layout(Mesh(mesh), layout));
  }

  /// The sum of a vector that is split over x, with each device still holding its own term.
  [[nodiscard]] Tensor pending_sum(const Tensor& vector) const {
    const Layout pending(vector.mesh(), ";partial=x");
    return dt::compile(cpu, [&](const Tensor& v) { return dt::relayout(dt::sum(v), pending); })(vector);
  }

  /// Checks `f(x)` eagerly and as one plan.
  void check_both_ways(const Tensor& x, const std::function<Tensor(const Tensor&)>& f, const HostTensor& want,
                       Tolerance tolerance = {0, 0}) const {
    CAPTURE(want);
    CHECK_CLOSE(dt::to_host(f(x)), want, tolerance);
    CHECK_CLOSE(dt::to_host(dt::compile(cpu, f)(x)), want, tolerance);
  }

  /// The most f32 elements that any device has had at once, beyond what it held before `work`.
  std::int64_t most_elements_added(const std::function<void()>& work) const {
    const std::vector<std::int64_t> before = cpu.stats().bytes_held;
    cpu.reset_peak_bytes();
    work();
    const std::vector<std::int64_t> peak = cpu.stats().peak_bytes;
    std::int64_t most = 0;
    for (std::size_t device = 0; device < peak.size(); ++device) most = std::max(most, peak[device] - before[device]);
    return most / 4;
  }
};

}  // namespace

TEST_CASE_METHOD(Devices, "a mean is not a mean of means", "[pitfalls][pitfall1]") {
  const auto mean = [](const Tensor& x) { return dt::mean(x); };
  check_both_ways(put(list({1, 2, 3, 4, 10}), "x=2", "x"), mean, number(4));
  check_both_ways(put(list({7}), "x=2", "x"), mean, number(7));
}

TEST_CASE_METHOD(Devices, "variance survives one-element shards, empty shards and a large offset",
                 "[pitfalls][pitfall2]") {
  const double offset = GENERATE(0.0, 1e9);
  const Tensor values = put(list({2, 4, 4, 6, 9}, DType::f64), "x=4", "x") + offset;
  const Tolerance tolerance{0, offset == 0 ? 1e-12 : 1e-5};
  check_both_ways(
      values, [](const Tensor& x) { return dt::var(x); }, number(5.6, DType::f64), tolerance);
  check_both_ways(
      values, [](const Tensor& x) { return dt::var(x, {0}, {.ddof = 1}); }, number(7, DType::f64), tolerance);
}

TEST_CASE_METHOD(Devices, "an empty shard adds the neutral element", "[pitfalls][pitfall3]") {
  const Tensor values = put(list({-5, -2, -9}), "x=4", "x");
  check_both_ways(
      values, [](const Tensor& x) { return dt::max(x); }, number(-2));
  check_both_ways(
      values, [](const Tensor& x) { return dt::min(x); }, number(-9));
  check_both_ways(
      values, [](const Tensor& x) { return dt::prod(x); }, number(-90));
  check_both_ways(
      values, [](const Tensor& x) { return dt::argmax(x); }, number(1, DType::i64));
}

TEST_CASE_METHOD(Devices, "two axes on one uneven dimension add no row and lose none", "[pitfalls][pitfall4]") {
  const Tensor x = put(counting({7, 2}), "x=2,y=3", "(x,y),-");
  std::vector<std::int64_t> rows;
  for (const HostTensor& part : dt::unpack(x)) rows.push_back(part.shape()[0]);
  CHECK(rows == std::vector<std::int64_t>{2, 2, 2, 1, 0, 0});
  for (const char* text : {"(x,y),-", "(y,x),-", "x,-", "y,-"}) {
    check_both_ways(
        x, [&](const Tensor& t) { return dt::relayout(t, Layout(x.mesh(), text)); }, counting({7, 2}));
  }
}

TEST_CASE_METHOD(Devices, "parts that do not fit are not packed", "[pitfalls][pitfall5]") {
  const auto pack = [&](const char* layout, const std::vector<HostTensor>& parts) {
    return dt::pack(cpu, parts, Layout(Mesh("x=2"), layout));
  };
  CHECK_THROWS_WITH(pack("x", {number(1), number(2)}), mentions("pack") && mentions("rank 0") && mentions("rank 1"));
  CHECK_THROWS_WITH(pack("x", {list({1}), list({2}), list({3})}), mentions("2 devices") && mentions("3 parts"));
  CHECK_THROWS_WITH(pack("x", {list({1}), list({2}, DType::i32)}), mentions("f32") && mentions("i32"));
  CHECK_THROWS_WITH(pack("x,-", {counting({2, 3}), counting({2, 4})}), mentions("[2,3]") && mentions("[2,4]"));
  CHECK_THROWS_WITH(pack("x", {list({1}), list({2, 3})}), mentions("part 0") && mentions("ceil"));
  CHECK_THROWS_WITH(pack("-", {list({1}), list({2})}), mentions("replicas"));
}

TEST_CASE_METHOD(Devices, "a scalar is added to a pending sum once", "[pitfalls][pitfall6]") {
  const Tensor values = put(steps({8}, 1, 1), "x=4", "x");
  const Tensor five = put(number(5), "x=4", "");
  const Tensor pending = pending_sum(values);
  REQUIRE(dt::unpack(pending) == std::vector{number(3), number(7), number(11), number(15)});
  // The sum is pending either in the argument or inside the plan.
  const Tensor argument = GENERATE(true, false) ? pending : values;
  const auto s = [](const Tensor& x) { return x.rank() == 0 ? x : dt::sum(x); };
  check_both_ways(
      argument, [&](const Tensor& x) { return s(x) + 5; }, number(41));
  check_both_ways(
      argument, [&](const Tensor& x) { return s(x) + five; }, number(41));
  check_both_ways(
      argument, [&](const Tensor& x) { return 5 - s(x); }, number(-31));
  check_both_ways(
      argument, [&](const Tensor& x) { return five - s(x); }, number(-31));
  check_both_ways(
      argument, [&](const Tensor& x) { return s(x) * s(x); }, number(1296));
}

TEST_CASE_METHOD(Devices, "non-linear and in-place ops combine a pending sum first", "[pitfalls][pitfall7]") {
  const Tensor s = pending_sum(put(list({3, 4, -6, -4}), "x=2", "x"));
  REQUIRE(dt::unpack(s) == std::vector{number(7), number(-10)});
  check_both_ways(
      s, [](const Tensor& x) { return dt::relu(x); }, number(0));
  check_both_ways(
      s, [](const Tensor& x) { return dt::abs(x); }, number(3));

  const Variable variable = GENERATE(true, false) ? Variable(cpu, s.layout()) : Variable(cpu);
  const auto clamp = [&] { variable.assign(dt::clip(variable.read(), -1, 1)); };
  variable.assign(s);
  clamp();
  CHECK(dt::to_host(variable.read()) == number(-1));
  variable.assign(s);
  dt::compile(cpu, clamp)();
  CHECK(dt::to_host(variable.read()) == number(-1));
  variable.assign_add(5);
  CHECK(dt::to_host(variable.read()) == number(4));
}

TEST_CASE_METHOD(Devices, "a half-precision sum rounds once", "[pitfalls][pitfall8]") {
  const HostTensor terms = list({256, 1, 1, 1, 1, 1, 1, 2}, DType::bf16);
  CHECK(dt::unpack(dt::sum(put(terms, "x=8", "x"))) == std::vector(8, number(264, DType::bf16)));

  const Tensor columns = dt::broadcast_to(dt::reshape(put(terms, "x=8", "x"), {8, 1}), {8, 8});
  const auto scatter = [](const Tensor& x) { return dt::relayout(dt::sum(x, {0}), Layout(x.mesh(), "x")); };
  CHECK(dt::unpack(dt::compile(cpu, scatter)(columns)) == std::vector(8, list({264}, DType::bf16)));
}

TEST_CASE_METHOD(Devices, "indices are global, and a tie goes to the lowest", "[pitfalls][pitfall9]") {
  const Tensor rows = put(tensor_of({2, 4}, {1, 2, 9, 3, 7, 0, 7, 5}), "x=2", "-,x");
  check_both_ways(
      rows, [](const Tensor& x) { return dt::max(x, {1}); }, list({9, 7}));
  check_both_ways(
      rows, [](const Tensor& x) { return dt::argmax(x, 1); }, list({2, 0}, DType::i64));
  check_both_ways(
      rows, [](const Tensor& x) { return dt::argmin(x); }, number(5, DType::i64));
}

TEST_CASE_METHOD(Devices, "a scan crosses the borders of shards", "[pitfalls][pitfall10]") {
  check_both_ways(
      put(list({1, 2, 3, 4, 5, 6, 7}, DType::i32), "x=3", "x"), [](const Tensor& x) { return dt::cumsum(x, 0); },
      list({1, 3, 6, 10, 15, 21, 28}, DType::i64));
}

TEST_CASE_METHOD(Devices, "flattening an uneven split keeps the order", "[pitfalls][pitfall11]") {
  const Tensor matrix = put(counting({5, 3}), "x=4", "x,-");
  const Tensor fresh = put(counting({15}), "x=4", "x");
  check_both_ways(
      matrix, [](const Tensor& x) { return dt::reshape(x, {15}); }, counting({15}));
  check_both_ways(
      matrix, [&](const Tensor& x) { return dt::reshape(x, {15}) + fresh; }, steps({15}, 0, 2));
}

TEST_CASE_METHOD(Devices, "a slice stays sharded", "[pitfalls][pitfall12]") {
  const Tensor x = put(counting({16}), "x=4", "x");
  Tensor part;
  CHECK(most_elements_added([&] { part = dt::slice_axis(x, 0, 3, 11); }) == 2);
  CHECK(part.layout() == x.layout());
  CHECK(dt::unpack(part) == std::vector{list({3, 4}), list({5, 6}), list({7, 8}), list({9, 10})});
}

TEST_CASE_METHOD(Devices, "a cached plan never replays an old argument", "[pitfalls][pitfall18]") {
  const Tensor v = put(list({1, 3}), "x=2", "x");
  const auto scaled = dt::compile(cpu, [](const Tensor& x, const Tensor& k) { return dt::sum(x) * k; });
  for (const int k : {2, 3, 4}) {
    CHECK(dt::to_host(dt::sum(v) * k) == number(4 * k));
    CHECK(dt::to_host(scaled(v, k)) == number(4 * k));
  }

  const Tensor m = put(counting({2, 2}), "x=2", "x,-");
  CHECK(dt::to_host(dt::sum(m, {0})) == list({2, 4}));
  CHECK(dt::to_host(dt::sum(m, {1})) == list({1, 5}));
  CHECK(dt::to_host(dt::sum(m, {1}, {.keepdims = true})) == tensor_of({2, 1}, {1, 5}));
  CHECK(dt::to_host(dt::sum(dt::astype(m, DType::i32), {1})) == list({1, 5}, DType::i64));
  CHECK(dt::to_host(dt::sum(dt::astype(m, DType::f64), {1})) == list({1, 5}, DType::f64));
}

TEST_CASE_METHOD(Devices, "the order of axes and of devices belongs to the key", "[pitfalls][pitfall19]") {
  const auto twice = dt::compile(cpu, [](const Tensor& t) { return t + t; });
  const Mesh mesh("x=2,y=2");
  for (const Layout& layout :
       {Layout(mesh, "x,y"), Layout(mesh, "y,x"), Layout(Mesh("x=2,y=2", {3, 2, 1, 0}), "x,y")}) {
    const Tensor result = twice(dt::distribute(cpu, counting({4, 4}), layout));
    CHECK(result.layout() == layout);
    CHECK(dt::to_host(result) == steps({4, 4}, 0, 2));
  }
  CHECK(cpu.stats().plans_built == 3);
}

TEST_CASE_METHOD(Devices, "a write through a slice is not lost", "[pitfalls][pitfall20]") {
  const Variable variable(put(steps({6}, 1, 0), "x=2", "x"));
  const Tensor zeros = put(list({0, 0}), "x=2", GENERATE("x", "-"));
  const auto write = [&] { variable.assign_slice(zeros, 2, 0); };
  GENERATE(true, false) ? write() : dt::compile(cpu, write)();
  CHECK(dt::to_host(variable.read()) == list({1, 1, 0, 0, 1, 1}));

  CHECK(error_code_of([&] { variable.assign_slice(zeros, 5, 0); }) == dt::ErrorCode::out_of_range);
  CHECK(dt::to_host(variable.read()) == list({1, 1, 0, 0, 1, 1}));
}

TEST_CASE_METHOD(Devices, "a relayout makes no full copy", "[pitfalls][pitfall23]") {
  const Tensor from = put(counting({8, 8, 8}), "x=2,y=4", "x,-,y");
  Tensor to;
  CHECK(most_elements_added([&] { to = dt::relayout(from, Layout(from.mesh(), "-,(y,x),-")); }) == 64);
  // Each device already has 4 x 1 x 2 of its 64 elements.
  CHECK(cpu.stats().bytes_moved == 8 * (64 - 8) * 4);
  CHECK(dt::to_host(to) == counting({8, 8, 8}));
}

TEST_CASE_METHOD(Devices, "a changing scalar builds no plan", "[pitfalls][pitfall24]") {
  const bool compiled = GENERATE(true, false);
  const Tensor g = put(steps({16}, 1, 1), "x=4", "x");
  Tensor w = put(counting({16}), "x=4", "x");
  const auto step = dt::compile(cpu, [&](const Tensor& old, const Tensor& lr) { return old - lr * g; });
  std::vector<float> want(16);
  for (int i = 0; i < 16; ++i) want[i] = static_cast<float>(i);

  dt::Stats first;
  for (int count = 1; count <= 1000; ++count) {
    const double lr = 1.0 / count;
    w = compiled ? step(w, lr) : w - lr * g;
    for (int i = 0; i < 16; ++i) want[i] -= static_cast<float>(lr) * static_cast<float>(i + 1);
    if (count == 1) first = cpu.stats();
  }
  CHECK(cpu.stats().plans_built == first.plans_built);
  CHECK(cpu.stats().plans_cached == first.plans_cached);
  CHECK(cpu.stats().bytes_moved == 0);
  CHECK_CLOSE(dt::to_host(w), HostTensor({16}, want));
}

TEST_CASE_METHOD(Devices, "a copy between overlapping meshes gathers nothing", "[pitfalls][pitfall25]") {
  const Tensor from = put(counting({6, 4}), "x=2,y=2", "x,y");
  Tensor to;
  CHECK(most_elements_added([&] { to = dt::copy_to_mesh(from, Layout(Mesh("z=3", {3, 4, 5}), "z,-")); }) == 8);
  const dt::LocalShard middle = dt::local_shards(to).at(1);
  CHECK(middle.device == 4);
  CHECK(middle.data == steps({2, 4}, 8, 1));
  CHECK(dt::to_host(to) == counting({6, 4}));
}
