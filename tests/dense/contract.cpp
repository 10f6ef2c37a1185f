// Operands are small whole numbers, so that every sum is exact whatever its order.
#include "dense/arrays.hpp"

namespace dense_test {
namespace {

using dt::backend::Contract;
using dt::backend::Expression;
using dt::backend::ScalarOp;

Shape joined(Shape all, const Shape& second, const Shape& third) {
  all.append(second);
  all.append(third);
  return all;
}

struct Sizes {
  Shape batch;
  Shape rows;
  Shape columns;
  Shape depth;

  [[nodiscard]] Contract kernel() const { return {batch.rank(), rows.rank(), columns.rank(), depth.rank()}; }
  [[nodiscard]] Shape a() const { return joined(batch, rows, depth); }
  [[nodiscard]] Shape b() const { return joined(batch, depth, columns); }
  [[nodiscard]] Shape c() const { return joined(batch, rows, columns); }

  [[nodiscard]] Values product(const Values& left, const Values& right) const {
    const Index m = rows.elements();
    const Index n = columns.elements();
    const Index k = depth.elements();
    Values result(c().elements());
    for (Index row = 0; row < batch.elements() * m; ++row) {
      double* const sums = result.data() + row * n;
      for (Index d = 0; d < k; ++d) {
        const double factor = left[row * k + d];
        const double* const from = right.data() + (row / m * k + d) * n;
        for (Index j = 0; j < n; ++j) sums[j] += factor * from[j];
      }
    }
    return result;
  }
};

Sizes random_sizes(Arrays& arrays) {
  const auto group = [&](Index least, Index most) {
    Shape sizes = Shape::filled(static_cast<int>(arrays.between(0, 2)), 0);
    for (Index& size : sizes) size = arrays.between(least, sizes.rank() == 1 ? most * most : most);
    return sizes;
  };
  return {group(1, 3), group(1, 5), group(1, 6), group(arrays.one_in(4) ? 0 : 1, 6)};
}

/// Two outputs, max(product + input 1, 0) * input 2 and product * the first scalar.
Expression two_results(DType dtype) {
  return {.terms = {{ScalarOp::input, dtype, {}, 0},
                    {ScalarOp::input, dtype, {}, 1},
                    {ScalarOp::input, dtype, {}, 2},
                    {ScalarOp::constant, dtype, {}, 0},
                    {ScalarOp::parameter, dtype, {}, 0},
                    {ScalarOp::add, dtype, {0, 1}},
                    {ScalarOp::maximum, dtype, {5, 3}},
                    {ScalarOp::multiply, dtype, {6, 2}},
                    {ScalarOp::multiply, dtype, {0, 4}}},
          .results = {7, 8}};
}

void check_product(Arrays& arrays, const Sizes& sizes, const View& a, const View& b, const View& c) {
  arrays.run(sizes.kernel(), {.inputs = {a, b}, .outputs = {c}});
  arrays.check(c, sizes.product(arrays.read(a), arrays.read(b)));
}

void check_epilogue(Arrays& arrays, const Sizes& sizes, const View& a, const View& b, const View& c) {
  const View addend = arrays.filled(arrays.place_anyhow(c.dtype, c.shape, true), 9);
  const View factor = arrays.filled(arrays.place_anyhow(c.dtype, c.shape, true), 2);
  const View tripled = arrays.place_anyhow(c.dtype, c.shape);
  Contract kernel = sizes.kernel();
  kernel.epilogue = two_results(c.dtype);
  const dt::Scalar scalars[] = {3};
  arrays.run(kernel, {.inputs = {a, b, addend, factor}, .outputs = {c, tripled}}, scalars);

  Values first = arrays.read(addend);
  Values second = sizes.product(arrays.read(a), arrays.read(b));
  const Values factors = arrays.read(factor);
  for (std::size_t i = 0; i < first.size(); ++i) {
    first[i] = std::max(first[i] + second[i], 0.0) * factors[i];
    second[i] *= 3;
  }
  arrays.check(c, first);
  arrays.check(tripled, second);
}

View matrix(Arrays& arrays, DType dtype, const Shape& shape, bool transposed) {
  return arrays.place(dtype, shape, transposed ? Shape{1, 0} : Shape{0, 1});
}

TEST_CASE("contract multiplies any groups of dimensions, with any strides and dtype", "[contract]") {
  const int seed = GENERATE(range(0, 300));
  Arrays arrays(seed);
  const Sizes sizes = random_sizes(arrays);
  const bool mixed = arrays.one_in(2);
  const DType common = arrays.pick(
      {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32, DType::i8, DType::u8, DType::boolean});
  const auto dtype = [&] { return mixed ? arrays.pick({DType::f32, DType::f32, DType::f16, DType::bf16}) : common; };
  const Index range = !mixed && common == DType::i8 ? 100 : 3;
  CAPTURE(seed, sizes.a(), sizes.b(), mixed, common);
  const View a = arrays.filled(arrays.place_anyhow(dtype(), sizes.a(), true), range);
  const View b = arrays.filled(arrays.place_anyhow(dtype(), sizes.b(), true), range);
  check_product(arrays, sizes, a, b, arrays.place_anyhow(dtype(), sizes.c()));
}

TEST_CASE("an epilogue sees the product and its further inputs, however they lie", "[contract]") {
  const int seed = GENERATE(range(0, 150));
  Arrays arrays(seed);
  const Sizes sizes = random_sizes(arrays);
  const DType dtype = arrays.pick({DType::f32, DType::f32, DType::f64, DType::i32, DType::bf16});
  CAPTURE(seed, sizes.a(), sizes.b(), dtype);
  const View a = arrays.filled(arrays.place_anyhow(dtype, sizes.a(), true), 1);
  const View b = arrays.filled(arrays.place_anyhow(dtype, sizes.b(), true), 1);
  check_epilogue(arrays, sizes, a, b, arrays.place_anyhow(dtype, sizes.c()));
}

TEST_CASE("products that span several blocks are right in every transposition", "[contract]") {
  // Tall, wide, deep, each kind of skinny, and small with a sum that threads share.
  const Shape size = GENERATE(Shape{1040, 17, 9}, Shape{13, 530, 40}, Shape{100, 90, 530}, Shape{1, 4200, 21},
                              Shape{3, 130, 300}, Shape{2, 7, 4200}, Shape{300, 2, 70}, Shape{1, 500, 700});
  const int flips = GENERATE(range(0, 4));
  Arrays arrays(static_cast<int>(size.elements()) + flips);
  const Sizes sizes{{}, {size[0]}, {size[1]}, {size[2]}};
  const DType stored =
      arrays.pick({DType::f32, DType::f32, DType::f32, DType::bf16, DType::f16, DType::f64, DType::i64});
  const DType summed = dt::detail::widened(stored);
  CAPTURE(size, flips, stored);
  const View a = arrays.filled(matrix(arrays, arrays.pick({stored, summed}), sizes.a(), flips % 2 == 1), 3);
  const View b = arrays.filled(matrix(arrays, stored, sizes.b(), flips >= 2), 3);
  const View c = matrix(arrays, summed, sizes.c(), arrays.one_in(3));
  (arrays.one_in(2) ? check_product : check_epilogue)(arrays, sizes, a, b, c);
}

TEST_CASE("rows and columns whose leading dimensions lie apart from the rest are right", "[contract]") {
  const int seed = GENERATE(range(0, 24));
  Arrays arrays(seed);
  const Shape apart = arrays.pick({Shape{2, 7, 9}, Shape{2, 3, 50}});
  const Shape other = arrays.pick({Shape{5}, Shape{2, 49}});
  const Sizes sizes{
      arrays.pick({Shape{}, Shape{2}}), seed % 2 == 0 ? apart : other, seed % 2 == 0 ? other : apart, {4}};
  CAPTURE(seed, sizes.a(), sizes.b());
  // As images lie: one dimension moves to just before the last.
  const auto placed = [&](const Shape& shape) {
    Shape order = dt::detail::iota_shape(shape.rank());
    const Index moved = arrays.between(0, shape.rank() - 1);
    order.erase_at(static_cast<int>(moved));
    order.insert_at(std::max(0, shape.rank() - 2), moved);
    return arrays.place(DType::f32, shape, order);
  };
  const View a = arrays.filled(placed(sizes.a()), 3);
  const View b = arrays.filled(placed(sizes.b()), 3);
  (seed % 4 < 2 ? check_product : check_epilogue)(arrays, sizes, a, b, placed(sizes.c()));
}

TEST_CASE("products in f64 are right at every edge of a block", "[contract]") {
  const Shape size =
      GENERATE(Shape{13, 67, 530}, Shape{40, 256, 70}, Shape{3, 130, 300}, Shape{5, 3, 2}, Shape{1, 9, 77});
  const int flips = GENERATE(range(0, 4));
  Arrays arrays(flips);
  const Sizes sizes{{}, {size[0]}, {size[1]}, {size[2]}};
  CAPTURE(size, flips);
  const View a = arrays.filled(matrix(arrays, DType::f64, sizes.a(), flips % 2 == 1), 300, 1 + 0x1p-10);
  const View b = arrays.filled(matrix(arrays, DType::f64, sizes.b(), flips >= 2), 300);
  check_product(arrays, sizes, a, b, matrix(arrays, DType::f64, sizes.c(), false));
}

TEST_CASE("products of two bf16 operands are right at even and odd sizes", "[contract]") {
  const Shape size = GENERATE(Shape{13, 70, 1100}, Shape{7, 300, 34}, Shape{20, 33, 35}, Shape{5, 16, 2});
  const int flips = GENERATE(range(0, 4));
  Arrays arrays(flips);
  const Sizes sizes{{}, {size[0]}, {size[1]}, {size[2]}};
  CAPTURE(size, flips);
  const View a = arrays.filled(matrix(arrays, DType::bf16, sizes.a(), flips % 2 == 1), 3);
  const View b = arrays.filled(matrix(arrays, DType::bf16, sizes.b(), flips >= 2), 3);
  check_product(arrays, sizes, a, b, matrix(arrays, DType::f32, sizes.c(), false));
}

TEST_CASE("the product in an epilogue is rounded as if it had been stored", "[contract]") {
  Arrays arrays(0);
  const View a = matrix(arrays, DType::bf16, {1, 2}, false);
  const View b = matrix(arrays, DType::bf16, {2, 1}, false);
  const View c = matrix(arrays, DType::f32, {1, 1}, false);
  arrays.write(a, {256, 1});
  arrays.write(b, {1, 1});
  const Expression widen{.terms = {{ScalarOp::input, DType::bf16, {}, 0}, {ScalarOp::cast, DType::f32, {0}}},
                         .results = {1}};
  arrays.run(Contract{0, 1, 1, 1, widen}, {.inputs = {a, b}, .outputs = {c}});
  arrays.check(c, {256});
}

TEST_CASE("weights that are used again and again are never copied", "[contract]") {
  const bool transposed = GENERATE(false, true);
  const DType dtype = GENERATE(DType::f32, DType::f16, DType::bf16);
  Arrays arrays(1);
  const Sizes sizes{{}, {7}, {270}, {523}};
  const View a = arrays.filled(matrix(arrays, DType::f32, sizes.a(), false), 3);
  const View b = matrix(arrays, dtype, sizes.b(), transposed);
  const View c = matrix(arrays, DType::f32, sizes.c(), false);
  arrays.buffer_of(b).is_constant = true;
  // Changing the weights behind the backend's back shows that it reads them where they lie.
  for (int use = 0; use < 3; ++use) check_product(arrays, sizes, a, arrays.filled(b, 3), c);
  CHECK(arrays.buffer_of(b).derived == nullptr);
}

}  // namespace
}  // namespace dense_test
