// NVRTC compiles every kernel that the corpus leads to. That needs no GPU.
#include <dtensor/backends/cuda.hpp>
#include <dtensor/dtensor.hpp>
#include <map>
#include <set>

#include "conformance/op_suites.hpp"
#include "cuda/every_function.hpp"
#include "cuda/launch.hpp"
#include "support/testing.hpp"

namespace {

namespace cuda = dt::cuda;

/// cuBLASLt declines every product here, so the kernels that stand in for it are generated too.
struct Collector final : cuda::Target {
  CUfunction load(dt::DeviceId /*device*/, const cuda::Source& source) override {
    sources.insert(source.text);
    return nullptr;
  }
  std::shared_ptr<const cuda::Matmul> plan(dt::DeviceId /*device*/, const cuda::MatmulSpec& spec) override {
    products.push_back(spec);
    return {};
  }
  bool has_tensor_cores(dt::DeviceId /*device*/) override { return true; }
  cuda::Reach reach(dt::DeviceId /*from*/, dt::DeviceId /*to*/) override { return cuda::Reach::same_gpu; }
  std::array<std::int64_t, 2> fault_site(dt::DeviceId /*device*/, const dt::backend::Step& /*step*/) override {
    return {};
  }

  std::set<std::string> sources;
  std::vector<cuda::MatmulSpec> products;
};

/// Plans and lowers as Cuda does, and computes on the CPU.
struct Rehearsal : dt::Cpu {
  using Options = Collector*;

  Rehearsal(const dt::RuntimeOptions& options, Options target) : Cpu(options), collector(target) {}

  static bool supports(const dt::backend::Kernel& kernel) { return dt::Cuda::supports(kernel); }
  static int memory_of(dt::DeviceId device) { return device; }
  [[nodiscard]] Executable compile(dt::backend::Program program) const {
    for (const dt::backend::Step& step : program.steps) {
      for (const dt::backend::Task& task : step.tasks) cuda::lower(*collector, step, task);
    }
    return Cpu::compile(std::move(program));
  }

  Collector* collector;
};

/// Many kernels in one program take under half the time. A source's first two lines say what it includes.
void compile_all(const std::set<std::string>& sources) {
  constexpr int batch_size = 50;
  std::map<std::string, std::vector<std::string>> batches;
  int count = 0;
  for (std::string source : sources) {
    const std::size_t body = source.find('\n', source.find('\n') + 1) + 1;
    constexpr std::string_view linkage = R"(extern "C" )";
    source.erase(source.find(linkage), linkage.size());
    std::vector<std::string>& programs = batches[source.substr(0, body)];
    if (count++ % batch_size == 0 || programs.empty()) programs.push_back(source.substr(0, body));
    programs.back() += fmt::format("namespace kernel_{} {{\n{}}}\n", count, source.substr(body));
  }
  for (const auto& [start, programs] : batches) {
    for (const std::string& program : programs) CHECK_FALSE(cuda::compile_kernel(program, 90).empty());
  }
  fmt::print("NVRTC compiled {} kernels\n", count);
}

}  // namespace

TEST_CASE("a 16-bit convolution with a bias multiplies 16-bit floats, as tensor cores need", "[cuda]") {
  Collector collector;
  const dt::Runtime<Rehearsal> runtime({}, &collector);
  const auto narrow = [&](const dt::Shape& shape) {
    return dt::broadcast(runtime, counting(shape, dt::DType::bf16), dt::Mesh("x=1"));
  };
  const auto loss = [](const auto& x) { return dt::sum(dt::square(dt::conv2d(x[0], x[1], x[2]))); };
  dt::grad(loss)(std::vector{narrow({2, 3, 6, 6}), narrow({4, 3, 3, 3}), narrow({4})});
  CHECK(collector.products.size() == 3);
  for (const cuda::MatmulSpec& product : collector.products) CHECK(product.a.dtype == dt::DType::bf16);
}

TEST_CASE("a prompt in f32 makes no copy of large bf16 weights", "[cuda]") {
  Collector collector;
  const dt::Runtime<Rehearsal> runtime({}, &collector);
  const dt::Mesh mesh("x=1");
  dt::linear(dt::broadcast(runtime, counting({40, 256}), mesh),
             dt::broadcast(runtime, counting({256, 256}, dt::DType::bf16), mesh));
  REQUIRE(collector.products.size() == 1);
  CHECK(collector.products[0].a.dtype == dt::DType::bf16);
}

