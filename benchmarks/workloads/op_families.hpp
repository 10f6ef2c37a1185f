// One eager op of each family on large inputs, with the awkward strides and dtypes too.
#pragma once
#include "setup.hpp"

namespace bench {

struct OpInput {
  dt::Shape shape;
  dt::DType dtype = dt::DType::f32;
  /// Whether the first dimension is split.
  bool split = true;
  /// For a matrix that is the transpose of a stored one.
  bool transposed = false;
  /// For i64: the values lie below it.
  std::int64_t bound = 0;
};

template <dt::Backend B>
dt::TensorWithLayout<B> draw(const Setup<B>& setup, const OpInput& input) {
  std::vector<dt::AxisNames> dims(input.shape.rank());
  if (input.split) dims[input.transposed ? 1 : 0] = {"x"};
  const dt::Layout layout(setup.mesh, dims);
  if (input.bound > 0) return dt::random::integers(setup.key(), input.shape, 0, input.bound, {.layout = layout});
  if (input.transposed) return dt::transpose(setup.normal({input.shape[1], input.shape[0]}, layout));
  return dt::astype(setup.normal(input.shape, layout), input.dtype);
}

template <dt::Backend B>
using OpFunction = dt::TensorWithLayout<B> (*)(const std::vector<dt::TensorWithLayout<B>>&);

/// The check repeats the op in f64, on inputs that are whole and row-major.
template <dt::Backend B>
Case op_case(const Setup<B>& setup, const std::vector<OpInput>& inputs, OpFunction<B> op) {
  std::vector<dt::TensorWithLayout<B>> operands;
  operands.reserve(inputs.size());
  for (const OpInput& input : inputs) operands.push_back(draw(setup, input));
  const auto check = [=, &setup] {
    std::vector<dt::TensorWithLayout<B>> plain;
    for (const auto& operand : operands) {
      const dt::HostTensor host = dt::to_host(operand);
      plain.push_back(
          dt::broadcast(setup.runtime, is_float(host.dtype()) ? host.astype(dt::DType::f64) : host, setup.mesh));
    }
    const dt::HostTensor result = dt::to_host(op(operands));
    const auto expected = op(plain);
    const double rounding = size_of(result.dtype()) == 2 ? 1e-2 : 1e-4;
    const double scale = is_float(result.dtype()) ? dt::to_host(dt::max(dt::abs(expected))).template item<double>() : 0;
    require_close("the result", result, dt::to_host(expected), rounding * scale);
  };
  return {[=] { op(operands); }, check};
}

template <dt::Backend B>
void add_op_families(Workloads& workloads, const Setup<B>& setup) {
  using In = const std::vector<dt::TensorWithLayout<B>>&;
  using enum dt::DType;
  const auto add = [&](const char* name, const std::vector<OpInput>& inputs, OpFunction<B> op) {
    workloads.push_back({fmt::format("ops/{}", name), [=, &setup] { return op_case(setup, inputs, op); }, true});
  };
  constexpr std::int64_t n = 2048;
  const OpInput square{{n, n}};
  const OpInput transposed{.shape = {n, n}, .transposed = true};
  const OpInput row{{n}, f32, false};
  const OpInput cube{{128, 128, 256}};
  const OpInput picks{.shape = {n}, .split = false, .bound = n};

  const OpFunction<B> sum = [](In x) { return x[0] + x[1]; };
  add("add", {square, square}, sum);
  add("add_transposed", {square, transposed}, sum);
  add("add_row", {square, row}, sum);
  add("add_column", {square, {{n, 1}}}, sum);
  add("add_f64", {{{n, n}, f64}, {{n, n}, f64}}, sum);
  add("add_bf16", {{{n, n}, bf16}, {{n, n}, bf16}}, sum);
  add("scale", {square}, [](In x) { return x[0] * 3.0; });
  add("where", {square, square}, [](In x) { return dt::where(x[0] > 0, x[0], x[1]); });
  add("to_bf16", {square}, [](In x) { return dt::astype(x[0], bf16); });
  add("exp", {square}, [](In x) { return dt::exp(x[0]); });
  add("exp_f64", {{{n, n}, f64}}, [](In x) { return dt::exp(x[0]); });
  add("tanh", {square}, [](In x) { return dt::tanh(x[0]); });
  add("erf", {square}, [](In x) { return dt::erf(x[0]); });
  add("log", {square}, [](In x) { return dt::log(dt::abs(x[0])); });
  add("pow", {square, square}, [](In x) { return dt::pow(dt::abs(x[0]), x[1]); });
  add("sin", {square}, [](In x) { return dt::sin(x[0]); });
  add("gelu", {square}, [](In x) { return dt::gelu(x[0]); });

  add("sum", {square}, [](In x) { return dt::sum(x[0]); });
  add("sum_axis0", {cube}, [](In x) { return dt::sum(x[0], 0); });
  add("sum_axis1", {cube}, [](In x) { return dt::sum(x[0], 1); });
  add("sum_axis2", {cube}, [](In x) { return dt::sum(x[0], 2); });
  add("sum_short", {{{n * n / 4, 4}}}, [](In x) { return dt::sum(x[0], 1); });
  add("sum_bf16", {{{n, n}, bf16}}, [](In x) { return dt::sum(x[0], 1); });
  add("max", {square}, [](In x) { return dt::max(x[0], 1); });
  add("var", {square}, [](In x) { return dt::var(x[0], 1); });
  add("argmax", {square}, [](In x) { return dt::argmax(x[0], 1); });
  add("argmax_axis1", {cube}, [](In x) { return dt::argmax(x[0], 1); });
  add("cumsum_axis1", {cube}, [](In x) { return dt::cumsum(x[0], 1); });
  add("cumsum", {square}, [](In x) { return dt::cumsum(x[0], 1); });
  add("softmax", {square}, [](In x) { return dt::softmax(x[0]); });
  add("softmax_axis1", {cube}, [](In x) { return dt::softmax(x[0], 1); });
  add("layer_norm", {square, row, row}, [](In x) { return dt::layer_norm(x[0], x[1], x[2]); });
  add("sort", {{{256, n}}}, [](In x) { return dt::sort(x[0], 1); });
  add("top_k", {square}, [](In x) { return dt::top_k(x[0], 8, 1).values; });

  const OpFunction<B> take_rows = [](In x) { return dt::take(x[0], x[1], 0); };
  add("take_rows", {{{n, n}, f32, false}, {.shape = {n}, .bound = n}}, take_rows);
  add("take_rows_split", {square, picks}, take_rows);
  add("take_columns", {square, picks}, [](In x) { return dt::take(x[0], x[1], 1); });
  add("take_along_axis", {square, {.shape = {n, n}, .bound = n}},
      [](In x) { return dt::take_along_axis(x[0], x[1], 1); });
  add("scatter_add", {square, picks, square}, [](In x) { return dt::scatter_add(x[0], x[1], x[2], 0); });
  add("concat", {square, square}, [](In x) { return dt::concat(x, 1); });
  add("flatten_transposed", {transposed}, [](In x) { return dt::flatten(x[0]); });

  const OpFunction<B> product = [](In x) { return dt::matmul(x[0], x[1]); };
  const dt::Shape factor{768, 768};
  add("matmul_transposed", {{factor, f32, true, true}, {factor, f32, false, true}}, product);
  add("matmul_f64", {{factor, f64}, {factor, f64, false}}, product);
  add("matmul_bf16", {{factor, bf16}, {factor, bf16, false}}, product);
  add("matmul_vector", {square, row}, product);
  add("matmul_batch", {{{256, 64, 64}}, {{256, 64, 64}}}, product);
  add("matmul_tiny_batch", {{{65536, 4, 4}}, {{65536, 4, 4}}}, product);
  const OpInput heads{{8, 4, 512, 64}};
  add("attention", {heads, heads, heads}, [](In x) { return dt::attention(x[0], x[1], x[2], {.causal = true}); });

  const OpInput images{{8, 64, 56, 56}};
  add("conv2d", {images, {{64, 64, 3, 3}, f32, false}}, [](In x) { return dt::conv2d(x[0], x[1], {.pads = 1}); });
  add("conv2d_strided", {{{8, 3, 224, 224}}, {{64, 3, 7, 7}, f32, false}},
      [](In x) { return dt::conv2d(x[0], x[1], {.strides = 2, .pads = 3}); });
  add("conv2d_depthwise", {images, {{64, 1, 3, 3}, f32, false}},
      [](In x) { return dt::conv2d(x[0], x[1], {.pads = 1, .groups = 64}); });
  add("max_pool2d", {images}, [](In x) { return dt::max_pool2d(x[0], 2); });
}

}  // namespace bench
