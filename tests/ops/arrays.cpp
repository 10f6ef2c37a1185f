// Elementwise, shape, reduction and creation ops, against known values and plain loops.
#include <sstream>

#include "ops/fixture.hpp"

TEST_CASE_METHOD(Grid, "the design's spellings of ops work as written", "[spelling]") {
  const dt::Layout rows(Mesh("data=2,model=2"), "data,-");
  const dt::HostTensor host({2, 3}, std::vector<float>{1, 2, 3, 4, 5, 6});
  const Tensor x = dt::distribute(cpu, host, rows);
  const auto whole = [&](const HostTensor& values) { return dt::broadcast(cpu, values, x.mesh()); };
  CHECK(dt::to_host(dt::sum(dt::relu(x * 2.0 + x), {0}, {.keepdims = true})) == tensor_of({1, 3}, {15, 21, 27}));
  check_values(dt::sum(x), {21});
  check_values(dt::sum(x, dt::all_axes), {21});
  check_values(dt::sum(x, {0}), {5, 7, 9});
  CHECK(dt::to_host(dt::sum(x, {})) == host);
  CHECK(dt::to_host(dt::matmul(x, dt::reshape(x, {3, 2}))) == tensor_of({2, 2}, {22, 28, 49, 64}));
  CHECK(dt::to_host(dt::take(x, whole(integers({1}, {1})), /*axis=*/0)) == tensor_of({1, 3}, {4, 5, 6}));
  check_values(dt::sum(dt::exp(dt::log_softmax(x, -1)), {1}), {1, 1});
  CHECK(dt::to_host(dt::transpose(x, {1, 0})) == tensor_of({3, 2}, {1, 4, 2, 5, 3, 6}));
  const Tensor update = whole(tensor_of({1, 3}, {7, 8, 9}));
  const Tensor start = whole(integers({}, {1}));
  CHECK(dt::to_host(dt::update_slice(x, update, start, /*axis=*/0)) == tensor_of({2, 3}, {1, 2, 3, 7, 8, 9}));

  const Tensor one = dt::slice(x, {0, 0}, {1, 1});
  CHECK(dt::reshape(one, {}).shape() == Shape{});
  CHECK(dt::reshape(one, {1}).shape() == Shape{1});
  CHECK(dt::squeeze(one, {}).shape() == Shape{1, 1});
  CHECK(dt::squeeze(one, {0}).shape() == Shape{1});
  CHECK(dt::reshape(dt::slice_axis(x, 0, 0, 0), {0}).shape() == Shape{0});
  CHECK(dt::to_host(dt::flip(x, {})) == host);
  check_values(dt::argmax(x, {0}), {1, 1, 1}, DType::i64);
}

TEST_CASE_METHOD(Grid, "options are never taken for axes", "[spelling]") {
  const Tensor x = place(counting({2, 3}));
  const auto compiles = []<class T>(const T& any) {
    return requires { dt::var(any, {.ddof = 1}); } || requires { dt::norm(any, {.ord = 1L}); } ||
           requires { dt::sum(any, {.keepdims = true}); } || requires { dt::sum(any, true); };
  };
  CHECK_FALSE(compiles(x));
  check_values(dt::var(x, dt::all_axes, {.ddof = 1}), {3.5});
}

TEST_CASE_METHOD(Grid, "streams print what fmt prints", "[spelling]") {
  const Tensor x = place(counting({2, 3}), "x,-");
  std::ostringstream out;
  out << x << x.shape() << x.dtype() << x.layout() << dt::to_host(x) << cpu << 1.5;
  CHECK(out.str() == fmt::format("{}[2,3]f32x,-{}{}1.5", x, dt::to_host(x), cpu));
}

TEST_CASE_METHOD(Grid, "swapaxes exchanges two axes under every layout", "[shape]") {
  const auto swapped = [](const Tensor& x) { return dt::swapaxes(x, -1, 0); };
  const auto value_at = [](const Shape& at) { return static_cast<double>(at[2] * 12 + at[1] * 4 + at[0]); };
  check_every_layout(counting({2, 3, 4}), swapped, tabulate({4, 3, 2}, value_at));
  CHECK_THROWS_WITH(dt::swapaxes(draw({2, 3}), 0, 2), mentions("swapaxes") && mentions("axis 2"));
}

