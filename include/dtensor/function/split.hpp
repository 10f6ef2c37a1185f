// Cutting a function in two at named values.
#pragma once
#include <dtensor/function/compile.hpp>

namespace dtensor {

struct SplitOptions {
  /// How many trailing arguments both halves take.
  int captured = 0;
};

namespace detail {

AnyTensor with_name(const AnyTensor& x, std::string_view label, Site site);

/// A traced function, and which of its nodes each half runs.
class SplitTrace;

/// `all` and `trailing` hold the leaves and the structure of those arguments, without their C++ types.
std::shared_ptr<const SplitTrace> split_trace(FunctionState& function, FunctionBody body, const CallInputs& all,
                                              const CallInputs& trailing, const std::vector<std::string>& names);
AnyTensors run_first_half(const SplitTrace& split, const CallInputs& all);
CallResult run_second_half(const SplitTrace& split, const AnyTensors& crossing, const CallInputs& trailing);

template <class... Args>
void flatten_from(CallInputs& inputs, [[maybe_unused]] int first, const Args&... args) {
  ((first-- <= 0 ? flatten_argument(inputs, args) : void()), ...);
}

template <class B>
struct FirstHalf {
  template <class... Args>
  std::vector<TensorWithLayout<B>> operator()(const Args&... args) const {
    CallInputs all;
    flatten_from(all, 0, args...);
    const AnyTensors crossing = run_first_half(*split, all);
    return std::vector<TensorWithLayout<B>>(crossing.begin(), crossing.end());
  }

  std::shared_ptr<const SplitTrace> split;
};

template <class B, class Result>
struct SecondHalf {
  template <class... Args>
  Result operator()(const std::vector<TensorWithLayout<B>>& crossing, const Args&... args) const {
    CallInputs trailing;
    flatten_from(trailing, 0, args...);
    return rebuild<Result>(run_second_half(*split, {crossing.begin(), crossing.end()}, trailing));
  }

  std::shared_ptr<const SplitTrace> split;
};

}  // namespace detail

/// `x`, labelled for `split_function` if it is being traced. Several values may have one label.
template <Backend B>
TensorWithLayout<B> name(const TensorWithLayout<B>& x, std::string_view label, detail::Site site = {}) {
  return TensorWithLayout<B>(detail::with_name(x, label, site));
}

/// Two compiled functions, `{first, second}`. `first(args...)` computes the values with these `names` and their
/// ancestors, and returns as a vector, once each and in order of first use, whatever the rest needs of those and of the
/// arguments. `second(that vector, the captured trailing args...)` computes the rest, and makes every assignment.
///
/// Law: `second(first(args...), trailing...)` equals `f(args...)`, for arguments of the dtypes, shapes, meshes and
/// structure of `args`, which may be specs. The halves refuse others. Throws Error for a name that no value has, or if
/// `f` assigns to a variable that `second` cannot reach.
template <Backend B, class F, class... Args>
auto split_function(const Compiled<B, F>& f, const std::vector<std::string>& names, const SplitOptions& options,
                    const Args&... args) {
  const auto split_for = [&]<class... Each>(const Each&... each) {
    constexpr int count = sizeof...(Each);
    if (options.captured < 0 || options.captured > count) {
      throw Error(ErrorCode::out_of_range, "split_function: captured is {}, but there are {} arguments.",
                  options.captured, count);
    }
    detail::CallInputs all;
    detail::CallInputs trailing;
    detail::flatten_from(all, 0, each...);
    detail::flatten_from(trailing, count - options.captured, each...);
    const auto split =
        detail::split_trace(function_of(f), detail::body_of<B>(callable_of(f), each...), all, trailing, names);
    using Result = typename detail::CallTypes<B, F, Each...>::Result;
    return std::pair(compile(f.runtime(), detail::FirstHalf<B>{split}),
                     compile(f.runtime(), detail::SecondHalf<B, Result>{split}));
  };
  return detail::with_placeholders<F>(f.runtime(), split_for, args...);
}

/// Likewise with no captured arguments.
template <Backend B, class F, class... Args>
  requires(!(std::is_same_v<Args, SplitOptions> || ...))
auto split_function(const Compiled<B, F>& f, const std::vector<std::string>& names, const Args&... args) {
  return split_function(f, names, SplitOptions{}, args...);
}

}  // namespace dtensor
