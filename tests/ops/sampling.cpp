// Interpolation, windows, tuples of indices, running results and recurrent layers. Literal values are PyTorch's.
#include "fixture.hpp"

TEST_CASE_METHOD(Grid, "resize agrees with PyTorch under every layout") {
  using enum dt::Interpolation;
  const auto check = [&](const Shape& shape, const dt::ResizeOptions& options, const std::vector<double>& want) {
    check_every_layout(
        tensor_of({2, 3}, {1, 4, 2, 8, 5, 7}), [&](const Tensor& x) { return dt::resize(x, shape, options); },
        tensor_of(shape, want));
  };
  check({3, 4}, {cubic},
        {0.139645, 2.902331, 3.45418, 1.397495, 4.5, 4.5, 4.5, 4.5, 8.860354, 6.097671, 5.545821, 7.602505});
  check({3, 2}, {.align_corners = true}, {1, 2, 4.5, 4.5, 8, 7});
  check({2, 2}, {.interpolation = cubic, .antialias = true}, {2.130016, 2.820225, 6.869984, 6.179775});
  check({3, 5}, {nearest}, {1, 1, 4, 2, 2, 8, 8, 5, 7, 7, 8, 8, 5, 7, 7});
  check_values(dt::grad([](const Tensor& x) { return dt::sum(dt::resize(x, {6})); })(vector({3, 1, 4})), {2, 2, 2});
  CHECK_THROWS_WITH(dt::resize(vector({}), {2}), Catch::Matchers::Contains("empty"));
}

TEST_CASE_METHOD(Grid, "grid_sample agrees with PyTorch inside and outside the image") {
  using enum dt::Interpolation;
  const Tensor image = place(tensor_of({1, 1, 2, 3}, {1, 4, 2, 8, 5, 7}), "-,-,x,y");
  const Tensor points = place(tensor_of({1, 3, 2}, {-1.2, -0.3, 0.4, 0.9, 1.7, -2.6}), "-,x,-");
  const auto sample = [&](const dt::GridSampleOptions& options) {
    return dt::flatten(dt::grid_sample(image, points, options));
  };
  check_values(sample({}), {0.48, 3.72, 0});
  check_values(sample({cubic, dt::Outside::reflection, true}), {3.097965, 5.580103, 5.15083});
  check_values(sample({nearest, dt::Outside::border}), {1, 7, 2});
  check_values(sample({linear, dt::Outside::reflection}), {2.4, 6.2, 5.9});
}

TEST_CASE_METHOD(Grid, "a coordinate that lies on an element has the slope to the next") {
  const Tensor image = place(tensor_of({1, 1, 2, 3}, {1, 4, 2, 8, 5, 7}), "-,-,x,y");
  const auto sampled = [&](const Tensor& at) { return dt::sum(dt::grid_sample(image, at, {.normalized = false})); };
  check_values(dt::flatten(dt::grad(sampled)(place(tensor_of({1, 2, 2}, {0, 0, 1, 0})))), {3, 7, -2, 1});
  const auto resampled = [&](const Tensor& at) { return dt::sum(dt::resample(vector({1, 4, 2}), at, 0)); };
  check_values(dt::grad(resampled)(vector({0, 1, 2})), {3, -2, 0});
}

TEST_CASE_METHOD(Grid, "what is not finite reaches only the samples that read it") {
  using enum dt::Interpolation;
  const auto sample = [&](double corner, double column, const dt::GridSampleOptions& options) {
    const Tensor image = place(tensor_of({1, 1, 2, 2}, {1, 4, 2, corner}), "-,-,x,y");
    return dt::flatten(dt::grid_sample(image, place(tensor_of({1, 1, 2}, {column, 1})), options));
  };
  for (const dt::Interpolation interpolation : {nearest, linear, cubic}) {
    check_values(sample(not_a_number, 9, {interpolation}), {0});
    check_values(sample(7, infinity, {interpolation, dt::Outside::border, true}), {7});
    if (interpolation != nearest) check_values(sample(7, not_a_number, {interpolation}), {not_a_number});
  }
  check_values(dt::resample(vector({not_a_number, 2, 2, 2, 2}), vector({1.75}), 0, {.stretch = 1.5}), {2});
}

