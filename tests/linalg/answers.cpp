// Known answers, the same answers under every layout and transform, and the errors.
#include "linalg/fixture.hpp"

namespace {

namespace la = dt::linalg;
using Catch::Contains;

struct Algebra {
  dt::Runtime<dt::Cpu> cpu{{.devices = 6}};
  Mesh mesh{"x=2,y=3"};
  Random dice{11};

  [[nodiscard]] Tensor given(const Shape& shape, std::vector<double> values, DType dtype = DType::f64) const {
    return dt::broadcast(cpu, tensor_of(shape, std::move(values), dtype), mesh);
  }
  [[nodiscard]] Tensor split(const HostTensor& x, std::string_view layout = "x,y") const {
    return dt::distribute(cpu, x, Layout(mesh, layout));
  }
  static void check(const Tensor& got, const Shape& shape, std::vector<double> values) {
    CHECK_CLOSE(dt::to_host(got), tensor_of(shape, std::move(values), got.dtype()), {1e-12, 1e-12});
  }

  /// Each operand is a stack of three.
  HostTensors batch_for(std::string_view op, const Shape& size, DType dtype) {
    std::vector<Tensors> examples(2);
    for (int i = 0; i < 3; ++i) {
      for (int k = 0; const HostTensor& x : operands_for(dice, op, size, dtype, 10))
        examples[k++].push_back(dt::broadcast(cpu, x, mesh));
    }
    HostTensors stacks;
    for (const Tensors& each : examples) {
      if (!each.empty()) stacks.push_back(dt::to_host(dt::stack(each, 0)));
    }
    return stacks;
  }
};

const std::vector<std::string> square_ops{"cholesky", "inv",         "det",         "slogdet",    "eigh", "eigvalsh",
                                          "solve",    "solve_upper", "solve_lower", "solve_unit", "qr",   "lu",
                                          "svd",      "svdvals",     "lstsq",       "lstsq_rcond"};
const std::vector<std::string> oblong_ops{"qr", "lu", "svd", "lstsq"};

void check_alike(const HostTensors& got, const HostTensors& want) {
  for (std::size_t i = 0; i < want.size(); ++i) CHECK_CLOSE(got.at(i), want[i], {1e-8, 1e-9});
}

}  // namespace

TEST_CASE_METHOD(Algebra, "small matrices give the answers of the textbooks", "[linalg]") {
  check(la::cholesky(given({3, 3}, {4, 12, -16, 12, 37, -43, -16, -43, 98})), {3, 3}, {2, 0, 0, 6, 1, 0, -8, 5, 3});
  check(la::qr(given({3, 3}, {12, -51, 4, 6, 167, -68, -4, 24, -41})).r, {3, 3}, {14, 21, -14, 0, 175, -70, 0, 0, 35});

  const Tensor a = given({2, 2}, {1, 2, 3, 4});
  const auto [rows, l, u] = la::lu(a);
  check(rows, {2}, {1, 0});
  check(l, {2, 2}, {1, 0, 1.0 / 3, 1});
  check(u, {2, 2}, {3, 4, 0, 2.0 / 3});
  check(la::det(a), {}, {-2});
  check(la::slogdet(a).sign, {}, {-1});
  check(la::inv(a), {2, 2}, {-2, 1, 1.5, -0.5});
  check(la::solve(a, given({2}, {5, 11})), {2}, {1, 2});
  check(la::solve_triangular(a, given({2}, {5, 8})), {2}, {1, 2});

  const auto [values, vectors] = la::eigh(given({2, 2}, {2, 1, 1, 2}));
  check(values, {2}, {1, 3});
  check(vectors * std::sqrt(2), {2, 2}, {1, 1, -1, 1});
  check(la::svdvals(given({2, 3}, {3, 2, 2, 2, 3, -2})), {2}, {5, 3});
  check(la::lstsq(given({4, 2}, {1, 1, 1, 2, 1, 3, 1, 4}), given({4}, {6, 5, 7, 10})), {2}, {3.5, 1.4});
  check(la::lstsq(given({1, 2}, {3, 4}), given({1}, {25})), {2}, {3, 4});
  check(la::lstsq(given({2, 2}, {1, 1, 1, 1}), given({2}, {1, 3}), {.rcond = 1e-12}), {2}, {1, 1});

  const auto [sign, logarithm] = la::slogdet(given({2, 2}, {1, 2, 2, 4}));
  check(sign, {}, {0});
  check(logarithm, {}, {-std::numeric_limits<double>::infinity()});
  const Tensor z = dt::broadcast(cpu, HostTensor({2, 2}, std::vector<Complex>{{0, 0}, {0, 2}, {3, 0}, {1, 1}}), mesh);
  CHECK(std::abs(dt::to_host(la::det(z)).item<Complex>() - Complex(0, -6)) < 1e-12);
}

