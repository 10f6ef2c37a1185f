// Promises that hold for every op: gradients, layouts, decompositions, and dimensions that pass through.
#include "ops/fixture.hpp"
#include "support/toy_backend.hpp"

namespace {

using Hosts = std::vector<HostTensor>;
using Op = std::function<Tensor(const Tensors&)>;

struct Input {
  Shape shape;
  /// A layout on "x=2,y=3" that splits only dimensions which pass through.
  std::string_view passing;
  /// If not 0, the input is i64 and below this. Otherwise it is f64, in [-1, 1).
  int bound = 0;
};

struct Case {
  std::vector<Input> inputs;
  std::string name;
  Op op;
  /// The result's layout under the `passing` ones.
  std::string_view result;
};
using Cases = std::vector<Case>;

#define OP(...) #__VA_ARGS__, [](const Tensors& t) { return __VA_ARGS__; }

Cases elementwise_cases() {
  const Input x{{3, 4}, "x,y"};
  const Input row{{4}, "y"};
#define UNARY(...) \
  { {x}, OP(__VA_ARGS__), "x,y" }
#define BINARY(name) \
  { {x, row}, OP(dt::name(t[0], t[1])), "x,y" }
  // clang-format off
  return {
      BINARY(add), BINARY(subtract), BINARY(multiply), BINARY(atan2), BINARY(maximum), BINARY(minimum),
      BINARY(floor_divide), BINARY(remainder), BINARY(equal), BINARY(not_equal), BINARY(less), BINARY(less_equal),
      BINARY(greater), BINARY(greater_equal), BINARY(logical_and), BINARY(logical_or), BINARY(logical_xor),
      UNARY(dt::logical_not(t[0])), UNARY(dt::isnan(t[0])), UNARY(dt::isinf(t[0])), UNARY(dt::isfinite(t[0])),
      UNARY(dt::negative(t[0])), UNARY(dt::abs(t[0])), UNARY(dt::sign(t[0])), UNARY(dt::square(t[0])),
      UNARY(dt::floor(t[0])), UNARY(dt::ceil(t[0])), UNARY(dt::round(t[0])), UNARY(dt::relu(t[0])),
      UNARY(dt::exp(t[0])), UNARY(dt::expm1(t[0])), UNARY(dt::log(t[0] + 2)), UNARY(dt::log1p(t[0] / 2)),
      UNARY(dt::sqrt(t[0] + 2)), UNARY(dt::rsqrt(t[0] + 2)), UNARY(dt::sin(t[0])), UNARY(dt::cos(t[0])),
      UNARY(dt::tanh(t[0])), UNARY(dt::erf(t[0])), UNARY(dt::sigmoid(t[0])), UNARY(dt::silu(t[0])),
      UNARY(dt::gelu(t[0] * 2)), UNARY(dt::gelu(t[0] * 2, {.approximate = dt::GeluApproximation::tanh})),
      UNARY(dt::tan(t[0]) + dt::asin(t[0] / 2) * dt::acos(t[0] / 2) + dt::atan(t[0])),
      UNARY(dt::sinh(t[0]) * dt::cosh(t[0]) + dt::asinh(t[0]) + dt::acosh(t[0] + 3) * dt::atanh(t[0] / 2)),
      UNARY(dt::log2(t[0] + 2) + dt::log10(t[0] + 2) * dt::exp2(t[0]) + dt::cbrt(t[0] - 2) + dt::erfc(t[0])),
      UNARY(dt::trunc(t[0] * 3) + dt::reciprocal(t[0] + 2) + dt::nan_to_num(t[0])),
      BINARY(hypot), BINARY(copysign), BINARY(fmod), BINARY(logaddexp), BINARY(isclose),
      UNARY(dt::astype(t[0] * 9, DType::i8)), UNARY(dt::full_like(t[0], 3)),
      {{x, row}, OP(dt::divide(t[0], t[1] + 2)), "x,y"},
      {{x, row}, OP(dt::pow(t[0] + 2, t[1])), "x,y"},
      {{{{3, 1}, "x,-", 2}, row, x}, OP(dt::where(t[0], t[1], t[2])), "x,y"},
      {{x, row, {{}, ""}}, OP(dt::clip(t[0], t[1], t[2] + 1)), "x,y"},
  };
  // clang-format on
}

/// Each makes complex numbers of its real inputs, and a real result of what it gives.
Cases complex_cases() {
  const Input x{{3, 4}, "x,y"};
  const Input ends{{3, 5, 2}, "y,-,x"};
#define COMPLEX(...)                                        \
  #__VA_ARGS__, [](const Tensors& t) {                      \
    const Tensor z = dt::complex(t[0], t[1]);               \
    return dt::real((__VA_ARGS__)*std::complex(0.6, -0.8)); \
  }
  return {
      {{x, x}, COMPLEX(dt::exp(z) * dt::conj(z) / (z + 3) + dt::pow(z + 2, z) + dt::sqrt(z) * dt::log(z)), "x,y"},
      {{x, x}, COMPLEX(dt::sign(z) * dt::angle(z) + dt::abs(z) * dt::imag(z) + dt::maximum(z, dt::sin(z))), "x,y"},
      {{ends, ends}, COMPLEX(dt::prod(z, 1) + dt::mean(z, 1) + dt::var(z, 1) + dt::norm(z, 1) + dt::max(z, 1)), "y,x"},
      {{ends, ends}, COMPLEX(dt::cumsum(dt::sort(z, 1), 1)), "y,-,x"},
      {{ends, ends}, COMPLEX(dt::einsum("aib,ajb->aijb", z, dt::cos(z))), "y,-,-,x"},
      {{ends, ends, {{4}, "-", 5}}, COMPLEX(dt::pad(dt::take(z, t[2], 1), {{0, 0}, {1, 0}, {0, 0}})), "y,-,x"},
      {{{{2, 1, 4, 3}, "x,-,-,-"}, {{2, 1, 4, 3}, "x,-,-,-"}, {{3, 1, 2, 2}, "y,-,-,-"}},
       COMPLEX(dt::conv2d(z, dt::exp(dt::complex(0, t[2])))),
       "x,y,-,-"},
  };
}

