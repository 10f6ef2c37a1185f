// Products, indexing, sorting, layers and pooling, against known values and plain loops.
#include "ops/fixture.hpp"

TEST_CASE_METHOD(Grid, "matmul gives the same product under every pair of layouts", "[linalg]") {
  for (const Layout& left : all_layouts(mesh, 2)) {
    for (const Layout& right : all_layouts(mesh, 2)) {
      CAPTURE(left, right);
      const Tensor product =
          dt::matmul(dt::distribute(cpu, counting({2, 3}), left), dt::distribute(cpu, counting({3, 2}), right));
      CHECK(dt::to_host(product) == tensor_of({2, 2}, {10, 13, 28, 40}));
    }
  }
}

TEST_CASE_METHOD(Grid, "products promote, and 16-bit floats round once", "[linalg]") {
  const Tensor terms = place(tensor_of({4}, {256, 1, 1, 2}, DType::bf16), "x");
  const auto ones = [&](DType dtype) { return place(tensor_of({4}, {1, 1, 1, 1}, dtype), "x"); };
  CHECK(dt::to_host(dt::matmul(terms, ones(DType::bf16))) == tensor_of({}, {260}, DType::bf16));
  CHECK(dt::to_host(dt::matmul(terms, ones(DType::i32))) == tensor_of({}, {260}, DType::bf16));
  CHECK(dt::to_host(dt::matmul(terms, ones(DType::f16))) == tensor_of({}, {260}));
  CHECK(dt::to_host(dt::matmul(terms, ones(DType::f64))) == tensor_of({}, {260}, DType::f64));
  CHECK(dt::to_host(dt::matmul(ones(DType::boolean), ones(DType::boolean))) == tensor_of({}, {1}, DType::boolean));

  // 257 + 1 is a bf16, but 257 is not.
  const Tensor row = place(tensor_of({2}, {256, 1}, DType::bf16));
  const Tensor weight = place(tensor_of({1, 2}, {1, 1}, DType::bf16));
  CHECK(dt::to_host(dt::linear(row, weight, place(tensor_of({1}, {1}, DType::bf16)))).item<float>() == 258);
  CHECK(dt::to_host(dt::einsum("i,ji,k->k", row, weight, place(tensor_of({1}, {3}, DType::bf16)))).item<float>() ==
        772);
}

TEST_CASE_METHOD(Grid, "f32 times 16-bit weights makes no f32 copy of them", "[linalg]") {
  const Tensor x = draw({1, 128});
  const Tensor weights = draw({128, 128}, "", DType::bf16);
  cpu.reset_peak_bytes();
  const Tensor product = dt::matmul(x, weights);
  CHECK(cpu.stats().peak_bytes[0] < 128 * 128 * 3);
  CHECK_CLOSE(dt::to_host(product), dt::to_host(dt::matmul(x, dt::astype(weights, DType::f32))), {.atol = 1e-4});
  CHECK(dt::grad([&](const Tensor& w) { return dt::sum(dt::matmul(x, w)); })(weights).dtype() == DType::bf16);
}

TEST_CASE_METHOD(Grid, "einsum reads equations as NumPy does", "[linalg]") {
  const Tensor a = place(counting({2, 3}), "-,x");
  const Tensor square = place(counting({3, 3}), "x,-");
  CHECK(dt::to_host(dt::einsum(" i j ,\tj k -> k i\r\n", a, square)) == tensor_of({3, 2}, {15, 42, 18, 54, 21, 66}));
  CHECK(dt::to_host(dt::einsum("aB", a)) == tensor_of({3, 2}, {0, 3, 1, 4, 2, 5}));
  CHECK(dt::to_host(dt::einsum("ii", square)) == tensor_of({}, {12}));
  CHECK(dt::to_host(dt::einsum({a, square}, "...j,jj->j...")) == tensor_of({3, 2}, {0, 0, 4, 16, 16, 40}));
  CHECK(dt::to_host(dt::einsum("ij,ij->i", a, place(tensor_of({2, 1}, {2, 3})))) == tensor_of({2}, {6, 36}));
  CHECK(dt::to_host(dt::einsum(",...", place(tensor_of({}, {2})), a)) == tensor_of({2, 3}, {0, 2, 4, 6, 8, 10}));

  CHECK_THROWS_WITH(dt::einsum("i..j", a), mentions("malformed"));
  CHECK_THROWS_WITH(dt::einsum("ij->i->i", a), mentions("malformed"));
  CHECK_THROWS_WITH(dt::einsum("ij,", a), mentions("2 operands are named"));
  CHECK_THROWS_WITH(dt::einsum("ij,ij", a, square), mentions("sizes 2 and 3"));
  CHECK_THROWS_WITH(dt::einsum("ii", draw({1, 3})), mentions("diagonal"));
  CHECK_THROWS_WITH(dt::einsum("ij->k", a), mentions("\"k\""));
}

