// Each kernel against the CPU's, at the sizes and strides that take its less usual paths.
#include <cmath>

#include "cuda/every_function.hpp"
#include "cuda/fixture.hpp"

namespace {

using Function = std::function<Tensors(const Tensors&)>;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr Tolerance exact{0, 0};
constexpr Tolerance sums{1e-4, 1e-4};

/// Compiles `function` for each backend, and compares. `split` cuts the first input's last dimension in two.
void compare(const std::vector<dt::HostTensor>& inputs, Tolerance tolerance, const Function& function,
             bool split = false) {
  const auto results_on = [&](const contract::Runtime& runtime) {
    const dt::Mesh mesh(split ? "x=2" : "x=1");
    Tensors in;
    for (const dt::HostTensor& input : inputs) in.push_back(dt::broadcast(runtime, input, mesh));
    if (split) in[0] = dt::relayout(in[0], dt::Layout(mesh, "-,x"));
    return dt::compile(runtime, [&](const Tensors& x) { return function(x); })(in);
  };
  const Tensors want = results_on(erased(dt::Runtime<dt::Cpu>({.devices = 2})));
  const Tensors got = results_on(erased(Gpus({.devices = 2})));
  for (std::size_t result = 0; result < want.size(); ++result) {
    CAPTURE(result);
    CHECK_CLOSE(dt::to_host(got[result]), dt::to_host(want[result]), tolerance);
  }
}

std::vector<dt::HostTensor> randoms(const std::vector<dt::Shape>& shapes, DType dtype = DType::f32) {
  Random random(1);
  std::vector<dt::HostTensor> tensors;
  for (const dt::Shape& shape : shapes) tensors.push_back(random_tensor(random, shape, dtype));
  return tensors;
}

/// The value of `f`, then its gradients along the last input.
Function with_gradients(const std::function<Tensor(const Tensors&)>& f) {
  return [f](const Tensors& in) {
    Tensors results =
        dt::grad([&](const Tensors& x) { return dt::sum(f(x) * in.back()); })(Tensors(in.begin(), in.end() - 1));
    results.insert(results.begin(), f(in));
    return results;
  };
}

}  // namespace

TEST_CASE("formulas are right on large, shifted, broadcast and many-sided views", "[kernels]") {
  compare(randoms({{130, 132}, {132}, {130, 1}}), exact, [](const Tensors& x) -> Tensors {
    return {dt::tril(x[0] * x[1] + x[2]), -dt::slice_axis(x[0], 1, 1, 129), -dt::flip(x[0], {1})};
  });
  compare(randoms({{2, 3, 2, 2, 3, 2, 2, 2}}), exact, [](const Tensors& x) -> Tensors {
    const Tensor turned = dt::transpose(x[0], {7, 1, 5, 3, 4, 2, 6, 0});
    return {x[0] + turned, dt::max(dt::flip(x[0], {0, 2, 4, 6}))};
  });
}

TEST_CASE("casts round and saturate as on the CPU", "[kernels]") {
  const dt::HostTensor floats({12}, std::vector<double>{0.5, -2.5, 1 + 0x1p-11 + 0x1p-40, 1 + 0x1p-8 + 0x1p-40, 65520,
                                                        3e-8, 300.7, -3e9, 1e19, 1e300, -infinity, std::nan("")});
  constexpr std::int64_t tie = (std::int64_t{1} << 60) + (std::int64_t{1} << 52);
  const dt::HostTensor integers({6}, std::vector<std::int64_t>{tie, tie + 1, -tie - 1, 2049, -129, INT64_MIN});
  for (const dt::HostTensor& values : {floats, floats.astype(DType::f16), floats.astype(DType::c128), integers,
                                       integers.astype(DType::u64), integers.astype(DType::u32)}) {
    compare({values}, exact, [](const Tensors& x) {
      Tensors all;
      for (const DType dtype : dt::all_dtypes) all.push_back(dt::astype(x[0], dtype));
      return all;
    });
  }
}

