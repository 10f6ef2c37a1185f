// The weights of a model, what they are called in files, and loading and saving them.
#pragma once
#include <dtensor/dtensor.hpp>
#include <dtensor/llm/config.hpp>

namespace dtensor::llm {

/// A norm's scales, or a matrix [out, in] with what is added to its product. Parts that a layer lacks have no value.
template <Backend B>
struct Layer {
  /// One of the two.
  TensorWithLayout<B> weight{};
  QuantizedTensorWithLayout<B> quantized{};
  TensorWithLayout<B> bias{};
  /// A low-rank adapter: [out, rank] times [rank, in] is added to the matrix.
  TensorWithLayout<B> lora_b{}, lora_a{};

  static constexpr const char* field_names[] = {"weight", "quantized", "bias", "lora_b", "lora_a"};
};

template <Backend B>
struct Block {
  BlockConfig config{};
  Layer<B> attention_norm{}, query{}, key{}, value{}, query_norm{}, key_norm{}, out{};
  Layer<B> feed_forward_norm{}, gate{}, up{}, down{};

  static constexpr const char* field_names[] = {
      "config", "attention_norm",    "query", "key", "value", "query_norm", "key_norm",
      "out",    "feed_forward_norm", "gate",  "up",  "down"};
};

template <Backend B>
struct Weights {
  Layer<B> embedding{};
  std::vector<Block<B>> blocks{};
  /// A tied model has no `output`.
  Layer<B> norm{}, output{};

  static constexpr const char* field_names[] = {"embedding", "blocks", "norm", "output"};
};

/// The layout in which all of `mesh` splits one dimension, or none.
Layout split_over(const Mesh& mesh, int rank, std::optional<int> dimension);

struct LayerInfo {
  /// In transformers and in GGUF, less ".weight" or ".bias".
  std::string name, gguf_name;
  /// What the layers of all blocks that do the same job share: the end of `gguf_name`.
  std::string_view role;
  Shape shape;
  /// The dimension that tensor parallelism usually splits, if any.
  std::optional<int> split;
  bool has_bias;