TEST_CASE_METHOD(Grid, "sliding_windows reads each tap, and overlap_add puts it back") {
  const dt::WindowOptions options{.stride = 2, .dilation = 2, .before = 1};
  const Tensor windows = dt::sliding_windows(vector({1, 2, 3, 4, 5, 6}), 2, 0, options);
  CHECK_CLOSE(dt::to_host(windows), tensor_of({2, 3}, {0, 2, 4, 2, 4, 6}));
  check_values(dt::overlap_add(windows, 6, 0, options), {0, 4, 0, 8, 0, 6});
  CHECK_THROWS_WITH(dt::overlap_add(windows, 9, 0, options), Catch::Matchers::Contains("places"));
  CHECK_THROWS_WITH(dt::sliding_windows(vector({1, 2}), 3, 0), Catch::Matchers::Contains("does not fit"));
}

TEST_CASE_METHOD(Grid, "gather_nd reads tuples, and checks each index against its own axis") {
  const auto gathered = [&](const HostTensor& tuples, int batch_dims) -> Function {
    return [=, this](const Tensor& x) { return dt::gather_nd(x, place(tuples, "x,-"), {batch_dims}); };
  };
  check_every_layout(counting({3, 5}), gathered(integers({3, 2}, {2, 1, 0, -1, -3, 0}), 0), tensor_of({3}, {11, 4, 0}));
  check_every_layout(counting({3, 5}), gathered(integers({3, 1}, {4, 0, 2}), 1), tensor_of({3}, {4, 5, 12}));
  CHECK(error_code_of([&] {
          dt::to_host(gathered(integers({1, 2}, {0, 5}), 0)(draw({3, 5})));
        }) == ErrorCode::out_of_range);
  const Tensor wrapped = dt::astype(place(integers({1, 1}, {-1})), DType::u64);
  CHECK(error_code_of([&] { dt::to_host(dt::gather_nd(draw({3}), wrapped)); }) == ErrorCode::out_of_range);
}

TEST_CASE_METHOD(Grid, "scatter_nd combines repeated updates as a loop does") {
  using enum dt::ScatterReduction;
  const dt::ScatterReduction reduction = GENERATE(replace, add, multiply, max, min);
  const HostTensor x = random_tensor(dice, {4, 3});
  const HostTensor updates = random_tensor(dice, {7, 3});
  const std::vector<double> rows{2, 0, 2, -2, 3, 0, 2};
  const HostTensor want = tabulate({4, 3}, [&](const Shape& at) {
    auto value = x.at(at[0] * 3 + at[1]).as<double>();
    for (int i = 0; i < 7; ++i) {
      if ((static_cast<int>(rows[i]) + 4) % 4 != at[0]) continue;
      const auto u = updates.at(i * 3 + at[1]).as<double>();
      value = std::array{u, value + u, value * u, std::max(value, u), std::min(value, u)}[static_cast<int>(reduction)];
    }
    return value;
  });
  const auto scattered = [&](const Tensor& table) {
    return dt::scatter_nd(table, place(integers({7, 1}, rows), "y,-"), place(updates, "x,y"), {reduction});
  };
  check_every_layout(x, scattered, want);
}