TEST_CASE_METHOD(Algebra, "dtypes promote, batches broadcast, and matrices may be empty", "[linalg]") {
  CHECK(la::inv(given({1, 1}, {2}, DType::i32)).dtype() == DType::f32);
  CHECK(la::svd(given({1, 1}, {2}, DType::bf16)).s.dtype() == DType::bf16);
  CHECK(la::eigvalsh(given({1, 1}, {2}, DType::c64)).dtype() == DType::f32);
  CHECK(la::solve(given({1, 1}, {2}), given({1}, {2}, DType::c64)).dtype() == DType::c128);
  for (const char* op : {"solve", "solve_lower", "lstsq", "lstsq_rcond"}) {
    CAPTURE(op);
    check(run_op(op, Tensors{given({2, 1, 1, 1}, {2, 4}), given({3, 1, 1}, {4, 8, 12})})[0], {2, 3, 1, 1},
          {2, 4, 6, 1, 2, 3});
    check(run_op(op, Tensors{given({2, 1, 1}, {2, 4}), given({1}, {4})})[0], {2, 1}, {2, 1});
    check(run_op(op, Tensors{given({1, 1}, {2}), given({1, 0}, {})})[0], {1, 0}, {});
  }
  for (const std::string& op : square_ops) {
    CAPTURE(op);
    CHECK(run_op(op, Tensors(2, given({0, 2, 2}, {})))[0].size(0) == 0);
    CHECK_NOTHROW(run_op(op, Tensors(2, given({0, 0}, {}))));
  }
  check(la::det(given({0, 0}, {})), {}, {1});
  check(la::qr(given({3, 0}, {})).q, {3, 0}, {});
  check(la::lu(given({3, 0}, {})).rows, {3}, {0, 1, 2});
  check(la::lstsq(given({0, 2}, {}), given({0}, {})), {2}, {0, 0});
}

TEST_CASE_METHOD(Algebra, "every layout gives the one-device answer", "[linalg]") {
  const Layout alone(Mesh("x=1"), "-,-");
  const std::vector<Layout> layouts = all_layouts(mesh, 2);
  std::size_t turn = 0;
  const auto check_op = [&](const std::string& op, const Shape& size, int tries) {
    const HostTensors in = operands_for(dice, op, size, turn % 2 == 0 ? DType::f64 : DType::c128, 100);
    const HostTensors want = results_on(cpu, alone, op, in);
    for (int i = 0; i < tries; ++i) {
      const Layout& layout = layouts[turn++ % layouts.size()];
      CAPTURE(op, size, layout);
      check_alike(results_on(cpu, layout, op, in), want);
    }
  };
  for (const std::string& op : square_ops) check_op(op, {2, 2}, 3);
  for (const char* op : {"cholesky", "lu", "qr", "solve_lower"}) check_op(op, {71, 71}, std::ssize(layouts));
  for (const std::string& op : oblong_ops) check_op(op, {853, 5}, 5);
}

TEST_CASE_METHOD(Algebra, "a batch gives what its matrices give, also compiled and under vmap", "[linalg]") {
  const auto check_op = [&](const std::string& op, const Shape& size, std::string_view layout) {
    CAPTURE(op, size, layout);
    Tensors in;
    for (const HostTensor& x : batch_for(op, size, DType::f64)) in.push_back(split(x, in.empty() ? layout : "y,-,x"));
    const auto function = [&](const Tensors& x) { return run_op(op, x); };
    const Tensors together = dt::compile(cpu, function)(in);
    const Tensors mapped = dt::vmap(function)(in);
    HostTensors last;
    for (const Tensor& x : in) last.push_back(dt::to_host(dt::squeeze(dt::slice_axis(x, 0, 2, 3), 0)));
    const HostTensors want = results_on(cpu, Layout(Mesh("x=1"), "-,-"), op, last);
    for (std::size_t i = 0; i < want.size(); ++i) {
      CHECK_CLOSE(dt::to_host(dt::squeeze(dt::slice_axis(together[i], 0, 2, 3), 0)), want[i], {1e-8, 1e-9});
      CHECK_CLOSE(dt::to_host(mapped[i]), dt::to_host(together[i]), {1e-8, 1e-9});
    }
  };
  for (const std::string& op : square_ops) check_op(op, {5, 5}, "(x,y),-,-");
  for (const char* op : {"cholesky", "solve", "qr"}) check_op(op, {67, 67}, "x,y,-");
  check_op("solve_upper", {67, 67}, "x,-,-");
  for (const std::string& op : oblong_ops) check_op(op, {853, 5}, "x,y,-");
}

