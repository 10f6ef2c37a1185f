// map_shards, several meshes, and splitting a function.
#include <condition_variable>
#include <mutex>

#include "function/fixture.hpp"

namespace {

using dt::DType;

/// A weighted sum of the window of `reach` round each element that has a whole one.
Tensor stencil(const Tensor& x, const dt::Shape& reach) {
  const auto window = [&](std::int64_t row, std::int64_t column) {
    return dt::slice(x, {row, column}, {x.size(0) - 2 * reach[0] + row, x.size(1) - 2 * reach[1] + column});
  };
  return window(0, 0) * window(reach[0], reach[1]) + 2.0 * window(2 * reach[0], 2 * reach[1]) - window(0, 2 * reach[1]);
}

/// Each element becomes the sum of its two neighbours, plus `offset` times its global index.
auto neighbour_kernel(float offset) {
  return [offset](const dt::KernelShard& shard) {
    const std::span<const float> in = shard.input<float>();
    const std::span<float> out = shard.output<float>();
    for (std::size_t i = 0; i < out.size(); ++i) {
      out[i] = in[i] + in[i + 2] + offset * static_cast<float>(shard.box[0].start + i);
    }
  };
}

}  // namespace

TEST_CASE_METHOD(Devices, "tensor code runs on each shard and knows its box, eagerly and compiled") {
  const auto local = [&](const Tensor& x, const Tensor& y) {
    const auto code = [&](const Tensor& a, const Tensor& b, const dt::Shard& shard) {
      CHECK(a.shape() == shard.box.shape());
      CHECK(shard.input_boxes[1] == on("-").box_of({2}, shard.device));
      return Tensors{dt::cumsum(a, 0) + shard.box[0].start * 100, dt::sum(a) + dt::sum(b), b * 2,
                     dt::full(cpu, {1}, shard.device)};
    };
    return dt::map_shards(code, {x + 1.0, y}, {on("(y,x)"), on(";partial=x,y"), on("-"), on("(x,y)")});
  };
  const dt::DefaultLayout unrelated(dt::Layout(other, "z"));
  const Tensor x = count({5}, "(y,x)");
  for (const Tensors& results : {local(x, count({2}, "-")), dt::compile(cpu, local)(x, count({2}, "-"))}) {
    CHECK(numbers(results[0]) == Numbers{1, 3, 203, 207, 405});
    CHECK(results[0].layout() == on("(y,x)"));
    CHECK(results[1].layout().is_partial());
    CHECK(numbers(results[1]) == Numbers{15 + 4});
    CHECK(numbers(results[2]) == Numbers{0, 2});
    CHECK(numbers(results[3]) == Numbers{0, 1, 2, 3});
  }
  const auto add_all = [](const Tensors& shards) { return shards[0] + shards[1]; };
  CHECK(bytes_moved_by([&] {
          CHECK(numbers(dt::map_shards(add_all, Tensors{x, x}, {x.layout()})[0]) == Numbers{0, 2, 4, 6, 8});
        }) == 0);
}

TEST_CASE_METHOD(Devices, "a halo brings the neighbours' elements, zeros past the edges, and its gradient") {
  Random random(3);
  for (int round = 0; round < 24; ++round) {
    const dt::Layout layout = random_layout(random, random_mesh(random, 6), 2);
    const dt::Shape reach{random.between(0, 3), random.between(0, 2)};
    const dt::HostTensor host = random_tensor(random, random_shape(random, 2), DType::f64);
    CAPTURE(layout, layout.mesh(), reach, host.shape());
    const auto mapped = [&](const Tensor& x, const Tensor& scale) {
      return dt::map_shards([&](const Tensor& tile, const Tensor& s) { return stencil(tile, reach) * s; }, {x, scale},
                            {layout}, {.halos = {reach}})[0];
    };
    const auto whole = [&](const Tensor& x, const Tensor& scale) {
      return stencil(dt::pad(x, {{reach[0], reach[0]}, {reach[1], reach[1]}}), reach) * scale;
    };
    const auto with_gradients = [](const auto& f) {
      return [&f](const Tensors& in) {
        const auto loss = [&](const Tensors& p) { return dt::sum(dt::sin(f(p[0], p[1]))); };
        const Tensors gradients = dt::grad(loss)(in);
        return Tensors{f(in[0], in[1]), gradients[0], gradients[1]};
      };
    };
    const dt::HostTensor scale = tensor_of({}, {1.5}, DType::f64);
    const Tensors in{dt::distribute(cpu, host, layout), dt::broadcast(cpu, scale, layout.mesh())};
    const Tensors got = round % 2 == 0 ? with_gradients(mapped)(in) : dt::compile(cpu, with_gradients(mapped))(in);
    const Tensors want =
        with_gradients(whole)({dt::broadcast(cpu, host, dt::Mesh("")), dt::broadcast(cpu, scale, dt::Mesh(""))});
    for (std::size_t i = 0; i < got.size(); ++i) CHECK_CLOSE(dt::to_host(got[i]), dt::to_host(want[i]));
  }
}

