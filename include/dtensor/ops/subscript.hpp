// Slices written as in NumPy. To write at a position that changes often, use `update_slice`, for which that is data.
#pragma once
#include <dtensor/ops/detail/operand.hpp>
#include <dtensor/ops/shape.hpp>
#include <dtensor/primitives/subscript.hpp>

namespace dtensor {

/// NumPy's `x[1:-1, ::-1, 0]` is `slice(x, "1:-1, ::-1, 0")`. "..." stands for the axes that are not named, and "None"
/// adds one. Throws Error for other text, and an `out_of_range` one for an index outside its axis.
template <Backend B, std::convertible_to<std::string_view> Text>  // A plain view could be made of {0, 0}.
TensorWithLayout<B> slice(const TensorWithLayout<B>& x, const Text& subscript, detail::Site site = {}) {
  // As two ops, neither is planned for each offset.
  const auto part = detail::apply<TensorWithLayout<B>>({"slice with a subscript", site}, detail::build::subscript, x,
                                                       std::string_view(subscript));
  const Shape shape = detail::subscript_shape(subscript, x.shape());
  return shape == part.shape() ? part : reshape(part, shape, site);
}

/// What NumPy's `x[subscript] = update` makes of `x`. The update broadcasts, and takes the dtype of `x`. Throws Error
/// if it is of a higher kind.
template <Backend B>
TensorWithLayout<B> set_slice(const TensorWithLayout<B>& x, std::string_view subscript,
                              detail::TensorOrNumber<B> update, detail::Site site = {}) {
  return detail::apply<TensorWithLayout<B>>({"set_slice", site}, detail::build::with_subscript, x, subscript,
                                            update.operand);
}

}  // namespace dtensor
