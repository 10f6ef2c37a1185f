// A runtime, two meshes, and short ways to make and read tensors.
#pragma once
#include <dtensor/dtensor.hpp>

#include "support/testing.hpp"

using Tensor = dt::TensorWithLayout<dt::Cpu>;
using Tensors = std::vector<Tensor>;
using Variable = dt::ResourceWithLayout<dt::Cpu>;
using Numbers = std::vector<double>;

inline Numbers numbers(const Tensor& x) {
  const auto values = dt::to_host(x).astype(dt::DType::f64).values<double>();
  return {values.begin(), values.end()};
}

struct Devices {
  dt::Runtime<dt::Cpu> cpu{{.devices = 6}};
  dt::Mesh mesh{"x=2,y=2"};
  dt::Mesh other{"z=2", {4, 5}};

  [[nodiscard]] dt::Layout on(std::string_view text) const { return {mesh, text}; }
  /// 0, 1, 2 and so on.
  [[nodiscard]] Tensor count(const dt::Shape& shape, std::string_view layout, dt::DType dtype = dt::DType::f32) const {
    return dt::distribute(cpu, counting(shape, dtype), on(layout));
  }
  [[nodiscard]] Tensor vector(const Numbers& values, std::string_view layout = "x",
                              dt::DType dtype = dt::DType::f32) const {
    return dt::distribute(cpu, tensor_of({std::ssize(values)}, values, dtype), on(layout));
  }
  [[nodiscard]] Tensor integers(const Numbers& values) const { return vector(values, "-", dt::DType::i64); }

  [[nodiscard]] std::int64_t plans() const { return cpu.stats().plans_built; }
  template <class Work>
  [[nodiscard]] std::int64_t bytes_moved_by(const Work& work) const {
    const std::int64_t before = cpu.stats().bytes_moved;
    work();
    return cpu.stats().bytes_moved - before;
  }
  /// The most that device 0 holds during `work`, beyond what it holds now.
  template <class Work>
  [[nodiscard]] std::int64_t memory_used_by(const Work& work) const {
    cpu.reset_peak_bytes();
    const std::int64_t before = cpu.stats().bytes_held[0];
    work();
    return cpu.stats().peak_bytes[0] - before;
  }
};
