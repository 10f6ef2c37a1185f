// A prepared copy between arrays of any rank, strides and dtypes.
#pragma once
#include "cpu/nest.hpp"
#include "cpu/operation.hpp"

namespace dtensor::cpu {

/// A result this large and its source fill the last-level cache, or one core's share of it, so it is written past that.
inline constexpr Index least_streamed_bytes = Index{16} << 20U;

class Copy {
 public:
  Copy(const Shape& shape, DType from_dtype, const Shape& from_strides, DType to_dtype, const Shape& to_strides,
       const Loops& loops);

  /// The arrays do not overlap.
  void run(const std::byte* from, std::byte* to, const Context& context = {}) const;
  [[nodiscard]] double cost() const { return cost_; }

 private:
  const Loops* loops_;
  DType from_dtype_;
  DType to_dtype_;
  double cost_;
  Tiling tiling_;
  /// Whether rows are only moved, and are too many to stay in the cache.
  bool streams_;
};

}  // namespace dtensor::cpu
