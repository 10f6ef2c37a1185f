// Which device holds which part of a tensor.
#pragma once
#include <dtensor/core/box.hpp>
#include <dtensor/sharding/mesh.hpp>

namespace dtensor {

/// Names of mesh axes, outermost first.
using AxisNames = std::vector<std::string>;

namespace detail {

/// The axes of one dimension, as they are written in a braced list.
struct LayoutEntry {
  LayoutEntry() = default;
  LayoutEntry(AxisNames axes) : names(std::move(axes)) {}
  LayoutEntry(std::initializer_list<std::string> axes) : names(axes) {}
  template <std::convertible_to<std::string_view> Name>
  LayoutEntry(const Name& axis) : names{std::string(axis)} {}

  AxisNames names;
};

}  // namespace detail

/// Splits each tensor dimension over an ordered list of mesh axes, and copies the tensor along the axes left over. A
/// size n over p devices is cut once into blocks of ceil(n/p), so late blocks may be short or empty. Along a partial
/// axis each device holds one addend of the value. Immutable and cheap to copy.
class Layout {
 public:
  /// Parses an entry for each dimension: an axis, several as "(x,y)", or "-" for whole. ";partial=x,y" may follow.
  /// Blank text is rank 0. Throws Error for malformed text, an axis that `mesh` lacks, or one that appears twice.
  Layout(const Mesh& mesh, std::string_view text);
  Layout(const Mesh& mesh, std::vector<AxisNames> dims, AxisNames partial = {});
  /// The same entries as a list: `{"x", "-", {"y", "z"}}`. `{}` is a whole dimension too.
  Layout(const Mesh& mesh, std::initializer_list<detail::LayoutEntry> dims, AxisNames partial = {});

  /// Every device holds everything.
  static Layout replicated(const Mesh& mesh, int rank);

  /// The same splits with exactly `axes` partial; `{}` gives the layout of the combined value.
  [[nodiscard]] Layout partial(AxisNames axes) const { return {mesh(), dims(), std::move(axes)}; }

  [[nodiscard]] const Mesh& mesh() const { return data_->mesh; }
  [[nodiscard]] int rank() const { return static_cast<int>(data_->dims.size()); }
  /// The axes that split each dimension.
  [[nodiscard]] const std::vector<AxisNames>& dims() const { return data_->dims; }
  /// In the mesh's order.
  [[nodiscard]] const AxisNames& partial_axes() const { return data_->partial; }
  [[nodiscard]] bool is_partial() const { return !data_->partial.empty(); }
  /// Whether every device holds the whole, combined tensor.
  [[nodiscard]] bool is_replicated() const;
  /// The number of blocks into which a dimension is cut.
  [[nodiscard]] int block_count(int dim) const;

  /// The box held by `device`; empty if an uneven split leaves it nothing. Throws Error if the ranks differ or the
  /// device is not in the mesh. Law: the distinct boxes cover every index of `global` exactly once.
  [[nodiscard]] Box box_of(const Shape& global, DeviceId device) const;
  [[nodiscard]] Shape local_shape(const Shape& global, DeviceId device) const { return box_of(global, device).shape(); }

  /// Covers the mesh too.
  [[nodiscard]] const Fingerprint& fingerprint() const { return data_->fingerprint; }
  friend bool operator==(const Layout& a, const Layout& b) { return a.fingerprint() == b.fingerprint(); }

 private:
  struct Data {
    Mesh mesh;
    std::vector<AxisNames> dims;
    AxisNames partial;
    Fingerprint fingerprint;
  };
  std::shared_ptr<const Data> data_;
};

/// "data,-;partial=model". Law: `Layout(layout.mesh(), to_string(layout)) == layout`.
std::string to_string(const Layout& layout);

namespace detail {

/// "layout [x,-] on mesh {x=2}", for messages.
std::string describe(const Layout& layout);

/// Throws Error unless `layout` has an entry for each dimension of `shape`.
void require_rank(const Layout& layout, const Shape& shape);

}  // namespace detail
}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::Layout);
