// The strings in which TensorFlow writes meshes, layouts and slices.
#pragma once
#include <dtensor/sharding/layout.hpp>

namespace dtensor {

/// All that a TensorFlow mesh string says, such as "train|x=2|0,1|0,1|/job:w/task:0/device:CPU:0,/job:w/...".
struct TensorFlowMesh {
  std::string name = {};
  std::vector<MeshAxis> axes = {};
  std::vector<DeviceId> device_ids = {};
  /// The devices of this client, by id and by name. A remote mesh has none.
  std::vector<DeviceId> local_device_ids = {};
  std::vector<std::string> local_devices = {};
  std::vector<std::string> global_devices = {};
  bool use_xla_spmd = false;
  /// If this is not empty, the mesh is that one device and has nothing else. With no device at all it is "empty_mesh".
  std::string single_device = {};

  /// Throws Error for text that TensorFlow refuses, or reads only by accident.
  static TensorFlowMesh parse(std::string_view text);
  /// Every device is local, and device i is "/job:localhost/replica:0/task:0/device:CPU:i". Throws Error for an axis
  /// with a name that TensorFlow reserves.
  static TensorFlowMesh from(const Mesh& mesh);
  /// Places the ids as TensorFlow does, each at its remainder by the mesh size. Throws Error if two would share a
  /// position, or for the empty mesh.
  [[nodiscard]] Mesh to_mesh() const;

  friend bool operator==(const TensorFlowMesh&, const TensorFlowMesh&) = default;
};

/// All that a TensorFlow layout string says, such as "sharding_specs:x,unsharded, mesh:|x=2|*CPU".
struct TensorFlowLayout {
  TensorFlowMesh mesh = {};
  /// For each dimension an axis, "unsharded", "any" or "match". A layout on a single device has none, at any rank.
  std::vector<std::string> specs = {};
  bool parted = false;

  static TensorFlowLayout parse(std::string_view text);
  /// Throws Error for what TensorFlow cannot express: two axes on one dimension, or partial values.
  static TensorFlowLayout from(const Layout& layout);
  /// `rank` is needed only on a single device. Throws Error for "any", "match" and "parted", which place nothing.
  [[nodiscard]] Layout to_layout(std::optional<int> rank = {}) const;

  friend bool operator==(const TensorFlowLayout&, const TensorFlowLayout&) = default;
};

/// As TensorFlow prints them. Law: `parse(to_string(x)) == x`.
std::string to_string(const TensorFlowMesh& mesh);
std::string to_string(const TensorFlowLayout& layout);

struct ShapeAndSlice {
  Shape shape = {};
  Box box = {};

  friend bool operator==(const ShapeAndSlice&, const ShapeAndSlice&) = default;
};

/// "8 6 2,4:-" is rows 2 to 5 of an 8x6 tensor. Blank text, which means a whole tensor, gives nothing. Throws Error if
/// it is malformed or the slice is empty or out of range.
std::optional<ShapeAndSlice> parse_shape_and_slice(std::string_view text);
std::string to_string(const ShapeAndSlice& slice);

}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::TensorFlowMesh);
DTENSOR_FORMATTER(dtensor::TensorFlowLayout);
DTENSOR_FORMATTER(dtensor::ShapeAndSlice);
