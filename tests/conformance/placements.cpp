#include "conformance/placements.hpp"

#include <numeric>

namespace dtensor::conformance {
namespace {

using testing::Random;

Mesh shuffled_mesh(Random& random, std::string_view axes) {
  std::vector<DeviceId> devices(most_devices);
  std::iota(devices.begin(), devices.end(), 0);
  random.shuffle(devices);
  devices.resize(Mesh(axes).size());
  return Mesh(axes, devices);
}

/// Every axis on one dimension, counted from the end as broadcasting does, so that operands tend to agree.
Placement aligned(const Mesh& mesh, const std::vector<HostTensor>& tensors, int from_end) {
  Placement placement{mesh, {}};
  for (const HostTensor& tensor : tensors) {
    std::vector<AxisNames> dims(tensor.shape().size());
    for (const MeshAxis& axis : mesh.axes()) {
      if (!dims.empty()) dims[dims.size() - 1 - from_end % dims.size()].push_back(axis.name);
    }
    placement.layouts.emplace_back(mesh, dims);
  }
  return placement;
}

Placement scattered(const Mesh& mesh, const std::vector<HostTensor>& tensors, Random& random) {
  Placement placement{mesh, {}};
  for (const HostTensor& tensor : tensors) {
    placement.layouts.push_back(testing::random_layout(random, mesh, tensor.shape().rank()));
  }
  return placement;
}

}  // namespace

std::vector<Placement> placements_of(const std::vector<HostTensor>& tensors, std::uint64_t seed) {
  Random random(seed);
  const int dim = random.between(0, 11);
  return {aligned(Mesh(""), tensors, 0),
          aligned(shuffled_mesh(random, "x=2"), tensors, dim),
          aligned(shuffled_mesh(random, "x=2,y=3"), tensors, dim + 1),
          aligned(shuffled_mesh(random, "x=7"), tensors, dim + 2),
          scattered(shuffled_mesh(random, "x=3,y=2"), tensors, random),
          scattered(shuffled_mesh(random, "x=2,y=2,z=2"), tensors, random),
          scattered(testing::random_mesh(random, most_devices), tensors, random),
          scattered(testing::random_mesh(random, most_devices), tensors, random)};
}

std::string describe(const Placement& placement) {
  return fmt::format("mesh {{{}}} with layouts [{}]", placement.mesh, detail::join(placement.layouts, "] ["));
}

}  // namespace dtensor::conformance
