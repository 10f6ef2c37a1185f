// Compiled functions: what is data, what is traced, and what the planner does with a whole graph.
#include <thread>

#include "function/fixture.hpp"

namespace {

using dt::DType;
using Steps = std::vector<std::string>;

struct Block {
  Tensor weight;
  std::optional<Tensor> bias;
  int repeats = 1;
};

}  // namespace

TEST_CASE_METHOD(Devices, "a function's plan replays no old number, tensor, Static or dtype", "[pitfall18]") {
  const Tensor v = vector({1, 3});
  const auto scaled = dt::compile(cpu, [](const Tensor& a, const Tensor& k) { return dt::sum(a) * k; });
  for (const int k : {2, 3, 4}) CHECK(numbers(scaled(v, k)) == Numbers{4.0 * k});
  CHECK(plans() == 1);
  CHECK(numbers(scaled(vector({5, 6}), 2)) == Numbers{22});
  CHECK(plans() == 1);

  const auto total =
      dt::compile(cpu, [](const Tensor& a, int axis, bool keep) { return dt::sum(a, {axis}, {.keepdims = keep}); });
  for (const DType dtype : {DType::f32, DType::f64}) {
    const Tensor x = count({2, 2}, "x,y", dtype);
    CHECK(dt::to_host(total(x, dt::Static{0}, dt::Static{false})) == tensor_of({2}, {2, 4}, dtype));
    CHECK(dt::to_host(total(x, dt::Static{1}, dt::Static{false})) == tensor_of({2}, {1, 5}, dtype));
    CHECK(dt::to_host(total(x, dt::Static{1}, dt::Static{true})) == tensor_of({2, 1}, {1, 5}, dtype));
  }
}

TEST_CASE_METHOD(Devices, "a generic callable uses a Static as the number that it is") {
  const auto f = dt::compile(cpu, [](const auto& a, auto axis, auto scale, const std::string& /*note*/) {
    return dt::dynamic_slice(dt::clip(scale * dt::sum(a, axis) - axis, scale, {}), axis, 1, 0);
  });
  const Tensor x = count({2, 2}, "x,y");
  CHECK(numbers(f(x, dt::Static{0}, dt::Static{0.5}, "a literal")) == Numbers{1});
  CHECK(numbers(f(x, dt::Static{1}, dt::Static{2.0}, "a literal")) == Numbers{9});
  CHECK(fmt::format("{:.1f}", dt::Static{2.0}) == "2.0");
}

TEST_CASE_METHOD(Devices, "a tree of references is refused, and the tensors that it refers to are left alone") {
  struct Borrowed {
    const Tensor& x;
  };
  Tensor x = vector({1, 2});
  const auto first = [](const auto& tree) {
    const auto& [only] = tree;
    return dt::sum(only);
  };
  CHECK_THROWS_WITH(dt::compile(cpu, first)(std::tie(x)), mentions("reference"));
  CHECK_THROWS_WITH(dt::grad(first)(Borrowed{x}), mentions("reference"));
  CHECK(numbers(x) == Numbers{1, 2});
}

TEST_CASE_METHOD(Devices, "a changing learning rate builds no plan and moves nothing", "[pitfall24]") {
  const Tensor g = count({16}, "(x,y)", DType::f64);
  Tensor w = g;
  const Variable v(g);
  const Variable eager(g);
  const auto step = dt::compile(cpu, [&](const Tensor& weight, const Tensor& rate) {
    v.assign_sub(rate * g);
    return weight - rate * g;
  });
  Numbers want = numbers(g);
  dt::Stats first;
  for (int i = 0; i < 1000; ++i) {
    const double rate = i / 1024.0;
    w = step(w, rate);
    eager.assign_sub(rate * g);
    for (int k = 0; k < 16; ++k) want[k] -= rate * k;
    if (i == 0) first = cpu.stats();
  }
  CHECK(plans() == first.plans_built);
  CHECK(cpu.stats().plans_cached == first.plans_cached);
  CHECK(cpu.stats().bytes_moved == 0);
  for (const Tensor& got : {w, v.read(), eager.read()}) CHECK(numbers(got) == want);
}