TEST_CASE_METHOD(Devices, "only halos move, forwards and backwards, and a strict scope allows them") {
  const Tensor x = count({8, 8}, "x,y");
  const auto step = [&](const Tensor& u) {
    return dt::map_shards([](const Tensor& tile) { return stencil(tile, {1, 1}); }, u, on("x,y"), {.halos = {{1, 1}}});
  };
  constexpr std::int64_t halo_bytes = std::int64_t{4} * 9 * 4;  // Four devices, each with two edges and a corner.
  CHECK(bytes_moved_by([&] { dt::grad([&](const Tensor& u) { return dt::sum(step(u)); })(x); }) == 2 * halo_bytes);
  const dt::StrictScope strict;
  CHECK(bytes_moved_by([&] { step(x); }) == halo_bytes);
  CHECK(dt::explain(step, x).bytes_moved == halo_bytes);
}

TEST_CASE_METHOD(Devices, "a visit to the shards changes no gradient", "[pitfall17]") {
  const dt::Mesh line = GENERATE_COPY(dt::Mesh("x=2"), mesh);
  const dt::Layout pending(line, ";partial=x");
  const auto loss = [&](const Tensor& v) {
    const Tensor s =
        dt::map_shards([](const Tensor& addend) { return addend; }, dt::relayout(dt::sum(v), pending), pending);
    return s * s;
  };
  const Tensor v = dt::distribute(cpu, tensor_of({4}, {1, 2, 3, 4}), dt::Layout(line, "x"));
  CHECK(numbers(loss(v)) == Numbers{100});
  CHECK(numbers(dt::grad(loss)(v)) == Numbers{20, 20, 20, 20});
  CHECK(numbers(dt::compile(cpu, dt::grad(loss))(v)) == Numbers{20, 20, 20, 20});
  CHECK(numbers(dt::grad([&](const Tensor& a) { return dt::sum(dt::grad(loss)(a)); })(v)) == Numbers{8, 8, 8, 8});
}

TEST_CASE_METHOD(Devices, "a replicated output counts once in a gradient, beside a split one") {
  const auto loss = [&](const Tensors& p) {
    const auto code = [](const Tensor& w, const Tensor& x) { return std::pair(w * w, x * w); };
    const Tensors y = dt::map_shards(code, {p[0], p[1]}, {on(""), on("x")});
    return y[0] + dt::sum(y[1]);
  };
  const Tensors gradients = dt::grad(loss)(Tensors{count({}, "") + 3.0, count({3}, "x")});
  CHECK(numbers(gradients[0]) == Numbers{2 * 3 + 3});
  CHECK(numbers(gradients[1]) == Numbers{3, 3, 3});
}

TEST_CASE_METHOD(Devices, "a tensor that shard code captures is whole on each device, and has a gradient") {
  const std::string layout = GENERATE("-,-", "y,x");
  const auto mapped = [&](const Tensor& x, const Tensor& w) {
    return dt::map_shards([&](const Tensor& rows) { return dt::matmul(dt::matmul(rows, w), w); }, x, on("x,-"));
  };
  const auto plain = [](const Tensor& x, const Tensor& w) { return dt::matmul(dt::matmul(x, w), w); };
  const Tensors in{count({5, 2}, "x,-"), count({2, 2}, layout)};
  const auto gradient = [](const auto& f) {
    return dt::grad([f](const Tensors& p) { return dt::sum(f(p[0], p[1])); });
  };
  CHECK(numbers(mapped(in[0], in[1])) == numbers(plain(in[0], in[1])));
  for (const Tensors& got : {gradient(mapped)(in), dt::compile(cpu, gradient(mapped))(in)}) {
    for (const int i : {0, 1}) CHECK(numbers(got[i]) == numbers(gradient(plain)(in)[i]));
    CHECK(got[1].layout() == on(layout));
  }
  const dt::StrictScope strict;
  if (layout == "-,-") CHECK_NOTHROW(mapped(in[0], in[1]));
  if (layout != "-,-") CHECK_THROWS_WITH(mapped(in[0], in[1]), mentions("map_shards") && mentions("strict"));
}

