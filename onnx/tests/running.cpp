// A model as a function: compiled, differentiated, laid out, and steered by data.
#include "files.hpp"

namespace {

constexpr const char* dense_layer = R"(g (float[batch,2] x) => (float[batch,3] y)
  <float[2,3] w = {1, 2, 3, 4, 5, 6}, float two = {2}> {
  h = MatMul(x, w)
  y = Mul(h, two) })";

Tensor compiled_result(const Files& files, const Model& imported, const dt::onnx::HostTensors& inputs) {
  return dt::compile(files.cpu, imported)(imported.load_weights(files.cpu, files.mesh), files.place(inputs)).at("y");
}

}  // namespace

TEST_CASE_METHOD(Files, "a model compiles and differentiates like any function") {
  const Model imported = model(dense_layer);
  REQUIRE(imported.weights().size() == 1);
  CHECK(to_string(imported.inputs()[0]) == "x: f32[batch,2]");
  const dt::onnx::HostTensors inputs{{"x", counting({2, 2})}};
  check_result(imported, inputs, tensor_of({2, 3}, {8, 10, 12, 28, 38, 48}));
  const auto total = [&](const Tensors& weights) { return dt::sum(imported(weights, place(inputs)).at("y")); };
  CHECK_CLOSE(dt::to_host(dt::grad(total)(imported.load_weights(cpu, mesh)).at("w")),
              tensor_of({2, 3}, {4, 4, 4, 8, 8, 8}));
}

TEST_CASE_METHOD(Files, "an input of the wrong name, shape or dtype is named") {
  const dt::onnx::Session session(cpu, model(dense_layer), mesh);
  CHECK_THROWS_WITH(session.run({{"X", counting({2, 2})}}), Contains("no input 'X'") && Contains("x: f32[batch,2]"));
  CHECK_THROWS_WITH(session.run({{"x", counting({2, 3})}}), Contains("'x' is f32[2,3]") && Contains("that shape"));
  CHECK_THROWS_WITH(session.run({{"x", counting({2, 2}, DType::f64)}}), Contains("that dtype"));
  CHECK_THROWS_WITH(session.run({}), Contains("'x' is missing"));
  CHECK_THROWS_WITH(model(dense_layer)(Tensors(), place({{"x", counting({2, 2})}})), Contains("weight 'w' is missing"));
  CHECK(session.run({{"x", counting({5, 2})}}).at("y").shape() == dt::Shape{5, 3});
  CHECK(session.run({}, place({{"x", counting({0, 2})}})).at("y").shape() == dt::Shape{0, 3});
}

TEST_CASE_METHOD(Files, "layouts are pinned by name") {
  const dt::Layout columns(mesh, "-,x");
  const dt::Layout rows(mesh, "x,-");
  const dt::onnx::Session session(cpu, model(dense_layer).with_layouts({{"w", columns}, {"y", rows}}), mesh);
  CHECK(session.explain({{"x", {6, 2}}}).layouts.at("w") == columns);
  CHECK(session.run({{"x", counting({6, 2})}}).at("y").layout() == rows);
  CHECK_THROWS_WITH(model(dense_layer).with_layouts({{"v", rows}}), Contains("'v'"));
  CHECK_THROWS_WITH(model(dense_layer).with_layouts({{"w", dt::Layout(mesh, "x")}}).load_weights(cpu, mesh),
                    Contains("rank 2"));
}

TEST_CASE_METHOD(Files, "a model runs on four devices that each hold under half of it") {
  constexpr std::int64_t bytes = 256 * 256 * 4;
  const Model imported =
      model("g (float[2,256] x) => (float[2,256] y) { y = MatMul(x, w) }",
            fmt::format(R"(graph {{ initializer {{ name: "w" data_type: 1 dims: [256, 256] raw_data: "{}" }} }})",
                        std::string(bytes, '@')));
  const dt::Mesh four("x=4");
  const Tensor y = dt::onnx::Session(cpu, imported, four, {.memory_limit = bytes / 2})
                       .run({{"x", tensor_of({2, 256}, std::vector(512, 1.0))}})
                       .at("y");
  CHECK(dt::to_host(y).at(300).as<float>() == Approx(256 * std::bit_cast<float>(0x40404040)));
  CHECK(std::ranges::max(cpu.stats().peak_bytes) <= bytes / 2);
  CHECK(error_code_of([&] {
          return dt::onnx::Session(cpu, imported, four, {.memory_limit = bytes / 8}).explain({});
        }) == ErrorCode::out_of_memory);
}

