// Sorting, searching and counting, against the standard library's algorithms and NumPy's answers.
#include <map>
#include <numeric>

#include "numerics/fixture.hpp"

namespace {

using Doubles = std::vector<double>;

bool comes_before(double a, double b) { return a < b || (std::isnan(b) && !std::isnan(a)); }

Doubles stable_order(const Doubles& values, bool descending = false) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  const double* at = values.data();
  std::ranges::stable_sort(order,
                           [&](int a, int b) { return comes_before(at[descending ? b : a], at[descending ? a : b]); });
  return {order.begin(), order.end()};
}

Doubles picked(const Doubles& values, const Doubles& order) {
  Doubles result;
  for (const double i : order) result.push_back(values[static_cast<std::size_t>(i)]);
  return result;
}

HostTensor vector_of(const Doubles& values, DType dtype = DType::f32) {
  return tensor_of({std::ssize(values)}, values, dtype);
}

/// Random, few values, all equal, rising, falling, up and down, and with what is not finite.
constexpr int patterns = 7;
Doubles patterned(Random& dice, int pattern, int size) {
  Doubles values(size);
  for (int i = 0; i < size; ++i) {
    const double special[] = {not_a_number, -not_a_number, infinity, -infinity, 0.0, -0.0, 1.0};
    const int choices[] = {dice.between(-30000, 30000), dice.between(0, 2), 7, i / 2, -i, std::min(i, size - i) / 3, 0};
    values[i] = pattern == patterns - 1 ? special[dice.between(0, 6)] : choices[pattern];
  }
  return values;
}

}  // namespace

TEST_CASE_METHOD(Numerics, "a split vector is sorted stably and stays split, whatever its values", "[order]") {
  // Two devices merge once, short rows go through a network, and long ones are dealt.
  const auto [devices, size] = GENERATE(table<int, int>({{2, 2001}, {6, 401}, {7, 1500}, {8, 1024}, {23, 12007}}));
  const dt::Runtime<dt::Cpu> runtime({.devices = devices, .machine = dt::Machine{.flops = 1e6}});
  const Layout layout(Mesh(fmt::format("x={}", devices)), "x");
  for (int pattern = 0; pattern < patterns; ++pattern) {
    CAPTURE(devices, size, pattern);
    const bool descending = pattern % 2 == devices % 2;
    const Doubles values = patterned(dice, pattern, size);
    const Doubles order = stable_order(values, descending);
    const Tensor x = dt::distribute(runtime, vector_of(values), layout);
    const Tensor sorted = dt::sort(x, {.descending = descending});
    const Tensor positions = dt::argsort(x, {.descending = descending});
    CHECK(dt::to_host(sorted) == vector_of(picked(values, order)));
    CHECK(dt::to_host(positions) == vector_of(order, DType::i64));
    CHECK(sorted.layout() == layout);
    CHECK(positions.layout() == layout);
  }
}

TEST_CASE_METHOD(Numerics, "every dtype sorts along any axis under any layout", "[order]") {
  const DType dtype = GENERATE(from_range(std::begin(dt::all_dtypes), std::end(dt::all_dtypes)));
  const dt::Runtime<dt::Cpu> thrifty({.devices = 8, .machine = dt::Machine{.flops = 1e3}});
  for (const int axis : {0, 1}) {
    mesh = random_mesh(dice);
    const Shape shape = axis == 0 ? Shape{dice.between(0, 300), 2} : Shape{3, dice.between(1, 40)};
    const HostTensor host = random_tensor(dice, shape, dtype);
    const Layout layout = random_layout(dice, mesh, 2);
    const bool descending = dice.between(0, 1) == 1;
    CAPTURE(dtype, shape, mesh, layout, descending);
    // The real parts of random complex numbers all differ.
    const auto line = [&](Shape index) {
      Doubles values;
      for (index[axis] = 0; index[axis] < shape[axis]; ++index[axis]) values.push_back(element(host, index));
      return stable_order(values, descending);
    };
    const std::array orders{line({0, 0}), line({1, 1}), axis == 1 ? line({2, 0}) : Doubles()};
    const HostTensor order = tabulate(
        shape, [&](const Shape& i) { return orders[i[1 - axis]][i[axis]]; }, DType::i64);
    const Tensor x = dt::distribute(axis == 0 ? thrifty : plain, host, layout);
    CHECK(dt::to_host(dt::argsort(x, axis, {.descending = descending})) == order);
    CHECK(dt::to_host(dt::sort(x, axis, {.descending = descending})) ==
          dt::to_host(dt::take_along_axis(place(host), place(order), axis)));
  }
}

