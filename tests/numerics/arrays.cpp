// Slices, pads, convolutions and NumPy's everyday functions, against plain loops and NumPy's answers.
#include "numerics/fixture.hpp"

namespace {

/// Calls `visit(x index, weights index, y index)` for each product of a convolution.
template <class Visit>
void for_each_tap(const Shape& x, const Shape& weights, const Shape& y, const dt::ConvOptions& how,
                  const Visit& visit) {
  dt::detail::for_each_index(y, [&](const Shape& out) {
    dt::detail::for_each_index(std::span(weights).subspan(1), [&](const Shape& tap) {
      Shape in{out[0], out[1] / (y[1] / how.groups) * weights[1] + tap[0]};
      for (int i = 0; i + 2 < x.rank(); ++i) {
        in.push_back(out[i + 2] * how.strides.values[i] + tap[i + 1] * how.dilations.values[i] - how.pads.before[i]);
        if (in.back() < 0 || in.back() >= x[i + 2]) return;
      }
      visit(in, dt::detail::prefixed(out[1], tap), out);
    });
  });
}

}  // namespace

TEST_CASE_METHOD(Numerics, "slices go either way, as Python's do", "[arrays]") {
  const Tensor x = place(counting({7}), "(y,x)");
  const auto bounds = {-9, -7, -3, -1, 0, 2, 6, 7};
  for (const int step : {-8, -2, -1, 3}) {
    for (const int start : bounds) {
      for (const int stop : bounds) {
        const auto inside = [&](int at) {
          return std::clamp(at < 0 ? at + 7 : at, step < 0 ? -1 : 0, step < 0 ? 6 : 7);
        };
        std::vector<double> want;
        for (int i = inside(start); step < 0 ? i > inside(stop) : i < inside(stop); i += step) want.push_back(i);
        CAPTURE(start, stop, step);
        CHECK(doubles_of(dt::slice_axis(x, 0, start, stop, step)) == want);
      }
    }
  }
  constexpr auto least = std::numeric_limits<std::int64_t>::min();
  check_values(dt::slice_axis(x, 0, -2, least, least), {5});
  check_values(dt::take(x, vector({-1, 0, -7}, DType::i8), 0), {6, 0, 0});
  check_values(dt::scatter(x, vector({-1}, DType::i64), vector({9}), 0), {0, 1, 2, 3, 4, 5, 9});
  CHECK(error_code_of([&] { dt::to_host(dt::one_hot(vector({-1}, DType::i64), 3)); }) == ErrorCode::out_of_range);
}

TEST_CASE_METHOD(Numerics, "a subscript reads and writes as NumPy's does", "[arrays]") {
  const HostTensor host = counting({3, 4});
  const auto read = [](const char* text) { return [=](const Tensor& x) { return dt::slice(x, text); }; };
  check_every_layout(host, read("::-1, 1:-1"), tensor_of({3, 2}, {9, 10, 5, 6, 1, 2}));
  check_every_layout(host, read(" [..., -1, None,] "), tensor_of({3, 1}, {3, 7, 11}));
  check_every_layout(host, read("-2"), tensor_of({4}, {4, 5, 6, 7}));
  check_every_layout(
      host,
      [&](const Tensor& x) {
        return dt::set_slice(x, "1:, ::-2", vector({-1, -2}));
      },
      tensor_of({3, 4}, {0, 1, 2, 3, 4, -2, 6, -1, 8, -2, 10, -1}));
  check_every_layout(
      host, [](const Tensor& x) { return dt::set_slice(x, ":, 0", 9); },
      tensor_of({3, 4}, {9, 1, 2, 3, 9, 5, 6, 7, 9, 9, 10, 11}));
  const Tensor x = place(host);
  for (const char* text : {"1,2,3", "...,...", "a", "1:2:3:4", "::0", "1,,2", "1.5", "99999999999999999999:"})
    CHECK_THROWS_AS(dt::slice(x, text), dt::Error);
  CHECK(error_code_of([&] { dt::slice(x, "-4"); }) == ErrorCode::out_of_range);
  CHECK_THROWS_WITH(dt::set_slice(dt::astype(x, DType::i32), "0", 0.5), mentions("cannot hold"));
}

TEST_CASE_METHOD(Numerics, "a walk through rows builds no plan for each", "[arrays]") {
  const Tensor rows = place(counting({9, 2}), "(x,y),-");
  dt::slice(rows, "0");
  const std::int64_t plans = cpu.stats().plans_built;
  for (int i = 1; i < 9; ++i) check_values(dt::slice(rows, fmt::format("{}", i)), {2.0 * i, 2.0 * i + 1});
  CHECK(cpu.stats().plans_built == plans);
}