TEST_CASE("every scalar function gives the CPU's value in every type that it is computed in", "[kernels]") {
  // Both sides of the branch cuts, the points where they end, and sizes whose squares are lost or overflow.
  std::vector<std::complex<double>> points;
  for (const double x : {0.0, 1e-25, -0.3, 0.99, -1.0, 2.5, -30.0, 3e25}) {
    for (const double y : {0.0, -0.0, 1e-6, -0.7, 1.0, 1.5, -11.0}) points.emplace_back(x, y);
  }
  const dt::HostTensor first({std::ssize(points)}, points);
  Random random(2);
  const dt::HostTensor second = random_tensor(random, first.shape(), DType::i32);
  for (const DType dtype : dt::all_dtypes) {
    if (dt::backend::register_type(dtype) != dtype) continue;
    CAPTURE(dtype);
    const Tolerance tolerance = real_dtype(dtype) == DType::f64 ? Tolerance{1e-13, 1e-300} : Tolerance{1e-5, 1e-37};
    compare({first.astype(dtype), second.astype(dtype)}, tolerance,
            [](const Tensors& x) -> Tensors { return {every_function(x[0], x[1])}; });
  }
}

TEST_CASE("random integers and uniforms are the CPU's to the bit", "[kernels]") {
  compare(
      randoms({{1, 2}}), exact,
      [](const Tensors& x) -> Tensors {
        const Tensor key = dt::random::key(x[0].runtime(), 11, x[0].mesh());
        const dt::Layout columns(x[0].mesh(), "-,x");
        return {dt::random::uniform(key, {9, 31}, {.low = -0.3, .high = 1.7, .layout = columns}),
                dt::random::integers(key, {9, 31}, -5, 1000003, {.layout = columns})};
      },
      true);
}

TEST_CASE("reductions and scans are right along long rows and down columns", "[kernels]") {
  compare(randoms({{3, 40000}, {700, 40}, {20, 9, 30}}), sums, [](const Tensors& x) -> Tensors {
    return {dt::sum(x[0], {1}),    dt::sum(x[1], {0}),
            dt::sum(x[2], {0, 2}), dt::max(x[1], {0}),
            dt::argmax(x[0], 1),   dt::argmin(x[1], 0),
            dt::cumsum(x[1], 0),   dt::cumsum(dt::slice_axis(x[0], 1, 0, 5000), 1)};
  });
}

TEST_CASE("sorting is stable over several passes, with NaN on top", "[kernels]") {
  compare(randoms({{700, 2}}), exact, [](const Tensors& x) -> Tensors {
    const Tensor tied = dt::sqrt(dt::round(x[0] * 8) + 6);
    const auto [values, positions] = dt::top_k(dt::transpose(tied), 150);
    return {dt::sort(tied, 0), dt::argsort(tied, 0), values, positions, dt::argmax(tied, 0)};
  });
}

TEST_CASE("repeated indices add in order, and the last one replaces", "[kernels]") {
  std::vector<dt::HostTensor> inputs = randoms({{3, 19, 4}, {3, 300, 4}, {3, 150, 4}});
  for (const dt::HostTensor& picks : randoms({{300}, {3, 150, 4}}, DType::i64)) inputs.push_back(picks);
  compare(inputs, {}, [](const Tensors& x) -> Tensors {
    const auto along =
        dt::grad([&](const Tensor& table) { return dt::sum(dt::take_along_axis(table, x[4] + 9, 1) * x[2]); });
    return {dt::scatter_add(x[0], x[3] + 9, x[1], 1), dt::scatter(x[0], x[3] + 9, x[1], 1), along(x[0])};
  });
}

TEST_CASE("softmax and the norms are right on rows that a whole block shares", "[kernels]") {
  const auto inputs = randoms({{2, 1500}, {1500}, {2, 1500}});
  compare(inputs, sums, with_gradients([](const Tensors& x) { return dt::layer_norm(x[0], x[1], x[1]); }));
  compare(inputs, sums,
          with_gradients([](const Tensors& x) { return dt::rms_norm(x[0], x[1]) + dt::log_softmax(x[0]); }));
}

TEST_CASE("products are right however their operands lie", "[kernels]") {
  const auto products = [](const Tensors& x) -> Tensors {
    return {dt::matmul(x[0], x[1]),
            dt::einsum("bik,kj->jbi", x[0], x[1]),
            dt::einsum("bik,bjk->bji", x[0], dt::flip(x[0], {2})),
            dt::einsum("bik,bil->kl", x[0], dt::slice_axis(x[0], 2, 1, 14)),
            dt::matmul(dt::slice_axis(x[0], 1, 3, 4), x[1]),
            dt::matmul(x[0], dt::slice_axis(x[1], 1, 5, 6))};
  };
  for (const DType dtype : {DType::f32, DType::bf16, DType::i32, DType::c64}) {
    CAPTURE(dtype);
    compare(randoms({{2, 35, 18}, {18, 70}}, dtype), dtype == DType::bf16 ? Tolerance{1e-2, 1e-4} : sums, products);
  }
}

