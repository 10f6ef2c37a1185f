// NumPy's subscripts, as text: "1:-1, ::-1, 0", with "..." and "None".
#pragma once
#include <dtensor/graph/value.hpp>

namespace dtensor::detail {

/// What `text` makes of a tensor of shape `whole`.
Shape subscript_shape(std::string_view text, const Shape& whole);

namespace build {

/// The elements that `text` names, with the rank of `x`.
Value subscript(Value x, std::string_view text);
/// `x` with `update`, which broadcasts to the `subscript_shape`, in place of those.
Value with_subscript(Value x, std::string_view text, Value update);

}  // namespace build
}  // namespace dtensor::detail
