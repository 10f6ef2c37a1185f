// The text in which XLA, and so JAX, writes a sharding.
#pragma once
#include <dtensor/sharding/layout.hpp>

namespace dtensor {

/// All that XLA's sharding text says, such as "{devices=[2,1,2]<=[4] last_tile_dim_replicate}".
struct XlaSharding {
  enum class Kind : std::uint8_t { replicated, maximal, manual, tiled, tuple };

  Kind kind = Kind::replicated;
  /// If tiled: the number of tiles along each tensor dimension, and then the size of each subgroup.
  Shape tiles = {};
  /// What the last sizes in `tiles` stand for, each `replicated` or `manual`.
  std::vector<Kind> subgroups = {};
  /// If tiled, by row-major place in `tiles`. If maximal, the one device.
  std::vector<DeviceId> devices = {};
  /// Of a tuple, which holds no tuple.
  std::vector<XlaSharding> elements = {};

  /// Takes device lists in full or in iota form, and skips comments and metadata. Throws Error for malformed text, a
  /// repeated device, or more than `max_devices`.
  static XlaSharding parse(std::string_view text);
  /// A layout that splits nothing is "{replicated}", or maximal if its mesh has no axes. Throws Error for partial
  /// values.
  static XlaSharding from(const Layout& layout);

  /// The layout with the same boxes, on a new mesh with an axis "d0", "d1", ... for each dimension that is split and
  /// "replica" for the rest. "{replicated}" names no devices, and means the first `device_count`. Throws Error for a
  /// tuple, anything manual, or another rank.
  [[nodiscard]] Layout to_layout(int rank, int device_count) const;
  /// The layout on `mesh` with the same boxes. Also throws Error if there is none.
  [[nodiscard]] Layout to_layout(int rank, const Mesh& mesh) const;

  bool operator==(const XlaSharding&) const = default;
};

constexpr std::string_view to_string(XlaSharding::Kind kind) {
  constexpr std::string_view names[] = {"replicated", "maximal", "manual", "tiled", "tuple"};
  return names[static_cast<int>(kind)];
}

/// As XLA prints it, in iota form where there is one. Law: `parse(to_string(x)) == x`.
std::string to_string(const XlaSharding& sharding);

}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::XlaSharding::Kind);
DTENSOR_FORMATTER(dtensor::XlaSharding);
