// Running results of any associative function, in a number of steps that is the logarithm of the length.
#pragma once
#include <dtensor/ops/shape.hpp>
#include <dtensor/primitives/reduce.hpp>

namespace dtensor {

/// Element i along `axis` is elements 0 to i joined by `combine(earlier, later)`, an associative function of two like
/// tensors that works element by element. Over a split axis, each step shifts the tensor between neighbours.
template <Backend B, class Combine>
TensorWithLayout<B> associative_scan(const Combine& combine, TensorWithLayout<B> x, int axis) {
  const std::int64_t count = x.size(axis);
  for (std::int64_t step = 1; step < count; step *= 2) {
    const TensorWithLayout<B> joined = combine(slice_axis(x, axis, 0, count - step), slice_axis(x, axis, step, count));
    x = concat({slice_axis(x, axis, 0, step), joined}, axis);
  }
  return x;
}

/// Inclusive running products, in the dtype that `prod` gives.
template <Backend B>
TensorWithLayout<B> cumprod(const TensorWithLayout<B>& x, int axis, detail::Site site = {}) {
  return detail::apply<TensorWithLayout<B>>({"cumprod", site}, detail::build::cumprod, x, axis);
}

/// log(cumsum(exp(x))), without overflow. Integers give f32.
template <Backend B>
TensorWithLayout<B> logcumsumexp(const TensorWithLayout<B>& x, int axis, detail::Site site = {}) {
  return detail::apply<TensorWithLayout<B>>({"logcumsumexp", site}, detail::build::logcumsumexp, x, axis);
}

}  // namespace dtensor