TEST_CASE_METHOD(Devices, "each compile has its own identity, and its plans die with its last copy") {
  const Tensor x = count({3}, "x");
  const auto times = [&](double k) { return dt::compile(cpu, [k](const Tensor& a) { return a * k; }); };
  {
    const auto doubled = times(2);
    const auto copies = std::vector{doubled, times(3)};
    CHECK(numbers(doubled(x)) == Numbers{0, 2, 4});
    CHECK(numbers(copies[0](x)) == Numbers{0, 2, 4});
    CHECK(numbers(copies[1](x)) == Numbers{0, 3, 6});
    CHECK(plans() == 2);
  }
  CHECK(cpu.stats().plans_cached == 0);
}

TEST_CASE_METHOD(Devices, "trees of tensors are data, and all else in them is part of the key") {
  using Model = std::map<std::string, std::vector<Block>>;
  const auto f = dt::compile(cpu, [](const Model& model, std::tuple<Tensor, Tensor> inputs) {
    Tensor x = std::get<0>(inputs);
    for (const Block& block : model.begin()->second) {
      for (int i = 0; i < block.repeats; ++i) x = block.bias ? x * block.weight + *block.bias : x * block.weight;
    }
    return std::pair(model.begin()->first, Block{x, std::get<1>(inputs), 7});
  });
  const auto run = [&](const Model& model) { return f(model, std::tuple(vector({1, 2}), vector({8, 9}))); };
  const Tensor two = vector({2, 2});
  const auto [key, block] = run({{"a", {{two, two}}}});
  CHECK(key == "a");
  CHECK(numbers(block.weight) == Numbers{4, 6});
  CHECK(numbers(block.bias.value()) == Numbers{8, 9});
  CHECK(block.repeats == 7);
  CHECK(numbers(run({{"a", {{vector({3, 4}), two}}}}).second.weight) == Numbers{5, 10});  // No longer one tensor twice.
  CHECK(plans() == 1);
  CHECK(run({{"b", {{two, two}}}}).first == "b");
  CHECK(numbers(run({{"a", {{two, two, 2}}}}).second.weight) == Numbers{10, 14});
  CHECK(numbers(run({{"a", {{two, {}}, {two, {}}}}}).second.weight) == Numbers{4, 8});
  CHECK(plans() == 4);
}

TEST_CASE_METHOD(Devices, "a number arrives as a weakly typed tensor of rank 0") {
  const auto f = dt::compile(cpu, [](const Tensor& x, const Tensor& k) {
    CHECK(k.rank() == 0);
    return x * (k + 1);
  });
  CHECK(dt::to_host(f(count({2}, "x", DType::bf16), 2.0)) == tensor_of({2}, {0, 3}, DType::bf16));
  CHECK(dt::to_host(f(count({2}, "x", DType::i32), 2)) == tensor_of({2}, {0, 3}, DType::i32));
  CHECK_THROWS_WITH(f(count({2}, "x", DType::i32), 2.0), mentions("i32"));
  CHECK(numbers(dt::compile(cpu, [](const Tensor& k) { return k * 2; })(21)) == Numbers{42});
}

TEST_CASE_METHOD(Devices, "captured variables are read at every call, and other captures are frozen") {
  const Variable live(vector({1, 1}));
  Tensor frozen = vector({10, 10});
  double number = 100;
  const auto f = dt::compile(cpu, [&] { return live.read() + frozen + number; });
  CHECK(numbers(f()) == Numbers{111, 111});
  live.assign(vector({2, 3}));
  frozen = frozen + frozen;
  number += 100;
  CHECK(numbers(f()) == Numbers{112, 113});
}

