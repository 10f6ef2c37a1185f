// One data-parallel training step of a small GPT.
#pragma once
#include "common/training.hpp"
#include "setup.hpp"

namespace bench {

template <dt::Backend B>
Case train_step_case(const Setup<B>& setup) {
  using Tensor = dt::TensorWithLayout<B>;
  constexpr gpt::Config config{.vocabulary = 256, .context = 128, .width = 256, .heads = 4, .blocks = 4};
  constexpr double rate = 3e-4;
  const gpt::Placement placement = gpt::placement_for(setup.mesh, "data");
  const gpt::Trainer<B> trainer(setup.runtime, config, placement, {});
  const auto tokens = [&] {
    return dt::random::integers(setup.key(), {16, config.context}, 0, config.vocabulary, {.layout = setup.rows});
  };
  const std::vector<gpt::Microbatch<B>> batch{{tokens(), tokens()}};

  const auto loss_of = [=](const gpt::Weights<B>& weights) {
    const gpt::Model<B> model{weights, placement};
    return dt::to_host(dt::cross_entropy(model.logits(model.states(batch[0].ids)), batch[0].targets))
        .template values<float>()[0];
  };
  const auto loss = std::make_shared<Tensor>();
  const auto check = [=] {
    const gpt::Weights<B> before = gpt::random_weights(setup.runtime, config, placement, 0);
    const gpt::Weights<B> after = trainer.optimizer.parameters();
    const double first = loss_of(before);
    require_close("the loss", dt::to_host(*loss).template values<float>()[0], first, 1e-4);
    if (!(loss_of(after) < first)) throw dt::Error("the step did not lower the loss.");
    // Adam's first step moves by the learning rate, however large the gradient.
    const auto check_change = [&](const Tensor& old, const Tensor& now) {
      const Tensor change = dt::max(dt::abs(old * (1 - rate * dt::AdamW{}.weight_decay) - now));
      require_close("a weight's largest change", dt::to_host(change).template values<float>()[0], rate, rate / 100);
      return now;
    };
    dt::tree_map<B>(check_change, before, after);
  };
  return {[=] { *loss = trainer.step(batch, rate); }, check};
}

template <dt::Backend B>
void add_training(Workloads& workloads, const Setup<B>& setup) {
  workloads.push_back({"train_step", [&setup] { return train_step_case(setup); }});
}

}  // namespace bench
