// What the workloads of one backend share: the runtime, the mesh x=N, and random data.
#pragma once
#include <dtensor/dtensor.hpp>
#include <memory>

#include "harness.hpp"

namespace bench {

inline constexpr double weight_deviation = 0.02;

template <dt::Backend B>
class Setup {
 public:
  using Tensor = dt::TensorWithLayout<B>;

  explicit Setup(const dt::Runtime<B>& devices) : runtime(devices), mesh(fmt::format("x={}", devices.device_count())) {}

  [[nodiscard]] dt::Layout layout(std::string_view text) const { return {mesh, text}; }

  /// A key that was not given out before.
  [[nodiscard]] Tensor key() const { return dt::random::key(runtime, ++keys_, mesh); }
  [[nodiscard]] Tensor normal(const dt::Shape& shape, const dt::Layout& place, double deviation = 1) const {
    return dt::random::normal(key(), shape, {.stddev = deviation, .layout = place});
  }

  dt::Runtime<B> runtime;
  dt::Mesh mesh;
  dt::Layout rows = layout("x,-");
  dt::Layout columns = layout("-,x");
  dt::Layout whole = layout("-,-");

 private:
  mutable std::uint64_t keys_ = 0;
};

/// The case of one operation. `compute()` gives a tensor, which must be in `layout`; `check` gets it as a HostTensor.
template <class Compute, class Check>
Case case_of(Compute compute, const dt::Layout& layout, Check check) {
  const auto result = std::make_shared<decltype(compute())>();
  const auto run = [=] {
    *result = {};
    *result = compute();
  };
  const auto check_result = [=] {
    if (result->layout() != layout) throw dt::Error("the layout is [{}], not [{}].", result->layout(), layout);
    check(dt::to_host(*result));
  };
  return {run, check_result};
}

}  // namespace bench