Cases shape_cases() {
  const Input x{{7, 4, 3}, "(y,x),-,-"};
  const Input ends{{3, 5, 2}, "y,-,x"};
  return {
      {{x}, OP(dt::reshape(t[0], {7, 2, -1})), "(y,x),-,-"},
      {{{{2, 3, 6}, "x,-,-"}}, OP(dt::reshape(t[0], {4, 9})), "x,-"},
      {{x}, OP(dt::flatten(t[0], 1)), "(y,x),-"},
      {{ends}, OP(dt::transpose(t[0], {2, 0, 1})), "x,y,-"},
      {{{{3, 1, 2}, "y,-,x"}}, OP(dt::squeeze(t[0], 1)), "y,x"},
      {{ends}, OP(dt::expand_dims(t[0], 1)), "y,-,-,x"},
      {{{{3, 1, 2}, "y,-,x"}}, OP(dt::broadcast_to(t[0], {2, 3, 4, 2})), "-,y,-,x"},
      {{x}, OP(dt::slice(t[0], {0, 1, -2}, {7, 4, 3}, {1, 2, 1})), "(y,x),-,-"},
      {{ends}, OP(dt::slice_axis(t[0], 1, 0, 5, 3)), "y,-,x"},
      {{ends}, OP(dt::split(t[0], {1, 3, 1}, 1)[1]), "y,-,x"},
      {{ends, {{3, 2, 2}, "y,-,x"}}, OP(dt::concat(t, 1)), "y,-,x"},
      {{ends, ends}, OP(dt::stack(t, -2)), "y,-,-,x"},
      {{x}, OP(dt::pad(t[0], {{0, 0}, {1, 2}, {0, 1}}, {.value = 2})), "(y,x),-,-"},
      {{ends}, OP(dt::flip(t[0], 1)), "y,-,x"},
      {{ends}, OP(dt::roll(t[0], 2, 1)), "y,-,x"},
      {{ends}, OP(dt::repeat(t[0], 2, 1)), "y,-,x"},
      {{{{4, 5}, "x,y"}}, OP(dt::tril(t[0], {.diagonal = 1})), "x,y"},
      {{{{4, 5}, "y,x"}}, OP(dt::triu(t[0])), "y,x"},
  };
}