TEST_CASE_METHOD(Devices, "addends of 16 bits reach the function in f32, and round once") {
  const dt::Layout pending = on(";partial=x,y");
  const Tensor sum = dt::compile(cpu, [](const Tensor& x) { return dt::sum(x); }, {.output_layouts = {pending}})(
      vector({256, 1, 1, 1, 1, 1, 1, 2}, "(x,y)", DType::bf16));
  const auto identity = [](const Tensor& addend) {
    CHECK(addend.dtype() == DType::f32);
    return addend;
  };
  const Tensor same = dt::map_shards(identity, sum, {pending, DType::bf16});
  CHECK(dt::unpack(same) == dt::unpack(sum));
  CHECK(dt::to_host(same) == tensor_of({}, {264}, DType::bf16));
}

TEST_CASE_METHOD(Devices, "a kernel sees spans with a halo, and never what an earlier call captured") {
  const Tensor x = count({5}, "(x,y)");
  const auto run = [&](const Tensor& a, float offset) {
    return dt::map_shards(neighbour_kernel(offset), a, a.layout(), {.halos = {{1}}});
  };
  CHECK(numbers(run(x, 0)) == Numbers{1, 2, 4, 6, 3});
  const std::int64_t before = plans();
  CHECK(numbers(run(x, 10)) == Numbers{1, 12, 24, 36, 43});
  CHECK(plans() == before);
  const auto twice = dt::compile(cpu, [&](const Tensor& a) { return run(run(a, 0), 100) + 1.0; });
  for (int call = 0; call < 2; ++call) CHECK(numbers(twice(x)) == Numbers{3, 106, 209, 308, 407});
}

TEST_CASE_METHOD(Devices, "a kernel gets row-major data of any input, and fills outputs of any type") {
  const auto kernel = [](const dt::KernelShard& shard) {
    const std::span<const std::int32_t> in = shard.input<std::int32_t>();
    std::copy(in.begin(), in.end(), shard.output<double>(0).begin());
    for (const std::int32_t value : in) ++shard.output<std::int64_t>(1)[value % 3];
    if (shard.input_shape() != shard.output_box().shape()) throw std::logic_error("the boxes differ");
  };
  const auto run = [&](const Tensor& x) {
    return dt::map_shards(kernel, {dt::transpose(x)},
                          {{on("y,x"), DType::f64}, {on("-;partial=x,y"), {3}, DType::i64}});
  };
  const Tensor x = count({4, 5}, "x,y", DType::i32);
  for (const Tensors& results : {run(x), dt::compile(cpu, run)(x)}) {
    CHECK(dt::to_host(dt::transpose(results[0])) == counting({4, 5}, DType::f64));
    CHECK(numbers(results[1]) == Numbers{7, 7, 6});
  }
}

TEST_CASE_METHOD(Devices, "a kernel's gradient comes from custom_gradient") {
  const auto neighbours = [&](const Tensor& a) {
    return dt::map_shards(neighbour_kernel(0), a, on("x"), {.halos = {{1}}});
  };
  const auto symmetric =
      dt::custom_gradient(neighbours, [&](const Tensor& gradient, const Tensor& /*result*/, const Tensor& /*a*/) {
        return neighbours(dt::relayout(gradient, on("x")));
      });
  const Tensor x = count({5}, "x");
  CHECK(numbers(dt::grad([&](const Tensor& a) { return dt::sum(symmetric(a) * x); })(x)) == Numbers{1, 2, 4, 6, 3});
  CHECK_THROWS_WITH(dt::grad([&](const Tensor& a) { return dt::sum(neighbours(a)); })(x), mentions("custom_gradient"));
}

