// Matrix products, and quantization.
#include <dtensor/ops/factorizations.hpp>

#include "quantizing.hpp"

namespace dtensor::onnx::detail {
namespace {

/// A product in f32 reads 16-bit weights as they are, so they need no wider copy.
Tensor as_stored(const Call& c, int input) { return c.place.hold(c.value(input)); }

Tensor general_product(const Call& c) {
  const auto operand = [&](const Tensor& x, std::string_view flag) {
    return c.flag(flag) && x.rank() > 1 ? swapaxes(x, -1, -2) : x;
  };
  const auto scaled = [&](const Tensor& x, std::string_view name) {
    const double factor = c.real(name, 1);
    return factor == 1 ? x : (is_integer(x.dtype()) ? astype(x, DType::f64) : x) * factor;
  };
  const Tensor product = scaled(matmul(operand(c[0], "transA"), operand(as_stored(c, 1), "transB")), "alpha");
  return astype(c.has(2) && c.real("beta", 1) != 0 ? product + scaled(c[2], "beta") : product, c[0].dtype());
}

/// Every group's weights meet every row, so no weight is copied or moves.
Tensor grouped_product(const Call& c) {
  const Tensor each = einsum(c.flag("transB") ? "mk,gnk->mgn" : "mk,gkn->mgn", widened(c[0]), c[1]);
  const Shape shape{require_rank(c, 2, 2)[0], c.shape(2)[1], each.size(2)};
  return astype(take_along_axis(c.has(3) ? each + c[3] : each, broadcast_to(expand_dims(c[2], 2), shape), 1),
                c.dtype(0));
}

/// A scale or a zero point, made to broadcast against the first input: one for all, for each slice, or for each block.
Tensor spread_over_codes(const Call& c, int input) {
  if (!c.has(input)) return {};
  if (c.shape(input).elements() == 1) return reshape(c[input], {});
  const int axis = c.axis(1);
  if (c.integer("block_size", 0) == 0) return along_axis(c[input], axis, c.rank(0));
  return slice_axis(repeat(c[input], c.count("block_size"), axis), axis, 0, c.shape(0)[axis]);
}

Tensor quantized(const Call& c) {
  const DType precision = c.type("precision", is_float(c.dtype(1)) ? c.dtype(1) : DType::f32);
  const Tensor steps = astype(c[0], precision) / astype(spread_over_codes(c, 1), precision);
  return to_codes(steps, spread_over_codes(c, 2), c.type("output_dtype", c.has(2) ? c.dtype(2) : DType::u8));
}

Tensor dequantized(const Call& c) {
  const Tensor codes = astype(c[0], DType::f32);
  const Tensor steps = c.has(2) ? codes - spread_over_codes(c, 2) : codes;
  return astype(steps * spread_over_codes(c, 1), c.type("output_dtype", c.dtype(1)));
}

Values dynamically_quantized(const Call& c) {
  const Tensor x = c.shape(0).elements() > 0 ? c[0] : c.filled({}, 0, c.dtype(0));
  const Tensor low = minimum(min(x), 0);
  const Tensor high = maximum(max(x), 0);
  const Tensor scale = where(high == low, 1, (high - low) / 255);
  const Tensor zero_point = to_codes(-low / scale, {}, DType::u8);
  return {to_codes(c[0] / scale, zero_point, DType::u8), scale, zero_point};
}

Tensor integer_product(const Call& c) {
  return astype(matmul(less_zero_point(c, 0, 2, -2), less_zero_point(c, 1, 3, -1)), DType::i32);
}

Tensor quantized_product(const Call& c) {
  const Tensor sums = matmul(less_zero_point(c, 0, 2, -2), less_zero_point(c, 3, 5, -1));
  const Tensor scale =
      along_axis(widened(c[1]), -2, c.rank(0)) * along_axis(c[4], -1, c.rank(3)) / along_axis(c[6], -1, 1);
  return to_codes(sums * scale, along_axis(c[7], -1, 1), c.dtype(7));
}

}  // namespace

Ops product_ops() {
  return {
      {"DequantizeLinear", 10, dequantized},
      {"Det", 11, [](const Call& c) { return linalg::det(c[0]); }, {.widens = true}},
      {"DynamicQuantizeLinear", 11, dynamically_quantized},
      {"Einsum", 12,
       [](const Call& c) { return astype(einsum(c.all(), c.attribute<std::string>("equation")), c.dtype(0)); }},
      {"Gemm", 7, general_product, {.widens = true}},
      {"GroupedMatMul", 29, grouped_product, {.note = "Computes every group for every row"}},
      {"MatMul", 1, [](const Call& c) { return matmul(c[0], as_stored(c, 1)); }, {.widens = true}},
      {"MatMulInteger", 10, integer_product},
      {"QLinearMatMul", 10, quantized_product},
      {"QuantizeLinear", 10, quantized},
  };
}

}  // namespace dtensor::onnx::detail
