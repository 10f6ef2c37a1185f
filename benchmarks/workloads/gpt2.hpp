// GPT-2 with random weights: a prompt, and the tokens after one.
#pragma once
#include "common/decoder.hpp"
#include "setup.hpp"

namespace bench {

template <dt::Backend B>
struct RandomGpt2 {
  using Tensor = dt::TensorWithLayout<B>;

  RandomGpt2(const Setup<B>& setup, dt::DType matrices) : placement(gpt::tensor_parallel(setup.mesh)) {
    const auto draw = [&](const std::string& name, const dt::Shape& shape, const dt::Layout& layout) {
      const Tensor weight = setup.normal(shape, layout, weight_deviation);
      if (gpt::is_matrix(name, shape)) return dt::astype(weight, matrices);
      return name.ends_with("weight") && shape.rank() == 1 ? weight + 1 : weight;
    };
    weights = gpt::make_weights<B>(config, placement, draw);
  }

  [[nodiscard]] Tensor random_ids(const Setup<B>& setup, std::int64_t length) const {
    return dt::random::integers(setup.key(), {1, length}, 0, config.vocabulary, {.layout = setup.whole});
  }

  /// The scores after `ids`, from eager ops and with no cache.
  [[nodiscard]] dt::HostTensor eager_logits(const Tensor& ids) const {
    const gpt::Model<B> model{.weights = weights, .placement = placement};
    const Tensor last = dt::slice_axis(model.states(ids), 1, ids.size(1) - 1, ids.size(1));
    return dt::to_host(model.logits(dt::squeeze(last, 1)));
  }

  gpt::Config config;
  gpt::Placement placement;
  gpt::Weights<B> weights;
};

template <dt::Backend B>
Case prefill_case(const Setup<B>& setup, std::int64_t length) {
  using Tensor = dt::TensorWithLayout<B>;
  const RandomGpt2<B> gpt2(setup, dt::DType::f32);
  const auto decoder = gpt::make_decoder(setup.runtime, gpt2.config, gpt2.placement, gpt2.weights, length);
  const auto prefill = dt::compile(setup.runtime, [decoder, whole = setup.whole](const Tensor& prompt) {
    return dt::relayout(decoder(prompt, 0).logits, whole);
  });
  const Tensor ids = gpt2.random_ids(setup, length);
  return case_of([=] { return prefill(ids); }, setup.whole,
                 [=](const dt::HostTensor& logits) { require_close("a logit", logits, gpt2.eager_logits(ids), 1e-3); });
}

template <dt::Backend B>
Case decode_case(const Setup<B>& setup, dt::DType matrices) {
  using Tensor = dt::TensorWithLayout<B>;
  constexpr int start = 32;
  constexpr int count = 64;
  const RandomGpt2<B> gpt2(setup, matrices);
  const auto decoder = gpt::make_decoder(setup.runtime, gpt2.config, gpt2.placement, gpt2.weights, start + count);
  const Tensor prompt = gpt2.random_ids(setup, start);
  const auto steps = std::make_shared<std::vector<gpt::Prediction<B>>>(count + 1);
  steps->front() = decoder(prompt, 0);
  const auto run = [=] {
    for (int i = 0; i < count; ++i) (*steps)[i + 1] = decoder((*steps)[i].token, start + i);
  };
  const auto check = [=] {
    std::vector<Tensor> text{prompt};
    for (int i = 0; i < count; ++i) text.push_back((*steps)[i].token);
    require_close("a logit", dt::to_host(steps->back().logits), gpt2.eager_logits(dt::concat(text, 1)), 1e-3);
  };
  return {run, check, count};
}

template <dt::Backend B>
void add_gpt2(Workloads& workloads, const Setup<B>& setup) {
  workloads.push_back({"gpt2_prefill", [&setup] { return prefill_case(setup, 256); }});
  workloads.push_back({"gpt2_decode", [&setup] { return decode_case(setup, dt::DType::f32); }});
  workloads.push_back({"gpt2_decode_bf16", [&setup] { return decode_case(setup, dt::DType::bf16); }, true});
}

}  // namespace bench
