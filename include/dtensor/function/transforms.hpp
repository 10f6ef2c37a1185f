// Batching, forward derivatives, and the Jacobians that are made of them. They compose with each other, with `grad` and
// with loops. Outside `compile` each traces its function at every call, but plans only once.
#pragma once
#include <dtensor/function/grad.hpp>

namespace dtensor {

/// For each argument, the axis of its leaves that is mapped, or `std::nullopt` for one that all examples share. A
/// single entry serves all arguments.
class MappedAxes {
 public:
  MappedAxes(int axis = 0) : axes_{axis} {}
  MappedAxes(std::initializer_list<std::optional<int>> axes) : axes_(axes) {}
  MappedAxes(std::vector<std::optional<int>> axes) : axes_(std::move(axes)) {}

  [[nodiscard]] const std::vector<std::optional<int>>& listed() const { return axes_; }

 private:
  std::vector<std::optional<int>> axes_;
};

struct VmapOptions {
  MappedAxes in_axes = 0;
  /// Where the mapped axis goes in each result.
  int out_axes = 0;
};

enum class JacobianMode : std::uint8_t {
  automatic,  ///< Whichever has the smaller batch.
  forward,    ///< A batch of `jvp`s, one for each element of the argument.
  reverse,    ///< A batch of `vjp`s, one for each element of the result.
};

struct JacobianOptions {
  JacobianMode mode = JacobianMode::automatic;
};

namespace detail {

/// Replaces the mapped leaves of `arguments` by those of one example, and then calls `example`.
AnyTensors run_vmap(std::span<const TreeWalk> arguments, const VmapOptions& options, FunctionRef<AnyTensors()> example,
                    Site site);
/// The outputs, and their tangents as `gradients`.
Differentiated run_jvp(const AnyTensors& primals, const AnyTensors& tangents, TreeFunction forward);
AnyTensors run_jacobian(const AnyTensors& primals, TreeFunction forward, JacobianMode mode);

}  // namespace detail

/// The function that applies `f` to each slice of its arguments along the mapped axis, and stacks the results.
/// Arguments and results are trees. Every op runs once, on the whole batch, and the mapped axis may be split like any
/// other. Of a variable in a mapped argument, each example reads and assigns its own slice.
template <class F>
auto vmap(F f, VmapOptions options = {}, detail::Site site = {}) {
  return
      [held = detail::Held<F>{std::move(f)}, options = std::move(options), site]<class... Args>(const Args&... args) {
        std::optional<detail::ResultOf<F, Args...>> result;
        const auto run = [&](Args... each) {
          const auto example = [&] {
            return detail::tensors_of(detail::walk_of(result.emplace(held.f(std::as_const(each)...))));
          };
          return detail::run_vmap(std::vector<detail::TreeWalk>{detail::walk_of(each)...}, options, example, site);
        };
        const detail::AnyTensors stacked = run(args...);
        return detail::with_tensors(std::move(*result), stacked);
      };
}

/// `{f(x, rest...), its derivative in the direction dx}`. `dx` is a tree like `x`. Results that are not floats get
/// zeros.
template <class F, class Primal, class... Rest>
auto jvp(F&& f, const Primal& x, const Primal& dx, const Rest&... rest) {
  std::optional<detail::ResultOf<F, Primal, Rest...>> result;
  const detail::Differentiated found = detail::run_jvp(
      detail::tensors_of(detail::walk_of(x)), detail::tensors_like("jvp", detail::walk_of(x), detail::walk_of(dx)),
      detail::forward_of(result, f, x, rest...));
  return std::pair(detail::with_tensors(*result, found.outputs), detail::with_tensors(*result, found.gradients));
}

/// The function that gives the derivative of each element of `f(x, rest...)`, one tensor, by each element of `x`. It is
/// a tree like `x`, whose tensors have the result's dimensions before their own. Whatever the mode, a complex result
/// has its derivatives along the real axis, and a real result of a complex `x` those of `grad`.
template <class F>
auto jacobian(F f, JacobianOptions options = {}) {
  return [held = detail::Held<F>{std::move(f)}, options]<class Primal, class... Rest>(const Primal& x,
                                                                                      const Rest&... rest) {
    std::optional<detail::ResultOf<F, Primal, Rest...>> result;
    return detail::with_tensors(x, detail::run_jacobian(detail::tensors_of(detail::walk_of(x)),
                                                        detail::forward_of(result, held.f, x, rest...), options.mode));
  };
}

/// The function that gives the second derivatives of `f`, which returns a float of rank 0, by its first argument, a
/// tensor.
template <class F>
auto hessian(F f) {
  return jacobian(grad(std::move(f)), {JacobianMode::forward});
}

/// The Hessian of `f` at `x`, times `v`, without the Hessian ever being made.
template <class F, class Primal, class... Rest>
Primal hvp(F f, const Primal& x, const Primal& v, const Rest&... rest) {
  return jvp(grad(std::move(f)), x, v, rest...).second;
}

}  // namespace dtensor