TEST_CASE_METHOD(Devices, "what goes wrong in map_shards reaches the caller, and the runtime goes on") {
  const Tensor x = count({5}, "x");
  const auto identity = [](const Tensor& a) { return a; };
  const auto failing = [](const dt::KernelShard& shard) {
    if (shard.device == 2) throw std::runtime_error("no luck");
  };
  CHECK_THROWS_WITH(dt::map_shards(failing, x, on("x")), mentions("map_shards on device 2") && mentions("no luck"));
  CHECK(error_code_of([&] {
          dt::compile(cpu, [&](const Tensor& a) { return dt::sum(dt::map_shards(failing, a, on("x"))); })(x);
        }) == dt::ErrorCode::device_failure);
  CHECK_THROWS_WITH(dt::map_shards([](const dt::KernelShard& s) { (void)s.input<double>(); }, x, on("x")),
                    mentions("as f64, but it is f32"));
  CHECK_THROWS_WITH(dt::map_shards([](const dt::KernelShard& s) { (void)s.output_box(1); }, x, on("x")),
                    mentions("output 1"));
  CHECK_THROWS_AS(dt::map_shards([](const Tensor&) -> Tensor { throw std::domain_error(""); }, x, on("x")),
                  std::domain_error);

  CHECK_THROWS_WITH(dt::map_shards([](const Tensor& a) { return dt::sum(a); }, x, on("")),
                    mentions("along 'x'") && mentions("partial"));
  CHECK_THROWS_WITH(dt::map_shards(identity, x, on("x,-")), mentions("rank"));
  CHECK_THROWS_WITH(dt::map_shards(identity, x, {on("x"), {6}}), mentions("[5]") && mentions("[6]"));
  CHECK_THROWS_WITH(dt::map_shards([](const Tensor& a) { return dt::repeat(a, 2, 0); }, x, on("x")),
                    mentions("ceil(size / devices)"));
  CHECK_THROWS_WITH(dt::map_shards(identity, x, on("x"), {.halos = {{1, 1}}}), mentions("halo [1,1]"));
  CHECK_THROWS_WITH(dt::map_shards(identity, x, on("x"), {.halos = {{-1}}}), mentions("halo [-1]"));
  CHECK_THROWS_AS(dt::map_shards(identity, x, on("x"), {.halos = {{std::numeric_limits<std::int64_t>::max()}}}),
                  dt::Error);
  CHECK_THROWS_WITH(dt::map_shards(identity, x, dt::Layout(other, "z")), mentions("different meshes"));
  CHECK_THROWS_WITH(dt::map_shards(identity, {x}, {on("x"), on("x")}), mentions("1 tensors for 2 outputs"));
  CHECK_THROWS_WITH(dt::map_shards(failing, Tensors{}, {on("x")}), mentions("0 inputs"));
  const Tensor far = dt::ones(cpu, {3}, dt::Layout(other, "z"));
  CHECK_THROWS_WITH(dt::map_shards([&](const Tensor&) { return far; }, x, on("x")), mentions("mesh of the inputs"));
  CHECK(numbers(dt::map_shards(identity, x, on("x"))) == Numbers{0, 1, 2, 3, 4});
}

TEST_CASE("the meshes of one function run at the same time") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 3, .threads = 2});
  std::mutex mutex;
  std::condition_variable changed;
  int arrived = 0;
  const auto meet = [&](const dt::KernelShard& shard) {
    std::unique_lock lock(mutex);
    ++arrived;
    changed.notify_all();
    shard.output<float>()[0] =
        changed.wait_for(lock, std::chrono::minutes(1), [&] { return arrived % 2 == 0; }) ? 1 : -1;
  };
  const auto f = dt::compile(cpu, [&](const Tensor& x) {
    const auto on_device = [&](int device) {
      const dt::Layout there(dt::Mesh("stage=1", {device}), "-");
      return dt::copy_to_mesh(dt::map_shards(meet, dt::copy_to_mesh(x, there), there), x.layout());
    };
    const Tensor first = on_device(1);
    return first + on_device(2);
  });
  for (int call = 0; call < 3; ++call) CHECK(numbers(f(dt::broadcast(cpu, counting({1}), dt::Mesh("")))) == Numbers{2});
}