Cases reduction_cases() {
  const Input ends{{3, 5, 2}, "y,-,x"};
#define REDUCTION(...) \
  { {ends}, OP(__VA_ARGS__), "y,x" }
  // clang-format off
  return {
      REDUCTION(dt::sum(t[0], 1)), REDUCTION(dt::prod(t[0], 1)), REDUCTION(dt::mean(t[0], 1)),
      REDUCTION(dt::var(t[0], 1, {.ddof = 1})), REDUCTION(dt::max(t[0], 1)), REDUCTION(dt::min(t[0], 1)),
      REDUCTION(dt::any(t[0] > 0.8, 1)), REDUCTION(dt::all(t[0] < 0.8, 1)), REDUCTION(dt::logsumexp(t[0], 1)),
      REDUCTION(dt::norm(t[0], 1)), REDUCTION(dt::norm(t[0], 1, {.ord = 3})),
      REDUCTION(dt::norm(t[0], 1, {.ord = infinity})), REDUCTION(dt::argmax(t[0], 1)), REDUCTION(dt::argmin(t[0], 1)),
      {{{{1, 4, 3}, "(x,y),-,-"}}, OP(dt::mean(t[0], {1, 2}, {.keepdims = true})), "(x,y),-,-"},
      {{ends}, OP(dt::cumsum(t[0], 1)), "y,-,x"},
      {{ends}, OP(dt::cumprod(t[0], 1)), "y,-,x"},
      {{ends}, OP(dt::logcumsumexp(t[0], 1)), "y,-,x"},
      {{ends}, OP(dt::argsort(t[0], 1)), "y,-,x"},
  };
  // clang-format on
}

/// Keys come first. They are small integers here, which are as good as any.
Cases random_cases() {
  const Input key{{}, "", 99};
  const Input keys{{3}, "x", 99};
  const Input x{{3, 4}, "x,y"};
  return {
      {{keys, {{3}, "x", 9}}, OP(dt::random::fold_in(t[0], t[1]) % 97), "x"},
      {{keys}, OP(dt::random::uniform(t[0], {3, 4})), "x,-"},
      {{keys}, OP(dt::random::normal(t[0], {3, 4})), "x,-"},
      {{keys}, OP(dt::random::truncated_normal(t[0], {3, 4}, {.dtype = DType::f64})), "x,-"},
      {{keys}, OP(dt::random::integers(t[0], {3, 4}, 0, 9)), "x,-"},
      {{key, x}, OP(dt::random::bernoulli(t[0], dt::abs(t[1]), {3, 4})), "x,y"},
      {{key, {{3, 5, 2}, "y,-,x"}}, OP(dt::random::categorical(t[0], t[1], 1)), "y,x"},
      {{key, x}, OP(dt::random::dropout(t[0], t[1], 0.3)), "x,y"},
  };
}

Cases indexing_cases() {
  return {
      {{{{2, 1, 5, 3}, "x,-,y,-"}, {{4, 3, 2}, "-,-,-"}}, OP(dt::matmul(t[0], t[1])), "x,-,y,-"},
      {{{{3}, "-"}, {{2, 3, 5}, "x,-,y"}}, OP(dt::matmul(t[0], t[1])), "x,y"},
      {{{{2, 5, 3}, "-,x,-"}, {{4, 3}, "y,-"}, {{4}, "y"}}, OP(dt::linear(t[0], t[1], t[2])), "-,x,y"},
      {{{{5, 3, 3}, "x,-,-"}, {{3, 1}, "-,-"}, {{2, 4, 2}, "-,y,-"}},
       OP(dt::einsum("aii,ij,jkl->ka", t[0], t[1], t[2])),
       "y,x"},
      {{{{5, 4}, "-,y"}, {{3, 2}, "x,-", 5}}, OP(dt::take(t[0], t[1], 0)), "x,-,y"},
      {{{{3, 5}, "x,-"}, {{3, 4}, "x,y", 5}}, OP(dt::take_along_axis(t[0], t[1], 1)), "x,y"},
      {{{{3, 7}, "(x,y),-"}, {{}, "", 4}}, OP(dt::dynamic_slice(t[0], t[1], 4, 1)), "(x,y),-"},
      {{{{4, 3}, "x,y"}, {{6}, "-", 4}, {{6, 3}, "-,y"}}, OP(dt::scatter_add(t[0], t[1], t[2], 0)), "x,y"},
      {{{{3, 4}, "x,y"}, {{6}, "-", 4}, {{3, 6}, "x,-"}}, OP(dt::scatter(t[0], t[1], t[2], 1)), "x,y"},
      {{{{3, 4}, "x,y"}, {{5, 4}, "-,y", 3}, {{5, 4}, "-,y"}}, OP(dt::put_along_axis(t[0], t[1], t[2], 0)), "x,y"},
      {{{{3, 7}, "x,y"}, {{3, 2}, "x,-"}, {{}, "", 6}}, OP(dt::update_slice(t[0], t[1], t[2], 1)), "x,y"},
      {{{{3, 4}, "x,y", 5}, {{5}, "-"}}, OP(dt::one_hot(t[0], 5) * t[1]), "x,y,-"},
      {{{{3, 17, 2}, "y,-,x"}}, OP(dt::top_k(t[0], 2, 1).values), "y,-,x"},
      {{{{5, 4}, "-,(y,x)"}}, OP(dt::sort(t[0], 0, {.descending = true})), "-,(y,x)"},
  };
}