TEST_CASE_METHOD(Files, "arithmetic on shapes leaves no step, and a large constant is made in parts") {
  const Model reshaped = model(R"(g (float[a,b] x) => (float[n] y) <int64[1] one = {1}> {
    s = Shape(x)
    n = ReduceProd(s)
    m = Mul(n, one)
    r = Reshape(x, m)
    y = Neg(r) })");
  CHECK(dt::compile(cpu, reshaped).inspect(Tensors(), place({{"x", counting({3, 4})}})).programs[0].steps.size() == 1);

  const Model filled = model(R"(g (float[a,b] x) => (float[a,b] y) {
    s = Shape(x)
    c = ConstantOfShape(s)
    y = Add(x, c) })");
  const dt::Runtime<dt::DryRun> cluster({.devices = 64});
  const auto found = dt::onnx::Session(cluster, filled, dt::Mesh("x=64")).explain({{"x", {1 << 20, 1 << 16}}});
  CHECK(found.report.devices[0].peak_bytes <= (std::int64_t{4} << 36) / 64 * 3);
}

TEST_CASE_METHOD(Files, "an input that decides a shape gets a plan for each value") {
  const Model imported = model("g (float[6] x, int64[2] s) => (float[a,b] y) { y = Reshape(x, s) }");
  CHECK((!imported.inputs()[0].steers && imported.inputs()[1].steers));
  const dt::onnx::Session session(cpu, imported, mesh);
  for (const std::int64_t rows : {2, 3, 2}) {
    const Tensor y =
        session.run({{"x", counting({6})}, {"s", dt::HostTensor({2}, std::vector<std::int64_t>{rows, -1})}}).at("y");
    CHECK(dt::to_host(y) == counting({rows, 6 / rows}));
  }
  const dt::onnx::HostTensors shape{{"s", whole_numbers({2}, {1, 6})}};
  CHECK_THROWS_WITH(compiled_result(*this, imported, {{"x", counting({6})}, *shape.begin()}), Contains("with_inputs"));
  CHECK(dt::to_host(compiled_result(*this, imported.with_inputs(shape), {{"x", counting({6})}})) == counting({1, 6}));
}

TEST_CASE_METHOD(Files, "If is a branch of the plan, unless its sides differ in shape") {
  const auto with_else = [&](std::string_view other) {
    return model(fmt::format(R"(g (float[n] x) => (float[m] y) <float zero = {{0}}> {{
      total = ReduceSum<keepdims = 0>(x)
      flag = Greater(total, zero)
      y = If(flag) <then_branch = t () => (float[n] a) {{ a = Neg(x) }},
                    else_branch = e () => (float[m] b) {{ b = {} }}> }})",
                             other));
  };
  const dt::onnx::HostTensors up{{"x", tensor_of({2}, {1, 2})}};
  const dt::onnx::HostTensors down{{"x", tensor_of({2}, {1, -2})}};
  CHECK(dt::to_host(compiled_result(*this, with_else("Abs(x)"), up)) == tensor_of({2}, {-1, -2}));
  CHECK(dt::to_host(compiled_result(*this, with_else("Abs(x)"), down)) == tensor_of({2}, {1, 2}));

  const Model uneven = with_else("Concat<axis = 0>(x, x)");
  check_result(uneven, up, tensor_of({2}, {-1, -2}));
  check_result(uneven, down, tensor_of({4}, {1, -2, 1, -2}));
  CHECK(error_code_of([&] { return compiled_result(*this, uneven, up); }) == ErrorCode::failed_precondition);
  CHECK_THROWS_WITH(dt::onnx::Session(cpu, uneven, mesh, {.memory_limit = 1 << 20}).run(up), Contains("memory limit"));
}