TEST_CASE_METHOD(Numerics, "each pad mode repeats as far as it is asked to", "[arrays]") {
  using enum dt::PadMode;
  const dt::PadMode mode = GENERATE(edge, reflect, symmetric, wrap);
  for (const auto& [size, before, after] : {std::array{1, 2, 3}, {2, 5, 0}, {4, 3, 4}, {5, 23, 38}, {11, 1, 2}}) {
    const auto source = [&, n = size, lead = before](const Shape& index) {
      const int period = std::max(mode == wrap ? n : 2 * n - (mode == reflect ? 2 : 0), 1);
      const int i = static_cast<int>(index[0]) - lead;
      const int phase = (i % period + period) % period;
      if (mode == edge) return std::clamp(i, 0, n - 1);
      return phase < n ? phase : period - phase - (mode == symmetric ? 1 : 0);
    };
    CAPTURE(mode, size);
    CHECK(dt::to_host(dt::pad(scatter(counting({size})), {{before, after}}, {.mode = mode})) ==
          tabulate({size + before + after}, source));
  }
  CHECK_THROWS_WITH(dt::pad(vector({}), {{1, 0}}, {.mode = mode}), mentions("empty"));
}

TEST_CASE_METHOD(Numerics, "convolutions of any rank, and their transposes, match their definition", "[arrays]") {
  const int seed = GENERATE(range(0, 24));
  dice = Random(seed);
  mesh = random_mesh(dice);
  const int axes = 1 + seed % 3;
  const std::int64_t groups = dice.between(1, 2);
  Shape x{dice.between(1, 2), groups * dice.between(1, 2)};
  Shape y{x[0], groups * dice.between(1, 2)};
  Shape weights{y[1], x[1] / groups};
  Shape strides;
  Shape dilations;
  Shape left_over;
  dt::Pads pads;
  for (int i = 0; i < axes; ++i) {
    strides.push_back(dice.between(1, 3));
    dilations.push_back(dice.between(1, 2));
    weights.push_back(dice.between(1, 3));
    pads.push_back({dice.between(0, 2), dice.between(0, 2)});
    const std::int64_t reach = (weights.back() - 1) * dilations.back();
    x.push_back(reach + dice.between(1, 4));
    const std::int64_t room = x.back() + pads.back()[0] + pads.back()[1] - reach - 1;
    y.push_back(room / strides.back() + 1);
    left_over.push_back(room % strides.back());
  }
  const dt::ConvOptions how{strides, pads, dilations, groups};
  const dt::ConvTransposeOptions back{strides, pads, left_over, dilations, groups};
  const std::array hosts{random_tensor(dice, x), random_tensor(dice, weights), random_tensor(dice, y)};
  std::array sums{std::vector<double>(x.elements()), std::vector<double>(weights.elements()),
                  std::vector<double>(y.elements())};
  for_each_tap(x, weights, y, how, [&](const Shape& in, const Shape& tap, const Shape& out) {
    sums[0][position_in(x, in)] += element(hosts[1], tap) * element(hosts[2], out);
    sums[1][position_in(weights, tap)] += element(hosts[0], in) * element(hosts[2], out);
    sums[2][position_in(y, out)] += element(hosts[0], in) * element(hosts[1], tap);
  });
  Tensors t;
  for (const HostTensor& host : hosts) t.push_back(scatter(host, seed % 8 == 5));
  CAPTURE(seed, t[0], t[1], t[2]);
  const auto forward = [&](const Tensor& w) {
    if (axes == 2)
      return dt::conv2d(t[0], w,
                        {{strides[0], strides[1]},
                         {{pads[0][0], pads[0][1]}, {pads[1][0], pads[1][1]}},
                         {dilations[0], dilations[1]},
                         groups});
    return axes == 1 ? dt::conv1d(t[0], w, how) : dt::conv3d(t[0], w, how);
  };
  const Tensor transposed = axes == 1   ? dt::conv_transpose1d(t[2], t[1], back)
                            : axes == 2 ? dt::conv_transpose2d(t[2], t[1], back)
                                        : dt::conv_transpose3d(t[2], t[1], back);
  const Tensor slope = dt::grad([&](const Tensor& w) { return dt::sum(forward(w) * t[2]); })(t[1]);
  CHECK_CLOSE(dt::to_host(transposed), tensor_of(x, sums[0]), {.atol = 1e-5});
  CHECK_CLOSE(dt::to_host(slope), tensor_of(weights, sums[1]), {.atol = 1e-5});
  CHECK_CLOSE(dt::to_host(forward(t[1])), tensor_of(y, sums[2]), {.atol = 1e-5});
}

