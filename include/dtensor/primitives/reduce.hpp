// Ops that combine elements along axes. Over a split axis they exchange results, never elements.
#pragma once
#include <dtensor/graph/value.hpp>
#include <optional>

namespace dtensor::detail::build {

/// Integers and bools give i64, here and in `prod` and `cumsum`.
Value sum(Value x, const Axes& axes, bool keepdims = false);
Value prod(Value x, const Axes& axes, bool keepdims = false);
Value max(Value x, const Axes& axes, bool keepdims = false);
Value min(Value x, const Axes& axes, bool keepdims = false);
Value any(Value x, const Axes& axes, bool keepdims = false);
Value all(Value x, const Axes& axes, bool keepdims = false);
Value mean(Value x, const Axes& axes, bool keepdims = false);
Value var(Value x, const Axes& axes, bool keepdims = false, double ddof = 0);
Value logsumexp(Value x, const Axes& axes, bool keepdims = false);
Value norm(Value x, const Axes& axes, bool keepdims = false, double order = 2);

/// |x| to the power `order`, and the root of a sum of such. Where their slopes are infinite, at 0, the gradient is 0.
Value powers_for_norm(Value x, double order);
Value root_of_powers(Value total, double order);

/// With no axis, the index into the flattened tensor.
Value argmax(Value x, std::optional<int> axis, bool keepdims = false);
Value argmin(Value x, std::optional<int> axis, bool keepdims = false);

Value cumsum(Value x, int axis);
Value cumprod(Value x, int axis);
Value logcumsumexp(Value x, int axis);

/// Sums `x` over the dimensions along which `shape` broadcasts to it: the gradient of broadcasting.
Value sum_to_shape(Value x, const Shape& shape);

}  // namespace dtensor::detail::build
