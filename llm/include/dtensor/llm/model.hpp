// Llama, Mistral, Qwen2, Qwen3 and SmolLM, written as for one device. It serves decoding and training alike.
#pragma once
#include <dtensor/llm/weights.hpp>

namespace dtensor::llm {

/// Where some tokens stand in their sequences.
template <Backend B>
struct Place {
  /// How many came before them: of rank 0, or one for each sequence. With no value, none did.
  TensorWithLayout<B> start;
  /// Of the angles by which their heads turn: [1 or sequences, length, 1, 2, depth / 2].
  TensorWithLayout<B> cos, sin;
};

/// Both are [sequences, key-value heads, length, depth].
template <class T>
struct KeysAndValues {
  T keys, values;
};

/// States `x` are [sequences, length, width].
template <Backend B>
class Model {
 public:
  using Tensor = TensorWithLayout<B>;

  /// States have `dtype`, unless a weight is wider.
  Model(const Runtime<B>& runtime, Config config, const Mesh& mesh, DType dtype = DType::f32)
      : config_(std::move(config)), dtype_(dtype), angles_(broadcast(runtime, rotary_angles(config_), mesh)) {}

  /// From ids [sequences, length] to the logits [sequences, length, vocabulary] of the token after each.
  [[nodiscard]] Tensor operator()(const Weights<B>& weights, const Tensor& ids) const {
    return logits(weights, states(weights, ids));
  }

  [[nodiscard]] Tensor states(const Weights<B>& weights, const Tensor& ids) const {
    const Place<B> place = place_of({}, ids.size(1));
    Tensor x = embed(weights, ids);
    for (const Block<B>& block : weights.blocks) {
      x = x + attend(block, x, place, keys_and_values(block, x, place));
      x = x + feed_forward(block, x);
    }
    return x;
  }

  [[nodiscard]] Tensor embed(const Weights<B>& weights, const Tensor& ids) const {
    const Layer<B>& table = weights.embedding;
    return astype(table.weight.has_value() ? take(table.weight, ids, 0) : take(table.quantized, ids, 0), dtype_);
  }

  /// Angles are f64, since f32 cannot tell those of late positions apart.
  [[nodiscard]] Place<B> place_of(const Tensor& start, std::int64_t length) const {
    const Tensor steps = arange(angles_.runtime(), length, whole(1));
    const Tensor positions = start.has_value() ? reshape(start, {-1, 1}) + steps : expand_dims(steps, 0);
    const Tensor angles = expand_dims(astype(positions, DType::f64), {2, 3, 4}) * angles_;
    const double magnitude = config_.rotary.magnitude;
    return {start, astype(cos(angles) * magnitude, dtype_), astype(sin(angles) * magnitude, dtype_)};
  }

  /// What later tokens see of these in a block.
  [[nodiscard]] KeysAndValues<Tensor> keys_and_values(const Block<B>& block, const Tensor& x,
                                                      const Place<B>& place) const {
    const Tensor normal = normalize(block.attention_norm, x);
    const Tensor keys = turn(block, block.key_norm, heads_of(block.key, normal), place);
    return {swapaxes(keys, 1, 2), swapaxes(heads_of(block.value, normal), 1, 2)};
  }

  /// `seen` has the keys and values of these tokens and of all before them.
  [[nodiscard]] Tensor attend(const Block<B>& block, const Tensor& x, const Place<B>& place,
                              const KeysAndValues<Tensor>& seen) const {
    const Tensor queries =
        turn(block, block.query_norm, heads_of(block.query, normalize(block.attention_norm, x)), place);
    AttentionOptions options{.causal = true};
    if (place.start.has_value()) options.query_offset = place.start;
    if (block.config.window > 0) options.window = block.config.window;
    const Tensor mixed = attention(swapaxes(queries, 1, 2), seen.keys, seen.values, options);
    return project(block.out, flatten(swapaxes(mixed, 1, 2), 2, 3));
  }

  [[nodiscard]] Tensor feed_forward(const Block<B>& block, const Tensor& x) const {
    const Tensor normal = normalize(block.feed_forward_norm, x);
    return project(block.down, silu(project(block.gate, normal)) * project(block.up, normal));
  }

  [[nodiscard]] Tensor logits(const Weights<B>& weights, const Tensor& x) const {
    return project(config_.tied ? weights.embedding : weights.output, normalize(weights.norm, x));
  }

  /// On the model's mesh, with nothing split.
  [[nodiscard]] Layout whole(int rank) const { return Layout::replicated(angles_.mesh(), rank); }

 private:
  static Tensor project(const Layer<B>& layer, const Tensor& x) {
    Tensor y = layer.weight.has_value() ? linear(x, layer.weight) : linear(x, layer.quantized);
    if (layer.lora_a.has_value()) y = y + linear(linear(x, layer.lora_a), layer.lora_b);
    return layer.bias.has_value() ? y + layer.bias : y;
  }

  [[nodiscard]] Tensor normalize(const Layer<B>& norm, const Tensor& x) const {
    return rms_norm(x, norm.weight, {.eps = config_.eps});
  }

  /// [sequences, length, heads, depth].
  [[nodiscard]] Tensor heads_of(const Layer<B>& layer, const Tensor& x) const {
    return reshape(project(layer, x), {x.size(0), x.size(1), -1, config_.depth});
  }

  /// Turns each pair of a head by its angle, so that a query's product with a key depends on how far apart they are.
  [[nodiscard]] Tensor turn(const Block<B>& block, const Layer<B>& norm, Tensor heads, const Place<B>& place) const {
    if (config_.head_norms) heads = normalize(norm, heads);
    if (!block.config.rotary) return heads;
    // Either way the result is in halves: a product minds no order that both sides share.
    const Tensor pairs = config_.rotary.interleaved
                             ? swapaxes(reshape(heads, {heads.size(0), heads.size(1), -1, config_.depth / 2, 2}), 3, 4)
                             : reshape(heads, {heads.size(0), heads.size(1), -1, 2, config_.depth / 2});
    return flatten(pairs * place.cos + flip(pairs, 3) * place.sin, 3, 4);
  }

  Config config_;
  DType dtype_;
  Tensor angles_;
};

}  // namespace dtensor::llm
