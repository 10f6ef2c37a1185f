// LAPACK's own test ratios: each residual, in units of the rounding that its size allows, is under 30.
#include "linalg/fixture.hpp"
#include "support/toy_backend.hpp"

namespace {

using Runner = std::function<HostTensors(std::string_view op, const HostTensors&)>;

/// The required kernels alone, at the CPU's speed.
struct BareCpu : dt::Cpu {
  using Cpu::Cpu;
  static bool supports(const dt::backend::Kernel& /*kernel*/) { return false; }
};

class Ratios {
 public:
  Ratios(Runner runner, DType type, double cond) : run_(std::move(runner)), dtype_(type), condition_(cond) {}

  void check_square(std::int64_t n, std::int64_t sides) {
    check_cholesky(n);
    for (const char* op : {"solve", "solve_lower", "solve_upper", "solve_unit"}) check_solve(op, n, sides);
    check_inverse(n);
    check_eigh(operands_for(dice_, "eigh", {n, n}, dtype_, condition_)[0]);
    check_any_shape(n, n);
  }

  void check_any_shape(std::int64_t m, std::int64_t n) {
    const HostTensors in = operands_for(dice_, "lstsq", {m, n}, dtype_, condition_);
    CAPTURE(m, n, dtype_, condition_);
    check_factors(in[0]);
    const Dense a = in[0];
    const Dense x = run_("lstsq", in)[0];
    const Dense residual = Dense(in[1]) - a * x;
    const double scale = a.norm() * x.norm() + Dense(in[1]).norm();
    CHECK((m > n ? ratio(a.adjoint() * residual, a.norm() * scale, m) : ratio(residual, scale, n)) < threshold);
  }

  void check_eigh(const Dense& a) {
    const std::int64_t n = a.rows;
    CAPTURE(n, dtype_, condition_);
    const HostTensors pairs = run_("eigh", {spoiled(a, true)});
    const Dense vectors = pairs[1];
    const Dense hermitian = a.triangle(true) - (Dense(n, n) - (a.adjoint() - a.adjoint().triangle(true)));
    CHECK(ratio(hermitian * vectors - vectors * Dense::diagonal(pairs[0]), std::max(a.norm(), 1.0), n) < threshold);
    CHECK(orthogonality(vectors) < threshold);
    CHECK(std::ranges::is_sorted(pairs[0].astype(DType::f64).values<double>()));
  }

  /// Those that exist at any rank.
  void check_factors(const HostTensor& matrix) {
    const Dense a = matrix;
    const std::int64_t size = std::max(a.rows, a.columns);

    const HostTensors qr = run_("qr", {matrix});
    const Dense r = qr[1];
    CHECK(ratio(a - Dense(qr[0]) * r, a.norm(), size) < threshold);
    CHECK(orthogonality(qr[0]) < threshold);
    CHECK((r - r.triangle(false)).norm() == 0);
    for (std::int64_t i = 0; i < r.rows; ++i) REQUIRE(r(i, i) == std::abs(r(i, i)));

    const HostTensors lu = run_("lu", {matrix});
    const Dense l = lu[0];
    Dense reordered = a;
    std::vector<bool> seen(a.rows);
    for (std::int64_t i = 0; const std::int64_t row : lu[2].values<std::int64_t>()) {
      seen.at(row) = true;
      std::copy_n(&a.entries[row * a.columns], a.columns, &reordered(i++, 0));
    }
    CHECK(std::ranges::count(seen, true) == a.rows);
    CHECK(ratio(reordered - l * Dense(lu[1]), a.norm(), a.columns) < threshold);
    CHECK((l - l.triangle(true)).norm() + (Dense(lu[1]) - Dense(lu[1]).triangle(false)).norm() == 0);
    CHECK(std::ranges::all_of(l.entries, [&](Complex z) { return std::abs(z) <= (is_complex(dtype_) ? 1.415 : 1); }));

    const HostTensors svd = run_("svd", {matrix});
    CHECK(ratio(a - Dense(svd[0]) * (Dense::diagonal(svd[1]) * Dense(svd[2])), a.norm(), size) < threshold);
    CHECK(orthogonality(svd[0]) < threshold);
    CHECK(orthogonality(Dense(svd[2]).adjoint()) < threshold);
    const auto values = svd[1].astype(DType::f64).values<double>();
    CHECK((std::ranges::is_sorted(values, std::greater()) && values[values.size() - 1] >= 0));
  }

 private:
  static constexpr double threshold = 30;

