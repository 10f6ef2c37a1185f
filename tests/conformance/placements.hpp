// The meshes and layouts under which an op case runs.
#pragma once
#include "conformance/corpus.hpp"

namespace dtensor::conformance {

inline constexpr int most_devices = 8;

struct Placement {
  Mesh mesh;
  /// One for each tensor.
  std::vector<Layout> layouts;
};

/// One device, then seven meshes with shuffled devices. Whatever the draws, some give uneven, empty and two-axis
/// splits.
std::vector<Placement> placements_of(const std::vector<HostTensor>& tensors, std::uint64_t seed);

/// "mesh {x=2} with layouts [x,-] [-]".
std::string describe(const Placement& placement);

}  // namespace dtensor::conformance
