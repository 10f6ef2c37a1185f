// Layouts that choose themselves, and plans within a memory limit, beside a search through every layout.
#include <dtensor/dtensor.hpp>

#include "support/testing.hpp"

namespace {

using Priced = dt::TensorWithLayout<dt::DryRun>;

/// A small program of three matrices, and their shapes.
template <class T>
T small_program(int kind, const T& x, const T& u, const T& v) {
  const auto layers = [&](const T& a, const T& b) { return dt::matmul(dt::gelu(dt::matmul(x, a)), b); };
  if (kind == 0) return layers(u, v);
  if (kind == 1) return dt::matmul(dt::softmax(dt::matmul(x, u), -1), v) + x;
  if (kind == 2) return dt::sum(dt::matmul(dt::transpose(dt::matmul(x, u)), x) * v, {0});
  return dt::grad([&](const T& a) { return dt::sum(dt::tanh(layers(a, v))); })(u);
}

std::int64_t peak_of(const dt::Report& report) {
  return std::ranges::max(report.devices, {}, &dt::Report::Device::peak_bytes).peak_bytes;
}

/// What the Error of a limit that is too low names as the least need.
std::int64_t least_need(const std::function<void()>& call) {
  try {
    call();
  } catch (const dt::Error& error) {
    const std::string text = error.what();
    REQUIRE(error.code() == dt::ErrorCode::out_of_memory);
    CHECK_THAT(text, Catch::Contains("The largest tensors are"));
    return std::stoll(text.substr(text.find("takes ") + 6));
  }
  throw std::logic_error("the limit was kept");
}

void check_against_every_layout(std::uint64_t seed) {
  Random random(seed);
  const dt::Mesh mesh(std::array{"x=3", "x=2,y=2", "x=4", "x=2,y=3"}[seed % 4]);
  const dt::Machine machine{.links = {{.latency = 1e-6, .bandwidth = std::pow(10.0, random.between(8, 11))}}};
  const dt::Runtime<dt::DryRun> runtime({.devices = mesh.size(), .machine = machine});
  const auto size = [&] { return std::int64_t{random.between(1, 9)} * (1 << random.between(0, 8)) + 1; };
  const std::int64_t rows = size(), width = size(), hidden = size();
  const int kind = random.between(0, 3);
  const auto program = [kind](const Priced& x, const Priced& u, const Priced& v) {
    return small_program(kind, x, u, v);
  };
  const auto in = [&](const dt::Shape& shape, const dt::Layout& layout) { return dt::zeros(runtime, shape, layout); };
  const dt::Layout whole(mesh, "-,-");

  dt::CompileOptions options;
  for (const bool is_limited : {false, true}) {
    CAPTURE(seed, mesh, kind, rows, width, hidden, options.memory_limit.value_or(0));
    const auto f = dt::compile(runtime, program, options);
    double best = INFINITY;
    std::int64_t best_peak = 0;
    std::int64_t least_peak = std::numeric_limits<std::int64_t>::max();
    for (const dt::Layout& a : all_layouts(mesh, 2)) {
      for (const dt::Layout& b : all_layouts(mesh, 2)) {
        // The third is pinned on two axes, or there would be too many to try.
        for (const dt::Layout& c : mesh.rank() == 1 ? all_layouts(mesh, 2) : std::vector{dt::Layout(mesh, "x,-")}) {
          try {
            const dt::Report report =
                dt::explain(f, in({rows, width}, a), in({width, hidden}, b), in({hidden, width}, c));
            if (report.seconds < best) best = report.seconds, best_peak = peak_of(report);
            least_peak = std::min(least_peak, peak_of(report));
          } catch (const dt::Error& error) {
            REQUIRE(error.code() == dt::ErrorCode::out_of_memory);
          }
        }
      }
    }
    const Priced x = in({rows, width}, whole);
    const Priced u = in({width, hidden}, whole);
    const Priced v = in({hidden, width}, dt::Layout(mesh, "x,-"));
    const auto [a, b, c] = mesh.rank() == 1 ? dt::auto_shard(f, x, u, v) : dt::auto_shard(f, x, u, dt::Pinned{v});
    const dt::Report chosen = dt::explain(f, a, b, c);
    CHECK(chosen.seconds <= 1.02 * best);
    if (mesh.rank() == 2) CHECK(c.layout() == v.layout());
    if (is_limited) CHECK(peak_of(chosen) <= *options.memory_limit);
    options.memory_limit = (least_peak + best_peak) / 2;
  }
}

TEST_CASE("auto_shard is within 2% of the best of all layouts, with and without a limit", "[auto_shard]") {
  for (std::uint64_t seed = 0; seed < 12; ++seed) check_against_every_layout(seed);
}

TEST_CASE("auto_shard is within 2% of the best on many more programs", "[auto_shard][long]") {
  for (std::uint64_t seed = 12; seed < 200; ++seed) check_against_every_layout(seed);
}

TEST_CASE("auto_shard keeps values, and a plan within a limit gives the same answer", "[auto_shard]") {
  using Real = dt::TensorWithLayout<dt::Cpu>;
  const dt::Runtime<dt::Cpu> cpu({.devices = 6});
  const dt::Mesh mesh("x=2,y=3");
  Random random(3);
  const auto draw = [&](const dt::Shape& shape) {
    return dt::broadcast(cpu, random_tensor(random, shape, dt::DType::f64), mesh);
  };
  const Real x = draw({301, 31});
  std::vector<Real> weights;
  while (weights.size() < 12) weights.push_back(draw({31, 31}) * 0.3);
  const auto gradient = dt::grad([](const std::vector<Real>& all, Real h) {
    for (const Real& w : all) h = dt::sin(dt::tanh(dt::matmul(h, w)) * 2.0);
    return dt::sum(h);
  });
  const std::vector<Real> want = gradient(weights, x);

  const auto within = [&](std::int64_t limit) { return dt::compile(cpu, gradient, {.memory_limit = limit}); };
  const std::int64_t least = least_need([&] { dt::auto_shard(within(1000), weights, x); });
  const std::int64_t free = peak_of(dt::explain(dt::compile(cpu, gradient), weights, x));
  CHECK(least < free / 8);
  double slower = INFINITY;
  for (const std::int64_t limit : {least, 2 * least, free}) {
    const auto f = within(limit);
    const auto [w, h] = dt::auto_shard(f, weights, x);
    CHECK(dt::to_host(h) == dt::to_host(x));
    const dt::Report report = dt::explain(f, w, h);
    CHECK(peak_of(report) <= limit);
    CHECK(report.seconds <= std::exchange(slower, report.seconds));
    const std::vector<Real> got = f(w, h);
    for (std::size_t i = 0; i < got.size(); ++i) CHECK_CLOSE(dt::to_host(got[i]), dt::to_host(want[i]), {1e-9, 1e-9});
  }
}

TEST_CASE("a limit recomputes in the given layouts, and the least need that it names is enough", "[auto_shard]") {
  const dt::Runtime<dt::DryRun> runtime({.devices = 4});
  const Priced x = dt::zeros(runtime, {4096, 64}, dt::Layout(dt::Mesh("x=4"), "x,-"));
  const Priced w = dt::zeros(runtime, {64, 64}, dt::Layout(x.mesh(), "-,-"));
  const auto gradient = dt::grad([](const Priced& weight, Priced h) {
    for (int i = 0; i < 32; ++i) h = dt::sin(dt::matmul(h, weight));
    return dt::sum(h);
  });
  const auto report = [&](std::int64_t limit) {
    return dt::explain(dt::compile(runtime, gradient, {.memory_limit = limit}), w, x);
  };
  const dt::Report free = dt::explain(dt::compile(runtime, gradient), w, x);
  CHECK(report(peak_of(free)).seconds == free.seconds);
  const dt::Report halved = report(peak_of(free) / 2);
  CHECK(peak_of(halved) <= peak_of(free) / 2);
  CHECK(halved.seconds < 1.5 * free.seconds);
  const std::int64_t least = least_need([&] { report(1); });
  CHECK(peak_of(report(least)) == least);
  CHECK(least_need([&] { report(least - 1); }) == least);
}

TEST_CASE("predicted seconds follow the machine, and add up by line", "[auto_shard]") {
  const auto report = [](double flops, double bandwidth) {
    const dt::Runtime<dt::DryRun> runtime(
        {.devices = 2, .machine = dt::Machine{flops, 1e18, 0, {{.latency = 0, .bandwidth = bandwidth}}}});
    const dt::Mesh mesh("x=2");
    const auto f = [&](const Priced& a, const Priced& b) {
      const Priced product = dt::matmul(a, b);
      return dt::relayout(product, dt::Layout(mesh, "-,-"));
    };
    return dt::explain(f, dt::zeros(runtime, {100, 4000}, dt::Layout(mesh, "-,x")),
                       dt::zeros(runtime, {4000, 100}, dt::Layout(mesh, "x,-")));
  };
  constexpr double flops = 2.0 * 100 * 100 * 2000;
  constexpr double bytes = 100 * 100 * 4;
  CHECK(report(1e9, 1e6).seconds == Approx(flops / 1e9 + bytes / 1e6));
  const dt::Report fast = report(1e9, 1e7);
  REQUIRE(fast.lines.size() == 2);
  CHECK(fast.lines[0].seconds == Approx(flops / 1e9));
  CHECK(fast.lines[1].seconds == Approx(bytes / 1e7));
  CHECK(fast.lines[1].line == fast.lines[0].line + 1);
  CHECK_THROWS_WITH(report(0, 1), Catch::Contains("flops"));
}

TEST_CASE("with heads that do not divide, decoding moves queries and results but not the cache", "[auto_shard]") {
  const int devices = GENERATE(2, 7);
  const dt::Runtime<dt::DryRun> runtime({.devices = devices});
  const dt::Layout by_head(dt::Mesh({{"x", devices}}), "-,x,-,-");
  const auto moved = [&](std::int64_t capacity) {
    const dt::ResourceWithLayout<dt::DryRun> keys(dt::zeros(runtime, {1, 3, capacity, 64}, by_head));
    const dt::ResourceWithLayout<dt::DryRun> values(dt::zeros(runtime, {1, 3, capacity, 64}, by_head));
    const auto step = [&](const Priced& q, const Priced& k, const Priced& position) {
      keys.assign(dt::update_slice(keys.read(), k, position, 2));
      values.assign(dt::update_slice(values.read(), k * 2.0, position, 2));
      return dt::relayout(dt::attention(q, keys.read(), values.read(), {.query_offset = position}), by_head);
    };
    return dt::explain(step, dt::zeros(runtime, {1, 9, 1, 64}, by_head), dt::zeros(runtime, {1, 3, 1, 64}, by_head),
                       dt::zeros(runtime, {}, dt::DType::i64, dt::Layout(by_head.mesh(), "")))
        .bytes_moved;
  };
  CHECK(moved(128) <= 2 * 9 * 64 * 4);
  CHECK(moved(4096) == moved(128));
}

TEST_CASE("in a strict scope auto_shard passes over the layouts that would move data", "[auto_shard]") {
  const dt::Runtime<dt::DryRun> runtime({.devices = 6});
  const dt::Layout whole(dt::Mesh("x=2,y=3"), "-,-");
  const auto f =
      dt::compile(runtime, [](const Priced& x, const Priced& w) { return dt::matmul(dt::tanh(dt::matmul(x, w)), w); });
  const dt::StrictScope strict(true);
  const auto [x, w] = dt::auto_shard(f, dt::zeros(runtime, {8, 512}, whole), dt::zeros(runtime, {512, 512}, whole));
  CHECK(dt::explain(f, x, w).bytes_moved == 0);
}

TEST_CASE("auto_shard moves a variable unless it is pinned in any of its places", "[auto_shard]") {
  using Held = dt::ResourceWithLayout<dt::DryRun>;
  const dt::Runtime<dt::DryRun> runtime({.devices = 2});
  const dt::Layout whole(dt::Mesh("x=2"), "-,-");
  const Held v(dt::zeros(runtime, {512, 512}, whole));
  const auto f = dt::compile(runtime, [](const Held& a, const Held& b) { a.assign(dt::tanh(b.read())); });
  dt::auto_shard(f, v, dt::Pinned{v});
  CHECK(v.layout() == whole);
  dt::auto_shard(f, v, v);
  CHECK(v.layout() != whole);
}

}  // namespace