  [[nodiscard]] double ratio(const Dense& residual, double scale, std::int64_t size) const {
    const double unit = real_dtype(dtype_) == DType::f64 ? 0x1p-53 : 0x1p-24;
    return residual.norm() == 0 ? 0 : residual.norm() / scale / (static_cast<double>(size) * unit);
  }
  [[nodiscard]] double orthogonality(const Dense& q) const {
    return ratio(q.adjoint() * q - Dense::identity(q.columns), 1, q.rows);
  }
  /// With NaN where the op must not look.
  [[nodiscard]] HostTensor spoiled(const Dense& a, bool lower) const {
    return a.triangle(lower, std::nan("")).as(dtype_);
  }

  void check_cholesky(std::int64_t n) {
    const Dense a = operands_for(dice_, "cholesky", {n, n}, dtype_, condition_)[0];
    CAPTURE(n, dtype_, condition_);
    const Dense l = run_("cholesky", {spoiled(a, true)})[0];
    CHECK(ratio(a - l * l.adjoint(), a.norm(), n) < threshold);
    CHECK((l - l.triangle(true)).norm() == 0);
  }

  void check_solve(std::string_view op, std::int64_t n, std::int64_t sides) {
    HostTensors in = operands_for(dice_, op, {n, n}, dtype_, condition_, sides);
    CAPTURE(op, n, sides, dtype_, condition_);
    Dense a = in[0];
    if (op != "solve") {
      in[0] = spoiled(a, op != "solve_upper");
      a = a.triangle(op != "solve_upper");
    }
    for (std::int64_t i = 0; op == "solve_unit" && i < n; ++i) a(i, i) = 1;
    const Dense x = run_(op, in)[0];
    CHECK(ratio(Dense(in[1]) - a * x, a.norm() * x.norm(), 1) < threshold);
  }

  void check_inverse(std::int64_t n) {
    const HostTensors in = operands_for(dice_, "inv", {n, n}, dtype_, condition_);
    CAPTURE(n, dtype_, condition_);
    const Dense a = in[0];
    const Dense inverse = run_("inv", in)[0];
    CHECK(ratio(a * inverse - Dense::identity(n), a.norm() * inverse.norm(), n) < threshold);
    // The singular values are known, and so is their product.
    const Dense logarithm = run_("slogdet", in)[1];
    Dense wanted(1, 1);
    wanted(0, 0) = n > 1 ? -static_cast<double>(n) / 2 * std::log(condition_) : 0;
    CHECK(ratio(logarithm - wanted, condition_, n) < threshold);
  }

  Runner run_;
  DType dtype_;
  double condition_;
  Random dice_{7};
};

template <class B>
Ratios ratios_on(const dt::Runtime<B>& runtime, std::string_view mesh, std::string_view text, DType dtype,
                 double condition = 0) {
  const Layout layout(Mesh(mesh), text);
  const auto run = [=](std::string_view op, const HostTensors& in) { return results_on(runtime, layout, op, in); };
  return {run, dtype, condition > 0 ? condition : real_dtype(dtype) == DType::f64 ? 1e12 : 1e4};
}

}  // namespace

TEST_CASE("whole matrices pass LAPACK's ratios", "[linalg]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 1});
  const DType dtype = GENERATE(DType::f32, DType::f64, DType::c64, DType::c128);
  Ratios ratios = ratios_on(cpu, "x=1", "-,-", dtype);
  for (const int n : {1, 2, 7, 41}) ratios.check_square(n, 5);
  for (const auto& [m, n] : {std::pair(5, 1), {1, 5}, {37, 11}, {11, 37}}) ratios.check_any_shape(m, n);
}

TEST_CASE("split square matrices pass LAPACK's ratios", "[linalg]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 12});
  const auto [mesh, layout, dtype, sides] = GENERATE(table<std::string, std::string, DType, int>({
      {"x=2,y=3", "x,y", DType::f64, 71},
      {"x=2,y=3", "y,x", DType::c128, 2},
      {"x=4", "x,-", DType::f32, 1},
      {"x=3,y=4", "-,(y,x)", DType::f64, 1},
      {"x=2,y=2,z=2", "z,x", DType::c64, 19},
  }));
  CAPTURE(mesh, layout);
  ratios_on(cpu, mesh, layout, dtype).check_square(67, sides);
}

TEST_CASE("split tall and wide matrices pass LAPACK's ratios", "[linalg]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 18});
  const auto [mesh, layout, dtype, m, n] = GENERATE(table<std::string, std::string, DType, int, int>({
      {"x=5", "x,-", DType::f64, 1009, 7},
      {"x=18", "x,-", DType::c128, 1447, 3},
      {"x=2,y=3", "x,y", DType::f32, 2111, 2},
      {"x=2", "x,-", DType::f64, 14011, 5},
      {"x=2,y=3", "x,y", DType::c128, 131, 37},
      {"x=2,y=3", "y,x", DType::f64, 37, 131},
      {"x=3", "-,x", DType::f64, 7, 701},
      {"x=4", "x,-", DType::c64, 43, 101},
  }));
  CAPTURE(mesh, layout);
  ratios_on(cpu, mesh, layout, dtype).check_any_shape(m, n);
}