TEST_CASE_METHOD(Numerics, "one device sorts values to the bits that their positions give", "[order]") {
  const int size = GENERATE(20, 700, 70'001);
  const DType dtype = GENERATE(DType::f32, DType::f64, DType::i64);
  for (int pattern = 0; pattern <= patterns; ++pattern) {
    CAPTURE(size, dtype, pattern);
    const Tensor x = split_over(
        1, pattern < patterns ? vector_of(patterned(dice, pattern, size), dtype) : random_tensor(dice, {size}, dtype));
    for (const bool descending : {false, true}) {
      const HostTensor got = dt::to_host(dt::sort(x, {.descending = descending}));
      const HostTensor want = dt::to_host(dt::top_k(x, size, {.largest = descending}).values);
      CHECK(std::memcmp(got.bytes().data(), want.bytes().data(), want.bytes().size()) == 0);
    }
  }
}

TEST_CASE_METHOD(Numerics, "the gradient of a split sort goes back to where each value came from", "[order]") {
  const Doubles values = patterned(dice, 1, 1100);
  const Tensor ranks = split_over(8, counting({1100}));
  const Tensor slope =
      dt::grad([&](const Tensor& x) { return dt::sum(dt::sort(x) * ranks); })(split_over(8, vector_of(values)));
  CHECK(doubles_of(slope) == stable_order(stable_order(values)));
  check_values(dt::lexsort({vector({9, 4, 0, 4, 0, 2, 1}), vector({1, 5, 1, 4, 3, 4, 4}, DType::u64)}),
               {2, 0, 4, 6, 5, 3, 1}, DType::i64);
}

TEST_CASE_METHOD(Numerics, "searchsorted finds the bounds, whichever of the two is large", "[order]") {
  const auto [size, count] = GENERATE(table<int, int>({{0, 5}, {3, 900}, {5000, 7}, {3001, 2500}}));
  const int pattern = GENERATE(0, patterns - 1);
  CAPTURE(size, count, pattern);
  const dt::Runtime<dt::Cpu> many({.devices = 16});
  const Layout layout(Mesh("x=16"), "x");
  Doubles table = patterned(dice, pattern, size);
  table = picked(table, stable_order(table));
  const Doubles values = patterned(dice, pattern, count);
  Doubles left;
  Doubles right;
  for (const double value : values) {
    left.push_back(static_cast<double>(std::ranges::lower_bound(table, value, comes_before) - table.begin()));
    right.push_back(static_cast<double>(std::ranges::upper_bound(table, value, comes_before) - table.begin()));
  }
  const Tensor sorted = dt::distribute(many, vector_of(table), layout);
  const Tensor x = dt::distribute(many, vector_of(values), layout);
  CHECK(doubles_of(dt::searchsorted(sorted, x)) == left);
  CHECK(doubles_of(dt::searchsorted(sorted, x, {.side = dt::SearchSide::right})) == right);
}

TEST_CASE_METHOD(Numerics, "quantiles and interpolation are NumPy's", "[order]") {
  using enum dt::QuantileMethod;
  const Tensor x = vector({10, 7, 4, 3, 2, 1});
  check_values(dt::quantile(x, {0.0, 0.3, 0.5, 1.0}), {1, 2.5, 3.5, 10});
  check_values(dt::percentile(x, {25, 90}), {2.25, 8.5});
  for (const auto& [method, want] : {std::pair{lower, 2.0}, {higher, 3}, {nearest, 2}, {midpoint, 2.5}})
    check_values(dt::quantile(x, 0.25, dt::all_axes, {.method = method}), {want});
  check_values(dt::median(vector({1, not_a_number, 3})), {not_a_number});
  check_values(dt::median(vector({1, infinity})), {infinity});
  check_values(dt::median(vector({5, 1, 2, 8}, DType::i32)), {3.5});
  check_values(dt::median(vector({})), {not_a_number});
  const HostTensor rows = tensor_of({2, 3}, {10, 7, 4, 3, 2, 1});
  check_every_layout(
      rows, [](const Tensor& t) { return dt::median(t, 0); }, tensor_of({3}, {6.5, 4.5, 2.5}));
  check_every_layout(
      rows,
      [&](const Tensor& t) {
        return dt::quantile(t, vector({0.5, 1}), 1, {.keepdims = true});
      },
      tensor_of({2, 2, 1}, {7, 2, 10, 3}));
  CHECK(error_code_of([&] { dt::to_host(dt::quantile(x, 1.5)); }) == ErrorCode::out_of_range);
  const auto beyond = dt::compile(cpu, [](const Tensor& t) { return dt::quantile(t, 1.5); });
  CHECK(error_code_of([&] { dt::to_host(beyond(x)); }) == ErrorCode::out_of_range);
  CHECK_THROWS_WITH(dt::to_host(dt::percentile(x, {5.0, not_a_number})), mentions("between 0 and 100"));
  check_values(dt::searchsorted(vector({1, 2, 3}, DType::i32), 2.5), {2}, DType::i64);
  check_values(dt::interp(vector({0, 1, 1.5, 2.75, 3, 9, not_a_number}), vector({1, 2, 3}), vector({3, 2, 0})),
               {3, 3, 2.5, 0.5, 0, 0, not_a_number});
}

TEST_CASE_METHOD(Numerics, "large integers are searched and interpolated exactly", "[order]") {
  const Tensor times = vector({0, 10, 20}, DType::i64) + 1'700'000'000;
  check_values(dt::interp(times + 4, times, vector({0, 1, 3})), {0.4, 1.8, 3});
  constexpr std::int64_t large = std::int64_t{1} << 60U;
  const Tensor ids = vector({0, 1, 2}, DType::u64) + large;
  check_values(dt::searchsorted(ids, large + 2), {2}, DType::i64);
  check_values(dt::searchsorted(ids, -1), {0}, DType::i64);
  check_values(dt::searchsorted(dt::astype(ids, DType::i64), ids * vector({8, 1, 1}, DType::u64)), {3, 1, 2},
               DType::i64);
}

TEST_CASE_METHOD(Numerics, "interp gives its points back, whatever their neighbours are", "[order]") {
  check_values(
      dt::interp(vector({-1, 0, 0.5, 2, 2.5, 3}), vector({0, 1, 2, 3}), vector({5, not_a_number, infinity, 7})),
      {5, 5, not_a_number, infinity, infinity, 7});
}

TEST_CASE_METHOD(Numerics, "unique, nonzero and extract find what plain loops find", "[order]") {
  const int seed = GENERATE(range(0, 8));
  dice = Random(seed);
  mesh = random_mesh(dice);
  const Shape shape = seed == 0 ? Shape{0, 2} : Shape{dice.between(1, 200), dice.between(1, 4)};
  const HostTensor host = random_tensor(dice, shape, seed % 2 == 0 ? DType::i32 : DType::u64);
  std::map<double, Doubles> places;
  std::array<Doubles, 3> nonzero;
  dt::detail::for_each_index(shape, [&](const Shape& index) {
    const double value = element(host, index);
    places[value].push_back(static_cast<double>(position_in(shape, index)));
    for (int i = 0; i < 3 && value != 0; ++i) nonzero[i].push_back(i < 2 ? static_cast<double>(index[i]) : value);
  });
  std::array<Doubles, 3> distinct;
  for (const auto& [value, where] : places) {
    distinct[0].push_back(value);
    distinct[1].push_back(where[0]);
    distinct[2].push_back(static_cast<double>(where.size()));
  }
  const Tensor x = scatter(host, seed == 3);
  CAPTURE(seed, x);
  const auto [values, indices, inverse, counts] = dt::unique_all(x);
  CHECK(std::array{doubles_of(values), doubles_of(indices), doubles_of(counts)} == distinct);
  CHECK(dt::to_host(dt::take(values, inverse, 0)) == host);
  CHECK(doubles_of(dt::unique(x)) == distinct[0]);
  CHECK(doubles_of(dt::unique_counts(x).counts) == distinct[2]);
  const Tensors found = dt::nonzero(x);
  CHECK(std::array{doubles_of(found[0]), doubles_of(found[1]), doubles_of(dt::extract(x != 0, x))} == nonzero);
}

TEST_CASE_METHOD(Numerics, "a traced function must say how much room a result gets", "[order]") {
  const Tensor x = vector({3, not_a_number, 0, 3, not_a_number, -1});
  check_values(dt::unique(x), {-1, 0, 3, not_a_number});
  const auto within = [&](std::optional<std::int64_t> size) {
    return dt::compile(cpu, [=](const Tensor& t) { return dt::unique(t, {.size = size, .fill_value = 9}); })(x);
  };
  check_values(within(5), {-1, 0, 3, not_a_number, 9});
  check_values(within(7), {-1, 0, 3, not_a_number, 9, 9, 9});
  CHECK_THROWS_WITH(dt::to_host(within(3)), mentions("4 results") && mentions("size is 3"));
  CHECK_THROWS_WITH(within({}), mentions(".size"));
  check_values(dt::nonzero(x > 0, {.size = 3, .fill_value = -1})[0], {0, 3, -1}, DType::i64);
  CHECK(dt::to_host(dt::extract(vector({1, 0, 1}), place(counting({3, 2}), "x,y"))) == tensor_of({2, 2}, {0, 1, 4, 5}));
  CHECK_THROWS_WITH(dt::extract(vector({1, 0}), x), mentions("mask"));
}

TEST_CASE_METHOD(Numerics, "bincount and histogram are NumPy's", "[order]") {
  const Tensor ids = vector({0, 1, 1, 3, 2, 1, 7}, DType::u8);
  check_values(dt::bincount(ids), {1, 3, 1, 1, 0, 0, 0, 1}, DType::i64);
  check_values(dt::bincount(vector({1, 1}, DType::i32), {.weights = vector({0.5, 2}), .minlength = 3}), {0, 2.5, 0});
  CHECK(dt::bincount(vector({}, DType::i64)).shape() == Shape{0});
  CHECK(error_code_of([&] { dt::to_host(dt::bincount(ids, {.length = 7})); }) == ErrorCode::out_of_range);
  CHECK(error_code_of([&] { dt::to_host(dt::bincount(vector({1, -1}, DType::i32))); }) == ErrorCode::out_of_range);
  CHECK_THROWS_WITH(dt::bincount(vector({1})), mentions("integers"));

  const Tensor x = vector({1, 2, 1, 4, not_a_number, 3.5, -infinity});
  const auto [counts, edges] = dt::histogram(x, 3);
  check_values(counts, {2, 1, 2}, DType::i64);
  check_values(edges, {1, 2, 3, 4});
  check_values(dt::histogram(x, 2, {.range = {{0, 2}}}).counts, {0, 3}, DType::i64);
  check_values(dt::histogram(x, vector({0, 2, 3.5}), {.density = true}).counts, {0.25, 1 / 3.0});
  check_values(dt::histogram(vector({5, 5}), 2, {.weights = vector({1, 3})}).counts, {0, 4});
  check_values(dt::histogram(vector({}), 2).edges, {0, 0.5, 1});
  CHECK_THROWS_WITH(dt::to_host(dt::histogram(x, vector({2, 1})).counts), mentions("edges"));
  CHECK_THROWS_WITH(dt::histogram(x, 0), mentions("0 bins"));
  for (const Tensor& hopeless : {vector({1e20, 1e20}), vector({-1e308, 0, 1e308}, DType::f64)})
    CHECK_THROWS_WITH(dt::to_host(dt::histogram(hopeless).counts), mentions("cannot be cut"));
  check_values(dt::histogram(vector({0x1p24, 0x1p24 + 1}, DType::i64), vector({0, 0x1p24})).counts, {1}, DType::i64);
  // Each edge is in the bin that it opens, however the division rounds.
  const Tensor borders = dt::histogram(vector({0.1, 7.3}, DType::f64), 97).edges;
  Doubles ones(97, 1);
  ones.back() = 2;
  CHECK(doubles_of(dt::histogram(borders, 97).counts) == ones);
}