Cases layer_cases() {
  const Input q{{2, 6, 3, 2}, "x,y,-,-"};
  const Input grouped{{2, 3, 5, 2}, "x,y,-,-"};
  const Input keys{{1, 2, 7, 3}, "-,x,-,-"};
  const Input image{{2, 2, 7, 6}, "x,y,-,-"};
  return {
      {{{{3, 5, 2}, "y,-,x"}}, OP(dt::softmax(t[0], 1)), "y,-,x"},
      {{{{1, 3, 5}, "x,y,-"}}, OP(dt::log_softmax(t[0])), "x,y,-"},
      {{{{5, 2, 3}, "(x,y),-,-"}, {{2, 3}, "-,-"}, {{2, 3}, "-,-"}},
       OP(dt::layer_norm(t[0], t[1], t[2], {1, 2})),
       "(x,y),-,-"},
      {{{{3, 2, 5}, "y,x,-"}, {{5}, "-"}}, OP(dt::rms_norm(t[0], t[1])), "y,x,-"},
      {{{{3, 5, 4}, "x,-,y"}, {{3, 4}, "x,y", 5}},
       OP(dt::cross_entropy(t[0], t[1], 1, {.reduction = dt::LossReduction::none, .ignore_index = 2})),
       "x,y"},
      {{q, grouped, grouped}, OP(dt::attention(t[0], t[1], t[2], {.causal = true})), "x,y,-,-"},
      {{q, grouped, grouped, {{6, 1, 5}, "y,-,-"}}, OP(dt::attention(t[0], t[1], t[2], t[3])), "x,y,-,-"},
      {{{{1, 2, 4, 3}, "-,x,y,-"}, keys, keys, {{}, "", 4}},
       OP(dt::attention(t[0], t[1], t[2], {.scale = 2, .query_offset = t[3]})),
       "-,x,y,-"},
      {{{{2, 5, 6}, "x,y,-"}}, OP(dt::rotary_embedding(t[0], -2, {.offset = 3})), "x,y,-"},
      {{{{5, 2, 4}, "y,x,-"}}, OP(dt::rotary_embedding(t[0], 0, {.interleaved = true})), "y,x,-"},
      {{{{2, 2, 7, 5}, "x,-,-,-"}, {{3, 2, 3, 2}, "y,-,-,-"}, {{3}, "y"}},
       OP(dt::conv2d(t[0], t[1], t[2], {.strides = {2, 1}, .pads = {{1, 3}, {0, 1}}, .dilations = {1, 2}})),
       "x,y,-,-"},
      {{{{3, 4, 8, 3}, "y,x,-,-"}, {{2, 2, 2, 1}, "x,-,-,-"}},
       OP(dt::conv2d(t[0], t[1], {.strides = 3, .groups = 2})),
       "y,x,-,-"},
      {{image}, OP(dt::max_pool2d(t[0], 3, {.strides = 2, .pads = 1, .ceil_mode = true})), "x,y,-,-"},
      {{image}, OP(dt::avg_pool2d(t[0], {3, 2}, {.pads = 1, .count_include_pad = false})), "x,y,-,-"},
  };
}

