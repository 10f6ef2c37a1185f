// Random programs over random meshes, layouts and memory orders give the one-device answer.
#include <cstdlib>

#include "passes/random_program.hpp"
#include "support/testing.hpp"

namespace {

using Tensor = dt::TensorWithLayout<dt::Cpu>;
using Tensors = std::vector<Tensor>;
using Function = std::function<Tensors(const Tensors&)>;

constexpr int most_devices = 16;

std::uint64_t setting(const char* name, std::uint64_t usual) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return text != nullptr ? std::stoull(text) : usual;
}

Function gradient_of(const RandomProgram& program) {
  return dt::grad([program](const Tensors& inputs) {
    Tensor total;
    for (const Tensor& output : program(inputs)) {
      const Tensor term = dt::sum(dt::sin(output));
      total = total.has_value() ? total + term : term;
    }
    return total;
  });
}

void check_same(const Tensors& got, const Tensors& want) {
  REQUIRE(got.size() == want.size());
  for (std::size_t i = 0; i < got.size(); ++i) {
    const dt::HostTensor whole = dt::to_host(got[i]);
    CAPTURE(i, got[i].layout());
    CHECK_CLOSE(whole, dt::to_host(want[i]), {.rtol = 1e-7, .atol = 1e-7});
    for (const dt::LocalShard& shard : dt::local_shards(got[i])) CHECK(shard.data == part_of(whole, shard.box));
  }
}

// DTENSOR_FUZZ_FIRST and DTENSOR_FUZZ_COUNT choose other seeds.
TEST_CASE("compiled, eager and one-device results and gradients are equal", "[differential]") {
  const dt::Runtime<dt::Cpu> one;
  const dt::Runtime<dt::Cpu> plain({.devices = most_devices});
  const auto reversed = [](const dt::Shape& shape, dt::DType, bool, dt::OrderPreference) {
    return dt::MemoryOrder::column_major(shape.rank());
  };
  const dt::Runtime<dt::Cpu> reordering({.devices = most_devices, .memory_order = {.order = reversed}});

  const std::uint64_t first = setting("DTENSOR_FUZZ_FIRST", 0);
  for (std::uint64_t seed = first; seed < first + setting("DTENSOR_FUZZ_COUNT", 400); ++seed) {
    const RandomProgram reference{seed};
    const RandomProgram sharded{seed, true, most_devices};
    const dt::Runtime<dt::Cpu>& cpu = seed % 5 == 0 ? reordering : plain;
    Random random(seed + 1);
    const dt::Mesh mesh = random_mesh(random, most_devices);
    Tensors whole;
    Tensors split;
    for (const dt::HostTensor& host : reference.inputs()) {
      const dt::Layout layout = random_layout(random, mesh, host.shape().rank());
      whole.push_back(dt::broadcast(one, host, dt::Mesh("")));
      split.push_back(dt::relayout(dt::distribute(cpu, host, layout), layout, random_order(random, layout.rank())));
    }
    CAPTURE(seed, mesh);
    const auto check = [&](const Function& function, const Tensors& want) {
      check_same(function(split), want);
      INFO("compiled");
      check_same(dt::compile(cpu, function)(split), want);
    };
    check(sharded, reference(whole));
    if (!dt::is_float(whole[0].dtype())) continue;
    INFO("gradient");
    check(gradient_of(sharded), gradient_of(reference)(whole));
  }
}

}  // namespace
