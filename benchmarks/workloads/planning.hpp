// The cost of planning, and of a loop's rounds, whatever --devices says.
#pragma once
#include "harness.hpp"
#include "large_gpt.hpp"
#ifdef DTENSOR_BENCH_LLM
#include "plan_llm/llama_step.hpp"
#endif

namespace bench {

inline Case planning_case(int blocks) {
  const gpt::Placement placement{
      .stages = {dt::Mesh("data=128,model=8")}, .batch_axes = {"data"}, .model_axes = {"model"}};
  const auto report = std::make_shared<dt::Report>();
  const auto check = [=] {
    const auto over_model = [](const dt::Report::Transfer& transfer) {
      return transfer.pattern == dt::Pattern::all_reduce && transfer.axes == dt::AxisNames{"model"};
    };
    // Four for each block, and a few for the embedding and the loss.
    const auto count = static_cast<double>(std::ranges::count_if(report->transfers, over_model));
    require_close("all-reduces over the model axis", count, 4 * blocks + 2, 2);
  };
  return {[=] { *report = gpt::explain_gradients(gpt::large_config(blocks), placement, 1024); }, check};
}

#ifdef DTENSOR_BENCH_LLM
/// Llama-3 8B, with that many blocks, on 64 devices.
inline Case automatic_case(int blocks) {
  const auto report = std::make_shared<dt::Report>();
  const llama::Job job{.model = llama::llama3_8b(blocks)};
  const dt::Mesh mesh("x=8,y=8");
  const auto check = [=] {
    const double sharded =
        llama::plan_step(job, mesh, llama::Strategy{.batch = {"x", "y"}, .shard = {"x", "y"}}).report.seconds;
    require_close("seconds beyond those of full sharding", std::max(report->seconds - sharded, 0.0), 0, 0);
  };
  return {[=] { *report = llama::plan_step(job, mesh).report; }, check};
}
#endif

/// A million rounds of a small body, on one device.
inline Case rounds_case() {
  using Tensor = dt::TensorWithLayout<dt::Cpu>;
  const dt::Runtime<dt::Cpu> cpu;
  const auto loop = dt::compile(cpu, [](const Tensor& x) {
    return dt::fori_loop(
        0, 1'000'000, [](const Tensor& /*i*/, const Tensor& v) { return dt::abs(v) + 1.0; }, x);
  });
  const Tensor first = dt::zeros(cpu, {4}, dt::Layout(dt::Mesh(""), "-"));
  const auto last = std::make_shared<Tensor>();
  return {[=] { *last = loop(first); },
          [=] { require_close("the count", dt::to_host(dt::max(*last)).item<double>(), 1e6, 0); }};
}

inline void add_planning(Workloads& workloads) {
  workloads.push_back({"million_rounds", rounds_case, true});
#ifdef DTENSOR_BENCH_LLM
  for (const int blocks : {32, 320}) {
    workloads.push_back({fmt::format("auto_shard/{}", blocks), [=] { return automatic_case(blocks); }, true});
  }
#endif
  for (const int blocks : {8, 80, 800}) {
    workloads.push_back({fmt::format("plan_llm/{}", blocks), [=] { return planning_case(blocks); }, true});
  }
}

}  // namespace bench