TEST_CASE_METHOD(Grid, "einsum multiplies the cheapest pair first", "[linalg]") {
  const Tensor tall = draw({256, 2});
  const Tensor wide = draw({2, 256});
  cpu.reset_peak_bytes();
  const Tensor product = dt::einsum("ij,jk,kl->il", tall, wide, tall);
  CHECK(cpu.stats().peak_bytes[0] < 256 * 256);
  CHECK_CLOSE(dt::to_host(product), dt::to_host(dt::matmul(tall, dt::matmul(wide, tall))), {.atol = 1e-4});
}

TEST_CASE_METHOD(Grid, "the padding row of a sharded embedding gets no gradient", "[index][pitfall13]") {
  const Tensor table = place(counting({6, 2}), "x,-");
  const Tensor ids = place(integers({4}, {1, 4, 4, 5}));
  const auto gradient = [&](std::int64_t padding) {
    const auto loss = [&](const Tensor& t) { return dt::sum(dt::take(t, ids, 0, {.padding_index = padding})); };
    return dt::to_host(dt::grad(loss)(table));
  };
  CHECK(gradient(1) == tensor_of({6, 2}, {0, 0, 0, 0, 0, 0, 0, 0, 2, 2, 1, 1}));
  CHECK(gradient(4) == tensor_of({6, 2}, {0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 1, 1}));
  CHECK(dt::to_host(dt::take(table, ids, 0, {.padding_index = 4})) == tensor_of({4, 2}, {2, 3, 8, 9, 8, 9, 10, 11}));
  CHECK_THROWS_WITH(gradient(6), mentions("padding_index 6"));
}

TEST_CASE_METHOD(Grid, "the last write of a scatter wins", "[index]") {
  const Tensor x = place(counting({3, 2}), "x,-");
  const Tensor updates = place(tensor_of({3, 2}, {10, 11, 12, 13, 14, 15}), "x,-");
  CHECK(dt::to_host(dt::scatter(x, place(integers({3}, {2, 0, 2}), "x"), updates, 0)) ==
        tensor_of({3, 2}, {12, 13, 2, 3, 14, 15}));
  CHECK(dt::to_host(dt::put_along_axis(x, place(integers({3, 2}, {1, 0, 1, 1, 0, 0})), updates, 1)) ==
        tensor_of({3, 2}, {11, 10, 2, 13, 15, 5}));
  CHECK(dt::to_host(x) == counting({3, 2}));
}

TEST_CASE_METHOD(Grid, "a slice's start is data, and is checked", "[index]") {
  const Tensor x = place(counting({5}), "x");
  const Tensor update = place(tensor_of({2}, {8, 9}));
  CHECK(dt::to_host(dt::dynamic_slice(x, 0, 2, 0)) == tensor_of({2}, {0, 1}));
  CHECK(dt::to_host(dt::update_slice(x, update, 0, 0)) == tensor_of({5}, {8, 9, 2, 3, 4}));
  const std::int64_t plans = cpu.stats().plans_built;
  CHECK(dt::to_host(dt::dynamic_slice(x, 3, 2, 0)) == tensor_of({2}, {3, 4}));
  CHECK(dt::to_host(dt::update_slice(x, update, 2, 0)) == tensor_of({5}, {0, 1, 8, 9, 4}));
  CHECK(cpu.stats().plans_built == plans);

  const Tensor three = place(tensor_of({}, {3}, DType::i32));
  CHECK(dt::to_host(dt::update_slice(x, update, three, 0)) == tensor_of({5}, {0, 1, 2, 8, 9}));
  for (const int start : {-1, 4}) {
    CHECK(error_code_of([&] { dt::to_host(dt::dynamic_slice(x, start, 2, 0)); }) == ErrorCode::out_of_range);
    CHECK(error_code_of([&] { dt::to_host(dt::update_slice(x, update, start, 0)); }) == ErrorCode::out_of_range);
  }
  CHECK_THROWS_WITH(dt::dynamic_slice(x, 0, 6, 0), mentions("size 6"));
  CHECK_THROWS_WITH(dt::dynamic_slice(x, draw({}), 2, 0), mentions("integers"));
  CHECK_THROWS_WITH(dt::dynamic_slice(x, place(integers({1}, {0})), 2, 0), mentions("rank 0"));
}