Cases numerics_cases() {
  const Input ends{{3, 5, 2}, "y,-,x"};
  const Input planes{{3, 4, 5}, "(y,x),-,-"};
  const Input line{{2, 2, 7}, "x,-,-"};
  const Input volume{{2, 2, 4, 3, 2}, "x,-,-,-,-"};
  return {
      {{planes, planes}, COMPLEX(dt::fft::fft2(z) + dt::fft::ifft(z, 1, {.norm = dt::fft::Norm::ortho})), "(y,x),-,-"},
      {{planes, planes},
       COMPLEX(dt::fft::rfft(dt::imag(z), 1, {.n = 6}) * dt::fft::rfft(dt::real(z), 1, {.n = 7})),
       "(y,x),-,-"},
      {{planes, planes}, COMPLEX(dt::fft::irfft2(z, {4, 5}) * dt::slice(dt::fft::irfft(z), "..., :5")), "(y,x),-,-"},
      {{ends}, OP(dt::set_slice(t[0], ":, 3::-2", dt::slice(t[0], ":, :2") * 2)), "y,-,x"},
      {{ends}, OP(dt::pad(t[0], {{0, 0}, {2, 7}, {0, 0}}, {.mode = dt::PadMode::reflect})), "y,-,x"},
      {{ends}, OP(dt::diff(dt::gradient(t[0], 1), 1)), "y,-,x"},
      {{{{3, 4, 3}, "x,-,-"}}, OP(dt::diagonal(t[0], {.offset = -1, .axis1 = 1, .axis2 = 2})), "x,-"},
      {{ends}, OP(dt::quantile(t[0], {0.3, 0.8}, 1) + dt::median(t[0], 1)), "-,y,x"},
      {{{{3, 4}, "x,y"}, {{5}, "-"}, {{5}, "-"}}, OP(dt::interp(t[0], dt::sort(t[1]), t[2])), "x,y"},
      {{{{9}, "-"}}, OP(dt::unique(t[0], {.size = 9}) * dt::extract(t[0] > 0, t[0], {.size = 9})), "-"},
      {{{{9}, "-"}, {{9}, "-"}}, OP(dt::histogram(t[0], 3, {.range = {{-1, 1}}, .weights = t[1]}).counts), "-"},
      {{line, {{3, 2, 3}, "y,-,-"}, {{3}, "y"}}, OP(dt::conv1d(t[0], t[1], t[2], {.strides = 2, .pads = 1})), "x,y,-"},
      {{line, {{2, 3, 2}, "-,y,-"}}, OP(dt::conv_transpose1d(t[0], t[1], {.strides = 3, .output_pads = 1})), "x,y,-"},
      {{volume, {{3, 2, 2, 2, 1}, "y,-,-,-,-"}}, OP(dt::conv3d(t[0], t[1], {.pads = {1, 0, 0}})), "x,y,-,-,-"},
  };
}

Cases all_cases() {
  Cases cases;
  for (const auto family : {elementwise_cases, complex_cases, shape_cases, reduction_cases, random_cases,
                            indexing_cases, layer_cases, numerics_cases}) {
    for (const Case& sample : family()) cases.push_back(sample);
  }
  return cases;
}

Hosts inputs_of(const Case& sample, Random& random) {
  Hosts hosts;
  for (const Input& input : sample.inputs) {
    std::vector<double> values(input.shape.elements());
    for (double& value : values) value = input.bound != 0 ? random.between(0, input.bound - 1) : 2 * random.unit() - 1;
    hosts.push_back(tensor_of(input.shape, values, input.bound != 0 ? DType::i64 : DType::f64));
  }
  return hosts;
}

Tensors on_one_device(const dt::Runtime<dt::Cpu>& runtime, const Hosts& hosts) {
  Tensors tensors;
  for (const HostTensor& host : hosts) tensors.push_back(dt::broadcast(runtime, host, Mesh("one=1")));
  return tensors;
}