TEST_CASE_METHOD(Devices, "a function over two meshes shows a program for each") {
  const dt::Layout there(other, "-,z");
  const Variable calls(count({}, ""));
  const auto f =
      dt::compile(cpu, [&](const Tensor& w, const Tensor& x, const Tensor& /*unused*/, const Variable& last) {
        calls.assign_add(1.0);
        const Tensor y = dt::matmul(dt::copy_to_mesh(dt::relu(x), dt::Layout(other, "-,-")), w);
        last.assign(y);
        return std::tuple(y, dt::argmax(x, 1), y > 30.0);
      });
  const Tensor w = dt::distribute(cpu, counting({2, 3}), there);
  const Tensor x = count({3, 2}, "x,-");
  const Variable last(cpu);
  const dt::FunctionInfo info = f.inspect(w, x, x, last);
  CHECK_FALSE(last.is_initialized());
  CHECK(dt::has_uninitialized_resource(info.variables));
  CHECK(info.arguments[1] == dt::spec_of(x));
  REQUIRE(info.programs.size() == 2);
  const dt::MeshProgram& far = info.programs[0];
  CHECK(far.mesh == other);
  CHECK(far.input_indices == std::vector{0});
  CHECK(far.output_indices == std::vector{0, 2});
  CHECK(far.output_layouts == std::vector{there, there});
  CHECK(far.local_shapes == std::vector<dt::Shape>{{3, 2}, {3, 2}});
  CHECK(far.dtypes == std::vector{DType::f32, DType::boolean});
  CHECK(far.variable_indices == std::vector{0});
  CHECK(far.variable_layouts == std::vector{there});
  const dt::MeshProgram& near = info.programs[1];
  CHECK(near.input_indices == std::vector{1});
  CHECK(near.output_indices == std::vector{1});
  CHECK(near.variable_indices == std::vector{1});
  CHECK_THAT(fmt::format("{}", info),
             mentions("mesh {z=2;devices=4,5}: inputs [0]") && mentions("result 1: layout [x], shards of i64[2]"));

  const std::int64_t before = plans();
  CHECK(numbers(std::get<0>(f(w, x, x, last))) == Numbers{3, 4, 5, 9, 14, 19, 15, 24, 33});
  CHECK(plans() == before);
  CHECK(last.layout() == there);
  CHECK_THROWS_WITH(dt::compile(cpu, [](const Tensor& a, const Tensor& b) { return dt::matmul(a, b); })(x, w),
                    mentions("copy_to_mesh"));
}

TEST_CASE_METHOD(Devices, "the halves of a split function compose to it, and each value crosses once") {
  const auto f = dt::compile(cpu, [&](const Tensor& a, const Tensor& b, const Tensor& scale, const Tensor& c) {
    const Tensor plain = dt::exp(a * 0.25) * scale;
    const Tensor h = dt::name(plain, "h");
    const Tensor far = dt::name(dt::copy_to_mesh(h + b, dt::Layout(other, "z")), "far");
    return std::map<std::string, Tensor>{{"near", h * plain + h * 0.25 - c}, {"far", far * scale}, {"b", b}};
  });
  const Tensor a = count({3}, "x");
  const Tensor b = count({3}, "y");
  const Tensor c = vector({5, 6, 7});
  const auto check = [&](const std::map<std::string, Tensor>& got) {
    for (const auto& [key, want] : f(a, b, 3.0, c)) CHECK_CLOSE(dt::to_host(got.at(key)), dt::to_host(want));
  };
  SECTION("with no captured argument") {
    const auto [first, second] = dt::split_function(f, {"h"}, a, b, 2.0, c);
    const Tensors crossing = first(a, b, 3.0, c);
    REQUIRE(crossing.size() == 4);  // h, b, and the two other arguments that the rest uses.
    CHECK_CLOSE(dt::to_host(crossing[0]), dt::to_host(dt::exp(a * 0.25) * 3.0));
    CHECK(first.inspect(a, b, 3.0, c).programs.size() == 1);
    check(second(crossing));
  }
  SECTION("with trailing arguments in both, from specs, and joined again in one function") {
    const auto halves = dt::split_function(f, {"h", "far"}, {.captured = 3}, dt::spec_of(a), dt::spec_of(b), 2.0, c);
    CHECK(halves.first(a, b, 3.0, c).size() == 2);
    check(halves.second(halves.first(a, b, 3.0, c), b, 3, c));
    const auto joined = [&](const Tensor& x) { return halves.second(halves.first(x, b, 3.0, c), b, 3.0, c); };
    check(dt::compile(cpu, joined)(a));
    CHECK_CLOSE(dt::to_host(dt::grad([&](const Tensor& x) { return dt::sum(joined(x).at("far")); })(a)),
                dt::to_host(dt::exp(a * 0.25) * 2.25));
  }
  SECTION("with no name, or with every argument captured") {
    const auto [first, second] = dt::split_function(f, {}, {.captured = 4}, a, b, 2.0, c);
    CHECK(first(a, b, 3.0, c).empty());
    check(second(Tensors{}, a, b, 3.0, c));
  }
  SECTION("refusals") {
    CHECK_THROWS_WITH(dt::split_function(f, {"g"}, a, b, 2.0, c), mentions("'g'") && mentions("far, h"));
    CHECK_THROWS_WITH(dt::split_function(f, {"h"}, {.captured = 5}, a, b, 2.0, c), mentions("captured is 5"));
    const auto halves = dt::split_function(f, {"h"}, a, b, 2.0, c);
    CHECK_THROWS_WITH(halves.first(count({4}, "x"), b, 2.0, c), mentions("f32[4]") && mentions("split for f32[3]"));
    CHECK_THROWS_WITH(halves.first(a, b, 2.0), mentions("differ in number"));
    CHECK_THROWS_WITH(halves.second(Tensors{a}), mentions("takes 4 tensors"));
  }
}