TEST_CASE_METHOD(Devices, "a random key is data") {
  const auto draw = [&](const Tensor& key) { return dt::random::uniform(key, {5}, {.layout = on("x")}); };
  const auto f = dt::compile(cpu, draw);
  const Tensors keys{dt::random::key(cpu, 1, mesh), dt::random::key(cpu, 2, mesh)};
  const Numbers first = numbers(f(keys[0]));
  const std::int64_t before = plans();
  const Numbers second = numbers(f(keys[1]));
  CHECK(plans() == before);
  CHECK(first != second);
  CHECK(second == numbers(draw(keys[1])));
}

TEST_CASE_METHOD(Devices, "a traced tensor has no data, and a failed trace leaves the function usable") {
  const Tensor x = count({3}, "x");
  Tensor leaked;
  bool peek = true;
  const auto f = dt::compile(cpu, [&](const Tensor& a) {
    leaked = a + 1.0;
    if (peek) dt::to_host(leaked);
    return leaked;
  });
  CHECK_THROWS_WITH(f(x), mentions("to_host") && mentions("being traced"));
  peek = false;
  CHECK(numbers(f(x)) == Numbers{1, 2, 3});
  CHECK_THROWS_WITH(leaked + x, mentions("outside the function"));
  CHECK_THROWS_WITH(f(leaked), mentions("outside the function"));
  CHECK_THROWS_WITH(f(Devices().count({3}, "x")), mentions("another runtime"));
}

TEST_CASE_METHOD(Devices, "layouts flow forwards from arguments, and backwards from relayouts and requested outputs") {
  const Tensor whole = count({64, 64}, "-,-");
  const auto product = [](const Tensor& a, const Tensor& b) { return dt::tanh(dt::matmul(a + 1.0, b)); };
  CHECK(dt::compile(cpu, product)(count({64, 64}, "x,-"), count({64, 64}, "-,y")).layout() == on("x,y"));

  const auto flops = [&](const auto& f) { return dt::explain(f, whole, whole).devices[0].flops; };
  const auto requested = dt::compile(cpu, product, {.output_layouts = {on("x,y")}});
  const auto inside =
      dt::compile(cpu, [&](const Tensor& a, const Tensor& b) { return dt::relayout(product(a, b), on("x,y")); });
  CHECK(flops(requested) < flops(dt::compile(cpu, product)) / 3.9);
  CHECK(flops(inside) == flops(requested));
  CHECK(requested(whole, whole).layout() == on("x,y"));
  CHECK(cpu.stats().bytes_moved == 0);
}

TEST_CASE_METHOD(Devices, "a layout that is wanted of picked rows does not gather their table") {
  const Tensor table = count({2, 64, 8}, "x,-,-");
  const Tensor rows = dt::zeros(cpu, {2, 96, 1}, DType::i64, on("x,-,-"));
  const auto pick = [&](const Tensor& from, const Tensor& at) {
    return dt::relayout(dt::take_along_axis(from, dt::broadcast_to(at, {2, 96, 8}), 1), on("-,x,-"));
  };
  CHECK(dt::explain(pick, table, rows).bytes_moved == bytes_moved_by([&] { pick(table, rows); }));
}

TEST_CASE_METHOD(Devices, "requested output layouts may be partial, on another mesh, or left open") {
  const auto body = [](const Tensor& x) { return Tensors{dt::sum(x), x, x + 1.0}; };
  const auto f = dt::compile(cpu, body, {.output_layouts = {on(";partial=x"), dt::Layout(other, "z"), std::nullopt}});
  const Tensor x = count({4}, "x");
  for (const Tensors& y : {f(x), dt::compile(cpu, [&](const Tensor& a) { return f(a); })(x)}) {
    CHECK(dt::unpack(y[0])[2] == tensor_of({}, {5}));
    CHECK(y[1].layout() == dt::Layout(other, "z"));
    CHECK(y[2].layout() == on("x"));
  }
  CHECK_FALSE(dt::compile(cpu, body)(x)[0].layout().is_partial());
  CHECK_THROWS_WITH(dt::compile(cpu, body, {.output_layouts = {on("")}})(x), mentions("1 output_layouts for 3"));
  CHECK_THROWS_WITH(f(count({2, 2}, "x,y")), mentions("result 1") && mentions("[z]"));
}