TEST_CASE("a bias, a residual and a 16-bit GELU need no kernel beside cuBLASLt's", "[kernels]") {
  for (const std::int64_t rows : {1, 8}) {
    const std::int64_t before = dt::Cuda::kernels_compiled();
    const std::vector<dt::Shape> shapes{{rows, 16}, {16, 24}, {24}, {rows, 24}};
    compare(randoms(shapes), sums,
            [](const Tensors& x) -> Tensors { return {x[3] + (dt::matmul(x[0], x[1]) + x[2])}; });
    compare(randoms(shapes, DType::f16), {4e-3, 4e-3}, [](const Tensors& x) -> Tensors {
      return {dt::gelu(dt::matmul(x[0], x[1]) + x[2], {dt::GeluApproximation::tanh})};
    });
    CHECK(dt::Cuda::kernels_compiled() == before);
  }
  // cuBLASLt has no bias for each row of a row-major result.
  compare(randoms({{8, 16}, {16, 24}, {8, 1}}), sums,
          [](const Tensors& x) -> Tensors { return {dt::matmul(x[0], x[1]) + x[2]}; });
}

TEST_CASE("attention and its gradient are right over several tiles", "[kernels]") {
  const auto inputs = randoms({{1, 2, 70, 18}, {1, 1, 70, 18}, {1, 1, 70, 66}, {1, 2, 70, 66}});
  compare(inputs, sums,
          with_gradients([](const Tensors& x) { return dt::attention(x[0], x[1], x[2], {.causal = true}); }));
  compare(randoms({{1, 1, 5, 70}, {1, 1, 130, 70}, {1, 1, 130, 3}, {1, 1, 5, 3}}), sums,
          with_gradients([](const Tensors& x) {
            const Tensor late = dt::arange(x[0].runtime(), 130, dt::Layout::replicated(x[0].mesh(), 1)) > 80;
            return dt::attention(x[0], x[1], x[2], late);
          }));
  for (const std::int64_t length : {3, 6}) {
    const dt::Shape shape{1, 1, length, 3};
    compare(randoms({shape, shape, shape, shape}), sums, with_gradients([&](const Tensors& x) {
              const Tensor unpadded = dt::arange(x[0].runtime(), length, dt::Layout::replicated(x[0].mesh(), 1)) > 0;
              return dt::attention(x[0], x[1], x[2], unpadded, {.causal = true});
            }));
  }
}

TEST_CASE("decoding reads no key or value past its position", "[kernels]") {
  for (const std::int64_t queries : {2, 6}) {
    compare(randoms({{1, 2, queries, 40}, {1, 1, 50, 40}, {1, 1, 50, 130}}), sums, [&](const Tensors& x) -> Tensors {
      const dt::Layout whole = dt::Layout::replicated(x[0].mesh(), 0);
      const Tensor position = dt::astype(dt::full(x[0].runtime(), {}, 20, whole), DType::i64);
      const Tensor unused =
          dt::expand_dims(dt::arange(x[0].runtime(), 50, dt::Layout::replicated(x[0].mesh(), 1)), 1) >= 20 + queries;
      const auto cache = [&](const Tensor& filled) { return dt::where(unused, std::nan(""), filled); };
      return {dt::attention(x[0], cache(x[1]), cache(x[2]), {.query_offset = position})};
    });
  }
}

TEST_CASE("attention of 16-bit floats is right on tensor cores, also beside a hidden NaN", "[kernels]") {
  const auto positions = [](const Tensor& x) {
    return dt::arange(x.runtime(), x.size(2), dt::Layout::replicated(x.mesh(), 1));
  };
  compare(randoms({{1, 2, 150, 24}, {1, 1, 150, 24}, {1, 1, 150, 21}, {1, 2, 150, 21}}, DType::f16), {4e-3, 4e-3},
          with_gradients([](const Tensors& x) { return dt::attention(x[0], x[1], x[2], {.causal = true}); }));
  compare(randoms({{1, 1, 20, 40}, {1, 1, 90, 40}, {1, 1, 90, 64}, {1, 1, 20, 64}}, DType::bf16), {2e-2, 1e-2},
          with_gradients([&](const Tensors& x) {
            const Tensor kept = positions(x[1]) != 70;
            const auto spoiled = [&](const Tensor& rows) {
              return dt::where(dt::expand_dims(kept, 1), rows, std::nan(""));
            };
            return dt::attention(x[0], x[1], x[2], {.query_offset = 60, .window = 70}) +
                   dt::attention(x[0], spoiled(x[1]), spoiled(x[2]), kept);
          }));
}

