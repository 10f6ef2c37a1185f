// Recurrent layers on [time, batch, features], each one `scan`. Weights and gates are ordered as in PyTorch.
#pragma once
#include <dtensor/function/control.hpp>
#include <dtensor/ops/creation.hpp>
#include <dtensor/ops/elementwise.hpp>
#include <dtensor/ops/linalg.hpp>
#include <dtensor/ops/reduce.hpp>
#include <dtensor/ops/shape.hpp>

namespace dtensor {

/// A tree. For g gates of h units: [g h, features], [g h, h], and two biases [g h], which may be left out.
template <Backend B>
struct RecurrentWeights {
  TensorWithLayout<B> input{}, hidden{}, input_bias{}, hidden_bias{};
  /// For an LSTM, and optional: [3 h], by which the input, forget and output gates see the cell.
  TensorWithLayout<B> peepholes{};

  static constexpr const char* field_names[] = {"input", "hidden", "input_bias", "hidden_bias", "peepholes"};
};

/// Each is [batch, h], and zeros if left out. Only an LSTM has a cell.
template <Backend B>
struct RecurrentState {
  TensorWithLayout<B> hidden{}, cell{};

  static constexpr const char* field_names[] = {"hidden", "cell"};
};

template <Backend B>
struct RecurrentOptions {
  using Activation = std::function<TensorWithLayout<B>(const TensorWithLayout<B>&)>;