TEST_CASE_METHOD(Grid, "each row of a batch may have a position of its own", "[index]") {
  const Tensor starts = vector({2, 0}, DType::i32);
  const Tensor update = place(tensor_of({2, 1, 2}, {-1, -2, -3, -4}));
  const HostTensor x = counting({2, 1, 4});
  const HostTensor updated = tensor_of({2, 1, 4}, {0, 1, -1, -2, -3, -4, 6, 7});
  check_every_layout(
      x, [&](const Tensor& t) { return dt::dynamic_slice(t, starts, 2, -1); }, tensor_of({2, 1, 2}, {2, 3, 4, 5}));
  check_every_layout(
      x, [&](const Tensor& t) { return dt::update_slice(t, update, starts, 2); }, updated);
  const dt::ResourceWithLayout<dt::Cpu> cache(place(x, "x,-,y"));
  cache.assign_slice(update, starts, 2);
  CHECK(dt::to_host(cache.read()) == updated);

  const auto loss = [&](const Tensors& t) { return dt::sum(dt::update_slice(t[0], t[1], starts, 2) * place(x)); };
  const Tensors slopes = dt::grad(loss)(Tensors{place(x), update});
  CHECK(dt::to_host(slopes[0]) == tensor_of({2, 1, 4}, {0, 1, 0, 0, 0, 0, 6, 7}));
  CHECK(dt::to_host(slopes[1]) == tensor_of({2, 1, 2}, {2, 3, 4, 5}));
  CHECK(error_code_of([&] { dt::to_host(dt::dynamic_slice(place(x), starts, 3, 2)); }) == ErrorCode::out_of_range);

  const Tensor pairs = draw({2, 3, 2, 4}, "x,y,-,-");
  const auto turned = [&](int row, int offset) {
    return dt::rotary_embedding(dt::slice_axis(pairs, 0, row, row + 1), {.offset = offset});
  };
  CHECK_CLOSE(dt::to_host(dt::rotary_embedding(pairs, {.offset = starts})),
              dt::to_host(dt::concat(Tensors{turned(0, 2), turned(1, 0)}, 0)));
}

TEST_CASE_METHOD(Grid, "a write keeps the dtype of its target, and never truncates floats", "[index]") {
  const Tensor update = place(tensor_of({1}, {2.5}));
  CHECK(dt::to_host(dt::update_slice(place(counting({2}, DType::bf16)), update, 1, 0)) ==
        tensor_of({2}, {0, 2.5}, DType::bf16));
  CHECK_THROWS_WITH(dt::update_slice(place(counting({2}, DType::i32)), update, 1, 0), mentions("astype"));
}

TEST_CASE_METHOD(Grid, "sorting is stable, with NaN above all else", "[sort]") {
  const Tensor x = place(tensor_of({7}, {2, not_a_number, -infinity, 2, infinity, -1, 2}), "x");
  CHECK(dt::to_host(dt::sort(x)) == tensor_of({7}, {-infinity, -1, 2, 2, 2, infinity, not_a_number}));
  CHECK(dt::to_host(dt::argsort(x)) == integers({7}, {2, 5, 0, 3, 6, 4, 1}));
  CHECK(dt::to_host(dt::argsort(x, 0, {.descending = true})) == integers({7}, {1, 4, 0, 3, 6, 5, 2}));
  CHECK_THROWS_WITH(dt::top_k(x, 8), mentions("k is 8"));
}

TEST_CASE_METHOD(Grid, "top_k over a split axis keeps ties in order, also the very worst", "[sort]") {
  mesh = Mesh("x=4");
  const auto [dtype, value] = GENERATE(table<DType, double>({{DType::f32, -infinity},
                                                             {DType::bf16, not_a_number},
                                                             {DType::i8, -128},
                                                             {DType::u8, 255},
                                                             {DType::boolean, 0},
                                                             {DType::boolean, 1}}));
  const Tensor x = place(tensor_of({13}, std::vector<double>(13, value), dtype), "x");
  const auto [values, indices] = dt::top_k(x, 3, 0, {.largest = GENERATE(true, false)});
  CHECK(dt::to_host(values) == tensor_of({3}, {value, value, value}, dtype));
  CHECK(dt::to_host(indices) == integers({3}, {0, 1, 2}));
}

