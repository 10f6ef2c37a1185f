// What loops and branches promise besides their values, which plan/random_transforms.cpp checks.
#include "function/fixture.hpp"

namespace {

struct Motion {
  Tensor place, speed;

  static constexpr const char* field_names[] = {"place", "speed"};
};

TEST_CASE_METHOD(Devices, "scan cuts and joins along the first axis, also backwards and when it is empty",
                 "[control]") {
  const auto running = [](const Tensor& total, const Tensor& x) { return std::pair(total + x, total); };
  const Tensor xs = count({3, 2}, "x,y");
  const auto [last, before] = dt::scan(running, vector({10, 20}), xs);
  CHECK(numbers(last) == Numbers{16, 29});
  CHECK(numbers(before) == Numbers{10, 20, 10, 21, 12, 24});
  CHECK(numbers(dt::scan(running, vector({0, 0}), xs, {.reverse = true}).second) == Numbers{6, 8, 4, 5, 0, 0});
  const auto [same, none] = dt::scan(running, vector({10, 20}), count({0, 2}, "-,x"));
  CHECK(numbers(same) == Numbers{10, 20});
  CHECK(none.shape() == dt::Shape{0, 2});
  CHECK(numbers(xs) == Numbers{0, 1, 2, 3, 4, 5});
}

TEST_CASE_METHOD(Devices, "a body is traced once, and neither its plan nor its memory grows with the rounds",
                 "[control]") {
  int traces = 0;
  const auto loop = [&](int rounds) {
    return dt::compile(cpu, [&, rounds](const Tensor& x) {
      return dt::fori_loop(
          0, rounds,
          [&](const Tensor& /*i*/, const Tensor& v) {
            return ++traces, dt::relayout(dt::roll(v, 1, 0) + 1.0, on("x"));
          },
          x);
    });
  };
  const Tensor x = count({4}, "x");
  CHECK(numbers(loop(1001)(x)) == Numbers{1004, 1001, 1002, 1003});
  CHECK(traces == 1);
  CHECK(std::ranges::count(dt::dump(loop(1'000'000), x), '\n') == std::ranges::count(dt::dump(loop(10), x), '\n'));
  CHECK(memory_used_by([&] { loop(1000)(x); }) == memory_used_by([&] { loop(10)(x); }));
  CHECK(dt::explain(loop(1000), x).bytes_moved == 100 * dt::explain(loop(10), x).bytes_moved);
  CHECK(dt::explain(loop(10), x).bytes_moved == bytes_moved_by([&] { loop(10)(x); }));
}

TEST_CASE_METHOD(Devices, "what a loop does not change is moved and computed once", "[control]") {
  const auto report = [&](int rounds) {
    return dt::explain(
        [rounds](const Tensor& x, const Tensor& w) {
          return dt::fori_loop(
              0, rounds, [&](const Tensor& /*i*/, const Tensor& h) { return dt::matmul(h, dt::matmul(w, w)); }, x);
        },
        count({256, 32}, "(x,y),-"), count({32, 32}, "x,y"));
  };
  CHECK(report(100).bytes_moved == report(200).bytes_moved);
  CHECK(report(200).devices[0].flops - report(100).devices[0].flops == 100 * 2.0 * 64 * 32 * 32);
}

TEST_CASE_METHOD(Devices, "variables are assigned in bodies, and an untaken branch does not run", "[control]") {
  const Variable total(vector({0, 0}));
  const Tensor table = vector({5, 6, 7});
  const auto f = dt::compile(cpu, [&](const Tensor& stop) {
    const auto body = [&](const Tensor& i, const Tensor& carry) {
      // Past the table's end this would be an error.
      dt::cond(
          i < 3, [&] { total.assign(total.read() + dt::take(table, i, 0)); }, [] {});
      return carry + i;
    };
    return dt::fori_loop(0, stop, body, stop * 0);
  });
  CHECK(numbers(f(dt::sum(integers({5})))) == Numbers{10});
  CHECK(numbers(total.read()) == Numbers{18, 18});
  CHECK(numbers(f(dt::sum(integers({0})))) == Numbers{0});
  CHECK(numbers(total.read()) == Numbers{18, 18});
}

TEST_CASE_METHOD(Devices, "a loop that fails half way leaves variables as they were", "[control]") {
  const Variable total(vector({1, 1}));
  const Tensor table = vector({5, 6, 7});
  const auto body = [&](const Tensor& i, const Tensor& carry) {
    total.assign(total.read() + dt::take(table, i, 0));
    return carry;
  };
  CHECK(error_code_of([&] { dt::to_host(dt::fori_loop(0, 5, body, table)); }) == dt::ErrorCode::out_of_range);
  CHECK(numbers(total.read()) == Numbers{1, 1});
}

TEST_CASE_METHOD(Devices, "a carry that changes is an error that names the leaf", "[control]") {
  const Motion first{vector({1, 2}), vector({3, 4})};
  const auto loop = [&](const auto& change) {
    dt::fori_loop(
        0, 2,
        [&](const Tensor& /*i*/, const Motion& m) {
          return Motion{m.place, change(m.speed)};
        },
        first);
  };
  CHECK_THROWS_WITH(loop([](const Tensor& x) { return dt::sum(x); }),
                    Catch::Contains("speed") && Catch::Contains("f32[2]"));
  CHECK_THROWS_WITH(loop([](const Tensor& x) { return dt::astype(x, dt::DType::f64); }),
                    Catch::Contains("speed") && Catch::Contains("f64"));
  const auto halve_index = [](const Tensor& i, const Tensor& /*carry*/) { return i * 0.5; };
  CHECK_THROWS_WITH(dt::fori_loop(0, 2, halve_index, dt::sum(integers({0}))), Catch::Contains("f64"));
  const auto same = [](const Tensor& x) { return x; };
  CHECK_THROWS_WITH(dt::cond(first.place > 0.0, same, same, first.place), Catch::Contains("one element"));
  CHECK_THROWS_WITH(dt::cond(
                        dt::sum(first.place) > 0.0, same, [](const Tensor& x) { return dt::sum(x); }, first.place),
                    Catch::Contains("f32[]"));
}

TEST_CASE_METHOD(Devices, "a gradient through while_loop is refused with advice", "[control]") {
  const auto halved = [](const Tensor& x) {
    return dt::sum(
        dt::while_loop([](const Tensor& v) { return dt::max(v) > 1.0; }, [](const Tensor& v) { return v * 0.5; }, x));
  };
  const Tensor x = vector({3, 7});
  CHECK_THROWS_WITH(dt::grad(halved)(x), Catch::Contains("while_loop") && Catch::Contains("scan"));
  CHECK(numbers(dt::jvp(halved, x, x).second) == Numbers{1.25});
}

TEST_CASE_METHOD(Devices, "the gradient of scan, or of slices in a C++ loop, is linear in the length", "[control]") {
  const auto advance = [](const Tensor& h, const Tensor& x) { return dt::tanh(dt::sin(dt::exp(h)) + x); };
  const std::function<Tensor(const Tensor&, const Tensor&)> losses[] = {
      [&](const Tensor& xs, const Tensor& h) {
        return dt::sum(
            dt::scan([&](const Tensor& c, const Tensor& x) { return std::pair(advance(c, x), Tensors()); }, h, xs)
                .first);
      },
      [&](const Tensor& xs, Tensor h) {
        for (std::int64_t i = 0; i < xs.size(0); ++i) h = advance(h, dt::squeeze(dt::slice_axis(xs, 0, i, i + 1), 0));
        return dt::sum(h);
      }};
  for (const auto& loss : losses) {
    const auto report = [&](int length) {
      return dt::explain(dt::grad(loss), count({length, 256}, "-,x"), count({256}, "x"));
    };
    const dt::Report shorter = report(20);
    const dt::Report longer = report(200);
    CHECK(longer.seconds < 11 * shorter.seconds);
    CHECK(longer.devices[0].peak_bytes < 11 * shorter.devices[0].peak_bytes);
  }
}

TEST_CASE_METHOD(Devices, "remat on a body keeps only the carries", "[control]") {
  const auto body = [](const Tensor& /*i*/, const Tensor& h) {
    return dt::sin(dt::matmul(dt::tanh(dt::matmul(h, h)), h));
  };
  const auto peak = [&](const auto& step) {
    const auto loss = [&](const Tensor& x) { return dt::sum(dt::fori_loop(0, 100, step, x)); };
    return dt::explain(dt::grad(loss), count({32, 32}, "-,-")).devices[0].peak_bytes;
  };
  CHECK(peak(dt::remat(body)) < 115 * 32 * 32 * 4);
  CHECK(peak(body) > 200 * 32 * 32 * 4);
}

TEST_CASE_METHOD(Devices, "vmap takes other axes and shared arguments, and keeps the mapped axis split",
                 "[transforms]") {
  const auto dot = [](const Tensor& a, const Tensor& b) { return dt::sum(a * b); };
  const Tensor m = count({2, 3}, "-,x");
  Tensor columns;
  CHECK(bytes_moved_by([&] { columns = dt::vmap(dot, {.in_axes = {1, std::nullopt}})(m, vector({1, 10}, "-")); }) == 0);
  CHECK(numbers(columns) == Numbers{30, 41, 52});
  CHECK(columns.layout() == on("x"));
  CHECK(dt::vmap([](const Tensor& row) { return row; }, {.out_axes = 1})(m).shape() == dt::Shape{3, 2});
  CHECK(numbers(dt::vmap(dt::grad(dot))(m, m)) == numbers(m));
  CHECK_THROWS_WITH(dt::vmap(dot)(m, count({3, 3}, "-,-")), Catch::Contains("2") && Catch::Contains("3"));
}

TEST_CASE_METHOD(Devices, "Jacobians and Hessians are those worked out by hand", "[transforms]") {
  const Tensor x = vector({1, 2, 3});
  const auto products = [](const Tensor& v) { return dt::slice_axis(v, 0, 0, 2) * dt::slice_axis(v, 0, 1, 3); };
  for (const dt::JacobianMode mode : {dt::JacobianMode::forward, dt::JacobianMode::reverse})
    CHECK(numbers(dt::jacobian(products, {mode})(x)) == Numbers{2, 1, 0, 0, 3, 2});
  const auto cubic = [&](const Tensor& v) { return dt::sum(products(v)) + dt::sum(v * v * v); };
  CHECK(numbers(dt::hessian(cubic)(x)) == Numbers{6, 1, 0, 1, 12, 1, 0, 1, 18});
  CHECK(numbers(dt::hvp(cubic, x, vector({1, 0, -1}))) == Numbers{6, 0, -18});
}

TEST_CASE_METHOD(Devices, "what passes through nested loops and branches is not overwritten later", "[control]") {
  using Pass = std::function<Tensor(const Tensor&)>;
  const Tensor yes = vector({1});
  const Tensor unused = vector({7, 7});
  const auto in_branch = [&](const Pass& inner) -> Pass {
    return [&, inner](const Tensor& x) {
      return dt::cond(
          yes, inner, [&](const Tensor&) { return unused; }, x);
    };
  };
  const Pass same = [](const Tensor& x) { return x; };
  const Pass no_rounds = [](const Tensor& x) {
    return dt::fori_loop(
        0, 0, [](const Tensor& /*i*/, const Tensor& c) { return -c; }, x);
  };
  for (const Pass& pass : {in_branch(in_branch(same)), in_branch(in_branch(in_branch(same))), in_branch(no_rounds)}) {
    const Variable total(vector({1, 2}));
    const auto read_then_add = [&](const Tensor& change) {
      const Tensor before = pass(total.read());
      total.assign_add(change);
      return before;
    };
    CHECK(numbers(dt::compile(cpu, read_then_add)(10)) == Numbers{1, 2});
    CHECK(numbers(total.read()) == Numbers{11, 12});
    const auto pass_then_update = [&](const Tensor& x) {
      const Tensor sums = dt::cumsum(x, 0);
      const Tensor before = pass(sums);
      return before + dt::update_slice(sums, dt::slice_axis(before, 0, 0, 1) * 5.0, 1, 0);
    };
    CHECK(numbers(dt::compile(cpu, pass_then_update)(vector({1, 2}, "-"))) == Numbers{2, 8});
  }
}

TEST_CASE_METHOD(Devices, "the index of fori_loop is a weak number also when a tensor says where to stop",
                 "[control]") {
  const auto add_index = [](const Tensor& i, const Tensor& carry) { return carry + i; };
  const Tensor three = dt::sum(integers({3}));
  const Tensor narrow = vector({1, 2}, "x", dt::DType::i32);
  CHECK(numbers(dt::fori_loop(0, three, add_index, narrow)) == Numbers{4, 5});
  CHECK(numbers(dt::fori_loop(1, three, add_index, dt::copy_to_mesh(narrow, dt::Layout(other, "z")))) == Numbers{4, 5});
  CHECK(numbers(dt::fori_loop(dt::astype(three, dt::DType::i8), 200, add_index, vector({0}))) == Numbers{19897});
}

TEST_CASE_METHOD(Devices, "a scan that only captures tensors can be transformed", "[control]") {
  const auto twice = [](const Tensor& x) {
    const auto body = [&](const Tensors& none, const Tensors& /*xs*/) { return std::pair(none, x * x); };
    return dt::scan(body, Tensors(), Tensors(), {.length = 2}).second;
  };
  const Tensor x = vector({1, 3});
  CHECK(numbers(dt::vmap(twice)(x)) == Numbers{1, 1, 9, 9});
  CHECK(numbers(dt::jvp(twice, x, x).second) == Numbers{2, 18, 2, 18});
  CHECK(numbers(dt::grad([&](const Tensor& v) { return dt::sum(twice(v)); })(x)) == Numbers{4, 12});
}

TEST_CASE_METHOD(Devices, "a custom gradient sees the index of an outer loop", "[control]") {
  using Step = std::function<Tensor(const Tensor&, const Tensor&)>;
  const Step scale =
      dt::custom_gradient([](const Tensor& i, const Tensor& x) { return x * i; },
                          [](const Tensor& g, const Tensor& /*y*/, const Tensor& i, const Tensor& /*x*/) {
                            return Tensors{i, g * i};
                          });
  const Step in_loop = [&](const Tensor& i, const Tensor& x) {
    return dt::fori_loop(
        0, 1, [&](const Tensor& /*j*/, const Tensor& c) { return scale(i, c); }, x);
  };
  const Step in_branch = [&](const Tensor& i, const Tensor& x) { return dt::cond(i > 0, scale, in_loop, i, x); };
  for (const Step& body : {scale, in_loop, in_branch, Step(dt::remat(scale))}) {
    const auto loss = [&](const Tensor& x) { return dt::sum(dt::fori_loop(2, 5, body, x)); };
    CHECK(numbers(dt::grad(loss)(vector({1}))) == Numbers{24});
  }
}

TEST_CASE_METHOD(Devices, "a variable that starts from a number has its dtype, and a loop may carry it", "[control]") {
  const auto slope = dt::compile(cpu, [](const Tensor& first, const Tensor& number) {
    const Variable factor(number);
    CHECK((first * factor.read()).dtype() == dt::DType::f64);
    const auto body = [&](const Tensor& /*i*/, const Tensor& c) {
      factor.assign_add(1);
      return c * dt::astype(factor.read(), c.dtype());
    };
    return dt::grad([&](const Tensor& x) { return dt::sum(dt::fori_loop(0, 3, body, x)); })(first);
  });
  CHECK(numbers(slope(vector({1}), 1.0)) == Numbers{24});
}

TEST_CASE_METHOD(Devices, "vmap of a gradient takes a batch of no examples", "[transforms]") {
  const auto slope = dt::grad([](const Tensor& x) { return dt::sum(x * 2.0); });
  CHECK(dt::vmap(slope)(count({0, 3}, "x,y")).shape() == dt::Shape{0, 3});
}

TEST_CASE_METHOD(Devices, "under vmap, remat cannot fail for an example that does not run it", "[transforms]") {
  const Tensor table = integers({1, 2, 3});
  const auto next = dt::remat([&](const Tensor& i) { return dt::take(table, i, 0); });
  const auto has_next = [](const Tensor& i) { return i < 3; };
  const auto once = [&](const Tensor& i) {
    return dt::cond(
        has_next(i), next, [](const Tensor& j) { return j; }, i);
  };
  const auto to_the_end = [&](const Tensor& i) { return dt::while_loop(has_next, next, i); };
  CHECK(numbers(dt::vmap(once)(integers({1, 9}))) == Numbers{2, 9});
  CHECK(numbers(dt::vmap(to_the_end)(integers({0, 2, 9}))) == Numbers{3, 3, 9});
}

TEST_CASE_METHOD(Devices, "under vmap, the side that an example does not take spoils no gradient", "[transforms]") {
  const auto each = [](const Tensor& w, const Tensor& x) {
    return dt::cond(
        x > 0.0, [&] { return dt::sqrt(w * x); }, [&] { return w * w * x; });
  };
  const auto loss = [&](const Tensors& both) {
    return dt::sum(dt::vmap(each, {.in_axes = {std::nullopt, 0}})(both[0], both[1]));
  };
  const Tensor w = dt::sum(vector({4}));
  const Tensor xs = vector({-1, 4, 16});
  const Tensors slopes = dt::grad(loss)(Tensors{w, xs});
  CHECK(numbers(slopes[0]) == Numbers{-6.5});
  CHECK(numbers(slopes[1]) == Numbers{16, 0.5, 0.25});
  const auto by_shared = dt::grad([&](const Tensor& shared, const Tensor& all) { return loss({shared, all}); });
  CHECK(numbers(by_shared(w, vector({-1, -2}))) == Numbers{-24});
  CHECK(numbers(dt::jvp(by_shared, w, dt::ones_like(w), xs).second) == Numbers{-2.1875});
  CHECK(numbers(dt::vmap(by_shared, {.in_axes = {std::nullopt, 0}})(w, dt::stack(Tensors{xs, xs}, 0))) ==
        Numbers{-6.5, -6.5});
}

TEST_CASE_METHOD(Devices, "a Jacobian with complex numbers keeps both parts, whatever the mode", "[transforms]") {
  const Tensor x = vector({1, 2});
  const Tensor z = x * std::complex<double>(1, 1);
  for (const dt::JacobianMode mode : {dt::JacobianMode::forward, dt::JacobianMode::reverse}) {
    const auto imaginary = [&](const std::function<Tensor(const Tensor&)>& f, const Tensor& at) {
      return numbers(dt::imag(dt::jacobian(f, {mode})(at)));
    };
    CHECK(imaginary([](const Tensor& v) { return v * v; }, z) == Numbers{2, 0, 0, 4});
    CHECK(imaginary([&](const Tensor& v) { return v * z; }, x) == Numbers{1, 0, 0, 2});
    CHECK(imaginary([](const Tensor& v) { return dt::imag(v); }, z) == Numbers{1, 0, 0, 1});
  }
}

TEST_CASE_METHOD(Devices, "under vmap a kernel of map_shards sees one example at a time", "[transforms]") {
  const Tensor weights = vector({1, 10, 100}, "(x,y)");
  const auto kernel = [](const dt::KernelShard& shard) {
    const std::span<float> out = shard.output<float>();
    for (std::size_t i = 0; i < out.size(); ++i) out[i] = shard.input<float>(0)[i + 2] * shard.input<float>(1)[i];
  };
  const auto shifted = [&](const Tensor& row) {
    return dt::map_shards(kernel, {dt::relayout(row, on("(x,y)")), weights}, {on("(x,y)")}, {.halos = {{1}}})[0];
  };
  CHECK(numbers(dt::vmap(shifted)(count({2, 3}, "x,y"))) == Numbers{1, 20, 0, 4, 50, 0});
  CHECK(numbers(dt::vmap(shifted, {.in_axes = 1})(count({3, 2}, "x,y"))) == Numbers{2, 40, 0, 3, 50, 0});
  CHECK(numbers(dt::vmap(dt::vmap(shifted))(count({2, 1, 3}, "y,-,x"))) == Numbers{1, 20, 0, 4, 50, 0});
  CHECK(numbers(dt::vmap(shifted)(count({0, 3}, "x,y"))).empty());
}

TEST_CASE_METHOD(Devices, "each example of vmap assigns its own slice of a mapped variable", "[transforms]") {
  const Variable cache(count({2, 3}, "x,y") * 0.0);
  const auto store = [](const Variable& own, const Tensor& position) {
    dt::cond(
        position < 2, [&] { own.assign_slice(dt::slice_axis(own.read(), 0, 0, 1) + 5.0, position, 0); }, [] {});
    return dt::sum(own.read());
  };
  const auto store_all = dt::vmap(store, {.in_axes = {1, 0}});
  CHECK(numbers(store_all(cache, integers({0, 1, 2}))) == Numbers{5, 5, 0});
  const auto compiled = dt::compile(cpu, [&](const Variable& all, const Tensor& at) { return store_all(all, at); });
  CHECK(numbers(compiled(cache, integers({1, 2, 0}))) == Numbers{15, 5, 5});
  CHECK(numbers(cache.read()) == Numbers{5, 0, 5, 10, 5, 0});
  CHECK(cache.layout() == on("x,y"));

  const auto add = [](const Variable& own, const Tensor& x) { return own.assign_add(x), x; };
  const auto add_all = [&](const Tensor& /*i*/, const Tensor& x) { return dt::vmap(dt::vmap(add))(cache, x); };
  dt::fori_loop(0, 2, add_all, count({2, 3}, "-,x"));
  CHECK(numbers(cache.read()) == Numbers{5, 2, 9, 16, 13, 10});
  const auto add_twice = [&](const Variable& a, const Variable& b, const Tensor& x) { return add(a, add(b, x)); };
  CHECK_THROWS_WITH(dt::vmap(add_twice)(cache, cache, cache.read()), Catch::Contains("another name"));
}

TEST_CASE_METHOD(Devices, "a variable that the examples of vmap share takes only what they agree on", "[transforms]") {
  const Variable rounds(dt::sum(vector({0})));
  const auto count_round = [&](const Tensor& /*i*/, const Tensor& x) { return rounds.assign_add(1), x * 2.0; };
  const auto thrice = [&](const Tensor& x) { return dt::fori_loop(0, 3, count_round, x); };
  CHECK(numbers(dt::vmap(thrice)(vector({1, 2}))) == Numbers{8, 16});
  CHECK_THROWS_WITH(dt::vmap([&](const Tensor& x) { return rounds.assign(x), x; })(vector({1, 2})),
                    Catch::Contains("mapped argument"));
  CHECK(numbers(rounds.read()) == Numbers{3});
}

}  // namespace
