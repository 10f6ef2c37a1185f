// Loops and branches that the data steers. Each traces its bodies once, and runs them as often as need be.
//
// A carry is any tree of tensors. The callables may capture tensors, and read and assign variables.
#pragma once
#include <dtensor/function/grad.hpp>

namespace dtensor {

struct ScanOptions {
  /// Needed only if `xs` holds no tensor.
  std::optional<std::int64_t> length{};
  /// Goes from the last slice to the first. The stacked results keep the order of `xs`.
  bool reverse = false;
};

namespace detail {

/// From the round and the tensors of the carry and the slices, to those of the next carry and of what is stacked.
using LoopFunction = FunctionRef<AnyTensors(const AnyTensor& round, std::span<const AnyTensor> inputs)>;

/// The tensors of the last carry, and then the stacks.
AnyTensors run_scan(TreeWalk first, TreeWalk xs, const ScanOptions& options, LoopFunction body, Site site);
AnyTensors run_fori_loop(Operand start, Operand stop, TreeWalk first, LoopFunction body, Site site);
AnyTensors run_while_loop(TreeWalk first, TreeFunction goes_on, LoopFunction body, Site site);

/// The tensors of `next`. Throws Error, naming the leaf, unless they can take the place of those of `carry`.
AnyTensors next_carry(const char* op, TreeWalk carry, TreeWalk next);

/// `side(flag)` calls one of the two callables, and `results(flag)` then walks what it returned.
AnyTensors run_cond(const AnyTensor& flag, FunctionRef<void(bool)> side, FunctionRef<void(bool, TreeVisitor&)> results,
                    Site site);

/// A flag, and the line that passed it, for a function whose last parameter is a pack.
struct LocatedFlag {
  LocatedFlag(const std::derived_from<AnyTensor> auto& flag, Site caller = {}) : value(flag), site(caller) {}
  const AnyTensor& value;
  Site site;
};

/// Converts to the tensor of whichever backend is asked for.
struct AnyIndex {
  template <Backend B>
  operator TensorWithLayout<B>() const {
    return TensorWithLayout<B>(tensor);
  }
  const AnyTensor& tensor;
};

/// The index as a tensor of the carry's backend, if its type shows that.
template <class Carry>
auto index_for(const AnyTensor& index) {
  if constexpr (requires { typename Carry::backend_type; }) {
    return TensorWithLayout<typename Carry::backend_type>(index);
  } else {
    return AnyIndex{index};
  }
}

}  // namespace detail

/// For each slice x of `xs` along the first axis, `{carry, y} = body(carry, x)`. Returns the last carry, and the ys
/// stacked along a new first axis. `xs` and y are trees. Throws Error if the carry changes in structure, dtype or
/// shape.
template <class Body, class Carry, class Xs>
auto scan(Body body, const Carry& first, const Xs& xs, const ScanOptions& options = {}, detail::Site site = {}) {
  using Ys = std::remove_cvref_t<std::tuple_element_t<1, detail::ResultOf<Body, Carry, Xs>>>;
  std::optional<Ys> ys;
  const std::size_t carried = detail::tensors_of(detail::walk_of(first)).size();
  const auto round = [&](const detail::AnyTensor& /*round*/, std::span<const detail::AnyTensor> inputs) {
    const Carry carry = detail::with_tensors(first, inputs);
    const Xs slices = detail::with_tensors(xs, inputs.subspan(carried));
    const auto [next, y] = body(carry, slices);
    detail::AnyTensors outputs = detail::next_carry("scan", detail::walk_of(carry), detail::walk_of(next));
    for (detail::AnyTensor& leaf : detail::tensors_of(detail::walk_of(ys.emplace(y))))
      outputs.push_back(std::move(leaf));
    return outputs;
  };
  const detail::AnyTensors results =
      detail::run_scan(detail::walk_of(first), detail::walk_of(xs), options, round, site);
  return std::pair(detail::with_tensors(first, results),
                   detail::with_tensors(std::move(*ys), std::span(results).subspan(carried)));
}

/// For i from `start` up to `stop`, `carry = body(i, carry)`, where i is an integer tensor of rank 0, weakly typed
/// unless `start` is a tensor. With C++ integers as bounds it has a gradient; with a tensor of rank 0 among them it is
/// a `while_loop`.
template <class Body, class Carry>
Carry fori_loop(detail::Operand start, detail::Operand stop, Body body, const Carry& first, detail::Site site = {}) {
  const auto round = [&](const detail::AnyTensor& index, std::span<const detail::AnyTensor> inputs) {
    const Carry carry = detail::with_tensors(first, inputs);
    const Carry next = body(detail::index_for<Carry>(index), carry);
    return detail::next_carry("fori_loop", detail::walk_of(carry), detail::walk_of(next));
  };
  return detail::with_tensors(first, detail::run_fori_loop(start, stop, detail::walk_of(first), round, site));
}

/// While `goes_on(carry)`, a tensor of one element, is not zero, `carry = body(carry)`. It has a `jvp` but no gradient.
template <class Condition, class Body, class Carry>
Carry while_loop(Condition goes_on, Body body, const Carry& first, detail::Site site = {}) {
  const auto test = [&](std::span<const detail::AnyTensor> inputs) {
    const Carry carry = detail::with_tensors(first, inputs);
    return detail::AnyTensors{goes_on(carry)};
  };
  const auto round = [&](const detail::AnyTensor& /*round*/, std::span<const detail::AnyTensor> inputs) {
    const Carry carry = detail::with_tensors(first, inputs);
    const Carry next = body(carry);
    return detail::next_carry("while_loop", detail::walk_of(carry), detail::walk_of(next));
  };
  return detail::with_tensors(first, detail::run_while_loop(detail::walk_of(first), test, round, site));
}

/// `if_true(args...)` if `flag`, a tensor of one element, is not zero, and else `if_false(args...)`. Both are traced,
/// and only one runs. They return like trees, or nothing.
template <class IfTrue, class IfFalse, class... Args>
auto cond(const detail::LocatedFlag& flag, IfTrue if_true, IfFalse if_false, const Args&... args) {
  using Result = detail::ResultOf<IfTrue, Args...>;
  static_assert(std::is_same_v<Result, detail::ResultOf<IfFalse, Args...>>, "Both branches must return the same type.");
  if constexpr (std::is_void_v<Result>) {
    const auto side = [&](bool which) { which ? if_true(args...) : if_false(args...); };
    detail::run_cond(
        flag.value, side, [](bool /*which*/, detail::TreeVisitor& /*visitor*/) {}, flag.site);
  } else {
    std::optional<Result> results[2];
    const auto side = [&](bool which) { results[which ? 1 : 0].emplace(which ? if_true(args...) : if_false(args...)); };
    const auto walk = [&](bool which, detail::TreeVisitor& visitor) {
      detail::visit_tree(*results[which ? 1 : 0], visitor);
    };
    const detail::AnyTensors tensors = detail::run_cond(flag.value, side, walk, flag.site);
    return detail::with_tensors(std::move(*results[1]), tensors);
  }
}

}  // namespace dtensor