TEST_CASE_METHOD(Grid, "cross_entropy is accurate for large logits, and skips ignored rows", "[nn]") {
  const std::string layout = GENERATE("-,-", "-,x");
  const Tensor logits = place(tensor_of({2, 3}, {1e6, 1e6, -infinity, -infinity, -infinity, -infinity}), layout);
  const Tensor labels = place(integers({2}, {1, -100}));
  const auto [loss, gradient] =
      dt::value_and_grad([&](const Tensor& x) { return dt::cross_entropy(x, labels); })(logits);
  CHECK_CLOSE(dt::to_host(loss), tensor_of({}, {std::log(2.0)}));
  CHECK_CLOSE(dt::to_host(gradient), tensor_of({2, 3}, {0.5, -0.5, 0, 0, 0, 0}));
}

TEST_CASE_METHOD(Grid, "norms refuse axes that are not the last, and a negative eps", "[nn]") {
  const Tensor x = draw({2, 3});
  CHECK_THROWS_WITH(dt::layer_norm(x, {0}), mentions("not the last"));
  CHECK_THROWS_WITH(dt::rms_norm(x, -1, {.eps = -1}), mentions("eps is -1"));
}

TEST_CASE_METHOD(Grid, "attention at an offset continues causal attention, with one plan", "[nn]") {
  const std::string cache_layout = GENERATE("-,x,-,-", "-,-,x,-");
  const Tensor q = draw({1, 4, 6, 3});
  const Tensor k = draw({1, 2, 6, 3});
  const Tensor v = draw({1, 2, 6, 3});
  const Tensor all = dt::attention(q, k, v, {.causal = true});
  const Tensor unused = place(tensor_of({1, 2, 9, 3}, std::vector<double>(54, not_a_number)), cache_layout);
  Tensor keys = unused;
  Tensor values = unused;
  std::int64_t plans = 0;
  for (int offset = 0; offset < 6; offset += 2) {
    const auto step = [&](const Tensor& t) { return dt::dynamic_slice(t, offset, 2, 2); };
    keys = dt::update_slice(keys, step(k), offset, 2);
    values = dt::update_slice(values, step(v), offset, 2);
    CHECK_CLOSE(dt::to_host(dt::attention(step(q), keys, values, {.query_offset = offset})), dt::to_host(step(all)));
    if (offset == 0) plans = cpu.stats().plans_built;
  }
  CHECK(cpu.stats().plans_built == plans);
  CHECK(error_code_of([&] { dt::to_host(dt::attention(q, k, v, {.query_offset = -1})); }) == ErrorCode::out_of_range);
}

TEST_CASE_METHOD(Grid, "a query that sees no key gives zeros, and adds nothing to the gradients", "[nn]") {
  const std::int64_t length = GENERATE(3, 40);
  const std::string layout = GENERATE("-,x,-,-", "-,-,(x,y),-");
  const DType mask_dtype = GENERATE(DType::boolean, DType::f32);
  // Position 0 is padding, so query 0 is blind, and the rest attend as if it were not there.
  const auto kept = [&](const Shape& at) {
    return mask_dtype == DType::boolean ? (at[0] > 0) * 1.0 : at[0] > 0 ? 0 : -infinity;
  };
  const Tensor mask = place(tabulate({length}, kept, mask_dtype));
  const auto padded = [&](const Tensors& x) { return dt::attention(x[0], x[1], x[2], mask, {.causal = true}); };
  const auto cut = [&](const Tensors& x) {
    const auto rest = [&](int i) { return dt::slice_axis(x[i], 2, 1, length); };
    return dt::pad(dt::attention(rest(0), rest(1), rest(2), {.causal = true}), {{0, 0}, {0, 0}, {1, 0}, {0, 0}});
  };
  const Shape shape{1, 2, length, 4};
  const Tensors inputs{draw(shape), draw(shape, layout), draw(shape, layout)};
  CHECK_CLOSE(dt::to_host(padded(inputs)), dt::to_host(cut(inputs)));
  const Tensors got = dt::grad([&](const Tensors& x) { return dt::sum(dt::sin(padded(x))); })(inputs);
  const Tensors want = dt::grad([&](const Tensors& x) { return dt::sum(dt::sin(cut(x))); })(inputs);
  for (int i = 0; i < 3; ++i) CHECK_CLOSE(dt::to_host(got[i]), dt::to_host(want[i]));
}

