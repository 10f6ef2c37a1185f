// Trains a mixture-of-experts layer whose experts are split over a mesh axis. Tokens travel to the experts and back.
#include "common/backends.hpp"

namespace dt = dtensor;

namespace {

// Each device routes some groups of tokens. A token goes to its best few experts, as far as those have room.
constexpr std::int64_t groups = 8;
constexpr std::int64_t tokens = 64;
constexpr std::int64_t width = 16;
constexpr std::int64_t hidden = 128;
constexpr std::int64_t experts = 8;
constexpr std::int64_t choices = 2;
constexpr std::int64_t room = 3 * choices * tokens / experts / 2;  // For each group, 1.5 times an even share.

template <class Tensor>
struct Weights {
  Tensor router;  // [width, experts]
  Tensor up;      // [experts, width, hidden]
  Tensor down;    // [experts, hidden, width]
};

/// For each group, the `rows` of `x` [groups, any, width].
template <class Tensor>
Tensor take_rows(const Tensor& x, const Tensor& rows) {
  return dt::take_along_axis(x, dt::broadcast_to(dt::expand_dims(rows, -1), {groups, rows.size(1), width}), 1);
}

/// The layer's output for `x` [groups, tokens, width], and a penalty that is least when the experts are used evenly.
template <class Tensor>
std::pair<Tensor, Tensor> mix(const Weights<Tensor>& weights, const Tensor& x) {
  const Tensor gates = dt::softmax(dt::matmul(x, weights.router));
  const auto [best_gates, best] = dt::top_k(gates, choices);

  // Each choice takes its expert's next free slot, or else a spare one, whose output is zero.
  constexpr std::int64_t spare = experts * room;
  const Tensor expert = dt::flatten(best, 1);
  const Tensor chosen = dt::one_hot(expert, experts);
  const Tensor place = dt::sum(dt::cumsum(chosen, 1) * chosen, {2}) - 1;
  const Tensor slot = dt::where(place < room, expert * room + place, spare);
  const Tensor token = dt::floor_divide(dt::iota(x.runtime(), slot.shape(), 1), choices);
  const Tensor owner = dt::put_along_axis(dt::zeros(x.runtime(), {groups, spare + 1}, dt::DType::i64), slot, token, 1);
  const Tensor sent = dt::reshape(take_rows(x, dt::slice_axis(owner, 1, 0, spare)), {groups, experts, room, width});

  // Each relayout is an all-to-all. Without them the planner would move the experts whenever those are smaller.
  const Tensor arrived = dt::relayout(sent, dt::Layout(x.mesh(), "-,expert,-,-"));
  const Tensor inner = dt::relu(dt::einsum("gerw,ewh->gerh", arrived, weights.up));
  const Tensor outer = dt::einsum("gerh,ehw->gerw", inner, weights.down);
  const Tensor returned = dt::relayout(outer, dt::Layout(x.mesh(), "expert,-,-,-"));

  const Tensor answers = take_rows(dt::pad(dt::flatten(returned, 1, 2), {{0, 0}, {0, 1}, {0, 0}}), slot);
  return {dt::einsum("gtcw,gtc->gtw", dt::reshape(answers, {groups, tokens, choices, width}), best_gates),
          experts * dt::sum(dt::mean(gates, {0, 1}) * dt::mean(chosen, {0, 1}))};
}

template <dt::Backend B>
void train(const dt::Runtime<B>& runtime, int steps) {
  using Tensor = dt::TensorWithLayout<B>;
  const dt::Mesh mesh({{"expert", runtime.device_count()}});
  const dt::Layout split(mesh, "expert,-,-");
  const std::vector<Tensor> keys = dt::random::split(dt::random::key(runtime, 1, mesh), 4);
  const dt::Optimizer optimizer(
      runtime,
      Weights<Tensor>{dt::random::normal(keys[0], {width, experts}, {.stddev = 0.1}),
                      dt::random::normal(keys[1], {experts, width, hidden}, {.stddev = 0.2, .layout = split}),
                      dt::random::normal(keys[2], {experts, hidden, width}, {.stddev = 0.1, .layout = split})},
      dt::Adam{});

  const auto loss = [](const Weights<Tensor>& weights, const Tensor& x) {
    const auto [y, imbalance] = mix(weights, x);
    const Tensor error = dt::mean(dt::square(y - dt::abs(x)));
    return std::pair(error + 0.01 * imbalance, error);
  };
  const auto step = dt::compile(runtime, [&](const Tensor& index) {
    const Tensor x =
        dt::random::normal(dt::random::fold_in(keys[3], index), {groups, tokens, width}, {.layout = split});
    const auto [losses, gradients] = dt::value_and_grad(loss)(optimizer.parameters(), x);
    optimizer.update(gradients, 0.01);
    return losses.second;
  });

  if (examples::speaks(runtime)) fmt::print("In each step, {}\n\n", dt::explain(step, 0));
  for (int index = 0; index < steps; ++index) {
    const auto error = dt::to_host(step(index)).template item<double>();
    const bool is_shown = index % 20 == 0 || index + 1 == steps;
    if (is_shown && examples::speaks(runtime)) fmt::print("step {}: mean squared error {:.4f}\n", index, error);
  }
}

}  // namespace

int main(int argc, char** argv) {
  int devices = 4;
  int steps = 200;
  std::string backend;
  examples::CommandLine command_line("Teaches a mixture of 8 experts, split over a mesh axis, to compute abs(x).");
  command_line.integer("devices", devices, "Devices along that axis; any number gives the same errors", 1, 64);
  command_line.integer("steps", steps, "Training steps");
  examples::add_backend_option(command_line, backend);
  return command_line.run(argc, argv, [&] {
    examples::with_runtime(backend, {.devices = devices}, [&](const auto& runtime) { train(runtime, steps); });
  });
}
