// Seeing a plan before it runs, and refusing communication that was not asked for.
#pragma once
#include <cstdio>
#include <dtensor/function/compile.hpp>
#include <dtensor/runtime/report.hpp>
#include <dtensor/sharding/diagram.hpp>
#include <dtensor/tensor/scopes.hpp>

namespace dtensor {
namespace detail {

Report explain_function(FunctionState& function, CallInputs& inputs, FunctionBody body);
bool& is_strict();

}  // namespace detail

/// What `f(args...)` would cost. It traces and plans, but runs nothing and changes no variable. With a `DryRun` runtime
/// the tensors need no memory. Throws what the call would throw before it runs.
template <Backend B, class F, class... Args>
Report explain(const Compiled<B, F>& f, const Args&... args) {
  detail::CallInputs inputs;
  detail::flatten_arguments(inputs, args...);
  return detail::explain_function(function_of(f), inputs, detail::body_of<B>(callable_of(f), args...));
}

/// Likewise for a plain callable whose first argument is a tensor.
template <class F, Backend B, class... Args>
  requires(!requires { typename F::backend_type; })
Report explain(const F& callable, const TensorWithLayout<B>& first, const Args&... args) {
  return explain(compile(first.runtime(), callable), first, args...);
}

/// Prints the `diagram` of a dense tensor, a sparse tensor or a variable.
template <ShardedTensor T>
void visualize(const T& x, std::FILE* out = stdout) {
  fmt::print(out, "{}{}", x.dtype(), diagram(x.shape(), x.layout()));
}

/// While it lives, a call on this thread throws Error, naming the op, if it would move data between devices other than
/// by `relayout`, `relayout_like` or `copy_to_mesh`. `StrictScope(false)` lifts that again.
class [[nodiscard]] StrictScope {
 public:
  explicit StrictScope(bool strict = true) : scope_(detail::is_strict(), strict) {}

 private:
  detail::ScopedValue<bool> scope_;
};

}  // namespace dtensor
