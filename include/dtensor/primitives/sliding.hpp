// A window that slides along one axis, and the halo that a block of its places needs.
#pragma once
#include <dtensor/primitives/convolution.hpp>
#include <dtensor/sharding/detail/tiling.hpp>

namespace dtensor::detail {

/// At place j, tap t reads index j * stride + t * dilation - before.
struct Sliding {
  std::int64_t size = 0;
  std::int64_t taps = 1;
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  std::int64_t before = 0;
  std::int64_t after = 0;
  std::int64_t places = 0;
  /// Whether a tap in the padding reads the nearest element, which without dilation is in its window too.
  bool repeats_edges = false;

  /// Along the last axes of `image`, one for each of `window`. Throws Error for bad steps, or a window that does not
  /// fit.
  static std::vector<Sliding> over(const Shape& image, const Shape& window, const Stepping& stepping);
  /// Those that have the last sizes of `places`, over the least image and `extra` more.
  static std::vector<Sliding> giving(const Shape& places, const Shape& window, const Stepping& stepping,
                                     const PerAxis& extra);

  /// From the first tap to the last.
  [[nodiscard]] std::int64_t reach() const { return (taps - 1) * dilation; }
  /// From a block of places to the indices that they read.
  [[nodiscard]] Window reads() const {
    return {.scale = stride, .begin = -before, .end = reach() + 1 - stride - before};
  }
  /// From a block of indices to the places that read them.
  [[nodiscard]] Window readers() const {
    return {.divisor = stride, .begin = before - reach() + stride - 1, .end = before + stride - 1};
  }

  friend void hash_into(Hasher& hasher, const Sliding& s) {
    hasher.add(s.size, s.taps, s.stride, s.dilation, s.before, s.places, s.repeats_edges);
  }
};

namespace build {

/// The i64 index that each tap reads at each place: [taps, places].
Value tap_indices(Graph& graph, const Sliding& sliding);
/// `x` with [taps, places] in place of `axis`, and zeros for the padding.
Value unfold(Value x, int axis, const Sliding& sliding);
/// The gradient of `unfold`: adds each tap to where it was read.
Value fold(Value taps, int axis, const Sliding& sliding);

}  // namespace build
}  // namespace dtensor::detail