TEST_CASE_METHOD(Grid, "rounding and classifying follow NumPy", "[elementwise]") {
  const Tensor x = vector({-2.5, -0.4, 0, 0.5, 1.5, infinity, not_a_number});
  check_values(dt::floor(x), {-3, -1, 0, 0, 1, infinity, not_a_number});
  check_values(dt::ceil(x), {-2, 0, 0, 1, 2, infinity, not_a_number});
  check_values(dt::round(x), {-2, 0, 0, 0, 2, infinity, not_a_number});
  check_values(dt::sign(x), {-1, -1, 0, 1, 1, 1, not_a_number});
  check_values(dt::square(x), {6.25, 0.16, 0, 0.25, 2.25, infinity, not_a_number});
  check_values(dt::isnan(x), {0, 0, 0, 0, 0, 0, 1}, DType::boolean);
  check_values(dt::isinf(-x), {0, 0, 0, 0, 0, 1, 0}, DType::boolean);
  check_values(dt::isfinite(x), {1, 1, 1, 1, 1, 0, 0}, DType::boolean);
  check_values(dt::logical_xor(x, x > 1), {1, 1, 0, 1, 0, 0, 1}, DType::boolean);
  check_values((x && !(x > 1)) || (!x && x > 1), {1, 1, 0, 1, 0, 0, 1}, DType::boolean);

  const Tensor whole = vector({-128, 0, 127}, DType::i8);
  check_values(dt::round(dt::floor(whole)), {-128, 0, 127}, DType::i8);
  check_values(dt::isfinite(whole), {1, 1, 1}, DType::boolean);
}

TEST_CASE_METHOD(Grid, "remainder and floor_divide round toward minus infinity", "[elementwise]") {
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::i64, DType::i8}) {
    const Tensor x = vector({7, -7, 7, -7, 6}, dtype);
    const Tensor y = vector({3, 3, -3, -3, -3}, dtype);
    check_values(x % y, {1, 2, -2, -1, 0}, dtype);
    check_values(dt::floor_divide(x, y), {2, -3, -3, 2, -2}, dtype);
  }
  check_values(vector({5}, DType::i32) % 0, {0}, DType::i32);
}

TEST_CASE_METHOD(Grid, "log1p, expm1 and atan2 keep their precision", "[elementwise]") {
  const Tensor x = vector({1e-10, -0.5, 3});
  check_values(dt::log1p(x) / x, {1, std::log(0.5) / -0.5, std::log(4) / 3});
  check_values(dt::expm1(x) / x, {1, std::expm1(-0.5) / -0.5, std::expm1(3) / 3});
  check_values(dt::atan2(x, -1), {std::atan2(1e-10, -1), std::atan2(-0.5, -1), std::atan2(3, -1)});
  check_values(dt::atan2(2, vector({0, -2}, DType::i32)), {std::atan2(2, 0), std::atan2(2, -2)});
}

TEST_CASE_METHOD(Grid, "a number takes the tensor's dtype, on either side", "[elementwise]") {
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32, DType::u8}) {
    const Tensor x = vector({1, 2, 4}, dtype);
    check_values(10 - x * 2, {8, 6, 2}, dtype);
    check_values(dt::pow(2, x), {2, 4, 16}, dtype);
    check_values(dt::clip(x, 2, 3), {2, 2, 3}, dtype);
    check_values(dt::clip(x, {}, 3), {1, 2, 3}, dtype);
    check_values(dt::where(2 == x, 7, x), {1, 7, 4}, dtype);
    check_values(x != 2, {1, 0, 1}, DType::boolean);
  }
  const Tensor mask = vector({1, 0}, DType::boolean);
  check_values(mask + 2, {3, 2}, DType::i64);
  check_values(dt::where(mask, 0.5, 2), {0.5, 2});
  check_values(dt::where(mask, 1, 2), {1, 2}, DType::i64);
}

