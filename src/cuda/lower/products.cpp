// Contract, in cuBLASLt where that can do it.
#include <dtensor/graph/complex_contract.hpp>

#include "cuda/kernels/sizes.cuh"
#include "cuda/lower/lowering.hpp"

namespace dtensor::cuda {
namespace {

using backend::Expression;
using backend::ScalarOp;
using backend::Term;
using detail::widened;

/// gelu_tanh(product + addends...), or part of that.
struct Epilogue {
  /// The numbers of the epilogue's inputs.
  std::vector<int> addends{};
  bool gelu = false;
};

std::optional<Epilogue> match(const Expression& formula) {
  const DType dtype = formula.terms[formula.results[0]].dtype;
  const auto is_other = [&](const Term& term) { return term.dtype != dtype || term.op == ScalarOp::check_range; };
  if (formula.results.size() != 1 || !is_float(dtype) || std::ranges::any_of(formula.terms, is_other))
    return std::nullopt;
  Epilogue epilogue;
  const Term* term = &formula.terms[formula.results[0]];
  // cuBLASLt promises no accuracy for its GELU, so only 16-bit results use it.
  if (term->op == ScalarOp::gelu_tanh && detail::is_half(dtype)) {
    epilogue.gelu = true;
    term = &formula.terms[term->operands[0]];
  }
  const auto is_addend = [](const Term* each) { return each->op == ScalarOp::input && each->immediate.bits() != 0; };
  while (term->op == ScalarOp::add && epilogue.addends.size() < 2) {
    const Term* addend = &formula.terms[term->operands[1]];
    term = &formula.terms[term->operands[0]];
    if (!is_addend(addend)) std::swap(term, addend);
    if (!is_addend(addend)) return std::nullopt;
    epilogue.addends.push_back(addend->immediate.as<int>());
  }
  return term->op == ScalarOp::input && !is_addend(term) ? std::optional(epilogue) : std::nullopt;
}

/// How many dimensions make up the batch, the rows and the columns of a view.
using Groups = std::array<int, 3>;

/// `view` as [batch, rows, columns], if each group has one stride. A size of 1 gets the stride 0.
std::optional<View> folded(const View& view, const Groups& groups) {
  View result{view.device, view.buffer, view.offset, view.dtype, {}, {}, {0, 0, 0}};
  int first = 0;
  for (const int count : groups) {
    const Space group = Space(view.shape, {view.strides}, first, first + count).merged();
    if (group.dims.size() > 1) return std::nullopt;
    result.shape.push_back(group.dims[0].size);
    result.strides.push_back(group.dims[0].strides[0]);
    first += count;
  }
  return result;
}

View transposed(const View& matrices) { return detail::permuted(matrices, {0, 2, 1}); }

bool is_column_major(const View& matrices) {
  const Index rows = matrices.shape[1];
  return matrices.strides[0] >= 0 && (rows == 1 || matrices.strides[1] == 1) &&
         (matrices.shape[2] == 1 || matrices.strides[2] >= rows);
}

/// Folded, if cuBLASLt can take it as it lies.
std::optional<View> as_matrices(const View& view, const Groups& groups) {
  const std::optional<View> matrices = folded(view, groups);
  return matrices && (is_column_major(*matrices) || is_column_major(transposed(*matrices))) ? matrices : std::nullopt;
}

/// Buffers are aligned to 256 bytes.
std::uint32_t alignment_of(Index offsets) { return 1U << std::countr_zero<std::uint64_t>(offsets | 256); }

MatmulSpec::Matrix describe(const View& matrices) {
  const bool flips = !is_column_major(matrices);
  const View stored = flips ? transposed(matrices) : matrices;
  const Index leading = stored.shape[2] == 1 ? stored.shape[1] : stored.strides[2];
  const Index offsets = stored.offset | (stored.strides[0] | leading) * size_of(stored.dtype);
  return {stored.dtype, stored.shape[1], stored.shape[2], leading, stored.strides[0], flips, alignment_of(offsets)};
}

/// d = a b, all as `as_matrices` gives them, with what is added to it.
struct Product {
  View a;
  View b;
  View d;
  Views addends{};
  bool gelu = false;
};

/// False if cuBLASLt cannot do it, and then nothing is launched.
bool launch_blas(Lowering& to, Product product) {
  auto& [a, b, d, addends, gelu] = product;
  // cuBLASLt writes column-major, and its bias has a value for each row. One row is both row- and column-major.
  if (!is_column_major(d) || (d.shape[1] == 1 && is_column_major(transposed(d)))) {
    std::swap(a, b);
    for (View* view : {&a, &b, &d}) *view = transposed(*view);
    for (View& addend : addends) addend = transposed(addend);
  }
  MatmulSpec spec{.batch = d.shape[0], .a = describe(a), .b = describe(b), .d = describe(d), .gelu = gelu};
  View c = d;
  View bias;
  for (const View& addend : addends) {
    if (addend.dtype != d.dtype) return false;
    if (spec.bias_alignment == 0 && addend.strides == Shape{0, 1, 0} && addend.offset % 16 == 0) {
      spec.bias_alignment = alignment_of(addend.offset);
      bias = addend;
    } else if (!spec.adds_c && addend.strides == d.strides) {
      spec.adds_c = true;
      spec.d.alignment = std::min(spec.d.alignment, alignment_of(addend.offset));
      c = addend;
    } else {
      return false;
    }
  }
  const std::shared_ptr<const Matmul> matmul = is_float(a.dtype) ? to.target.plan(to.device, spec) : nullptr;
  if (!matmul) return false;
  const View workspace = to.scratch(DType::u8, {matmul->workspace_bytes()});
  Arguments arguments;
  arguments.address(a).address(b).address(c).address(d).address(bias).address(workspace);
  to.result.launches.emplace_back(arguments.launch).work = matmul;
  return true;
}

void multiply(Lowering& to, const Product& product) {
  if (launch_blas(to, product)) return;
  const Shape& shape = product.d.shape;
  const Space blocks = blocks_over(shape, {1, tiling::rows, tiling::columns});
  Arguments arguments({blocks});
  arguments.array(product.a).array(product.b).array(product.d).numbers({shape[1], shape[2], product.a.shape[2]});
  to.launch_tiles({"tile.cuh", fmt::format("Contract<{}, {}>", product.a.dtype, product.d.dtype)}, arguments, blocks);
}

/// `view` as it lies, or else a row-major copy in `dtype`.
View operand(Lowering& to, const View& view, const Groups& groups, DType dtype) {
  if (const std::optional<View> matrices = as_matrices(view, groups); matrices && view.dtype == dtype) return *matrices;
  const View copy = to.scratch(dtype, view.shape);
  lower(to, backend::Move{}, {view}, {copy});
  return *folded(copy, groups);
}

/// `product` has its operands and its output.
bool launch_fused(Lowering& to, Product product, const Expression& formula, const Views& in, const Groups& groups) {
  const std::optional<Epilogue> epilogue = match(formula);
  if (!epilogue || formula.terms[0].dtype != product.d.dtype) return false;
  product.gelu = epilogue->gelu;
  for (const int input : epilogue->addends) {
    const std::optional<View> addend = folded(in[input + 1], groups);
    if (!addend) return false;
    product.addends.push_back(*addend);
  }
  return launch_blas(to, product);
}

void lower_complex(Lowering& to, const backend::Contract& contract, const Views& in, const Views& out) {
  const detail::ComplexContract real(contract, {to.device, in, out},
                                     [&](DType dtype, const Shape& shape) { return to.scratch(dtype, shape); });
  if (real.maps_first) lower(to, real.map, real.map_task.inputs, real.map_task.outputs);
  lower(to, real.product, real.product_task.inputs, real.product_task.outputs);
  if (!real.maps_first) lower(to, real.map, real.map_task.inputs, real.map_task.outputs);
}

/// An f32 is the exact sum of three bf16s, and those multiply bf16 weights as they lie, on tensor cores.
void multiply_in_thirds(Lowering& to, const View& x, const View& weights, const View& d) {
  const auto stacked = [&](DType dtype, const View& like) {
    const Index batch = like.shape[0];
    const Index rows = like.shape[1];
    const Index columns = like.shape[2];
    const View all = to.scratch(dtype, {batch, 3 * rows, columns});
    Views thirds;
    for (Index i = 0; i < 3; ++i)
      thirds.push_back(detail::narrowed(all, {{0, batch}, {i * rows, (i + 1) * rows}, {0, columns}}));
    return std::pair(all, thirds);
  };
  const auto [factors, factor_thirds] = stacked(DType::bf16, x);
  const auto [products, product_thirds] = stacked(DType::f32, d);
  // The first third is taken a little short, since the largest f32s would round to infinity.
  const Expression split{{{ScalarOp::input, DType::f32, {}, 0},
                          {ScalarOp::constant, DType::f32, {}, 1 - 0x1p-8},
                          {ScalarOp::multiply, DType::bf16, {0, 1}},
                          {ScalarOp::subtract, DType::f32, {0, 2}},
                          {ScalarOp::cast, DType::bf16, {3}},
                          {ScalarOp::subtract, DType::f32, {3, 4}}},
                         {2, 4, 5}};
  // Beside an infinity the small thirds may give NaN, and the first alone is right.
  const Expression join{{{ScalarOp::input, DType::f32, {}, 0},
                         {ScalarOp::input, DType::f32, {}, 1},
                         {ScalarOp::input, DType::f32, {}, 2},
                         {ScalarOp::add, DType::f32, {1, 2}},
                         {ScalarOp::add, DType::f32, {0, 3}},
                         {ScalarOp::equal, DType::boolean, {4, 4}},
                         {ScalarOp::select, DType::f32, {5, 4, 0}}},
                        {6}};
  lower(to, backend::Map{split}, {x}, factor_thirds);
  lower(to, backend::Contract{1, 1, 1, 1}, {factors, weights}, {products});
  lower(to, backend::Map{join}, product_thirds, {d});
}

/// cuBLASLt multiplies only like types, and unless the rows of f32 are many, a copy of the other operand would take
/// longer than the product. `d` is folded. False if that is not the case here, and then nothing is launched.
bool multiply_mixed(Lowering& to, const backend::Contract& contract, const Views& in, View d) {
  std::optional<View> x = folded(in[0], {contract.batch, contract.rows, contract.depth});
  std::optional<View> weights = folded(in[1], {contract.batch, contract.depth, contract.columns});
  if (!x || !weights) return false;
  if (x->dtype != DType::f32) {
    std::swap(x, weights);
    for (View* view : {&*x, &*weights, &d}) *view = transposed(*view);
  }
  if (x->dtype != DType::f32 || !detail::is_half(weights->dtype)) return false;
  if (d.shape[1] > most_skinny_rows) {
    // In bytes, the thirds and their products against the copy.
    const bool is_smaller = 6 * x->shape.elements() + 12 * d.shape.elements() < 4 * weights->shape.elements();
    if (!is_smaller || weights->dtype != DType::bf16 || !to.target.has_tensor_cores(to.device)) return false;
    multiply_in_thirds(to, *x, *weights, d);
    return true;
  }
  const bool lies_along_depth = std::abs(weights->strides[1]) == 1 || d.shape[2] == 1;
  multiply_skinny(to, *x, {"skinny.cuh", fmt::format("NarrowWeights<{}>", weights->dtype)}, Arguments().array(*weights),
                  lies_along_depth, d);
  return true;
}

}  // namespace

void multiply_skinny(Lowering& to, const View& x, const KernelType& reader, const Arguments& weights,
                     bool lies_along_depth, const View& out) {
  constexpr Index fewest_terms = 256;
  const Index depth = x.shape[2];
  Shape steps{1, tiling::skinny_rows, lies_along_depth ? tiling::threads / warp_size : warp_size};
  const Index most_parts = ceil_divide(enough_blocks, blocks_over(out.shape, steps).count());
  const Index length = ceil_divide(depth, most_parts * fewest_terms) * fewest_terms;
  const Index parts = ceil_divide(depth, length);
  View sums = out;
  sums.strides.push_back(0);
  if (parts > 1) sums = to.scratch(DType::f32, joined(out.shape, {parts}));
  const Space blocks = blocks_over(joined(out.shape, {depth}), joined(steps, {length}));
  Arguments arguments({blocks});
  arguments.array(x).append(weights).array(sums).numbers({out.shape[1], out.shape[2], depth, length, lies_along_depth});
  to.launch_tiles({reader.file, fmt::format("SkinnyProduct<{}>", reader.name)}, arguments, blocks);
  if (parts > 1) lower(to, backend::Reduce{}, {sums}, {out});
}

bool is_blas_epilogue(const Expression& epilogue) { return match(epilogue).has_value(); }

void lower(Lowering& to, const backend::Contract& contract, const Views& in, const Views& out) {
  const DType dtype = promote(in[0].dtype, in[1].dtype);
  if (is_complex(dtype)) return lower_complex(to, contract, in, out);
  const Groups groups{contract.batch, contract.rows, contract.columns};
  const std::optional<View> direct = as_matrices(out[0], groups);
  const bool has_terms = in[0].shape.elements() > 0;
  const auto finish = [&](Views sums) {
    if (!contract.epilogue) return lower(to, backend::Move{}, sums, out);
    sums.insert(sums.end(), in.begin() + 2, in.end());
    lower(to, backend::Map{*contract.epilogue}, sums, out);
  };
  if (has_terms && in[0].dtype != in[1].dtype) {
    const bool is_final = direct && direct->dtype == DType::f32 && !contract.epilogue;
    const View sums = is_final ? out[0] : to.scratch(DType::f32, out[0].shape);
    if (multiply_mixed(to, contract, in, *folded(sums, groups))) return is_final ? void() : finish({sums});
  }
  Product product;
  if (has_terms) {
    product.a = operand(to, in[0], {contract.batch, contract.rows, contract.depth}, dtype);
    product.b = operand(to, in[1], {contract.batch, contract.depth, contract.columns}, dtype);
  }
  if (has_terms && direct && (direct->dtype == dtype || direct->dtype == widened(dtype))) {
    product.d = *direct;
    if (!contract.epilogue) return multiply(to, product);
    if (launch_fused(to, product, *contract.epilogue, in, groups)) return;
  }

  const Views later{to.scratch(widened(dtype), out[0].shape)};
  if (has_terms) {
    product.d = *folded(later[0], groups);
    multiply(to, product);
  } else {
    lower(to, backend::Move{}, {}, later);
  }
  finish(later);
}

}  // namespace dtensor::cuda