TEST_CASE_METHOD(Devices, "a split passes each used result of an op with two, and the argument of an empty function") {
  const Tensor x = vector({3, 9, 1, 7});
  const auto f = dt::compile(cpu, [](const Tensor& a) {
    const auto [values, indices] = dt::top_k(a, 2);
    return dt::name(values, "best") * indices;
  });
  const auto [first, second] = dt::split_function(f, {"best"}, x);
  CHECK(first(x).size() == 2);
  CHECK(numbers(second(first(x))) == Numbers{9, 21});

  const auto halves = dt::split_function(dt::compile(cpu, [](const Tensor& a) { return a; }), {}, x);
  CHECK(numbers(halves.second(halves.first(x))) == numbers(x));
}

TEST_CASE_METHOD(Devices, "a split function keeps its variables, kernels and folded values") {
  const Variable total(count({4}, "x"));
  const auto f = dt::compile(cpu, [&](const Tensor& shape, const Variable& last) {
    const Tensor h = dt::name(dt::map_shards(neighbour_kernel(0), total.read(), on("x"), {.halos = {{1}}}), "h");
    total.assign_add(dt::map_shards(neighbour_kernel(1), h, on("x"), {.halos = {{1}}}));
    last.assign(dt::reshape(h, shape));
  });
  const Variable last(cpu);
  const auto halves = dt::split_function(f, {"h"}, {.captured = 1}, integers({2, 2}), Variable(cpu));
  const Tensors crossing = halves.first(integers({2, 2}), last);
  CHECK(numbers(total.read()) == Numbers{0, 1, 2, 3});
  halves.second(crossing, last);
  CHECK(numbers(total.read()) == Numbers{2, 7, 8, 10});
  CHECK(dt::to_host(last.read()) == tensor_of({2, 2}, {1, 2, 4, 2}));
  CHECK_THROWS_WITH(halves.first(integers({4, 1}), last), mentions("another value"));
  CHECK_THROWS_WITH(dt::split_function(f, {"h"}, integers({2, 2}), last), mentions("captured trailing"));
}

TEST_CASE_METHOD(Devices, "explain foresees a training step over two meshes, with shard code, at each dynamic size") {
  const dt::Layout far(other, "-,z");
  const dt::Optimizer optimizer(cpu, Tensors{count({32, 48}, "-,y"), dt::ones(cpu, {48, 16}, far)}, dt::Adam{});
  const auto step = dt::compile(cpu, [&](const Tensor& x) {
    const auto loss = [&](const Tensors& w) {
      const auto smooth = [](const Tensor& tile) { return stencil(tile, {1, 0}); };
      const Tensor h = dt::tanh(dt::matmul(dt::map_shards(smooth, x, x.layout(), {.halos = {{1, 0}}}), w[0]));
      return dt::sum(dt::softmax(dt::matmul(dt::copy_to_mesh(h, far), w[1])));
    };
    optimizer.update(dt::grad(loss)(optimizer.parameters()), 0.1);
  });
  step.compile_for(dt::ArgumentSpec{.shape = {dt::dynamic_size, 32}, .bounds = {64}, .layout = on("x,-")});
  for (const std::int64_t rows : {64, 7, 33}) {
    const Tensor x = count({rows, 32}, "x,-");
    const dt::Report report = dt::explain(step, x);
    cpu.reset_peak_bytes();
    CHECK(bytes_moved_by([&] { step(x); }) == report.bytes_moved);
    REQUIRE(report.devices.size() == 6);
    for (const dt::Report::Device& device : report.devices) {
      CAPTURE(rows, device.id);
      CHECK(cpu.stats().peak_bytes[device.id] == device.peak_bytes);
    }
  }
}
