#include "contract/harness.hpp"

#include "support/toy_backend.hpp"

namespace contract {
namespace {

std::vector<Subject>& registry() {
  static std::vector<Subject> registered;
  return registered;
}

}  // namespace

Registration::Registration(Subject subject) { registry().push_back(std::move(subject)); }

const std::vector<Subject>& subjects() { return registry(); }

void for_each_backend(const std::function<void(const Runtime&)>& test) {
  REQUIRE_FALSE(subjects().empty());
  for (const Subject& subject : subjects()) {
    INFO("backend " << subject.name);
    test(Runtime(engine_of(subject.runtime())));
  }
}

Runtime reference_runtime() { return Runtime(engine_of(dt::Runtime<toy::Toy>({.devices = devices}))); }

bool has_data(const Runtime& runtime) {
  for (dt::DeviceId device = 0; device < runtime.device_count(); ++device) {
    if (runtime.is_local(device)) return true;
  }
  return false;
}

void check_shards(const Tensor& got, const dt::HostTensor& want, Tolerance tolerance) {
  REQUIRE(got.dtype() == want.dtype());
  REQUIRE(got.shape() == want.shape());
  const std::vector<dt::LocalShard> shards = dt::local_shards(got);
  const auto is_local = [&](dt::DeviceId device) { return got.runtime().is_local(device); };
  CHECK(std::ssize(shards) == std::count_if(got.mesh().devices().begin(), got.mesh().devices().end(), is_local));
  for (const dt::LocalShard& shard : shards) {
    CAPTURE(got.layout(), shard.device);
    CHECK_CLOSE(shard.data, part_of(want, got.layout().box_of(want.shape(), shard.device)), tolerance);
  }
}

}  // namespace contract