  /// Goes from the last step to the first.
  bool reverse = false;
  /// Integers [batch]. Past its length, a sequence keeps its state and gives zeros.
  TensorWithLayout<B> lengths{};
  Activation gate = [](const TensorWithLayout<B>& x) { return sigmoid(x); };
  /// Of the new value, which in a plain RNN is the whole state.
  Activation candidate = [](const TensorWithLayout<B>& x) { return tanh(x); };
  /// Of an LSTM's cell, on its way out.
  Activation output = [](const TensorWithLayout<B>& x) { return tanh(x); };
  /// An LSTM's forget gate is one less its input gate.
  bool coupled = false;
  /// A GRU resets its state before the product, as in the first paper, and not after.
  bool reset_first = false;
};

template <Backend B>
struct Recurrence {
  /// The hidden state after each step: [time, batch, h].
  TensorWithLayout<B> outputs;
  RecurrentState<B> last;
};

namespace detail {

template <Backend B>
TensorWithLayout<B> affine(const TensorWithLayout<B>& x, const TensorWithLayout<B>& weight,
                           const TensorWithLayout<B>& bias) {
  return bias.has_value() ? linear(x, weight, bias) : linear(x, weight);
}

/// Part `index` of `count` along the last axis.
template <Backend B>
TensorWithLayout<B> gate_of(const TensorWithLayout<B>& x, int index, int count) {
  return slice_axis(x, -1, x.size(-1) / count * index, x.size(-1) / count * (index + 1));
}

/// With zeros past the `lengths`, since a NaN there would reach the gradients.
template <Backend B>
TensorWithLayout<B> without_padding(const TensorWithLayout<B>& x, const TensorWithLayout<B>& lengths) {
  const auto times = cumsum(ones_like(slice_axis(x, 2, 0, 1), DType::i64), 0) - 1;
  return where(times < expand_dims(lengths, 1), x, 0);
}

/// `step(state, what the input adds to the gates)` gives the next state.
template <Backend B, class Step>
Recurrence<B> recur(const char* op, int gates, const TensorWithLayout<B>& x, const RecurrentWeights<B>& weights,
                    RecurrentState<B> first, const RecurrentOptions<B>& options, const Step& step) {
  using Tensor = TensorWithLayout<B>;
  const Shape& square = weights.hidden.shape();
  if (x.rank() != 3 || square.rank() != 2 || square[0] != gates * square[1] ||
      weights.input.shape() != Shape{square[0], x.size(2)}) {
    throw Error("{}: x {} must be [time, batch, features], and the weights {} and {} [{} h, features] and [{} h, h].",
                op, x.shape(), weights.input.shape(), square, gates, gates);
  }
  const Shape state_shape{x.size(1), square[1]};
  const auto require_shape = [&](const char* name, const Tensor& given, const Shape& wanted) {
    if (given.has_value() && given.shape() != wanted)
      throw Error("{}: {} has shape {}, but needs {} for x {} and {} units.", op, name, given.shape(), wanted,
                  x.shape(), square[1]);
  };
  require_shape("input_bias", weights.input_bias, {square[0]});
  require_shape("hidden_bias", weights.hidden_bias, {square[0]});
  require_shape("peepholes", weights.peepholes, {3 * square[1]});
  require_shape("the first hidden state", first.hidden, state_shape);
  require_shape("the first cell", first.cell, state_shape);
  require_shape("lengths", options.lengths, {x.size(1)});
  const bool has_cell = gates == 4;
  if (!has_cell && (first.cell.has_value() || weights.peepholes.has_value()))
    throw Error("{}: only an LSTM has a cell and peepholes. Leave them out.", op);

  const Tensor inputs =
      affine(options.lengths.has_value() ? without_padding(x, options.lengths) : x, weights.input, weights.input_bias);
  DType dtype = inputs.dtype();
  for (const Tensor& part : {weights.hidden, weights.hidden_bias, weights.peepholes, first.hidden, first.cell}) {
    if (part.has_value()) dtype = promote(dtype, part.dtype());
  }
  const DefaultMesh here(inputs.mesh());
  const auto start = [&](const Tensor& given) {
    return given.has_value() ? astype(given, dtype) : zeros(x.runtime(), state_shape, dtype);
  };
  first = {start(first.hidden), has_cell ? start(first.cell) : Tensor()};
  const auto round = [&](const RecurrentState<B>& state, const std::pair<Tensor, Tensor>& input_and_time) {
    RecurrentState<B> next = step(state, input_and_time.first);
    if (!options.lengths.has_value()) return std::pair(next, next.hidden);
    const Tensor is_live = expand_dims(input_and_time.second < options.lengths, 1);
    const auto kept = [&](const Tensor& fresh, const Tensor& old) { return where(is_live, fresh, old); };
    return std::pair(tree_map<B>(kept, next, state), where(is_live, next.hidden, 0));
  };
  const auto [last, outputs] =
      scan(round, first, std::pair(inputs, arange(x.runtime(), x.size(0))), {.reverse = options.reverse});
  return {outputs, last};
}

}  // namespace detail

/// h = tanh(W x + b + U h + c). Each of the three throws Error if the shapes do not fit.
template <Backend B>
Recurrence<B> rnn(const TensorWithLayout<B>& x, const RecurrentWeights<B>& weights, const RecurrentState<B>& first = {},
                  const RecurrentOptions<B>& options = {}) {
  const auto step = [&](const RecurrentState<B>& state, const TensorWithLayout<B>& input) {
    return RecurrentState<B>{
        options.candidate(input + detail::affine(state.hidden, weights.hidden, weights.hidden_bias))};
  };
  return detail::recur("rnn", 1, x, weights, first, options, step);
}

/// The gates are reset, update and candidate.
template <Backend B>
Recurrence<B> gru(const TensorWithLayout<B>& x, const RecurrentWeights<B>& weights, const RecurrentState<B>& first = {},
                  const RecurrentOptions<B>& options = {}) {
  using Tensor = TensorWithLayout<B>;
  const auto step = [&](const RecurrentState<B>& state, const Tensor& input) {
    const auto gate = [](const Tensor& all, int index) { return detail::gate_of(all, index, 3); };
    const auto product = [&](const Tensor& h) { return detail::affine(h, weights.hidden, weights.hidden_bias); };
    const Tensor own = product(state.hidden);
    const Tensor reset = options.gate(gate(input, 0) + gate(own, 0));
    const Tensor update = options.gate(gate(input, 1) + gate(own, 1));
    const Tensor recalled = options.reset_first ? gate(product(reset * state.hidden), 2) : reset * gate(own, 2);
    return RecurrentState<B>{(1 - update) * options.candidate(gate(input, 2) + recalled) + update * state.hidden};
  };
  return detail::recur("gru", 3, x, weights, first, options, step);
}

/// The gates are input, forget, candidate and output.
template <Backend B>
Recurrence<B> lstm(const TensorWithLayout<B>& x, const RecurrentWeights<B>& weights,
                   const RecurrentState<B>& first = {}, const RecurrentOptions<B>& options = {}) {
  using Tensor = TensorWithLayout<B>;
  const auto step = [&](const RecurrentState<B>& state, const Tensor& input) {
    const Tensor all = input + detail::affine(state.hidden, weights.hidden, weights.hidden_bias);
    const auto gate = [&](int index, int peephole, const Tensor& cell) {
      const Tensor sum = detail::gate_of(all, index, 4);
      return options.gate(weights.peepholes.has_value() ? sum + detail::gate_of(weights.peepholes, peephole, 3) * cell
                                                        : sum);
    };
    const Tensor admit = gate(0, 0, state.cell);
    const Tensor keep = options.coupled ? 1 - admit : gate(1, 1, state.cell);
    const Tensor cell = keep * state.cell + admit * options.candidate(detail::gate_of(all, 2, 4));
    return RecurrentState<B>{gate(3, 2, cell) * options.output(cell), cell};
  };
  return detail::recur("lstm", 4, x, weights, first, options, step);
}

}  // namespace dtensor