TEST_CASE_METHOD(Grid, "options may stand in the place of an axis that has a default", "[nn][sort]") {
  const Tensor x = draw({3, 4}, "x,y");
  const Tensor w = draw({4});
  const Tensor labels = vector({0, 3, 1}, DType::i64);
  const std::pair<Tensor, Tensor> pairs[] = {
      {dt::layer_norm(x, w, w, {.eps = 0.5}), dt::layer_norm(x, w, w, -1, {.eps = 0.5})},
      {dt::layer_norm(x, w, {.eps = 0.5}), dt::layer_norm(x, w, {1}, {.eps = 0.5})},
      {dt::layer_norm(x, {.eps = 0.5}), dt::layer_norm(x, -1, {.eps = 0.5})},
      {dt::layer_norm(x, w, w, {1}), dt::layer_norm(x, w, w)},
      {dt::rms_norm(x, w, {.eps = 0.5}), dt::rms_norm(x, w, -1, {.eps = 0.5})},
      {dt::rms_norm(x, {.eps = 0.5}), dt::rms_norm(x, -1, {.eps = 0.5})},
      {dt::cross_entropy(x, labels, {.ignore_index = 0}), dt::cross_entropy(x, labels, 1, {.ignore_index = 0})},
      {dt::rotary_embedding(x, {.offset = 2}), dt::rotary_embedding(x, 0, {.offset = 2})},
      {dt::sort(x, {.descending = true}), dt::sort(x, 1, {.descending = true})},
      {dt::argsort(x, {.descending = true}), dt::argsort(x, 1, {.descending = true})},
      {dt::top_k(x, 2, {.largest = false}).values, dt::top_k(x, 2, 1, {.largest = false}).values}};
  for (const auto& [brief, full] : pairs) CHECK(dt::to_host(brief) == dt::to_host(full));
}

TEST_CASE_METHOD(Grid, "attention refuses shapes and masks that do not fit", "[nn]") {
  const Tensor q = draw({1, 3, 2, 4});
  CHECK_THROWS_WITH(dt::attention(q, draw({1, 2, 2, 4}), draw({1, 2, 2, 4})), mentions("multiple"));
  CHECK_THROWS_WITH(dt::attention(q, draw({1, 3, 0, 4}), draw({1, 3, 0, 4})), mentions("no keys"));
  CHECK_THROWS_WITH(dt::attention(q, q, draw({3, 2, 4})), mentions("[batch, heads, length, depth]"));
  CHECK_THROWS_WITH(dt::attention(q, q, q, draw({2, 1, 2, 2})), mentions("broadcast"));
  CHECK_THROWS_WITH(dt::attention(q, q, q, draw({2, 2}, "", DType::i32)), mentions("bool"));
  CHECK_THROWS_WITH(dt::attention(q, q, q, {.window = 0}), mentions("window is 0"));
  CHECK_THROWS_WITH(dt::attention(q, q, q, {.query_offset = vector({0, 1}, DType::i64)}), mentions("or [1]"));
}

TEST_CASE_METHOD(Grid, "rotary embeddings turn each pair by its position", "[nn]") {
  const bool interleaved = GENERATE(false, true);
  const std::string layout = GENERATE("x,-", "-,x");
  const int offset = GENERATE(0, 1000000);
  const HostTensor host = random_tensor(dice, {3, 6});
  const auto x = host.values<float>();
  std::vector<double> want(18);
  for (int row = 0; row < 3; ++row) {
    for (int pair = 0; pair < 3; ++pair) {
      const double angle = (row + offset) * std::pow(500.0, -2.0 * pair / 6);
      const int first = 6 * row + (interleaved ? 2 * pair : pair);
      const int second = first + (interleaved ? 1 : 3);
      want[first] = x[first] * std::cos(angle) - x[second] * std::sin(angle);
      want[second] = x[second] * std::cos(angle) + x[first] * std::sin(angle);
    }
  }
  const dt::RotaryOptions options{.offset = offset, .base = 500, .interleaved = interleaved};
  CHECK_CLOSE(dt::to_host(dt::rotary_embedding(place(host, layout), 0, options)), tensor_of({3, 6}, want));
  CHECK_THROWS_WITH(dt::rotary_embedding(draw({2, 3})), mentions("even"));
}