TEST_CASE_METHOD(Grid, "a number is never truncated to fit an integer tensor", "[elementwise]") {
  const Tensor x = vector({2, 3, 200}, DType::u8);
  CHECK_THROWS_WITH(x * 2.0, mentions("multiply") && mentions("u8") && mentions("astype"));
  CHECK_THROWS_AS(dt::clip(x, 0.5, {}), dt::Error);
  CHECK(error_code_of([&] { dt::to_host(x + 300); }) == ErrorCode::out_of_range);
  CHECK(error_code_of([&] { dt::to_host(dt::maximum(x, -1)); }) == ErrorCode::out_of_range);
  check_values(x / 0.5, {4, 6, 400});
  check_values(x / 400, {0.005, 0.0075, 0.5});
  check_values(x < 2.5, {1, 0, 0}, DType::boolean);
  check_values(x < 300, {1, 1, 1}, DType::boolean);
  check_values(x == 258, {0, 0, 0}, DType::boolean);
}

TEST_CASE_METHOD(Grid, "a 16-bit op uses a number at f32 precision", "[elementwise]") {
  check_values(vector({0x1p-10}, DType::f16) * 0x1p20, {1024}, DType::f16);  // 2^20 is inf in f16.
  check_values(vector({0.1}, DType::f16) == 0.1, {1}, DType::boolean);
}

TEST_CASE_METHOD(Grid, "what is computed from numbers alone stays weak", "[elementwise]") {
  const auto scaled = dt::compile(cpu, [](const Tensor& x, const Tensor& n) { return x * dt::rsqrt(n * 2 + 2); });
  check_values(scaled(vector({8}, DType::bf16), 7), {2}, DType::bf16);
  const auto pinned = dt::compile(cpu, [](const Tensor& x, const Tensor& n) { return x * dt::astype(n, DType::f64); });
  check_values(pinned(vector({8}), 0.5), {4}, DType::f64);
}

TEST_CASE_METHOD(Grid, "compound assignment changes one handle and no tensor", "[elementwise]") {
  const Tensor original = vector({1, 2});
  Tensor x = original;
  x += 3;
  x *= x;
  x -= original;
  x /= 2;
  x %= 4;
  check_values(x, {3.5, 3.5});
  check_values(original, {1, 2});
}

TEST_CASE_METHOD(Grid, "changing a number builds no plan", "[elementwise]") {
  const Tensor x = vector({1, 2});
  const auto use = [&](double k) {
    return dt::pad(dt::clip(x * k, k, 100) + dt::full_like(x, k), {{0, 1}}, {.value = k});
  };
  check_values(use(2), {4, 6, 2});
  const std::int64_t plans = cpu.stats().plans_built;
  check_values(use(3), {6, 9, 3});
  CHECK(cpu.stats().plans_built == plans);
}

TEST_CASE_METHOD(Grid, "gradients at kinks and ties are finite", "[derivatives]") {
  const auto slopes = [&](const Function& function, const std::vector<double>& at) {
    return dt::grad([&](const Tensor& x) { return dt::sum(function(x)); })(vector(at));
  };
  check_values(slopes([](const Tensor& x) { return dt::relu(x) + dt::abs(x); }, {-1, 0, 1}), {-1, 0, 2});
  check_values(slopes([](const Tensor& x) { return dt::maximum(x, 1); }, {0, 1, 2}), {0, 0.5, 1});
  check_values(slopes([](const Tensor& x) { return dt::max(x); }, {3, 1, 3}), {0.5, 0, 0.5});
  check_values(slopes([](const Tensor& x) { return dt::norm(x); }, {0, 0}), {0, 0});
  check_values(slopes([](const Tensor& x) { return dt::pow(x, 0) + dt::pow(0, x + 1); }, {0, 1}), {0, 0});
  check_values(slopes([](const Tensor& x) { return x * dt::stop_gradient(x); }, {2, 3}), {2, 3});
}