TEST_CASE_METHOD(Devices, "default scopes cover creation ops and outputs that nothing else decides") {
  const auto f = dt::compile(cpu, [&](const Tensor& k) {
    return Tensors{dt::ones(cpu, {4, 4}) * k, dt::arange(cpu, 3), k};
  });
  {
    const dt::DefaultLayout scope(on("x,y"));
    const Tensors y = f(2.0);
    CHECK(y[0].layout() == on("x,y"));
    CHECK(y[1].layout() == on("-"));
    CHECK(y[2].layout() == on(""));
    const dt::DefaultMesh inner(other);
    CHECK(f(2.0)[0].layout() == dt::Layout(other, "-,-"));
  }
  CHECK_THROWS_WITH(dt::ones(cpu, {4}), mentions("DefaultMesh"));
  CHECK(dt::compile(cpu, [&](const Tensor& x) { return x + dt::arange(cpu, 4.0); })(count({4}, "y")).layout() ==
        on("y"));
}

TEST_CASE_METHOD(Devices, "dead code goes, equal work merges, chains fuse, and memory is reused") {
  const Tensor x = count({64, 64}, "x,-") * 0.0;
  const Tensor w = count({64, 64}, "-,-");
  const auto steps = [&](const auto& f) { return dt::compile(cpu, f).inspect(x).programs[0].steps; };
  CHECK(steps([&](const Tensor& a) {
          dt::relayout(dt::matmul(a, w), on("-,-"));
          return dt::sqrt(dt::exp(a) * 2.0 + dt::sin(a));
        }) == Steps{"sqrt"});
  CHECK(steps([&](const Tensor& a) { return Tensors{dt::matmul(a, w), dt::matmul(a, w)}; }) == Steps{"matmul"});

  const auto chain = dt::compile(cpu, [&](Tensor a) {
    for (int i = 0; i < 20; ++i) a = dt::matmul(a, w);
    return a;
  });
  CHECK(memory_used_by([&] { chain(x); }) <= std::int64_t{3} * 32 * 64 * 4);
}

TEST_CASE_METHOD(Devices, "compiled functions call each other within one plan") {
  const Variable calls(count({}, ""));
  const auto inner = dt::compile(cpu, [&](const Tensor& x, const Tensor& k, const Variable& counter) {
    counter.assign_add(1.0);
    return x * k;
  });
  const auto outer =
      dt::compile(cpu, [&](const Tensor& x, const Tensor& k) { return inner(inner(x, 2.0, calls), k, calls); });
  CHECK(numbers(outer(vector({1, 2}), 3.0)) == Numbers{6, 12});
  CHECK(numbers(outer(vector({1, 2}), 4.0)) == Numbers{8, 16});
  CHECK(plans() == 1);
  CHECK(numbers(inner(vector({1, 2}), 5.0, calls)) == Numbers{5, 10});
  CHECK(numbers(calls.read()) == Numbers{5});
}

TEST_CASE_METHOD(Devices, "several threads may call one function, at any sizes, on one variable") {
  const Variable total(count({}, ""));
  const auto f = dt::compile(cpu, [&](const Tensor& x) { total.assign_add(dt::sum(x)); }, {.max_cached_sizes = 2});
  f.compile_for(dt::ArgumentSpec{.shape = {dt::dynamic_size}, .bounds = {4}, .layout = on("x")});
  {
    std::vector<std::jthread> threads;
    for (int size = 1; size <= 4; ++size) {
      threads.emplace_back([&, size] {
        for (int i = 0; i < 25; ++i) f(count({size}, "x"));
      });
    }
  }
  CHECK(numbers(total.read()) == Numbers{25 * (0 + 1 + 3 + 6)});
}

