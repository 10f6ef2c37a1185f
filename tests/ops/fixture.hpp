// A runtime, a mesh, and short ways to make and check tensors on them.
#pragma once
#include <cmath>
#include <dtensor/dtensor.hpp>
#include <functional>

#include "support/testing.hpp"

using Tensor = dt::TensorWithLayout<dt::Cpu>;
using Tensors = std::vector<Tensor>;
using Function = std::function<Tensor(const Tensor&)>;
using dt::DType;
using dt::ErrorCode;
using dt::HostTensor;
using dt::Layout;
using dt::Mesh;
using dt::Shape;

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// Element `index` is `value_at(index)`.
inline HostTensor tabulate(const Shape& shape, const std::function<double(const Shape&)>& value_at,
                           DType dtype = DType::f32) {
  std::vector<double> values;
  dt::detail::for_each_index(shape, [&](const Shape& index) { values.push_back(value_at(index)); });
  return tensor_of(shape, values, dtype);
}

inline HostTensor integers(const Shape& shape, std::vector<double> values) {
  return tensor_of(shape, std::move(values), DType::i64);
}

inline std::vector<double> doubles_of(const Tensor& x) {
  const auto values = dt::to_host(x).astype(DType::f64).values<double>();
  return {values.begin(), values.end()};
}

/// For a tensor of rank 0 or 1.
inline void check_values(const Tensor& got, const std::vector<double>& want, DType dtype = DType::f32) {
  CHECK_CLOSE(dt::to_host(got), tensor_of(got.rank() == 0 ? Shape{} : Shape{std::ssize(want)}, want, dtype));
}

struct Grid {
  dt::Runtime<dt::Cpu> cpu{{.devices = 8}};
  Mesh mesh{"x=2,y=3"};
  Random dice{1};

  /// On `mesh`, and whole without a `layout`.
  [[nodiscard]] Tensor place(const HostTensor& host, std::string_view layout = "") const {
    return layout.empty() ? dt::broadcast(cpu, host, mesh) : dt::distribute(cpu, host, Layout(mesh, layout));
  }
  [[nodiscard]] Tensor vector(const std::vector<double>& values, DType dtype = DType::f32) const {
    return place(tensor_of({std::ssize(values)}, values, dtype), "(x,y)");
  }
  Tensor draw(const Shape& shape, std::string_view layout = "", DType dtype = DType::f32) {
    return place(random_tensor(dice, shape, dtype), layout);
  }

  void check_every_layout(const HostTensor& input, const Function& function, const HostTensor& want) const {
    for (const Layout& layout : all_layouts(mesh, input.shape().rank())) {
      CAPTURE(layout);
      CHECK_CLOSE(dt::to_host(function(dt::distribute(cpu, input, layout))), want);
    }
  }

  [[nodiscard]] std::int64_t bytes_moved_by(const std::function<void()>& work) const {
    const std::int64_t before = cpu.stats().bytes_moved;
    work();
    return cpu.stats().bytes_moved - before;
  }
};