TEST_CASE_METHOD(Grid, "flip, roll and repeat follow NumPy under every layout", "[shape]") {
  const auto check = [&](const Function& function, const Shape& shape, const auto& row, const auto& column) {
    const auto source = [&](const Shape& at) { return static_cast<double>(row(at[0]) * 7 + column(at[1])); };
    check_every_layout(counting({5, 7}), function, tabulate(shape, source));
  };
  const auto same = [](std::int64_t i) { return i; };
  const auto last_row_first = [](std::int64_t i) { return 4 - i; };
  check([](const Tensor& x) { return dt::flip(x, 0); }, {5, 7}, last_row_first, same);
  check([](const Tensor& x) { return dt::flip(x); }, {5, 7}, last_row_first, [](auto j) { return 6 - j; });
  check([](const Tensor& x) { return dt::roll(x, 2, 1); }, {5, 7}, same, [](auto j) { return (j + 5) % 7; });
  check([](const Tensor& x) { return dt::roll(x, -11, 0); }, {5, 7}, [](auto i) { return (i + 1) % 5; }, same);
  check([](const Tensor& x) { return dt::repeat(x, 3, 0); }, {15, 7}, [](auto i) { return i / 3; }, same);
  check([](const Tensor& x) { return dt::repeat(x, 0, -1); }, {5, 0}, same, same);
  check([](const Tensor& x) { return dt::slice_axis(x, 1, -6, 99, 2); }, {5, 3}, same,
        [](auto j) { return 1 + 2 * j; });
  check([](const Tensor& x) { return dt::transpose(dt::transpose(x), {-1, 0}); }, {5, 7}, same, same);
}

TEST_CASE_METHOD(Grid, "any reshape of any view keeps row-major order", "[shape]") {
  const auto factors_of_72 = [&] {
    Shape shape = Shape::filled(dice.between(1, 4), 1);
    for (const int prime : {2, 2, 2, 3, 3}) shape[dice.between(0, shape.rank() - 1)] *= prime;
    return shape;
  };
  for (int round = 0; round < 60; ++round) {
    const Shape from = factors_of_72();
    const Shape to = factors_of_72();
    const Layout layout = random_layout(dice, mesh, from.rank());
    CAPTURE(from, to, layout);
    const Tensor x = dt::distribute(cpu, counting(from), layout);
    const auto view = [](const Tensor& a) { return dt::flip(dt::transpose(a), 0); };
    const auto reshaped_view = dt::compile(cpu, [&](const Tensor& a) { return dt::reshape(view(a), to); });
    CHECK(dt::to_host(dt::reshape(x, to)) == counting(to));
    CHECK(dt::to_host(reshaped_view(x)) == tensor_of(to, doubles_of(view(x))));
  }
}

TEST_CASE_METHOD(Grid, "a new axis of size 1 can be split", "[shape]") {
  for (const Layout& layout : all_layouts(mesh, 2)) {
    CAPTURE(layout);
    const auto as_row = dt::compile(cpu, [&](const Tensor& x) { return dt::relayout(dt::expand_dims(-x, 0), layout); });
    CHECK(dt::to_host(as_row(place(counting({4}), "y"))) == tensor_of({1, 4}, {0, -1, -2, -3}));
  }
}

TEST_CASE_METHOD(Grid, "norm takes any order under every layout", "[reduce]") {
  const HostTensor x = tensor_of({2, 4}, {3, 0, -4, 0, 1, -2, 2, -4});
  const std::pair<double, std::vector<double>> cases[] = {
      {2, {5, 5}},        {1, {7, 9}},         {0, {2, 4}},         {3, {std::cbrt(91), std::cbrt(81)}},
      {infinity, {4, 4}}, {-infinity, {0, 1}}, {-1, {0, 1 / 2.25}},
  };
  for (const auto& each : cases) {
    CAPTURE(each.first);
    check_every_layout(
        x, [&](const Tensor& a) { return dt::norm(a, {1}, {.ord = each.first}); }, tensor_of({2}, each.second));
  }
  check_values(dt::norm(vector({})), {0});
  check_values(dt::norm(vector({}), {0}, {.ord = infinity}), {0});
  check_values(dt::norm(vector({300, 400}, DType::f16)), {500}, DType::f16);
}