TEST_CASE_METHOD(Devices, "small replicated integer tensors know their value, and serve as shapes and axes") {
  CHECK(integers({2, 3}).const_value() == tensor_of({2}, {2, 3}, DType::i64));
  CHECK((integers({2, 3}) * 2).const_value() == tensor_of({2}, {4, 6}, DType::i64));
  CHECK_FALSE(count({2}, "x", DType::i64).const_value());
  CHECK_FALSE(count({2}, "-").const_value());
  CHECK_FALSE(count({dt::max_const_elements + 1}, "-", DType::i32).const_value());

  const Tensor x = count({6}, "x");
  const auto body = [](const Tensor& a, const Tensor& shape, const Tensor& axis, const Tensor& data) {
    return dt::sum(dt::reshape(a, shape + 1), axis) + dt::sum(data);
  };
  const auto f = dt::compile(cpu, body);
  const Tensor zero = integers({0});
  CHECK(numbers(body(x, integers({1, 2}), zero, zero)) == Numbers{3, 5, 7});
  CHECK(numbers(f(x, integers({1, 2}), 0, zero)) == Numbers{3, 5, 7});
  CHECK(numbers(f(x, integers({2, 1}), 0, zero)) == Numbers{6, 9});
  CHECK(numbers(f(x, integers({2, 1}), 1, zero)) == Numbers{1, 5, 9});
  const std::int64_t before = plans();
  CHECK(numbers(f(x, integers({1, 2}), 0, integers({10}))) == Numbers{13, 15, 17});
  CHECK(plans() == before);
  const dt::FunctionInfo info = f.inspect(x, integers({1, 2}), 0, zero);
  CHECK(info.arguments[2].constant_value == tensor_of({}, {0}, DType::i64));
  CHECK(info.arguments[3].kind == dt::ArgumentKind::parameter);
  CHECK_THROWS_WITH(f(x, count({2}, "x", DType::i64), 0, zero), mentions("cannot serve as a shape"));
  CHECK_THROWS_WITH(dt::reshape(x, vector({2, 3}, "-")), mentions("cannot serve as a shape"));

  const Variable shape(integers({2, 3}));
  const auto from_variable = dt::compile(cpu, [&] { return dt::reshape(x, shape.read()); });
  CHECK(from_variable().shape() == dt::Shape{2, 3});
  shape.assign(integers({3, 2}));
  CHECK(from_variable().shape() == dt::Shape{3, 2});
}

TEST_CASE_METHOD(Devices, "shape_of gives the global shape and remembers the layout") {
  const auto like = [&](const Tensor& shape) { return dt::zeros(shape); };
  const auto from_shape = dt::compile(cpu, like);
  const auto from_traced = dt::compile(cpu, [&](const Tensor& a) {
    const Tensor shape = dt::shape_of(a + 1.0);
    return Tensors{dt::full(cpu, shape, 7), shape, dt::ones(dt::flip(shape) * 2)};
  });
  for (const dt::Layout& layout : {on("x,y"), on("-,(y,x)"), dt::Layout(other, "z,-")}) {
    const Tensor x = dt::distribute(cpu, counting({3, 5}), layout);
    const Tensor shape = dt::shape_of(x);
    CHECK(shape.const_value() == tensor_of({2}, {3, 5}, DType::i64));
    CHECK(shape.layout() == dt::Layout(layout.mesh(), "-"));
    const Tensors traced = from_traced(x);
    for (const Tensor& made : {like(shape), dt::ones(cpu, shape), from_shape(shape), traced[0], like(traced[1])}) {
      CHECK(made.shape() == x.shape());
      CHECK(made.layout() == layout);
    }
    CHECK(numbers(traced[0]) == Numbers(15, 7));
    CHECK(numbers(traced[1] + 0) == Numbers{3, 5});
    CHECK(traced[2].shape() == dt::Shape{10, 6});
    CHECK(traced[2].mesh() == layout.mesh());
    CHECK(dt::zeros(shape, DType::i8, on("y,-")).layout() == on("y,-"));
  }
  CHECK(dt::zeros(dt::shape_of(count({}, ""))).shape() == dt::Shape{});
  CHECK(from_traced(count({}, ""))[0].shape() == dt::Shape{});
  CHECK(dt::zeros(integers({2, 1})).layout() == on("-,-"));
}
