// Sizes past which a call is refused at once.
#pragma once

namespace dtensor {

inline constexpr int max_rank = 32;
inline constexpr int max_mesh_axes = 15;
inline constexpr int max_devices = 1 << 20;

}  // namespace dtensor