TEST_CASE_METHOD(Grid, "creation ops give the same values in every layout", "[creation]") {
  for (const Layout& layout : all_layouts(mesh, 2)) {
    CAPTURE(layout);
    const auto check = [&](const Tensor& got, DType dtype, const std::function<double(const Shape&)>& want) {
      CHECK(got.layout() == layout);
      CHECK(dt::to_host(got) == tabulate({4, 5}, want, dtype));
    };
    Tensor counted;
    CHECK(bytes_moved_by([&] { counted = dt::iota(cpu, {4, 5}, -1, layout); }) == 0);
    check(counted, DType::i64, [](const Shape& at) { return at[1]; });
    check(dt::eye(cpu, {4, 5}, layout), DType::f32, [](const Shape& at) { return at[0] == at[1]; });
    check(dt::zeros(cpu, {4, 5}, DType::bf16, layout), DType::bf16, [](const Shape&) { return 0; });
    check(dt::full(cpu, {4, 5}, -3, layout), DType::i64, [](const Shape&) { return -3; });
    check(dt::ones_like(counted, DType::u8), DType::u8, [](const Shape&) { return 1; });
  }
  check_values(dt::ones(cpu, {2}, Layout(mesh, "x").partial({"y"})), {1, 1});
}

TEST_CASE_METHOD(Grid, "arange and linspace follow NumPy", "[creation]") {
  const dt::DefaultLayout scope(Layout(mesh, "(y,x)"));
  check_values(dt::arange(cpu, 4), {0, 1, 2, 3}, DType::i64);
  check_values(dt::arange(cpu, 7, -2, -3, DType::i8), {7, 4, 1}, DType::i8);
  check_values(dt::arange(cpu, 3, 1), {}, DType::i64);
  check_values(dt::arange(cpu, 1, 2, 0.3), {1, 1.3, 1.6, 1.9});
  check_values(dt::linspace(cpu, 2, 3, 5), {2, 2.25, 2.5, 2.75, 3});
  check_values(dt::linspace(cpu, 2, 3, 1), {2});
  constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
  CHECK(dt::to_host(dt::arange(cpu, most - 2, most)) == HostTensor({2}, std::vector{most - 2, most - 1}));
  CHECK(dt::eye(cpu, 3).layout() == Layout::replicated(mesh, 2));
}

TEST_CASE_METHOD(Grid, "each device finds its own id in device_ids", "[creation]") {
  for (const dt::LocalShard& shard : dt::local_shards(dt::device_ids(cpu, Mesh("a=2,b=2", {5, 0, 3, 1})))) {
    CHECK(shard.data.item<int>() == shard.device);
  }
}

TEST_CASE_METHOD(Grid, "bad shapes, axes and values are errors that name them", "[shape][creation]") {
  constexpr std::int64_t huge = std::numeric_limits<std::int64_t>::max();
  const Tensor x = place(counting({2, 3}), "x,y");
  const Layout whole(mesh, "-");
  CHECK_THROWS_WITH(dt::reshape(x, {4, -1}), mentions("reshape") && mentions("[4,-1]") && mentions("[2,3]"));
  CHECK_THROWS_WITH(dt::reshape(x, {huge, huge, -1}), mentions("overflows"));
  CHECK_THROWS_WITH(dt::pad(x, {{0, 0}, {huge, huge}}), mentions("overflows"));
  CHECK_THROWS_WITH(dt::repeat(x, huge, 0), mentions("overflows"));
  CHECK_THROWS_WITH(dt::split(x, {huge, huge, 4}), mentions("add up to 2"));
  CHECK_THROWS_WITH(dt::squeeze(x, {1}), mentions("size 3"));
  CHECK_THROWS_WITH(dt::concat(std::vector<Tensor>{}), mentions("concat"));
  CHECK_THROWS_WITH(dt::arange(cpu, 0, 5, 0, whole), mentions("step"));
  CHECK_THROWS_WITH(dt::arange(cpu, not_a_number, whole), mentions("nan"));
  CHECK_THROWS_WITH(dt::zeros(cpu, {-1}, whole), mentions("zeros") && mentions("negative"));
  CHECK_THROWS_WITH(dt::zeros(cpu, {2}), mentions("zeros") && mentions("layout"));
  CHECK(error_code_of([&] { dt::to_host(dt::full(cpu, {2}, 256, DType::u8, whole)); }) == ErrorCode::out_of_range);
  CHECK(dt::to_host(dt::slice(x, {-huge, 1}, {huge, huge}, {1, huge})) == tensor_of({2, 1}, {1, 4}));
}
