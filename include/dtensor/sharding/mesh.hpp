// Devices arranged along named axes.
#pragma once
#include <dtensor/core/fingerprint.hpp>
#include <dtensor/core/shape.hpp>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace dtensor {

/// A runtime numbers its devices from 0.
using DeviceId = int;

struct MeshAxis {
  std::string name;
  int size = 1;

  friend bool operator==(const MeshAxis&, const MeshAxis&) = default;
};

/// A grid of distinct devices. Positions are row-major: the last axis runs fastest. Immutable and cheap to copy.
class Mesh {
 public:
  /// Parses "data=2,model=2", or "x=2;devices=4,5" as `to_string` prints it. Blank text is one device with no axes.
  /// `devices` go by position and default to 0, 1, 2 and so on. Throws Error for a malformed or repeated axis, a size
  /// under 1, or devices that are negative, repeated, or not one for each position.
  explicit Mesh(std::string_view text, std::vector<DeviceId> devices = {});
  explicit Mesh(std::vector<MeshAxis> axes, std::vector<DeviceId> devices = {});
  explicit Mesh(std::initializer_list<MeshAxis> axes, std::vector<DeviceId> devices = {})
      : Mesh(std::vector<MeshAxis>(axes), std::move(devices)) {}

  [[nodiscard]] const std::vector<MeshAxis>& axes() const { return data_->axes; }
  /// By position.
  [[nodiscard]] const std::vector<DeviceId>& devices() const { return data_->devices; }
  /// The number of devices.
  [[nodiscard]] int size() const { return static_cast<int>(data_->devices.size()); }
  /// The number of axes.
  [[nodiscard]] int rank() const { return static_cast<int>(data_->axes.size()); }

  [[nodiscard]] bool has_axis(std::string_view name) const;
  /// Both throw Error if there is no such axis.
  [[nodiscard]] int axis_index(std::string_view name) const;
  [[nodiscard]] int axis_size(std::string_view name) const { return axes()[axis_index(name)].size; }
  /// How far apart the positions of neighbours along an axis are.
  [[nodiscard]] int axis_stride(int axis) const { return data_->strides[axis]; }

  [[nodiscard]] std::optional<int> position_of(DeviceId device) const;
  [[nodiscard]] bool contains(DeviceId device) const { return position_of(device).has_value(); }
  /// One for each axis. Throws Error if the device is not in the mesh.
  [[nodiscard]] Shape coordinates(DeviceId device) const;
  /// The inverse of `coordinates`. Throws Error if they are outside the mesh.
  [[nodiscard]] DeviceId device_at(const Shape& coordinates) const;

  /// The devices at `index` along `axis`, without that axis.
  [[nodiscard]] Mesh submesh(std::string_view axis, int index) const;
  /// The devices from `start` up to `stop` along `axis`, which keeps its name.
  [[nodiscard]] Mesh submesh(std::string_view axis, int start, int stop) const;

  /// Covers the axes and the order of the devices.
  [[nodiscard]] const Fingerprint& fingerprint() const { return data_->fingerprint; }
  friend bool operator==(const Mesh& a, const Mesh& b) { return a.fingerprint() == b.fingerprint(); }

 private:
  struct Data {
    std::vector<MeshAxis> axes;
    std::vector<DeviceId> devices;
    std::vector<int> strides;
    std::vector<std::pair<DeviceId, int>> positions;  // Sorted by device.
    Fingerprint fingerprint;
  };
  std::shared_ptr<const Data> data_;
};

/// "data=2".
std::string to_string(const MeshAxis& axis);
/// Law: `Mesh(to_string(mesh)) == mesh`.
std::string to_string(const Mesh& mesh);

}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::MeshAxis);
DTENSOR_FORMATTER(dtensor::Mesh);
