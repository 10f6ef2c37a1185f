#include "conformance/call_op.hpp"

#include <dtensor/dtensor.hpp>
#include <map>

namespace dtensor::conformance {
namespace {

/// One case's inputs and attributes, in the library's types.
struct Arguments {
  const Tensors& inputs;
  const Json& attrs;

  const Tensor& operator[](std::size_t i) const {
    if (i >= inputs.size()) throw Inexpressible("the op needs more than {} inputs", inputs.size());
    return inputs[i];
  }
  [[nodiscard]] bool flag(const char* name) const { return attrs.at(name).get<bool>(); }
  [[nodiscard]] std::int64_t integer(const char* name) const { return attrs.at(name).get<std::int64_t>(); }
  [[nodiscard]] double real(const char* name) const { return read_number(attrs.at(name)).as<double>(); }
  [[nodiscard]] std::string text(const char* name) const { return attrs.at(name).get<std::string>(); }
  [[nodiscard]] Shape list(const char* name) const { return read_shape(attrs.at(name)); }
  [[nodiscard]] bool has(const char* name) const { return !attrs.at(name).is_null(); }

  [[nodiscard]] int axis() const { return attrs.at("axis").get<int>(); }
  [[nodiscard]] std::optional<int> axis_or_all() const { return has("axis") ? std::optional(axis()) : std::nullopt; }
  [[nodiscard]] Axes axes() const { return has("axes") ? Axes(list("axes")) : Axes(all_axes); }
  [[nodiscard]] ReduceOptions keepdims() const { return {.keepdims = flag("keepdims")}; }