TEST_CASE("a backend with only the required kernels passes LAPACK's ratios", "[linalg]") {
  const DType dtype = GENERATE(DType::f32, DType::c128);
  const dt::Runtime<toy::Toy> toy({.devices = 2});
  Ratios tiny = ratios_on(toy, "x=2", "x,-", dtype);
  for (const int n : {1, 2, 5}) tiny.check_square(n, 2);
  tiny.check_any_shape(7, 3);
  const dt::Runtime<BareCpu> bare({.devices = 4});
  Ratios split = ratios_on(bare, "x=2,y=2", "x,y", dtype);
  split.check_square(67, 9);
  split.check_any_shape(601, 7);
}

TEST_CASE("factors are orthonormal at any rank and any scale", "[linalg]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 6});
  const dt::Runtime<BareCpu> bare({.devices = 1});
  const auto [m, n] = GENERATE(std::pair(13, 13), std::pair(1031, 5), std::pair(101, 43));
  Random dice(3);
  const Dense rank_two = Dense::random(dice, m, 2, DType::f64) * Dense::random(dice, 2, n, DType::f64);
  Dense ones(m, n);
  std::ranges::fill(ones.entries, 1);
  std::vector<Dense> matrices{Dense(m, n), ones, rank_two};
  for (const double scale : {1e-200, 1e200}) {
    for (Complex& entry : matrices.emplace_back(Dense::random(dice, m, n, DType::f64)).entries) entry *= scale;
  }
  for (const Dense& a : matrices) {
    CAPTURE(m, n, a(0, 0));
    ratios_on(cpu, "x=2,y=3", "x,y", DType::f64).check_factors(a.as(DType::f64));
    if (n < 20) ratios_on(bare, "x=1", "-,-", DType::f64).check_factors(a.as(DType::f64));
  }
}

TEST_CASE("eigenvalues that repeat, cluster or span many scales have orthonormal vectors", "[linalg]") {
  const dt::Runtime<dt::Cpu> cpu({.threads = 3});
  const int n = GENERATE(33, 64, 65, 150);
  const std::function<double(int, int)> entries[] = {
      [](int /*i*/, int /*j*/) { return 0; },
      [](int /*i*/, int /*j*/) { return 1; },
      [](int i, int j) { return i == j ? i % 3 : 0; },
      [](int i, int j) { return i == j + 1 ? 1 : 0; },
      [=](int i, int j) { return i + j == n - 1 ? 1 : 0; },
      [=](int i, int j) { return i == j       ? std::abs(i - n / 2)
                                 : i == j + 1 ? 1
                                              : 0; },  // Wilkinson's.
      [](int i, int j) { return 1.0 / (i + j + 1); },
      [](int i, int j) { return std::sin(i * j + 1) * std::pow(10, -(i + j)); },
      [=](int i, int j) { return std::sin(i * j + 1) * std::pow(10, i + j - 2 * n); },
      [](int i, int j) { return i / 20 == j / 20 ? std::cos(i * j) * 1e150 : 0; }};
  for (const auto& entry : entries) {
    CAPTURE(&entry - entries);
    Dense a(n, n);
    for (int i = 0; i < n * n; ++i) a(i / n, i % n) = entry(i / n, i % n);
    ratios_on(cpu, "x=1", "-,-", DType::f64).check_eigh(a);
  }
}

TEST_CASE("q stays orthonormal where what is left of a column underflows", "[linalg]") {
  const dt::Runtime<BareCpu> bare({.devices = 1});
  const DType dtype = GENERATE(DType::f32, DType::f64, DType::c64, DType::c128);
  for (const auto& [m, n] : {std::pair(130, 70), {600, 67}}) {
    Dense ones(m, n);
    std::ranges::fill(ones.entries, 1);
    ratios_on(bare, "x=1", "-,-", dtype).check_factors(ones.as(dtype));
  }
}

TEST_CASE("large matrices pass LAPACK's ratios", "[linalg][long]") {
  const dt::Runtime<dt::Cpu> cpu({.devices = 4});
  const dt::Runtime<BareCpu> bare({.devices = 1});
  ratios_on(cpu, "x=1", "-,-", DType::c128).check_square(311, 311);
  ratios_on(cpu, "x=2,y=2", "x,y", DType::f64).check_square(311, 311);
  ratios_on(bare, "x=1", "-,-", DType::f64).check_square(263, 3);
}
