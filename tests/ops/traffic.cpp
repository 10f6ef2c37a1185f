// What ops move when the axis that they work along is split.
#include "ops/fixture.hpp"

namespace {

/// `x` is [4, size] and `weight` is [size]; both are split along that size. The 4 `ids` are whole, and below 8.
struct Operands {
  Tensor x;
  Tensor weight;
  Tensor ids;
};

struct Measured {
  const char* name;
  Tensor (*op)(const Tensor& x, const Tensor& weight, const Tensor& ids);
};

#define OP(...)                                                                                                    \
  {                                                                                                                \
    #__VA_ARGS__, [](const Tensor& x, [[maybe_unused]] const Tensor& weight, [[maybe_unused]] const Tensor& ids) { \
      return __VA_ARGS__;                                                                                          \
    }                                                                                                              \
  }

Tensor attend_to_columns(const Tensor& x, const Tensor& query) {
  const Tensor keys = dt::expand_dims(dt::transpose(x), {0, 1});
  return dt::attention(dt::expand_dims(query, {0, 1, 2}), keys, keys);
}

Tensor small_like(const Tensor& x, const Shape& shape) {
  return dt::ones(x.runtime(), shape, Layout::replicated(x.mesh(), shape.rank()));
}

// clang-format off
const Measured needing_a_few_numbers[] = {
    OP(dt::sum(x, 1)), OP(dt::prod(x, 1)), OP(dt::mean(x, 1)), OP(dt::var(x, 1)), OP(dt::max(x, 1)), OP(dt::min(x)),
    OP(dt::any(x, 1)), OP(dt::all(x, 1)), OP(dt::norm(x, 1)), OP(dt::logsumexp(x, 1)), OP(dt::argmax(x, 1)),
    OP(dt::argmin(x)), OP(dt::cumsum(x, 1)), OP(dt::softmax(x)), OP(dt::log_softmax(x)),
    OP(dt::layer_norm(x, weight, weight)), OP(dt::rms_norm(x, weight)), OP(dt::cross_entropy(x, ids)),
    OP(dt::top_k(x, 3).values), OP(dt::top_k(x, 1, -1, {.largest = false}).indices),
    OP(dt::random::categorical(dt::sum(ids), x)), OP(dt::matmul(x, weight)), OP(dt::einsum("ij,ij,j->i", x, x, weight)),
    OP(dt::take(x, ids, 1)), OP(dt::take_along_axis(x, dt::expand_dims(ids, 1), 1)),
    OP(dt::dynamic_slice(x, 5, 2, 1)), OP(dt::update_slice(x, small_like(x, {4, 2}), 5, 1)),
    OP(dt::scatter_add(x, ids, small_like(x, {4, 4}), 1)), OP(dt::scatter(x, ids, small_like(x, {4, 4}), 1)),
    OP(dt::put_along_axis(x, dt::expand_dims(ids, 1), small_like(x, {4, 1}), 1)), OP(dt::tril(x)),
    OP(dt::roll(x, 1, 1)), OP(dt::slice_axis(x, 1, 1, -2)), OP(dt::slice_axis(x, 1, 0, x.size(1), 2)),
    OP(dt::split(x, {2, x.size(1) - 2}, 1)[1]), OP(dt::pad(x, {{0, 0}, {2, 1}})), OP(dt::repeat(x, 2, 1)),
    OP(dt::concat({small_like(x, {4, 1}), x}, 1)),
};

const Measured needing_whole_columns[] = {
    OP(attend_to_columns(x, ids)), OP(dt::flatten(dt::transpose(x))), OP(dt::rotary_embedding(dt::transpose(x), 0)),
};

const Measured moving_each_element_once[] = {
    OP(dt::flip(x, 1)), OP(dt::roll(x, x.size(1) / 2, 1)), OP(dt::concat({x, small_like(x, x.shape())}, 1)),
    OP(dt::slice_axis(x, 1, 0, x.size(1) / 2)), OP(dt::reshape(x, {-1})), OP(dt::sort(x)), OP(dt::argsort(x)),
};
// clang-format on

struct LongRows : Grid {
  Operands operands(std::int64_t size, std::string_view rows, std::string_view columns) {
    return {draw({4, size}, fmt::format("{},{}", rows, columns)), draw({size}, columns),
            place(integers({4}, {0, 7, 3, 7}))};
  }
};

}  // namespace

TEST_CASE_METHOD(LongRows, "bytes over a split axis do not grow with it, forwards or backwards", "[traffic]") {
  const auto [rows, columns] = GENERATE(table<std::string, std::string>({{"-", "(x,y)"}, {"x", "y"}}));
  const Operands shorter = operands(101, rows, columns);
  const Operands longer = operands(1301, rows, columns);
  std::vector cases(std::begin(needing_a_few_numbers), std::end(needing_a_few_numbers));
  if (rows == "-") cases.insert(cases.end(), std::begin(needing_whole_columns), std::end(needing_whole_columns));
  for (const Measured& sample : cases) {
    CAPTURE(sample.name, shorter.x.layout());
    const auto forwards = [&](const Operands& in) {
      return bytes_moved_by([&] { sample.op(in.x, in.weight, in.ids); });
    };
    const auto backwards = [&](const Operands& in) {
      const auto loss = [&](const Tensor& x) { return dt::sum(dt::sin(sample.op(x, in.weight, in.ids))); };
      return bytes_moved_by([&] { dt::grad(loss)(in.x); });
    };
    CHECK(forwards(longer) <= forwards(shorter));
    CHECK(backwards(longer) <= backwards(shorter));
  }
}