  template <class Enum>
  [[nodiscard]] Enum option(const char* name, std::initializer_list<std::pair<std::string_view, Enum>> known) const {
    for (const auto& [spelling, value] : known) {
      if (spelling == text(name)) return value;
    }
    throw Inexpressible("there is no {} '{}'", name, text(name));
  }
};

Size2d read_size2d(const Json& pair) {
  if (pair.size() != 2) throw Inexpressible("{} is not a pair", pair.dump());
  return {pair.at(0).get<std::int64_t>(), pair.at(1).get<std::int64_t>()};
}

Tensor call_gelu(const Arguments& a) {
  using enum GeluApproximation;
  return gelu(a[0], {.approximate = a.option<GeluApproximation>("approximate", {{"none", none}, {"tanh", tanh}})});
}

Tensor call_clip(const Arguments& a) {
  std::optional<Tensor> low;
  std::optional<Tensor> high;
  if (a.flag("has_min")) low = a[1];
  if (a.flag("has_max")) high = a[low ? 2 : 1];
  return clip(a[0], low, high);
}

Tensor call_pad(const Arguments& a) {
  return pad(a[0], a.attrs.at("pads").get<Pads>(), {.value = read_number(a.attrs.at("value"))});
}

Tensor call_layer_norm(const Arguments& a) {
  const NormalizeOptions options{.eps = a.real("eps")};
  if (a.inputs.size() == 1) return layer_norm(a[0], a.axes(), options);
  if (a.inputs.size() == 2) return layer_norm(a[0], a[1], a.axes(), options);
  return layer_norm(a[0], a[1], a[2], a.axes(), options);
}

Tensor call_rms_norm(const Arguments& a) {
  const NormalizeOptions options{.eps = a.real("eps")};
  return a.inputs.size() == 1 ? rms_norm(a[0], a.axes(), options) : rms_norm(a[0], a[1], a.axes(), options);
}

Tensor call_cross_entropy(const Arguments& a) {
  using enum LossReduction;
  const auto reduction = a.option<LossReduction>("reduction", {{"none", none}, {"sum", sum}, {"mean", mean}});
  return cross_entropy(a[0], a[1], a.axis(), {.reduction = reduction, .ignore_index = a.integer("ignore_index")});
}

Tensor call_attention(const Arguments& a) {
  AttentionOptions options{.causal = a.flag("causal")};
  if (a.has("scale")) options.scale = a.real("scale");
  return a.inputs.size() == 3 ? attention(a[0], a[1], a[2], options) : attention(a[0], a[1], a[2], a[3], options);
}

Tensor call_conv2d(const Arguments& a) {
  const Json& pads = a.attrs.at("pads");
  if (pads.size() != 2) throw Inexpressible("{} is not a pair", pads.dump());
  const auto [top, bottom] = read_size2d(pads.at(0));
  const auto [left, right] = read_size2d(pads.at(1));
  const Conv2dOptions options{.strides = read_size2d(a.attrs.at("strides")),
                              .pads = {{top, bottom}, {left, right}},
                              .dilations = read_size2d(a.attrs.at("dilations")),
                              .groups = a.integer("groups")};
  return a.inputs.size() == 2 ? conv2d(a[0], a[1], options) : conv2d(a[0], a[1], a[2], options);
}

#define OP(name, ...)                                           \
  {                                                             \
    #name, [](const Arguments& a) { return name(__VA_ARGS__); } \
  }
#define UNARY(name) OP(name, a[0])
#define BINARY(name) OP(name, a[0], a[1])
#define REDUCTION(name) OP(name, a[0], a.axes(), a.keepdims())

const std::map<std::string, Tensor (*)(const Arguments&)>& single_output_ops() {
  // clang-format off
  static const std::map<std::string, Tensor (*)(const Arguments&)> ops{
      BINARY(add), BINARY(subtract), BINARY(multiply), BINARY(pow), BINARY(divide), BINARY(maximum), BINARY(minimum),
      BINARY(equal), BINARY(not_equal), BINARY(less), BINARY(less_equal), BINARY(greater), BINARY(greater_equal),
      BINARY(logical_and), BINARY(logical_or), BINARY(matmul),
      UNARY(logical_not), UNARY(negative), UNARY(abs), UNARY(relu), UNARY(exp), UNARY(log), UNARY(sqrt), UNARY(rsqrt),
      UNARY(sin), UNARY(cos), UNARY(tanh), UNARY(erf), UNARY(sigmoid), UNARY(silu),
      REDUCTION(sum), REDUCTION(prod), REDUCTION(mean), REDUCTION(max), REDUCTION(min), REDUCTION(any), REDUCTION(all),
      REDUCTION(logsumexp),
      OP(where, a[0], a[1], a[2]),
      OP(astype, a[0], parse_dtype(a.text("dtype"))),
      OP(var, a[0], a.axes(), {.keepdims = a.flag("keepdims"), .ddof = a.real("ddof")}),
      OP(argmax, a[0], a.axis_or_all(), a.keepdims()),
      OP(argmin, a[0], a.axis_or_all(), a.keepdims()),
      OP(cumsum, a[0], a.axis()),
      OP(softmax, a[0], a.axis()),
      OP(log_softmax, a[0], a.axis()),
      OP(einsum, a.inputs, a.text("equation")),
      OP(reshape, a[0], a.list("shape")),
      OP(transpose, a[0], a.list("perm")),
      OP(broadcast_to, a[0], a.list("shape")),
      OP(squeeze, a[0], a.axes()),
      OP(expand_dims, a[0], a.axis()),
      OP(slice, a[0], a.list("starts"), a.list("stops"), a.list("steps")),
      OP(concat, a.inputs, a.axis()),
      OP(stack, a.inputs, a.axis()),
      OP(tril, a[0], {.diagonal = a.integer("diagonal")}),
      OP(triu, a[0], {.diagonal = a.integer("diagonal")}),
      OP(take, a[0], a[1], a.axis()),
      OP(take_along_axis, a[0], a[1], a.axis()),
      OP(scatter_add, a[0], a[1], a[2], a.axis()),
      OP(one_hot, a[0], a.integer("num_classes")),
      {"gelu", call_gelu}, {"clip", call_clip}, {"pad", call_pad}, {"layer_norm", call_layer_norm},
      {"rms_norm", call_rms_norm}, {"cross_entropy", call_cross_entropy}, {"attention", call_attention},
      {"conv2d", call_conv2d}};
  // clang-format on
  return ops;
}

}  // namespace

Tensors call_op(const Json& test, const Tensors& inputs) {
  const Arguments a{inputs, test.at("attrs")};
  const auto name = test.at("op").get<std::string>();
  if (name == "split") return split(a[0], a.list("sizes"), a.axis());
  if (name == "top_k") {
    const auto [values, indices] = top_k(a[0], a.integer("k"), a.axis(), {.largest = a.flag("largest")});
    return {values, indices};
  }
  const auto op = single_output_ops().find(name);
  if (op == single_output_ops().end()) throw Failure("there is no op '{}'", name);
  return {op->second(a)};
}

}  // namespace dtensor::conformance