TEST_CASE_METHOD(Files, "Loop counts, stops on data, or grows what it carries") {
  const auto looping = [&](std::string_view next, std::string_view goes_on) {
    return model(fmt::format(R"(g (float[n] x) => (float[m] y) <int64 most = {{3}}, float limit = {{5}}> {{
      yes = Equal(most, most)
      y = Loop(most, yes, x) <body = b (int64 i, bool go, float[k] v) => (bool more, float[l] w) {{
        w = {}
        top = ReduceMax<keepdims = 0>(w)
        more = {} }}> }})",
                             next, goes_on));
  };
  const dt::onnx::HostTensors inputs{{"x", tensor_of({2}, {1, 2})}};
  const auto check = [&](const Model& imported, const dt::HostTensor& want) {
    check_result(imported, inputs, want);
    CHECK(dt::to_host(compiled_result(*this, imported, inputs)) == want);
  };
  check(looping("Add(v, v)", "Identity(go)"), tensor_of({2}, {8, 16}));
  check(looping("Add(v, v)", "Less(top, limit)"), tensor_of({2}, {4, 8}));
  check(looping("Concat<axis = 0>(v, x)", "Identity(go)"), tensor_of({8}, {1, 2, 1, 2, 1, 2, 1, 2}));
}

TEST_CASE_METHOD(Files, "a batch norm folds into the convolution before it") {
  const Model imported = model(R"(g (float[1,1,1,2] x) => (float[1,2,1,2] y)
    <float[2,1,1,1] w = {1, 2}, float[2] b = {1, 0}, float[2] gain = {2, 3}, float[2] shift = {5, 6},
     float[2] mean = {1, 2}, float[2] variance = {3, 8}> {
    c = Conv(x, w, b)
    y = BatchNormalization<epsilon = 1.0>(c, gain, shift, mean, variance) })");
  CHECK(imported.weights().size() == 6);
  CHECK(imported.for_inference().weights().size() == 2);
  check_result(imported, {{"x", tensor_of({1, 1, 1, 2}, {1, 2})}}, tensor_of({1, 2, 1, 2}, {6, 7, 6, 8}));
}

TEST_CASE_METHOD(Files, "random ops draw from the key, afresh in each call of a session") {
  const Model imported = model(R"(g (float[n] x) => (float[n] y) <float rate = {0.25}> {
    yes = Equal(rate, rate)
    y = Dropout(x, rate, yes) })");
  const dt::onnx::HostTensors inputs{{"x", tensor_of({4000}, std::vector(4000, 3.0))}};
  const dt::onnx::Session session(cpu, imported, mesh);
  const Tensor first = session.run(inputs).at("y");
  CHECK(dt::to_host(dt::all(first == 0 || first == 4)).item<bool>());
  CHECK(dt::to_host(dt::mean(first)).item<double>() == Approx(3).margin(0.1));
  CHECK(dt::to_host(session.run(inputs).at("y")) != dt::to_host(first));
  CHECK(dt::to_host(dt::onnx::Session(cpu, imported, dt::Mesh("x=1")).run(inputs).at("y")) == dt::to_host(first));
  CHECK_THROWS_WITH(imported(Tensors(), place(inputs)), Contains("key"));
}

TEST_CASE_METHOD(Files, "Resize takes the nearest elements that ONNX Runtime takes, at scales that f32 rounds") {
  const auto resized = [&](std::string_view scale) {
    return model(fmt::format(R"(g (float[n] x) => (float[m] y) <float[1] scale = {{{}}}> {{
      y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , scale) }})",
                             scale));
  };
  check_result(resized("1.2"), {{"x", counting({7})}}, tensor_of({8}, {0, 0, 1, 2, 3, 4, 5, 5}));
  check_result(resized("0.8"), {{"x", counting({7})}}, tensor_of({5}, {0, 1, 2, 3, 5}));
}

TEST_CASE_METHOD(Files, "an empty batch can be quantized") {
  check_result(model("g (float[n,3] x) => (float y) { codes, y, zero = DynamicQuantizeLinear(x) }"),
               {{"x", counting({0, 3})}}, tensor_of({}, {1}));
}
