// Reverse-mode differentiation of a graph, before it knows anything of devices.
#pragma once
#include <dtensor/graph/region.hpp>

namespace dtensor::detail {

/// Adds the nodes that take `output_gradients` back to `inputs`, which must come from `build::fresh`. Returns a
/// gradient for each input, null where it is zero. A null output gradient is zero too.
Values pull_back(ValueSpan inputs, ValueSpan outputs, ValueSpan output_gradients);

/// The gradients of the `wanted` among `operands`, through what `forward` makes of copies of them.
Values pull_back_anew(ValueSpan operands, const std::vector<bool>& wanted, ValueSpan result_gradients,
                      FunctionRef<Values(ValueSpan)> forward);
/// Likewise through a copy of `region`.
Values pull_back_region(const Region& region, ValueSpan operands, const std::vector<bool>& wanted,
                        ValueSpan result_gradients);

/// Which results of `region` have a derivative by the parameters that are marked.
std::vector<bool> results_varying_with(const Region& region, const std::vector<bool>& parameters);

/// Its operands are a block's outputs and then the block's inputs. Its gradient runs a copy of the block.
struct Rematerialize final : IdentityPrimitive {
  explicit Rematerialize(RegionPtr region) : IdentityPrimitive(region->results.size()), block(std::move(region)) {}

  [[nodiscard]] std::string_view name() const override { return "remat"; }
  [[nodiscard]] bool keeps_gradients() const override { return true; }
  [[nodiscard]] bool mergeable() const override { return false; }
  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override;

  RegionPtr block;
};

/// `outputs` unchanged, except that a backward pass computes again the nodes from `first` on that lead to them, and
/// does not keep their values.
Values rematerialized(ValueSpan outputs, NodeId first);

}  // namespace dtensor::detail