TEST_CASE("blocks share the keys of one query, however few of them it sees", "[kernels]") {
  compare(randoms({{1, 2, 1, 8}, {1, 1, 400, 8}, {1, 1, 400, 5}}), sums, [](const Tensors& x) -> Tensors {
    const Tensor places = dt::arange(x[0].runtime(), 400, dt::Layout::replicated(x[0].mesh(), 1));
    return {dt::attention(x[0], x[1], x[2], {.query_offset = 1}),
            dt::attention(x[0], x[1], x[2], {.query_offset = 390, .window = 50}),
            dt::attention(x[0], x[1], x[2], places > 300), dt::attention(x[0], x[1], x[2], places < 0)};
  });
}

TEST_CASE("a few rows of f32 multiply 16-bit weights however those lie", "[kernels]") {
  std::vector<dt::HostTensor> inputs = randoms({{11, 600}, {37}, {40, 20}});
  for (const dt::HostTensor& weights : randoms({{600, 37}, {37, 600}, {20, 9}}, DType::bf16)) inputs.push_back(weights);
  compare(inputs, sums, [](const Tensors& x) -> Tensors {
    return {dt::matmul(x[0], x[3]), dt::linear(x[0], x[4], x[1]), dt::matmul(x[4], dt::transpose(x[0])),
            dt::matmul(dt::slice_axis(x[2], 0, 0, 1), x[5]), dt::matmul(x[2], x[5])};
  });
}

TEST_CASE("more rows of f32 multiply bf16 weights with all their bits, and keep infinities", "[kernels]") {
  std::vector<dt::HostTensor> inputs = randoms({{2, 17, 200}, {190}});
  inputs.push_back(randoms({{190, 200}}, DType::bf16)[0]);
  compare(inputs, sums, [](const Tensors& x) -> Tensors {
    const auto spoiled = [](const Tensor& some) { return dt::set_slice(some, "..., 3, 5", infinity); };
    return {dt::linear(x[0], x[2], x[1]), dt::einsum("jk,bik->jbi", x[2], x[0]), dt::linear(spoiled(x[0]), x[2]),
            dt::linear(x[0], spoiled(x[2]))};
  });
  compare(inputs, exact, [](const Tensors& x) -> Tensors {
    const Tensor wide = dt::set_slice(x[0] * 1.1, "0, 0, 0", std::numeric_limits<float>::max());
    return {dt::matmul(wide, dt::eye(x[0].runtime(), 200, DType::bf16, dt::Layout::replicated(x[0].mesh(), 2)))};
  });
}

TEST_CASE("long runs of one index, and long sparse rows, are summed in chunks", "[kernels]") {
  compare(randoms({{2, 1500, 3}, {1500}, {3, 700}, {700, 2}}), sums, [](const Tensors& x) -> Tensors {
    const Tensor ids = dt::astype(dt::abs(x[1]) * x[1] * x[1] * 4, DType::i64);
    const auto sparse = [](const Tensor& dense) {
      return dt::SparseTensorWithLayout<contract::AnyBackend>::from_dense(dense);
    };
    const auto through = [&](const Tensor& weights) {
      return dt::sum(dt::sin(dt::matmul(sparse(dt::transpose(x[2])), weights)));
    };
    return {dt::scatter_add(dt::slice_axis(x[0], 1, 0, 4), ids, x[0], 1), dt::matmul(sparse(x[2]), x[3]),
            dt::grad(through)(dt::slice_axis(x[3], 0, 0, 3))};
  });
}

TEST_CASE("top_k keeps only its few from pass to pass, in a stable order", "[kernels]") {
  compare(randoms({{2, 1157}}), exact, [](const Tensors& x) {
    Tensors all;
    for (const std::int64_t k : {2, 7, 128, 300}) {
      const auto [values, positions] = dt::top_k(dt::round(x[0] * 200), k);
      all.insert(all.end(), {values, positions});
    }
    return all;
  });
}

TEST_CASE("many blocks share one long row", "[kernels]") {
  const auto inputs = randoms({{1, 33000}, {1, 33000}});
  compare(inputs, sums, with_gradients([](const Tensors& x) { return dt::layer_norm(x[0]); }));
  compare(randoms({{2, 33000}}), {1e-4, 0}, [](const Tensors& x) -> Tensors {
    return {dt::softmax(x[0]), dt::rms_norm(x[0]), dt::argmax(dt::round(x[0] * 50), 1)};
  });
}