TEST_CASE_METHOD(Numerics, "a convolution that does not fit says why", "[arrays]") {
  const Tensor x = draw({1, 2, 5});
  const Tensor weights = draw({2, 2, 3});
  CHECK(dt::conv1d(x, weights, draw({2}), {.strides = 2, .pads = {{1, 2}}}).shape() == Shape{1, 2, 3});
  CHECK_THROWS_WITH(dt::conv3d(x, weights), mentions("3 axes"));
  CHECK_THROWS_WITH(dt::conv1d(x, weights, {.strides = {1, 1}}), mentions("strides"));
  CHECK_THROWS_WITH(dt::conv_transpose1d(x, weights, {.pads = 4}), mentions("no output"));
  CHECK_THROWS_WITH(dt::conv_transpose1d(x, draw({3, 2, 3})), mentions("channels"));
}

TEST_CASE_METHOD(Numerics, "everyday functions are NumPy's", "[arrays]") {
  const Tensor x = vector({1, 2, 4, 7, 0});
  check_values(dt::diff(x), {1, 2, 3, -7});
  check_values(dt::diff(x, {.n = 2}), {1, 1, -10});
  check_values(dt::diff(x, 0, {.n = 1 << 30}), {});
  check_values(dt::diff(x > 3), {0, 1, 0, 1}, DType::boolean);
  check_values(dt::gradient(x, 0, {.spacing = 2}), {0.5, 0.75, 1.25, -1, -3.5});
  check_values(dt::trapezoid(x, 0.5), {6.75});
  check_values(dt::trapezoid(x, vector({0, 1, 3, 4, 6})), {20});
  check_values(dt::convolve(vector({1, -2}), x), {1, 0, 0, -1, -14, 0});
  check_values(dt::convolve(x, vector({1, -2}), {.mode = dt::ConvolveMode::same}), {1, 0, 0, -1, -14});
  check_values(dt::convolve(x, vector({1, -2}), {.mode = dt::ConvolveMode::valid}), {0, 0, -1, -14});
  check_values(dt::cross(vector({1, 2, 3}), vector({4, 5, 6})), {-3, 6, -3});
  check_values(dt::stddev(vector({1, 3, 5}), dt::all_axes, {.ddof = 1}), {2});
  check_values(dt::count_nonzero(x), {4}, DType::i64);
  check_values(dt::tile(vector({1, 2}), {3}), {1, 2, 1, 2, 1, 2});
  CHECK(dt::tile(x, {2, 0}).shape() == Shape{2, 0});
  check_values(dt::linspace(cpu, 0, 1, 4, {.endpoint = false, .layout = Layout(mesh, "x")}), {0, 0.25, 0.5, 0.75});
  CHECK(dt::to_host(dt::outer(vector({1, 2}), vector({3, 4, 5}))) == tensor_of({2, 3}, {3, 4, 5, 6, 8, 10}));
  CHECK(dt::to_host(dt::diag(vector({1, 2}), -1)) == tensor_of({3, 3}, {0, 0, 0, 1, 0, 0, 0, 2, 0}));
  CHECK(dt::moveaxis(draw({2, 3, 4}), 0, -1).shape() == Shape{3, 4, 2});

  const Tensor data = place(tensor_of({2, 3}, {0, 1, 2, 4, 0, 2}), "x,y");
  CHECK_CLOSE(dt::to_host(dt::cov(data)), tensor_of({2, 2}, {1, -1, -1, 4}));
  CHECK_CLOSE(dt::to_host(dt::corrcoef(dt::transpose(data), {.rowvar = false})), tensor_of({2, 2}, {1, -0.5, -0.5, 1}));

  const Tensors grids = dt::meshgrid({place(counting({3}), "y"), place(counting({2}), "x")});
  CHECK(dt::to_host(grids[0]) == tensor_of({2, 3}, {0, 1, 2, 0, 1, 2}));
  CHECK(dt::to_host(grids[1]) == tensor_of({2, 3}, {0, 0, 0, 1, 1, 1}));
  CHECK(dt::meshgrid({x, x, x}, {.indexing = dt::Indexing::ij, .sparse = true})[0].shape() == Shape{5, 1, 1});
}

TEST_CASE_METHOD(Numerics, "diagonals of any two axes are NumPy's", "[arrays]") {
  const HostTensor host = counting({3, 2, 4});
  check_every_layout(
      host, [](const Tensor& x) { return dt::diagonal(x, {.offset = -2, .axis1 = -1, .axis2 = 0}); },
      tensor_of({2, 2}, {2, 11, 6, 15}));
  const Tensor x = place(host, "x,-,y");
  check_values(dt::trace(x), {12, 14, 16, 18});
  check_values(dt::trace(x, {.offset = 1, .axis1 = 1, .axis2 = 2}), {7, 23, 39});
  CHECK(dt::diagonal(x, {.offset = 9}).shape() == Shape{4, 0});
  CHECK_THROWS_WITH(dt::diagonal(x, {.axis1 = 1}), mentions("both axes"));
}