TEST_CASE_METHOD(Algebra, "both derivatives agree with finite differences", "[linalg]") {
  const DType dtype = GENERATE(DType::f64, DType::c128);
  const auto check_op = [&](const std::string& op, const Shape& size) {
    CAPTURE(op, size, dtype);
    Tensors in;
    Tensors direction;
    for (const HostTensor& x : operands_for(dice, op, size, dtype, 3)) {
      in.push_back(split(x));
      direction.push_back(split(random_tensor(dice, x.shape(), dtype)));
    }
    if (op == "cholesky" || op.starts_with("eig")) direction[0] = direction[0] + dt::conj(dt::transpose(direction[0]));
    Tensors weights;
    for (const Tensor& result : run_op(op, in)) {
      if (result.dtype() != DType::i64)
        weights.push_back(dt::broadcast(cpu, random_tensor(dice, result.shape(), result.dtype()), mesh));
    }
    const auto dot = [](const Tensors& a, const Tensors& b) {
      Tensor total = dt::sum(dt::real(dt::conj(a[0]) * b[0]));
      for (std::size_t i = 1; i < a.size(); ++i) total = total + dt::sum(dt::real(dt::conj(a[i]) * b[i]));
      return total;
    };
    const auto loss = [&](const Tensors& x) { return dot(weights, run_op(op, x)); };
    const auto value = [](const Tensor& x) { return dt::to_host(x).item<double>(); };
    const auto moved_by = [&](double step) {
      Tensors x = in;
      for (std::size_t i = 0; i < x.size(); ++i) x[i] = x[i] + direction[i] * step;
      return value(loss(x));
    };
    const auto slope = Approx((moved_by(1e-7) - moved_by(-1e-7)) / 2e-7).epsilon(1e-5).margin(1e-6);
    CHECK(value(dot(dt::grad(loss)(in), direction)) == slope);
    if (size.elements() < 100) CHECK(value(dt::jvp(loss, in, direction).second) == slope);
  };
  for (const std::string& op : square_ops) check_op(op, {4, 4});
  for (const std::string& op : oblong_ops) {
    check_op(op, {5, 3});
    check_op(op, {3, 5});
    if (dtype == DType::f64) check_op(op, {853, 5});
  }
  if (dtype == DType::f64) return;
  for (const char* op : {"cholesky", "solve", "slogdet"}) check_op(op, {67, 67});
}

TEST_CASE_METHOD(Algebra, "derivatives nest, and exist where singular values repeat", "[linalg]") {
  // log det(t a) is 2 log t and a constant.
  const Tensor a = given({2, 2}, {1, 2, 3, 4});
  const auto logarithm = [&](const Tensor& t) { return la::slogdet(a * t).logabsdet; };
  check(dt::grad(dt::grad(logarithm))(given({}, {2})), {}, {-0.5});
  const auto solved = [](const Tensor& x) { return dt::sum(la::inv(x)); };
  check(dt::vmap(dt::grad(solved))(given({2, 1, 1}, {1, 2})), {2, 1, 1}, {-1, -0.25});

  const Tensor identity = given({3, 2}, {1, 0, 0, 1, 0, 0});
  check(dt::grad([](const Tensor& x) { return dt::sum(la::svdvals(x)); })(identity), {3, 2}, {1, 0, 0, 1, 0, 0});
}