Op loss_of(const Op& op) {
  return [op](const Tensors& t) { return dt::sum(dt::sin(dt::astype(op(t), DType::f64) + 1.0)); };
}

/// A loss of the gradients of `loss`.
Op second_loss_of(const Op& loss) {
  return [loss](const Tensors& t) {
    Tensor total = loss(t);
    for (const Tensor& gradient : dt::grad(loss)(t)) {
      if (dt::is_float(gradient.dtype())) total = total + dt::sum(dt::sin(gradient));
    }
    return total;
  };
}

/// Compares each gradient with the slope of `loss` in a random direction.
void check_slopes(const Op& loss, const Tensors& inputs, Random& random) {
  constexpr double step = 1e-6;
  const Tensors gradients = dt::grad(loss)(inputs);
  const auto compiled = dt::compile(inputs[0].runtime(), loss);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!dt::is_float(inputs[i].dtype())) continue;
    CAPTURE(i);
    const Tensor direction =
        on_one_device(inputs[i].runtime(), {random_tensor(random, inputs[i].shape(), DType::f64)})[0];
    const auto loss_at = [&](double distance) {
      Tensors moved = inputs;
      moved[i] = moved[i] + direction * distance;
      return dt::to_host(compiled(moved)).item<double>();
    };
    const double slope = (loss_at(step) - loss_at(-step)) / (2 * step);
    CHECK(dt::to_host(dt::sum(gradients[i] * direction)).item<double>() == Approx(slope).epsilon(1e-5).margin(1e-6));
  }
}

Hosts result_and_gradients(const Op& op, const Tensors& inputs) {
  Hosts hosts{dt::to_host(op(inputs))};
  for (const Tensor& gradient : dt::grad(loss_of(op))(inputs)) hosts.push_back(dt::to_host(gradient));
  return hosts;
}

void check_result_and_gradients(const Op& op, const Tensors& inputs, const Hosts& want) {
  const Hosts got = result_and_gradients(op, inputs);
  for (std::size_t i = 0; i < got.size(); ++i) {
    CAPTURE(i);
    CHECK_CLOSE(got[i], want[i], {.rtol = 1e-10, .atol = 1e-10});
  }
}

}  // namespace

TEST_CASE_METHOD(Grid, "gradients, and gradients of those, match finite differences", "[every_op]") {
  const Case sample = GENERATE(from_range(all_cases()));
  CAPTURE(sample.name);
  const Tensors inputs = on_one_device(cpu, inputs_of(sample, dice));
  check_slopes(loss_of(sample.op), inputs, dice);
  check_slopes(second_loss_of(loss_of(sample.op)), inputs, dice);
}

TEST_CASE_METHOD(Grid, "ops give the one-device answer under any layouts, with or without fused kernels",
                 "[every_op]") {
  const Case sample = GENERATE(from_range(all_cases()));
  const Hosts hosts = inputs_of(sample, dice);
  const Hosts want = result_and_gradients(sample.op, on_one_device(cpu, hosts));
  // Only `backend()` depends on a runtime's type, so one instance of the table serves both backends.
  const dt::Runtime<dt::Cpu> plain(engine_of(dt::Runtime<toy::Toy>({.devices = 8})));
  for (int round = 0; round < 4; ++round) {
    mesh = random_mesh(dice);
    Tensors inputs;
    std::string layouts = to_string(mesh);
    for (const HostTensor& host : hosts) {
      const Layout layout = random_layout(dice, mesh, host.shape().rank());
      inputs.push_back(dt::distribute(round % 2 == 0 ? cpu : plain, host, layout));
      layouts += fmt::format(" [{}]", layout);
    }
    CAPTURE(sample.name, round, layouts);
    check_result_and_gradients(sample.op, inputs, want);
  }
}