TEST_CASE_METHOD(LongRows, "an op that must rearrange a split axis does not gather it", "[traffic]") {
  mesh = Mesh("x=4");
  const Operands in = operands(1001, "-", "x");
  for (const Measured& sample : moving_each_element_once) {
    CAPTURE(sample.name);
    Tensor result;
    CHECK(bytes_moved_by([&] { result = sample.op(in.x, in.weight, in.ids); }) <= 4 * 1001 * 4);
    CHECK(result.local_shape(0).elements() < result.shape().elements() / 3);
  }
}

TEST_CASE_METHOD(Grid, "indices move in their own dtype", "[traffic]") {
  mesh = Mesh("x=4");
  const Tensor x = draw({64, 2}, "x,-");
  const Tensor updates = draw({8, 2});
  const auto add_at = dt::compile(
      cpu, [&](const Tensor& ids) { return dt::relayout(dt::scatter_add(x, ids, updates, 0), x.layout()); });
  for (const DType dtype : {DType::i64, DType::i32, DType::u8}) {
    const Tensor ids = place(counting({8}, dtype), "x");
    CHECK(bytes_moved_by([&] { add_at(ids); }) == 3 * 8 * size_of(dtype));
  }
}

TEST_CASE_METHOD(Grid, "a product whose operands do not fit together takes the cheapest way", "[traffic]") {
  mesh = Mesh("x=2,y=2");
  const auto bytes_for = [&](const Tensor& a, const Tensor& b, std::string_view layout) {
    const auto product = dt::compile(
        cpu, [&](const Tensor& x, const Tensor& y) { return dt::relayout(dt::matmul(x, y), Layout(mesh, layout)); });
    return bytes_moved_by([&] { product(a, b); });
  };
  // The idle axis splits the sum, so only two devices fetch half of b, and each pair adds up its rows.
  CHECK(bytes_for(draw({8, 64}, "y,-"), draw({64, 4}, "y,-"), "y,-") <= 4 * (2 * 32 * 4 + 2 * 2 * 4 * 4));
  // Gathering both operands costs less than adding up a large result.
  CHECK(bytes_for(draw({64, 16}, "-,(y,x)"), draw({16, 32}, "x,-"), "-,-") <= 4 * (3 * 64 * 16 + 2 * 16 * 32));
}

TEST_CASE_METHOD(Grid, "a convolution split over rows exchanges one row across each border", "[traffic]") {
  mesh = Mesh("x=4");
  const Tensor x = draw({1, 2, 32, 8}, "-,-,x,-");
  const Tensor weights = draw({2, 2, 3, 3});
  const auto convolve = [&](const Tensor& t) { return dt::conv2d(t, weights, {.pads = 1}); };
  constexpr std::int64_t halos = 3 * 2 * (2 * 8 * 4);
  Tensor y;
  CHECK(bytes_moved_by([&] { y = convolve(x); }) == halos);
  CHECK(y.layout() == x.layout());
  const auto pullback = dt::vjp(convolve, x).second;
  CHECK(bytes_moved_by([&] { pullback(y); }) == halos);
}

TEST_CASE_METHOD(Grid, "a convolution split over batch or channels sums only what it must", "[traffic]") {
  mesh = Mesh("x=4");
  const auto gradients =
      dt::grad([](const Tensors& t) { return dt::sum(dt::sin(dt::conv2d(t[0], t[1], {.pads = 1}))); });
  const auto bytes_under = [&](std::string_view image, std::string_view filter) {
    const Tensors inputs{draw({4, 8, 6, 6}, image), draw({8, 8, 3, 3}, filter)};
    return bytes_moved_by([&] { gradients(inputs); });
  };
  const auto all_reduce = [](std::int64_t elements) { return 2 * 3 * elements * 4; };
  CHECK(bytes_under("x,-,-,-", "") <= all_reduce(8 * 8 * 3 * 3));
  CHECK(bytes_under("", "x,-,-,-") <= all_reduce(4 * 8 * 6 * 6));
  CHECK(bytes_under("-,x,-,-", "-,x,-,-") <= all_reduce(4 * 8 * 6 * 6));
}

TEST_CASE_METHOD(Grid, "the traffic of a spatial split grows only with its borders", "[traffic]") {
  const Measured sample = GENERATE(values<Measured>({
      OP(dt::conv2d(x, weight)),
      OP(dt::conv2d(x, weight, {.strides = 2, .pads = 2, .dilations = 2})),
      OP(dt::max_pool2d(x, 3, {.strides = 2, .pads = 1})),
      OP(dt::avg_pool2d(x, 3, {.strides = 1})),
  }));
  CAPTURE(sample.name);
  const auto bytes_at = [&](std::int64_t height, std::int64_t width, std::string_view layout) {
    const Tensors inputs{draw({1, 2, height, width}, layout), draw({2, 2, 3, 3})};
    const auto loss = [&](const Tensors& t) { return dt::sum(dt::sin(sample.op(t[0], t[1], {}))); };
    return bytes_moved_by([&] { dt::value_and_grad(loss)(inputs); });
  };
  // For smaller images, each device works out all the indices of the taps, and so fetches no halo of them.
  CHECK(bytes_at(3949, 6, "-,-,(x,y),-") == bytes_at(1357, 6, "-,-,(x,y),-"));
  CHECK(bytes_at(6, 3840, "-,-,-,(x,y)") == bytes_at(6, 960, "-,-,-,(x,y)"));
  CHECK(bytes_at(96, 96, "-,-,x,y") < 5 * bytes_at(24, 24, "-,-,x,y"));
}

#undef OP