  [[nodiscard]] Layout layout_on(const Mesh& mesh) const { return split_over(mesh, shape.rank(), split); }
};

/// Calls `visit(info, layer)` for each layer that `config` calls for. `weights` gets as many blocks as that has.
template <Backend B, class Visit>
void for_each_layer(const Config& config, Weights<B>& weights, const Visit& visit) {
  const std::int64_t width = config.width;
  const std::int64_t hidden = config.hidden;
  const std::int64_t queries = config.heads * config.depth;
  const std::int64_t keys = config.key_value_heads * config.depth;
  std::string prefix;
  std::string gguf_prefix;
  const auto layer = [&](Layer<B>& it, const char* name, const char* role, const Shape& shape,
                         std::optional<int> split = {}, bool has_bias = false) {
    visit(LayerInfo{prefix + name, gguf_prefix + role, role, shape, split, has_bias}, it);
  };

  weights.blocks.resize(config.blocks.size());
  // clang-format off
  layer(weights.embedding,     "model.embed_tokens",       "token_embd",  {config.vocabulary, width}, 0);
  layer(weights.norm,          "model.norm",               "output_norm", {width});
  if (!config.tied) {
    layer(weights.output,      "lm_head",                  "output",      {config.vocabulary, width}, 0);
  }
  for (std::size_t i = 0; i < config.blocks.size(); ++i) {
    prefix = fmt::format("model.layers.{}.", i);
    gguf_prefix = fmt::format("blk.{}.", i);
    Block<B>& b = weights.blocks[i];
    b.config = config.blocks[i];
    layer(b.attention_norm,    "input_layernorm",          "attn_norm",   {width});
    layer(b.query,             "self_attn.q_proj",         "attn_q",      {queries, width}, 0, config.qkv_bias);
    layer(b.key,               "self_attn.k_proj",         "attn_k",      {keys, width},    0, config.qkv_bias);
    layer(b.value,             "self_attn.v_proj",         "attn_v",      {keys, width},    0, config.qkv_bias);
    layer(b.out,               "self_attn.o_proj",         "attn_output", {width, queries}, 1, config.out_bias);
    layer(b.feed_forward_norm, "post_attention_layernorm", "ffn_norm",    {width});
    layer(b.gate,              "mlp.gate_proj",            "ffn_gate",    {hidden, width},  0, config.feed_forward_bias);
    layer(b.up,                "mlp.up_proj",              "ffn_up",      {hidden, width},  0, config.feed_forward_bias);
    layer(b.down,              "mlp.down_proj",            "ffn_down",    {width, hidden},  1, config.feed_forward_bias);
    if (!config.head_norms) continue;
    layer(b.query_norm,        "self_attn.q_norm",         "attn_q_norm", {config.depth});
    layer(b.key_norm,          "self_attn.k_norm",         "attn_k_norm", {config.depth});
  }
  // clang-format on
}

/// Throws Error unless `file` has each of the tensors with its shape, and no other that would change the result.
void require_tensors(const Checkpoint& file, std::map<std::string, Shape> tensors);

/// Makes `folder`, and changes no file in it. Throws Error if `source` is a GGUF file or that same folder, if the
/// folder cannot be written, or if it has a config.json that is not a model's.
void prepare_model_folder(const ModelFiles& source, const std::string& folder);

namespace detail {

/// The configuration and the tokenizer, for f32 weights.
void copy_model_files(const ModelFiles& source, const std::string& folder);

}  // namespace detail

/// Matrices stay as the file has them, quantized or not, and are split over all of `mesh`. Each device reads only its
/// part. Throws Error if the file's tensors are not those that `config` calls for.
template <Backend B>
Weights<B> load_weights(const Runtime<B>& runtime, const ModelFiles& files, const Config& config, const Mesh& mesh) {
  const Checkpoint file = files.checkpoint();
  const auto name_of = [&](const LayerInfo& info, const char* part) {
    return (files.is_gguf() ? info.gguf_name : info.name) + part;
  };
  Weights<B> weights;
  std::map<std::string, Shape> expected;
  for_each_layer(config, weights, [&](const LayerInfo& info, Layer<B>& /*layer*/) {
    expected[name_of(info, ".weight")] = info.shape;
    if (info.has_bias) expected[name_of(info, ".bias")] = Shape{info.shape[0]};
  });
  require_tensors(file, std::move(expected));

  const auto vector = [&](const std::string& name) {
    return file.load(runtime, name, Layout::replicated(mesh, 1), {.dtype = DType::f32});
  };
  for_each_layer(config, weights, [&](const LayerInfo& info, Layer<B>& layer) {
    const std::string name = name_of(info, ".weight");
    if (info.shape.rank() == 1) {
      layer.weight = vector(name);
    } else if (file.info(name).quantization) {
      layer.quantized = file.load_quantized(runtime, name, info.layout_on(mesh));
    } else {
      layer.weight = file.load(runtime, name, info.layout_on(mesh));
    }
    if (info.has_bias) layer.bias = vector(name_of(info, ".bias"));
  });
  return weights;
}

/// Writes a folder that transformers loads: `weights` in f32, with their adapters merged in, and the other files of
/// `source`. It replaces a model that is there. Throws Error as `prepare_model_folder` and `save` do. Collective.
template <Backend B>
void save_model(const std::string& folder, const ModelFiles& source, const Config& config, Weights<B> weights) {
  prepare_model_folder(source, folder);
  std::map<std::string, TensorWithLayout<B>> tensors;
  for_each_layer(config, weights, [&](const LayerInfo& info, const Layer<B>& layer) {
    TensorWithLayout<B> whole =
        layer.weight.has_value() ? astype(layer.weight, DType::f32) : dequantize(layer.quantized);
    if (layer.lora_a.has_value()) whole = relayout_like(whole + matmul(layer.lora_b, layer.lora_a), whole);
    tensors[info.name + ".weight"] = whole;
    if (info.has_bias) tensors[info.name + ".bias"] = layer.bias;
  });
  // The weights go first: if they find no room, a model that is there stays whole.
  save(folder + "/model.safetensors", tensors, {.metadata = {{"format", "pt"}}});
  detail::copy_model_files(source, folder);
}

}  // namespace dtensor::llm
