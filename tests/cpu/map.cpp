#include <bit>
#include <dtensor/graph/views.hpp>
#include <numeric>

#include "harness.hpp"

namespace cpu_test {
namespace {

using enum ScalarOp;
using dt::detail::Domain;

/// One op on inputs of `dtype`.
Expression single(ScalarOp op, DType dtype, DType result) {
  Expression expression;
  for (int i = 0; i < arity(op); ++i) {
    expression.terms.push_back({input, op == select && i == 0 ? DType::boolean : dtype, {}, i});
  }
  expression.terms.push_back({op, result, {0, 1, 2}});
  expression.results = {arity(op)};
  return expression;
}

bool takes(ScalarOp op, DType dtype) {
  if (arity(op) == 0 || op == cast || op == check_range) return false;
  if (op == shift_right) return dtype == DType::i32 || dtype == DType::i64;
  if (op == threefry) return dtype == DType::i64;
  // There are no complex numbers of 16-bit floats.
  return dt::detail::row_of(op).domain.has(register_type(dtype)) && (op != complex || !dt::detail::is_half(dtype));
}

/// Whether `op` is more than a few steps that each round correctly.
bool is_approximate(ScalarOp op, DType dtype) {
  const bool is_series = dt::detail::row_of(op).domain.below == Domain::Below::made_float && op != divide;
  return is_series || op == pow || (op == abs && is_complex(dtype));
}

void check_map(dt::Cpu& cpu, Arrays& arrays, const Expression& expression, const std::vector<View>& inputs,
               const std::vector<View>& outputs, double tolerance = 0, const std::vector<Scalar>& scalars = {}) {
  std::vector<std::vector<Scalar>> columns;
  for (const View& view : inputs) columns.push_back(arrays.values(view));
  std::vector<std::vector<Scalar>> want(outputs.size());
  std::vector<Scalar> elements(inputs.size());
  for_each_index(outputs[0].shape, [&](Shape at) {
    for (std::size_t i = 0; i < inputs.size(); ++i) elements[i] = columns[i][want[0].size()];
    for (int d = 0; d < at.rank(); ++d) at[d] += outputs[0].origin[d];
    const std::vector<Scalar> results = evaluate(expression, elements, scalars, at);
    for (std::size_t i = 0; i < outputs.size(); ++i) want[i].push_back(results[i]);
  });
  arrays.run(cpu, Map{expression}, inputs, outputs, scalars);
  for (std::size_t i = 0; i < outputs.size(); ++i) arrays.expect(outputs[i], want[i], tolerance);
}

/// Adds an op that rounds correctly, on earlier terms.
void add_random_op(Arrays& arrays, std::vector<Term>& terms) {
  const DType dtype = arrays.any_dtype();
  const ScalarOp op = arrays.one_of({negative, abs, add, subtract, multiply, maximum, less, select, bit_xor});
  if (!takes(op, dtype)) return;
  Term term{op, result_dtype(op, dtype)};
  for (int i = 0; i < arity(op); ++i) {
    const auto earlier = static_cast<int>(arrays.between(0, std::ssize(terms) - 1));
    term.operands[i] = static_cast<int>(terms.size());
    terms.push_back({cast, op == select && i == 0 ? DType::boolean : dtype, {earlier}});
  }
  terms.push_back(term);
}

/// The largest error of `op` in units in the last place of `T`, over `low` to `high` or that range of exponents.
template <class T>
double worst_error(dt::Cpu& cpu, ScalarOp op, double low, double high, bool exponents) {
  constexpr DType dtype = dt::dtype_of<T>;
  constexpr Index count = 1500;
  Arrays arrays(7);
  const View x = arrays.dense(dtype, {count});
  const View y = arrays.dense(dtype, {count});
  View reversed = x;
  reversed.offset += (count - 1) * size_of(dtype);
  reversed.strides = {-1};
  auto* in = reinterpret_cast<T*>(arrays.frame().address(x));
  const auto* out = reinterpret_cast<const T*>(arrays.frame().address(y));
  for (Index i = 0; i < count; ++i) {
    const double value = arrays.real(low, high);
    in[i] = static_cast<T>(exponents ? std::exp2(value) * arrays.one_of({-1, 1}) : value);
  }
  cpu.run(cpu.compile({{{"test", Map{single(op, dtype, dtype)}, {{0, {x, reversed}, {y}}}}}, 2}), arrays.frame());
  double worst = 0;
  for (Index i = 0; i < count; ++i) {
    const auto exact = scalar::apply<long double>(op, in[i], in[count - 1 - i]);
    const auto want = static_cast<T>(exact);
    if (!std::isfinite(want) || !std::isfinite(out[i])) {
      if (!agrees(out[i], want)) return INFINITY;
      continue;
    }
    T size = std::abs(op == gelu || op == gelu_tanh ? in[i] : want);
    if (op == logaddexp) size = std::max(size, T{1});
    const T ulp = std::nextafter(size, std::numeric_limits<T>::infinity()) - size;
    worst = std::max(worst, static_cast<double>(std::abs(out[i] - exact) / ulp));
  }
  return worst;
}

}  // namespace

TEST_CASE("the scalar functions give known answers", "[map]") {
  // From the known-answer tests of Random123.
  CHECK(scalar::threefry(0, 0) == 0x99ba4efe6b200159U);
  CHECK(scalar::threefry(0x0370734413198a2eU, 0x85a308d3243f6a88U) == 0x483df7a0c4923a9cU);
  CHECK(evaluate(remainder, DType::i32, -7, 3).bits() == 2);
  CHECK(evaluate(remainder, DType::f32, 7.0, -3.0).as<double>() == -2);
  CHECK(evaluate(floor_divide, DType::i64, -7, 2).bits() == -4);
  CHECK(evaluate(floor_divide, DType::i64, 7, 0).bits() == 0);
  CHECK(evaluate(floor_divide, DType::i64, INT64_MIN, -1).bits() == INT64_MIN);
  CHECK(evaluate(floor_divide, DType::f64, 1.0, 0.1).as<double>() == 9);
  CHECK(evaluate(pow, DType::i8, 3, 5).bits() == -13);
  CHECK(evaluate(shift_right, DType::i32, -1, 28).bits() == 15);
  CHECK(evaluate(round, DType::f32, 2.5).as<double>() == 2);
  CHECK(evaluate(gelu, DType::f64, 1.0).as<double>() == Approx(0.8413447461).epsilon(1e-9));
  CHECK(evaluate(gelu_tanh, DType::f64, 1.0).as<double>() == Approx(0.8411919906).epsilon(1e-9));
  const double rise = scalar::apply(gelu_tanh, 0.70001) - scalar::apply(gelu_tanh, 0.69999);
  CHECK(scalar::apply(gelu_tanh_slope, 0.7) == Approx(rise / 2e-5).epsilon(1e-8));
  CHECK(combine(Reduction::sum, DType::boolean, true, true) == Scalar(true));
  CHECK(std::isnan(combine(Reduction::min, DType::f16, 1.0, std::nan("")).as<double>()));
}

TEST_CASE("every scalar op agrees with its definition in every dtype", "[map]") {
  for_each_isa([](dt::Cpu& cpu) {
    for (const ScalarOp op : all_scalar_ops) {
      for (const DType dtype : dt::all_dtypes) {
        if (!takes(op, dtype)) continue;
        CAPTURE(op, dtype);
        Arrays arrays(static_cast<int>(op));
        const Expression expression = single(op, dtype, result_dtype(op, dtype));
        const Shape shape{is_float(dtype) && (op == pow || op == remainder || op == atan2) ? 2003 : 131};
        std::vector<View> inputs;
        for (int i = 0; i < arity(op); ++i) {
          const View& view = inputs.emplace_back(arrays.dense(expression.terms[i].dtype, shape));
          for (Index k = 0; k < shape[0]; ++k) arrays.set(view, {k}, arrays.any_value(view.dtype, true));
        }
        check_map(cpu, arrays, expression, inputs, {arrays.dense(result_dtype(op, dtype), shape)},
                  is_approximate(op, dtype) ? tolerance_of(dtype) : 0);
      }
    }
  });
}

TEST_CASE("the vector functions stay within their stated error", "[map][accuracy]") {
  const std::pair<ScalarOp, double> bounds[] = {
      {exp, 2},   {expm1, 3},   {log, 2},  {log1p, 3},     {sin, 3},   {cos, 3},      {tanh, 4},
      {erf, 3},   {sigmoid, 4}, {gelu, 4}, {gelu_tanh, 4}, {atan, 4},  {exp2, 2},     {log2, 3},
      {log10, 3}, {tan, 4},     {asin, 4}, {acos, 4},      {sinh, 4},  {cosh, 4},     {asinh, 4},
      {acosh, 4}, {atanh, 4},   {erfc, 8}, {atan2, 4},     {hypot, 2}, {logaddexp, 4}};
  for_each_isa([&](dt::Cpu& cpu) {
    for (const auto& [op, ulps] : bounds) {
      CAPTURE(op);
      for (const double size : {1.0, 6.0, 110.0, 750.0, 2e6}) {
        CHECK(worst_error<float>(cpu, op, -size, size, false) <= ulps);
        CHECK(worst_error<double>(cpu, op, -size, size, false) <= ulps);
      }
      CHECK(worst_error<float>(cpu, op, -149, 127, true) <= ulps);
      CHECK(worst_error<double>(cpu, op, -1074, 1023, true) <= ulps);
    }
  });
}

TEST_CASE("atan2 and pow stay within their stated error", "[map][accuracy]") {
  for_each_isa([](dt::Cpu& cpu) {
    for (const auto& [op, ulps] : {std::pair{atan2, 4.0}, {pow, 1.0}}) {
      CHECK(worst_error<float>(cpu, op, -8, 8, false) <= ulps);
      CHECK(worst_error<float>(cpu, op, -10, 6, true) <= ulps);
    }
  });
}

/// Checks that `op` gives the very numbers of its definition.
template <class T>
void check_exactly(dt::Cpu& cpu, ScalarOp op, const std::vector<T>& left, const std::vector<T>& right) {
  constexpr DType dtype = dt::dtype_of<T>;
  Arrays arrays(0);
  const Shape shape{std::ssize(right), std::ssize(left)};
  const View x = arrays.dense(dtype, shape);
  const View y = arrays.dense(dtype, shape);
  for_each_index(shape, [&](const Shape& at) {
    arrays.set(x, at, left[at[1]]);
    arrays.set(y, at, right[at[0]]);
  });
  CAPTURE(op, dtype);
  const std::vector<View> inputs = arity(op) == 2 ? std::vector{x, y} : std::vector{x};
  check_map(cpu, arrays, single(op, dtype, dtype), inputs, {arrays.dense(dtype, shape)});
}

TEST_CASE("quotients and remainders are exact, however large", "[map]") {
  for_each_isa([](dt::Cpu& cpu) {
    const auto check = [&]<class T>(std::vector<T> values) {
      for (const T value : std::vector(values)) values.push_back(static_cast<T>(-value));
      for (const ScalarOp op : {floor_divide, remainder, fmod}) check_exactly(cpu, op, values, values);
    };
    check(std::vector<float>{0, 0.1F, 0.3F, 1, 2.5F, 3, 7, 2097151, 1e7F, 1e-40F, 3e38F, INFINITY, NAN});
    check(std::vector<double>{0, 0.1, 0.3, 1, 2.5, 3, 7, 1e15, 1e17, 1e-310, 1.7e308, INFINITY, NAN});
    check(std::vector<std::int32_t>{0, 1, 2, 3, 7, 1000, 46341, 2147483647, -2147483647});
    constexpr Index large = Index{1} << 51;
    check(std::vector<Index>{0, 1, 2, 3, 7, 1000003, large / 2 + 1, large - 1, large + 1, large * 4000 + 1});
  });
}

TEST_CASE("powers and logarithms that are whole numbers come out exactly", "[map]") {
  for_each_isa([](dt::Cpu& cpu) {
    const auto check = [&]<class T>(T, int most_tens) {
      std::vector<T> wholes;
      std::vector<T> twos;
      std::vector<T> tens{1};
      for (int i = -140; i < 128; ++i) twos.push_back(std::ldexp(T{1}, static_cast<int>(wholes.emplace_back(i))));
      while (std::ssize(tens) <= most_tens) tens.push_back(tens.back() * 10);
      check_exactly<T>(cpu, exp2, wholes, {0});
      check_exactly<T>(cpu, log2, twos, {0});
      check_exactly<T>(cpu, log10, tens, {0});
      check_exactly<T>(cpu, hypot, {3, 0, -3, INFINITY, NAN}, {4, 0, -INFINITY});
      check_exactly<T>(cpu, pow, {0, T{-0.0}, 1, 4, -4, 0.25, INFINITY, -INFINITY, NAN}, {2, 3, 1, -1, 0.5, -0.5, 0});
    };
    check(0.0F, 10);
    check(0.0, 22);
  });
}

TEST_CASE("functions keep the sign of zero", "[map]") {
  for_each_isa([](dt::Cpu& cpu) {
    for (const ScalarOp op :
         {floor, ceil, trunc, round, atan, expm1, log1p, sqrt, sin, tanh, erf, sign, tan, asin, sinh, asinh, atanh}) {
      Arrays arrays(0);
      const View x = arrays.input(DType::f32, {}, [&] { return -0.0; });
      arrays.run(cpu, Map{single(op, DType::f32, DType::f32)}, {x}, {x});
      CHECK(arrays.get(x, {}) == Scalar(-0.0));
    }
  });
}

TEST_CASE("a value does not depend on where in a view it is", "[map]") {
  for_each_isa([](dt::Cpu& cpu) {
    for (const ScalarOp op : {exp, log, sin, tanh, gelu, gelu_tanh}) {
      Arrays arrays(0);
      const View x = arrays.dense(DType::f32, {37});
      for (Index i = 0; i < 37; ++i) arrays.set(x, {i}, 0.7312);
      arrays.run(cpu, Map{single(op, DType::f32, DType::f32)}, {x}, {x});
      arrays.expect(x, std::vector(37, arrays.get(x, {0})));
    }
  });
}

TEST_CASE("fused formulas agree with their definition under any strides", "[map]") {
  for_each_isa([](dt::Cpu& cpu) {
    for (int seed = 0; seed < 120; ++seed) {
      CAPTURE(seed);
      Arrays arrays(seed);
      const Shape shape = arrays.any_shape(arrays.between(0, 4), seed % 10 == 0 ? 3000 : 200);
      Expression expression{.terms = {{constant, arrays.any_dtype(), {}, 2.7},
                                      {parameter, arrays.any_dtype(), {}, 1},
                                      {index, DType::i64, {}, 0}},
                            .index_weights = {dt::detail::row_major_strides(shape)}};
      std::vector<View> inputs;
      for (int i = 0; i < 3; ++i) {
        inputs.push_back(arrays.input(arrays.any_dtype(), shape, true));
        expression.terms.push_back({input, inputs[i].dtype, {}, i});
      }
      for (Index ops = arrays.between(0, 8); ops > 0; --ops) add_random_op(arrays, expression.terms);
      const auto last = static_cast<int>(expression.terms.size()) - 1;
      expression.results = {last, static_cast<int>(arrays.between(0, last))};
      std::vector<View> outputs{arrays.output(expression.terms[last].dtype, shape),
                                arrays.output(arrays.any_dtype(), shape)};
      for (Index& start : outputs[0].origin) start = arrays.between(0, 5);
      if (!inputs[0].strides.contains(0) && seed % 2 == 0) outputs[1] = inputs[0];
      check_map(cpu, arrays, expression, inputs, outputs, 0, {0, -3.25});
    }
  });
}

TEST_CASE("a result that is written past the caches is whole, wherever it starts and ends", "[map]") {
  const Index count = (Index{1} << 21) + 1029;
  const Index misaligned = GENERATE(0, 1);
  std::vector<double> x(count);
  std::iota(x.begin(), x.end(), 0);
  std::vector<double> sums(count + 10, -1);
  const auto first = static_cast<Index>(8 - std::bit_cast<std::uintptr_t>(sums.data()) / 8 % 8) + misaligned;
  dt::backend::Buffer buffers[] = {{.data = reinterpret_cast<std::byte*>(x.data()), .bytes = x.size() * 8},
                                   {.data = reinterpret_cast<std::byte*>(sums.data()), .bytes = sums.size() * 8}};
  const std::vector<dt::backend::Buffer*> both{buffers, buffers + 1};
  const View in{0, 0, 0, DType::f64, {count}, {1}, {0}};
  const View out{0, 1, 8 * first, DType::f64, {count}, {1}, {0}};
  dt::Cpu cpu;
  cpu.run(cpu.compile({{{"test", dt::backend::Move{}, {{0, {in, in}, {out}}}}}, 2}), {both, {}});
  CHECK(std::ranges::equal(x, std::span(sums).subspan(first, count), [](double a, double b) { return 2 * a == b; }));
  CHECK((sums[first - 1] == -1 && sums[first + count] == -1));
}

TEST_CASE("either operand of arithmetic may be one number, or one for each long row", "[map]") {
  for_each_isa([](dt::Cpu& cpu) {
    Arrays arrays(0);
    const Shape shape{3, 150};
    for (const ScalarOp op : {add, subtract, multiply, divide, maximum, minimum}) {
      for (int variant = 0; variant < 8; ++variant) {
        CAPTURE(op, variant);
        const DType dtype = variant < 4 ? DType::f32 : DType::f64;
        std::vector<View> inputs{arrays.input(dtype, shape, true), arrays.input(dtype, shape, true)};
        Shape& strides = inputs[variant % 2].strides;
        strides = {variant % 4 < 2 ? strides[0] : 0, 0};
        check_map(cpu, arrays, single(op, dtype, dtype), inputs, {arrays.dense(dtype, shape)});
      }
    }
  });
}

TEST_CASE("chains of arithmetic round as their steps do, in place too", "[map]") {
  for_each_isa([](dt::Cpu& cpu) {
    for (int seed = 0; seed < 60; ++seed) {
      CAPTURE(seed);
      Arrays arrays(seed);
      const DType dtype = arrays.one_of({DType::f32, DType::f64});
      const Shape shape{2, arrays.one_of({3, 31, 128, 150})};
      std::vector<View> inputs{arrays.dense(dtype, shape), arrays.input(dtype, shape), arrays.input(dtype, shape)};
      for_each_index(shape, [&](const Shape& at) { arrays.set(inputs[0], at, arrays.real(-1, 1)); });
      inputs[2].strides[1] = 0;
      Expression chain{
          {{input, dtype, {}, 0}, {input, dtype, {}, 1}, {input, dtype, {}, 2}, {constant, dtype, {}, 0.3}}};
      const auto add_term = [&](ScalarOp op, int a, int b) {
        chain.terms.push_back({op, dtype, {a, b}});
        return static_cast<int>(chain.terms.size()) - 1;
      };
      const auto leaf = [&] { return static_cast<int>(arrays.between(0, 3)); };
      int value = leaf();
      for (Index links = arrays.one_of({2, 5, 20}); links > 0; --links) {
        int other = arrays.between(0, 2) == 0 ? add_term(multiply, leaf(), leaf()) : leaf();
        if (arrays.between(0, 1) == 0) std::swap(value, other);
        value = add_term(arrays.one_of({add, subtract, multiply}), value, other);
      }
      chain.results = {value};
      check_map(cpu, arrays, chain, inputs, {seed % 2 == 0 ? inputs[0] : arrays.output(dtype, shape)});
    }
  });
}

TEST_CASE("a map may swap two arrays in place", "[map]") {
  dt::Cpu cpu;
  Arrays arrays(0);
  const View a = arrays.dense(DType::i32, {50});
  const View b = arrays.dense(DType::i32, {50});
  arrays.set(a, {3}, 9);
  check_map(cpu, arrays, {{{input, DType::i32, {}, 0}, {input, DType::i32, {}, 1}}, {1, 0}}, {a, b}, {a, b});
}

TEST_CASE("an index out of range fails the call and names the range", "[map]") {
  dt::Cpu cpu;
  Arrays arrays(0);
  const View ids = arrays.input(DType::i64, {5}, [&] { return 12; });
  const Expression expression{{{input, DType::i64, {}, 0},
                               {constant, DType::i64, {}, -4},
                               {parameter, DType::i64, {}, 0},
                               {check_range, DType::i64, {0, 1, 2}}},
                              {3}};
  const View out = arrays.dense(DType::i64, {5});
  CHECK_THROWS_WITH(arrays.run(cpu, Map{expression}, {ids}, {out}, std::vector<Scalar>{12}),
                    mentions("test on device 0: 12 is outside [-4, 12)"));
  check_map(cpu, arrays, expression, {ids}, {out}, 0, {13});
}

TEST_CASE("a move copies between any dtypes and strides", "[move]") {
  for_each_isa([](dt::Cpu& cpu) {
    constexpr int count = std::size(dt::all_dtypes);
    for (int seed = 0; seed < 2 * count * count; ++seed) {
      CAPTURE(seed);
      Arrays arrays(seed);
      const Shape shape = arrays.any_shape(arrays.between(0, 3), 900);
      const View from = arrays.input(dt::all_dtypes[seed % count], shape, true);
      const View to = arrays.output(seed < count * count ? dt::all_dtypes[seed / count] : from.dtype, shape);
      arrays.run(cpu, Move{}, {from}, {to});
      arrays.expect(to, arrays.values(from));
    }
  });
}

TEST_CASE("a move reads rows backwards, or every other element, and nothing past them", "[move]") {
  for_each_isa([](dt::Cpu& cpu) {
    for (const DType dtype : {DType::f32, DType::f64}) {
      for (const Index columns : {4, 8, 16, 17, 47}) {
        Arrays arrays(0);
        const View all = arrays.dense(dtype, {2, 2 * columns - 1});
        for_each_index(all.shape, [&](const Shape& at) { arrays.set(all, at, arrays.real(-1, 1)); });
        View skipping = all;
        std::tie(skipping.shape[1], skipping.strides[1]) = std::pair(columns, 2);
        for (const View& from : {skipping, dt::detail::reversed(all, 1)})
          check_map(cpu, arrays, {{{input, dtype, {}, 0}}, {0}}, {from}, {arrays.dense(dtype, from.shape)});
      }
    }
  });
}

TEST_CASE("every 16-bit float converts to f32 and back exactly", "[move]") {
  for_each_isa([](dt::Cpu& cpu) {
    for (const DType dtype : {DType::f16, DType::bf16}) {
      Arrays arrays(0);
      const View all = arrays.dense(dtype, {65536});
      const View wide = arrays.dense(DType::f32, {65536});
      std::iota(reinterpret_cast<std::uint16_t*>(arrays.frame().address(all)),
                reinterpret_cast<std::uint16_t*>(arrays.frame().address(all)) + 65536, 0);
      const std::vector<Scalar> want = arrays.values(all);
      arrays.run(cpu, Move{}, {all}, {wide});
      arrays.run(cpu, Move{}, {wide}, {all});
      arrays.expect(wide, want);
      arrays.expect(all, want);
    }
  });
}

TEST_CASE("a double just past a tie rounds to 16 bits once", "[move]") {
  for_each_isa([](dt::Cpu& cpu) {
    for (const auto& [dtype, step] : {std::pair{DType::f16, 0x1p-10}, {DType::bf16, 0x1p-7}}) {
      Arrays arrays(0);
      const View from = arrays.dense(DType::f64, {3});
      const View to = arrays.dense(dtype, {3});
      arrays.set(from, {0}, 1 + step / 2 + 0x1p-40);
      arrays.set(from, {1}, -1 - step * 1.5 + 0x1p-40);
      arrays.set(from, {2}, 1 + step / 2);
      arrays.run(cpu, Move{}, {from}, {to});
      arrays.expect(to, {1 + step, -1 - step, 1.0});
    }
  });
}

TEST_CASE("a transposition that spans several threads' chunks moves every element", "[move]") {
  for_each_isa([](dt::Cpu& cpu) {
    Arrays arrays(0);
    View from = arrays.dense(DType::i64, {2, 301, 290});
    const View to = arrays.dense(DType::i64, {2, 290, 301});
    auto* in = reinterpret_cast<Index*>(arrays.frame().address(from));
    const auto* out = reinterpret_cast<const Index*>(arrays.frame().address(to));
    const Index count = to.shape.elements();
    std::iota(in, in + count, 0);
    from.shape = to.shape;
    from.strides = {301 * 290, 1, 290};
    arrays.run(cpu, Move{}, {from}, {to});
    Index wrong = 0;
    for (Index i = 0; i < count; ++i) wrong += out[i] != i / 87290 * 87290 + i % 301 * 290 + i / 301 % 290 ? 1 : 0;
    CHECK(wrong == 0);
  });
}

TEST_CASE("a copy that is too large for the caches moves rows at any alignment, and nothing between them", "[move]") {
  constexpr Index rows = 4200;
  constexpr Index columns = 4001;
  constexpr Index stride = columns + 2;
  std::string from(rows * columns, 0);
  for (Index i = 0; i < 251; ++i) from[i] = static_cast<char>(i);
  for (Index done = 251; done < rows * columns; done *= 2)
    from.copy(&from[done], std::min(done, rows * columns - done));
  std::string want(rows * stride, '-');
  for (Index r = 0; r < rows; ++r) from.copy(&want[r * stride], columns, r * columns);
  for_each_isa([&](dt::Cpu& cpu) {
    std::string to(want.size(), '-');
    Buffer source{reinterpret_cast<std::byte*>(from.data()), from.size()};
    Buffer target{reinterpret_cast<std::byte*>(to.data()), to.size()};
    const std::array buffers{&source, &target};
    const Task task{0,
                    {{0, 0, 0, DType::u8, {rows, columns}, {columns, 1}, {0, 0}}},
                    {{0, 1, 0, DType::u8, {rows, columns}, {stride, 1}, {0, 0}}}};
    cpu.run(cpu.compile({{{"copy", Move{}, {task}}}, 2}), {buffers});
    CHECK((to == want));
  });
}

TEST_CASE("a move combines any number of inputs in order", "[move]") {
  for_each_isa([](dt::Cpu& cpu) {
    for (int seed = 0; seed < 80; ++seed) {
      CAPTURE(seed);
      Arrays arrays(seed);
      const auto reduction = all_reductions[seed % 4];
      const DType dtype = arrays.any_dtype();
      const Shape shape = arrays.any_shape(2, 100);
      std::vector<View> inputs(arrays.one_of({0, 2, 3, 40}));
      std::vector<Scalar> want(shape.elements());
      for (View& view : inputs) {
        view = arrays.input(dtype, shape, seed % 3 == 0);
        const std::vector<Scalar> values = arrays.values(view);
        for (std::size_t i = 0; i < want.size(); ++i) {
          want[i] = &view == inputs.data() ? values[i] : combine(reduction, dtype, want[i], values[i]);
        }
      }
      const View to = arrays.output(arrays.any_dtype(), shape);
      arrays.run(cpu, Move{reduction}, inputs, {to});
      arrays.expect(to, want);
    }
  });
}

}  // namespace cpu_test