TEST_CASE_METHOD(Grid, "ops give the same answer for partial sums and for column-major shards", "[every_op]") {
  const Case sample = GENERATE(from_range(all_cases()));
  CAPTURE(sample.name);
  const Hosts hosts = inputs_of(sample, dice);
  Tensors pending;
  Tensors by_columns;
  for (const HostTensor& host : hosts) {
    const int rank = host.shape().rank();
    const HostTensor first = random_tensor(dice, host.shape(), host.dtype());
    const HostTensor second = dt::to_host(place(host) - place(first));
    pending.push_back(
        dt::pack(cpu, {first, first, first, second, second, second}, Layout::replicated(mesh, rank).partial({"x"})));
    by_columns.push_back(
        dt::relayout(place(host), random_layout(dice, mesh, rank), dt::MemoryOrder::column_major(rank)));
  }
  const Hosts want = result_and_gradients(sample.op, on_one_device(cpu, hosts));
  check_result_and_gradients(sample.op, pending, want);
  check_result_and_gradients(sample.op, by_columns, want);
}

TEST_CASE_METHOD(Grid, "splitting what passes through an op moves nothing and leaves the result split", "[every_op]") {
  const Case sample = GENERATE(from_range(all_cases()));
  CAPTURE(sample.name);
  const Hosts hosts = inputs_of(sample, dice);
  Tensors inputs;
  for (std::size_t i = 0; i < hosts.size(); ++i) inputs.push_back(place(hosts[i], sample.inputs[i].passing));
  Tensor result;
  CHECK(bytes_moved_by([&] { result = sample.op(inputs); }) == 0);
  CHECK(result.layout() == Layout(mesh, sample.result));
  CHECK(bytes_moved_by([&] { result = dt::compile(cpu, sample.op)(inputs); }) == 0);
  CHECK(result.layout() == Layout(mesh, sample.result));
}

TEST_CASE_METHOD(Grid, "vmap of any operands equals a loop over examples, and jvp agrees with the gradient",
                 "[every_op]") {
  const Case sample = GENERATE(from_range(all_cases()));
  CAPTURE(sample.name);
  const Tensors first = on_one_device(cpu, inputs_of(sample, dice));
  const Tensors other = on_one_device(cpu, inputs_of(sample, dice));
  // Each operand alone, and then all.
  for (std::size_t mapped = first.size() == 1 ? 1 : 0; mapped <= first.size(); ++mapped) {
    CAPTURE(mapped);
    const auto is_mapped = [&](std::size_t i) { return i == mapped || mapped == first.size(); };
    Tensors second = first;
    Tensors shared;
    Tensors batches;
    for (std::size_t i = 0; i < first.size(); ++i) {
      if (is_mapped(i)) second[i] = other[i];
      const HostTensor host = dt::to_host(is_mapped(i) ? dt::stack({first[i], other[i], first[i]}, 0) : first[i]);
      (is_mapped(i) ? batches : shared)
          .push_back(dt::distribute(cpu, host, random_layout(dice, mesh, host.shape().rank())));
    }
    const auto example = [&](const Tensors& slices) {
      Tensors operands = shared;
      operands.insert(operands.begin() + (shared.empty() ? 0 : static_cast<int>(mapped)), slices.begin(), slices.end());
      return sample.op(operands);
    };
    CHECK_CLOSE(dt::to_host(dt::vmap(example)(batches)),
                dt::to_host(dt::stack({sample.op(first), sample.op(second), sample.op(first)}, 0)));
  }
  const Op loss = loss_of(sample.op);
  const Tensors gradients = dt::grad(loss)(first);
  double slope = 0;
  for (std::size_t i = 0; i < first.size(); ++i) slope += dt::to_host(dt::sum(gradients[i] * other[i])).item<double>();
  CHECK(dt::to_host(dt::jvp(loss, first, other).second).item<double>() == Approx(slope).margin(1e-9));
}

TEST_CASE_METHOD(Grid, "prod has both derivatives where some factors are zero", "[every_op]") {
  const Tensors x = on_one_device(cpu, {tensor_of({4, 3}, {2, 3, 4, 0, 3, 4, 0, 5, 0, 0, 0, 0}, DType::f64)});
  const Op rows = [](const Tensors& t) { return dt::prod(t[0], {1}); };
  const Tensors gradients = dt::grad([&](const Tensors& t) { return dt::sum(rows(t)); })(x);
  CHECK(dt::to_host(gradients[0]) == tensor_of({4, 3}, {12, 8, 6, 12, 0, 0, 0, 0, 0, 0, 0, 0}, DType::f64));
  check_slopes(second_loss_of(loss_of(rows)), x, dice);
}

#undef OP