TEST_CASE("NVRTC compiles the kernels for large and sparse tensors", "[.][nvrtc]") {
  Collector collector;
  const dt::Runtime<Rehearsal> runtime({}, &collector);
  const dt::Mesh mesh("x=1");
  const auto large = dt::broadcast(runtime, counting({128, 128}), mesh);
  const auto many_sided = dt::broadcast(runtime, counting({2, 2, 2, 2, 2, 2, 2}), mesh);
  dt::matmul(dt::SparseTensorWithLayout<Rehearsal>::from_dense(large * 2), large);
  dt::compile(runtime, [](const auto& x) { return x + dt::transpose(x); })(many_sided);
  const auto heads = dt::reshape(large, {1, 1, 128, 128});
  for (const dt::DType dtype : {dt::DType::f16, dt::DType::bf16}) {
    const auto narrow = dt::astype(heads, dtype);
    dt::grad([](const auto& x) { return dt::sum(dt::attention(x, x, x, {.causal = true})); })(narrow);
    dt::matmul(dt::slice_axis(heads, 2, 0, 1), narrow);
  }
  const auto cache = dt::reshape(large, {1, 1, 512, 32});
  dt::attention(dt::slice_axis(cache, 2, 0, 1), cache, cache);
  for (const char* text :
       {"Map<4", "SparseContract", "max_dims = 34", "TensorAttendGradient", "JoinAttention", "Skinny"}) {
    CAPTURE(text);
    CHECK(
        std::ranges::any_of(collector.sources, [&](const std::string& each) { return each.find(text) != each.npos; }));
  }
  compile_all(collector.sources);
}

TEST_CASE("NVRTC compiles every scalar function, and the kernels for the rarer dtypes", "[.][nvrtc]") {
  Collector collector;
  const dt::Runtime<Rehearsal> runtime({}, &collector);
  using Tensor = dt::TensorWithLayout<Rehearsal>;
  const Tensor rows = dt::broadcast(runtime, counting({2}, dt::DType::i64), dt::Mesh("x=1"));
  for (const dt::DType dtype : {dt::DType::f32, dt::DType::c128, dt::DType::u64}) {
    const Tensor x = dt::broadcast(runtime, counting({2, 2}, dtype), rows.mesh());
    every_function(x, x);
    dt::max(dt::cumsum(dt::scatter_add(x, rows, dt::take(x, rows, 0), 0), 0) * dt::astype(x, dt::DType::u16) + 2);
  }
  compile_all(collector.sources);
}

TEST_CASE("NVRTC compiles the kernels for quantized weights and Fourier transforms", "[.][nvrtc]") {
  Collector collector;
  const auto view = [](dt::DType dtype, const dt::Shape& shape) -> dt::backend::View {
    return {0, 0, 0, dtype, shape, dt::detail::row_major_strides(shape), dt::Shape::filled(shape.rank(), 0)};
  };
  const auto lower = [&](const dt::backend::Kernel& kernel, const std::vector<dt::backend::View>& in,
                         const dt::backend::View& out) {
    cuda::lower(collector, {"test", kernel}, {0, in, {out}});
  };
  using enum dt::DType;
  for (const auto quantization : {dt::Quantization::q5_k, dt::Quantization::q6_k}) {
    for (const std::int64_t rows : {1, 64}) {
      lower(dt::backend::QuantizedLinear{quantization},
            {view(f32, {rows, 256}), view(u8, {2, 1, dt::bytes_per_block(quantization)})}, view(f32, {rows, 2}));
    }
  }
  lower(dt::backend::Fourier{}, {view(f32, {17})}, view(c64, {9}));
  lower(dt::backend::Fourier{1, true}, {view(c128, {21})}, view(f64, {40}));
  compile_all(collector.sources);
}

TEST_CASE("NVRTC compiles every kernel of the corpus", "[.][nvrtc][long]") {
  const std::string path = shared_path("conformance/ops.jsonl");
  if (skip_without(path)) return;
  Collector collector;
  const auto make = [&](int devices) -> dt::detail::AnyRuntime {
    return dt::Runtime<Rehearsal>({.devices = devices}, &collector);
  };
  for (const dt::conformance::Case& test : dt::conformance::op_suites(make, 0)[0].load(path)) {
    INFO(test.id);
    CHECK_NOTHROW(test.check());
  }
  compile_all(collector.sources);
}