TEST_CASE_METHOD(Algebra, "a matrix that is singular or not positive definite says where", "[linalg]") {
  const int n = GENERATE(5, 71);
  const int bad = n - 3;
  Dense a = Dense::definite(dice, n, DType::f64, 10);
  const Tensor good = split(a.as(DType::f64));
  const Tensor b = dt::ones(cpu, {n}, DType::f64, Layout(mesh, "x"));
  a(bad, bad) = -1;
  CHECK_THROWS_WITH(la::cholesky(split(a.as(DType::f64))),
                    Contains("not positive definite") && Contains(fmt::format("row {} ", bad)));
  a(bad, bad) = std::nan("");
  CHECK_THROWS_WITH(la::cholesky(split(a.as(DType::f64))), Contains(fmt::format("row {} ", bad)));

  for (int i = 0; i < n; ++i) a(i, bad) = 0;
  const Tensor singular = split(a.as(DType::f64));
  CHECK_THROWS_WITH(la::solve(singular, b), Contains("singular") && Contains(fmt::format("column {} ", bad)));
  CHECK_THROWS_WITH(la::solve_triangular(singular, b), Contains(fmt::format("row {}.", bad)));
  CHECK_THROWS_WITH(dt::compile(cpu, [](const Tensor& x) { return la::inv(x); })(dt::stack({good, singular}, 0)),
                    Contains("inv: matrix 1 of the batch") && Contains(fmt::format("column {} ", bad)));
  for (int i = 0; i < n; ++i) a(i, bad) = a(i, 0) * 3.0;
  CHECK_THROWS_WITH(la::lstsq(split(a.as(DType::f64)), b), Contains(fmt::format("column {} depends", bad)));
}

TEST_CASE_METHOD(Algebra, "operands that do not fit are refused, and NaN gives NaN", "[linalg]") {
  const Tensor square = given({2, 2}, {1, 0, 0, 1});
  CHECK_THROWS_WITH(la::qr(given({2}, {1, 2})), Contains("rank of 2"));
  CHECK_THROWS_WITH(la::cholesky(given({1, 2}, {1, 2})), Contains("must be square"));
  CHECK_THROWS_WITH(la::solve(square, given({3}, {1, 2, 3})), Contains("a has 2 rows, but b has 3"));
  CHECK_THROWS_WITH(la::solve(square, given({}, {1})), Contains("rank 0"));
  CHECK_THROWS_WITH(la::lstsq(square, square, {.rcond = -1}), Contains("rcond is -1"));
  CHECK(dt::to_host(dt::all(dt::isnan(la::solve(given({2, 2}, {0, 2, std::nan(""), 4}), square)))).item<bool>());
  for (const int n : {2, 11}) {
    Dense a = Dense::identity(n);
    a(1, 0) = std::nan("");
    for (const char* op : {"svdvals", "eigvalsh", "det", "inv"}) {
      CAPTURE(op, n);
      CHECK(std::isnan(Dense(dt::to_host(run_op(op, Tensors{split(a.as(DType::f64))})[0])).norm()));
    }
  }
}

TEST_CASE_METHOD(Algebra, "a reproducible runtime gives the same bits on any mesh", "[linalg]") {
  const dt::Runtime<dt::Cpu> exact({.devices = 6, .reproducible = true});
  const auto check_op = [&](const std::string& op, const Shape& size, DType dtype) {
    const HostTensors in = operands_for(dice, op, size, dtype, 100);
    const auto values_and_gradient = [&](const Layout& layout) {
      HostTensors found = results_on(exact, layout, op, in);
      Tensors operands;
      for (const HostTensor& x : in) operands.push_back(dt::distribute(exact, x, layout));
      const auto loss = [&](const Tensors& x) { return dt::sum(dt::real(dt::sin(run_op(op, x)[0]))); };
      found.push_back(dt::to_host(dt::grad(loss)(operands)[0]));
      return found;
    };
    const HostTensors want = values_and_gradient(Layout(Mesh("x=1"), "-,-"));
    for (const Layout& layout : {Layout(mesh, "x,y"), Layout(Mesh("x=5"), "x,-")}) {
      CAPTURE(op, size, layout);
      const HostTensors got = values_and_gradient(layout);
      for (std::size_t i = 0; i < want.size(); ++i) CHECK(std::ranges::equal(got[i].bytes(), want[i].bytes()));
    }
  };
  for (const std::string& op : square_ops) check_op(op, {7, 7}, DType::c64);
  for (const char* op : {"cholesky", "lu", "qr", "solve"}) check_op(op, {67, 67}, DType::f64);
  for (const std::string& op : oblong_ops) check_op(op, {853, 5}, DType::f32);
}