// The expected values are PyTorch's.
TEST_CASE_METHOD(Grid, "pooling gives PyTorch's values", "[convolution]") {
  const std::string layout = GENERATE("-,-", "x,-", "-,x");
  const Tensor x = place(tensor_of({4, 5}, {3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4}), layout);
  CHECK(dt::to_host(dt::max_pool2d(x, 2)) == tensor_of({2, 2}, {9, 6, 8, 9}));
  CHECK(dt::to_host(dt::max_pool2d(-x, {3, 2}, {.strides = 2, .pads = {1, 0}, .ceil_mode = true})) ==
        tensor_of({3, 3}, {-1, -1, -3, -2, -3, -3, -2, -3, -4}));
  CHECK(dt::to_host(dt::max_pool2d(x, 2, {.strides = 1, .pads = 1, .dilations = 2})) ==
        tensor_of({4, 5}, {2, 9, 5, 6, 5, 8, 9, 8, 9, 7, 2, 9, 8, 6, 8, 8, 9, 8, 9, 7}));
  const auto sum_of_maxima = [](const Tensor& t) { return dt::sum(dt::max_pool2d(t, 3, {.strides = 1})); };
  CHECK(dt::to_host(dt::grad(sum_of_maxima)(x)) ==
        tensor_of({4, 5}, {0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0}));

  dt::AvgPoolOptions options{.strides = 2, .pads = 1, .ceil_mode = true};
  CHECK_CLOSE(dt::to_host(dt::avg_pool2d(x, 2, options)),
              tensor_of({3, 3}, {0.75, 1.25, 1.5, 3.5, 6.25, 6, 0.75, 1.25, 3}));
  CHECK_CLOSE(dt::to_host(dt::avg_pool2d(x, 3, options)),
              tensor_of({3, 3}, {1.666667, 2.111111, 1.555556, 3.222222, 5.555555, 4, 0.833333, 2.166667, 2}));
  options.count_include_pad = false;
  CHECK_CLOSE(dt::to_host(dt::avg_pool2d(x, 3, options)),
              tensor_of({3, 3}, {3.75, 3.166667, 3.5, 4.833333, 5.555555, 6, 2.5, 4.333333, 6}));
}

TEST_CASE_METHOD(Grid, "a convolution of integers is exact", "[convolution]") {
  const std::string layout = GENERATE("-,-,-,-", "-,-,x,y", "-,y,-,x");
  constexpr double large = 0x1p40;
  const Tensor x = place(counting({1, 2, 2, 3}, DType::i32), layout);
  const Tensor weights = place(integers({1, 2, 1, 2}, {large, 0, 1, -2}));
  CHECK(dt::to_host(dt::conv2d(x, weights, place(integers({1}, {8})))) ==
        integers({1, 1, 2, 2}, {0, large - 1, 3 * large - 3, 4 * large - 4}));
}

TEST_CASE_METHOD(Grid, "a window of one tap gives what a wider one does that is otherwise zero", "[convolution]") {
  const std::string layout = GENERATE("-,-,-,-", "x,y,-,-", "-,-,x,y", "-,y,-,x", "-,-,(y,x),-");
  const std::int64_t stride = GENERATE(1, 2);
  const Tensor x = place(counting({2, 3, 5, 4}), layout);
  const Tensor weights = place(counting({4, 3, 1, 1}));
  const Tensor bias = place(counting({4}));
  const Tensor wider = dt::pad(weights, {{0, 0}, {0, 0}, {1, 1}, {1, 1}});
  CHECK(dt::to_host(dt::conv2d(x, weights, bias, {.strides = stride})) ==
        dt::to_host(dt::conv2d(x, wider, bias, {.strides = stride, .pads = 1})));
}

TEST_CASE_METHOD(Grid, "windows that do not fit are refused", "[convolution]") {
  const Tensor x = draw({1, 1, 4, 4});
  CHECK_THROWS_WITH(dt::conv2d(x, draw({1, 1, 5, 1})), mentions("spans 5"));
  CHECK_THROWS_WITH(dt::conv2d(x, x, {.pads = -1}), mentions("pads"));
  CHECK_THROWS_WITH(dt::conv2d(x, x, {.dilations = std::int64_t{1} << 62}), mentions("dilations"));
  CHECK_THROWS_WITH(dt::max_pool2d(x, 2, {.pads = 2}), mentions("half the window"));
  CHECK_THROWS_WITH(dt::avg_pool2d(x, 0), mentions("window"));
  CHECK_THROWS_WITH(dt::avg_pool2d(draw({4}), 2), mentions("height"));
}