TEST_CASE_METHOD(Grid, "running results cross the borders of shards") {
  check_values(dt::cumprod(vector({1, 2, 3, -1, 2, 0, 5}), 0), {1, 2, 6, -6, -12, 0, 0});
  check_values(dt::cumprod(vector({100, 100}, DType::u8), 0), {100, 10'000}, DType::i64);
  check_values(dt::logcumsumexp(vector({-infinity, 0, 0, 1000}), 0), {-infinity, 0, std::log(2), 1000});
  check_values(dt::grad([](const Tensor& x) { return dt::sum(dt::cumprod(x, 0)); })(vector({2, 0, 3})), {1, 8, 0});
}

TEST_CASE_METHOD(Grid, "recurrent layers and their gradients agree with PyTorch") {
  const auto waves = [&](const Shape& shape, double step, std::string_view layout) {
    return dt::sin(place(counting(shape), layout) * step);
  };
  const Tensor x = waves({4, 2, 3}, 5, "-,x,y");
  const auto check = [&](auto layer, std::int64_t gates, const std::vector<double>& last,
                         const std::vector<double>& slope) {
    const dt::RecurrentWeights<dt::Cpu> weights{waves({2 * gates, 3}, 1, "y,-"), waves({2 * gates, 2}, 2, "-,x"),
                                                waves({2 * gates}, 3, "x"), waves({2 * gates}, 4, "")};
    CHECK_CLOSE(dt::to_host(layer(x, weights, {}, {}).last.hidden), tensor_of({2, 2}, last), {.atol = 1e-5});
    const auto total = [&](const dt::RecurrentWeights<dt::Cpu>& w) { return dt::sum(layer(x, w, {}, {}).outputs); };
    CHECK_CLOSE(dt::to_host(dt::slice_axis(dt::grad(total)(weights).hidden, 0, 0, 1)), tensor_of({1, 2}, slope),
                {.atol = 1e-5});

    // A sequence that ends early is one that was never longer.
    const dt::RecurrentOptions<dt::Cpu> backwards{.reverse = true, .lengths = vector({2, 2}, DType::i64)};
    const Tensor shorter = layer(dt::slice_axis(x, 0, 0, 2), weights, {}, {.reverse = true}).outputs;
    CHECK_CLOSE(dt::to_host(layer(x, weights, {}, backwards).outputs),
                dt::to_host(dt::pad(shorter, {{0, 2}, {0, 0}, {0, 0}})));
  };
  check(dt::rnn<dt::Cpu>, 1, {-0.6523334, -0.6532837, 0.8961111, -0.8868498}, {-0.4901504, -0.09041138});
  check(dt::gru<dt::Cpu>, 3, {-0.4269366, 0.2594107, -0.3983937, -0.1953776}, {0.07647002, -0.04778339});
  check(dt::lstm<dt::Cpu>, 4, {-0.02458027, 0.3531197, -0.128874, 0.08065449}, {-0.0008782491, -0.09335331});
}

TEST_CASE_METHOD(Grid, "recurrent layers ignore padding, promote their state, and name what does not fit") {
  const dt::RecurrentWeights<dt::Cpu> weights{draw({2, 1}), draw({2, 2})};
  const auto slope = [&](double padding) {
    const Tensor x = place(tensor_of({2, 2, 1}, {1, 2, 3, padding}), "x,y,-");
    const auto total = [&](const dt::RecurrentWeights<dt::Cpu>& w) {
      return dt::sum(dt::rnn(x, w, {}, {.lengths = vector({2, 1}, DType::i32)}).outputs);
    };
    return dt::to_host(dt::grad(total)(weights).input);
  };
  CHECK_CLOSE(slope(not_a_number), slope(0));

  const Tensor x = draw({3, 1, 1});
  CHECK(dt::rnn(x, weights, {draw({1, 2}, "", DType::f16)}).outputs.dtype() == DType::f32);
  CHECK(dt::rnn(x, {weights.input, draw({2, 2}, "", DType::f64)}).outputs.dtype() == DType::f64);
  CHECK_THROWS_WITH(dt::rnn(x, weights, {draw({2})}), mentions("rnn: the first hidden state has shape [2]"));
  CHECK_THROWS_WITH(dt::rnn(x, weights, {.cell = draw({1, 2})}), mentions("only an LSTM"));
  CHECK_THROWS_WITH(dt::rnn(x, weights, {}, {.lengths = vector({1, 2}, DType::i32)}), mentions("lengths has shape"));
  CHECK_THROWS_WITH(dt::lstm(x, {.input = draw({8, 1}), .hidden = draw({8, 2}), .peepholes = draw({7})}),
                    mentions("peepholes has shape"));
}

TEST_CASE_METHOD(Grid, "a tensor keeps its runtime while its backend is erased") {
  const auto doubled = dt::erase_backend(vector({1, 2, 3})) * 2;
  check_values(dt::restore_backend(doubled, cpu), {2, 4, 6});
  CHECK_THROWS_WITH(dt::restore_backend(doubled, dt::Runtime<dt::Cpu>()), Catch::Matchers::Contains("another runtime"));
}
