// The cost of a call, of each relayout, and of matrix products.
#pragma once
#include "setup.hpp"

namespace bench {

template <dt::Backend B, class Add>
Case chained_adds(const Setup<B>& setup, Add add) {
  constexpr int length = 1000;
  const auto a = setup.normal({64, 64}, setup.rows);
  const auto b = setup.normal({64, 64}, setup.rows);
  const auto chain = [=] {
    auto sum = a;
    for (int i = 0; i < length; ++i) sum = add(sum, b);
    return sum;
  };
  Case job = case_of(chain, setup.rows, [=](const dt::HostTensor& result) {
    const auto starts = dt::to_host(a).template values<float>();
    const auto steps = dt::to_host(b).template values<float>();
    std::vector<float> sums(starts.begin(), starts.end());
    for (std::size_t i = 0; i < sums.size() * length; ++i) sums[i / length] += steps[i / length];
    require_close("the sum", result, {a.shape(), sums}, 0);
  });
  job.count = length;
  return job;
}

template <dt::Backend B>
Case relayout_case(const Setup<B>& setup, std::int64_t side, const dt::Layout& from, const dt::Layout& to) {
  // Small whole numbers, so that sums are exact in any order.
  const auto addend = [=](int device) {
    std::vector<float> values(side * side);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>((i * 7919 + device) % 8191);
    return values;
  };
  const int addends = from == setup.rows ? 1 : setup.mesh.size();
  std::vector<dt::HostTensor> parts;
  std::vector<float> total(side * side);
  for (int device = 0; device < addends; ++device) {
    const auto values = parts.emplace_back(dt::Shape{side, side}, addend(device)).template values<float>();
    std::transform(values.begin(), values.end(), total.begin(), total.begin(), std::plus());
  }
  const auto x = addends == 1 ? dt::distribute(setup.runtime, parts[0], from) : dt::pack(setup.runtime, parts, from);
  const dt::HostTensor expected({side, side}, std::move(total));
  return case_of([=] { return dt::relayout(x, to); }, to,
                 [=](const dt::HostTensor& result) { require_close("the result", result, expected, 0); });
}

/// Compares rows from all over `result` with `expected(row)`.
template <class Expected>
void check_some_rows(const dt::HostTensor& result, const Expected& expected) {
  constexpr int samples = 8;
  for (int i = 0; i < samples; ++i) {
    const std::int64_t row = (result.shape()[0] - 1) * i / (samples - 1);
    const dt::Shape shape{result.shape()[1]};
    require_close("a row", {shape, row_of(result, row)}, {shape, expected(row)}, 1e-3);
  }
}

template <dt::Backend B>
Case matmul_case(const Setup<B>& setup) {
  const auto a = setup.normal({2048, 2048}, setup.rows);
  const auto b = setup.normal({2048, 2048}, setup.whole);
  return case_of([=] { return dt::matmul(a, b); }, setup.rows,
                 [=](const dt::HostTensor& result) {
                   const dt::HostTensor left = dt::to_host(a);
                   const dt::HostTensor right = dt::to_host(b);
                   check_some_rows(result, [&](std::int64_t row) { return times(row_of(left, row), right); });
                 });
}

template <dt::Backend B>
Case mlp_case(const Setup<B>& setup) {
  using Tensor = dt::TensorWithLayout<B>;
  const Tensor x = setup.normal({512, 1024}, setup.whole);
  const Tensor up = setup.normal({1024, 4096}, setup.columns, weight_deviation);
  const Tensor down = setup.normal({4096, 1024}, setup.rows, weight_deviation);
  const auto mlp =
      dt::compile(setup.runtime, [whole = setup.whole](const Tensor& in, const Tensor& u, const Tensor& d) {
        const Tensor hidden = dt::gelu(dt::matmul(in, u), {.approximate = dt::GeluApproximation::tanh});
        return dt::relayout(dt::matmul(hidden, d), whole);
      });
  const auto check = [=](const dt::HostTensor& result) {
    const std::array host{dt::to_host(x), dt::to_host(up), dt::to_host(down)};
    check_some_rows(result, [&](std::int64_t row) {
      std::vector<double> hidden = times(row_of(host[0], row), host[1]);
      for (double& unit : hidden) unit = gelu(unit);
      return times(hidden, host[2]);
    });
  };
  return case_of([=] { return mlp(x, up, down); }, setup.whole, check);
}

template <dt::Backend B>
void add_basics(Workloads& workloads, const Setup<B>& setup) {
  using Tensor = dt::TensorWithLayout<B>;
  const auto add = [](const Tensor& a, const Tensor& b) { return a + b; };
  workloads.push_back({"eager_add", [&setup, add] { return chained_adds(setup, add); }});
  workloads.push_back({"call_add", [&setup, add] { return chained_adds(setup, dt::compile(setup.runtime, add)); }});

  const auto add_relayouts = [&](std::string_view name, const dt::Layout& from, const dt::Layout& to) {
    for (const auto& size : {std::pair("4KiB", 32), std::pair("1MiB", 512), std::pair("64MiB", 4096)}) {
      workloads.push_back({fmt::format("{}/{}", name, size.first),
                           [&setup, size, from, to] { return relayout_case(setup, size.second, from, to); }});
    }
  };
  if (setup.mesh.size() > 1) {
    const dt::Layout partial = setup.whole.partial({"x"});
    add_relayouts("all_gather", setup.rows, setup.whole);
    add_relayouts("all_reduce", partial, setup.whole);
    add_relayouts("reduce_scatter", partial, setup.rows);
    add_relayouts("all_to_all", setup.rows, setup.columns);
  }
  workloads.push_back({"matmul", [&setup] { return matmul_case(setup); }});
  workloads.push_back({"mlp", [&setup] { return mlp_case(setup); }});
}

}  // namespace bench
