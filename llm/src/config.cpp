#include <algorithm>
#include <cmath>
#include <dtensor/llm/config.hpp>
#include <numbers>
#include <set>

#include "settings.hpp"

namespace dtensor::llm {
namespace {

constexpr std::int64_t most_blocks = 4096;
constexpr double full_turn = 2 * std::numbers::pi;

/// The unscaled angle of a pair at position 1.
double frequency(const Config& config, std::int64_t pair) {
  return std::pow(config.rotary.base, -2 * static_cast<double>(pair) / static_cast<double>(config.depth));
}

/// Slows each pair by `factor`, but for the share `kept(pair)` of its frequency.
template <class Kept>
void scale_rotary(Config& config, double factor, const Kept& kept) {
  config.rotary.divisors.resize(config.depth / 2, 1);
  for (std::int64_t pair = 0; pair < config.depth / 2; ++pair) {
    const double share = std::clamp<double>(kept(pair), 0, 1);
    config.rotary.divisors[pair] /= share + (1 - share) / factor;
  }
}

void scale_linearly(Config& config, double factor) {
  scale_rotary(config, factor, [](std::int64_t /*pair*/) { return 0; });
}

struct Yarn {
  double factor;
  std::int64_t original_context;
  /// Pairs that turn more often than `fast` in that context stay as they are, and those under `slow` are slowed fully.
  double fast, slow;
  bool truncate = true;

  [[nodiscard]] double magnitude(double slope = 1) const {
    return factor <= 1 ? 1 : 0.1 * slope * std::log(factor) + 1;
  }

  void apply(Config& config) const {
    const auto depth = static_cast<double>(config.depth);
    const auto pair_that_turns = [&](double times) {
      return depth * std::log(static_cast<double>(original_context) / (times * full_turn)) /
             (2 * std::log(config.rotary.base));
    };
    const double low = std::max(truncate ? std::floor(pair_that_turns(fast)) : pair_that_turns(fast), 0.0);
    const double high = std::min(truncate ? std::ceil(pair_that_turns(slow)) : pair_that_turns(slow), depth - 1);
    const double span = high == low ? 0.001 : high - low;
    scale_rotary(config, factor, [&](std::int64_t pair) { return 1 - (static_cast<double>(pair) - low) / span; });
    const double stretched = std::min<double>(factor * static_cast<double>(original_context), Settings::largest_size);
    config.context = std::max(config.context, static_cast<std::int64_t>(stretched));
  }
};

void refuse_other_keys(const Settings& settings, const std::set<std::string_view>& known) {
  for (const auto& entry : settings.values().items()) {
    if (!known.contains(entry.key())) settings.require(entry.key(), nullptr);
  }
}

void read_rotary_scaling(const Settings& file, Config& config) {
  const std::string scaling = file.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  if (!file.has(scaling)) return;
  const Settings rope = file.child(scaling);
  refuse_other_keys(rope, {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings",
                           "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "truncate",
                           "attention_factor", "mscale", "mscale_all_dim", "partial_rotary_factor"});
  rope.require("partial_rotary_factor", 1);
  config.rotary.base = rope.positive("rope_theta", config.rotary.base);
  const std::string key = rope.has("rope_type") ? "rope_type" : "type";
  const std::string type = rope.text(key, "default");
  const std::string original_key = "original_max_position_embeddings";
  const std::int64_t original = file.size(original_key, rope.size(original_key, config.context));
  if (type == "linear") {
    scale_linearly(config, rope.positive("factor"));
  } else if (type == "llama3") {
    const double low = rope.positive("low_freq_factor");
    const double high = rope.positive("high_freq_factor");
    if (high <= low) rope.malformed("high_freq_factor", "above low_freq_factor");
    scale_rotary(config, rope.positive("factor"), [&](std::int64_t pair) {
      return (static_cast<double>(original) * frequency(config, pair) / full_turn - low) / (high - low);
    });
  } else if (type == "yarn") {
    const Yarn yarn{rope.positive("factor", static_cast<double>(config.context) / static_cast<double>(original)),
                    original, rope.positive("beta_fast", 32), rope.positive("beta_slow", 1),
                    rope.flag("truncate", true)};
    yarn.apply(config);
    const bool has_slopes = rope.has("mscale") && rope.has("mscale_all_dim");
    config.rotary.magnitude =
        rope.positive("attention_factor", has_slopes ? yarn.magnitude(rope.positive("mscale")) /
                                                           yarn.magnitude(rope.positive("mscale_all_dim"))
                                                     : yarn.magnitude());
  } else if (type != "default" && type != "dynamic") {  // Dynamic scaling starts only beyond the context.
    rope.refuse(key, "default, linear, dynamic, llama3 and yarn");
  }
}

void read_block_count(const Settings& file, const std::string& key, Config& config) {
  if (file.size(key) > most_blocks) file.refuse(key, fmt::format("up to {}", most_blocks));
  config.blocks.resize(file.size(key));
}

void require_heads(const Config& config, const std::string& origin) {
  if (config.heads % config.key_value_heads != 0 || config.depth % 2 != 0 || config.depth == 0) {
    throw Error(ErrorCode::corrupt_data,
                "{} has {} heads of size {} and {} key-value heads, but the size must be even and the heads a multiple "
                "of the key-value heads. Fetch the model again.",
                origin, config.heads, config.depth, config.key_value_heads);
  }
}

/// SmolLM3 leaves out the rotation in every so many blocks.
void skip_rotary(Config& config, std::int64_t interval) {
  for (std::int64_t i = interval - 1; i < std::ssize(config.blocks); i += interval) config.blocks[i].rotary = false;
}

const Json& list_by_block(const Settings& file, const std::string& key, const Config& config) {
  if (file.list(key).size() < config.blocks.size()) file.malformed(key, "a list with an entry for each layer");
  return file.list(key);
}

/// The defaults are those of the family's class in transformers.
void read_windows(const Settings& file, const std::string& family, Config& config) {
  if (family == "llama" || (family != "mistral" && !file.flag("use_sliding_window", false))) return;
  const bool has_default = family != "smollm3" && !file.values().contains("sliding_window");
  const std::int64_t window = file.size("sliding_window", has_default ? 4096 : 0);
  for (std::int64_t i = 0; i < std::ssize(config.blocks); ++i) {
    bool slides = family == "mistral" ||
                  (family == "smollm3" ? !config.blocks[i].rotary : i >= file.size("max_window_layers", 28, 0));
    if (file.has("layer_types")) {
      const Json& type = list_by_block(file, "layer_types", config)[i];
      slides = type == "sliding_attention";
      if (!slides && type != "full_attention") file.refuse("layer_types", "full_attention and sliding_attention");
    }
    config.blocks[i].window = slides ? window : 0;
  }
}

Config read_json_config(const Settings& file) {
  const std::string family = file.text("model_type");
  if (!std::set<std::string_view>{"llama", "mistral", "qwen2", "qwen3", "smollm3"}.contains(family)) {
    file.refuse("model_type", "llama, mistral, qwen2, qwen3 and smollm3");
  }
  file.require("hidden_act", "silu");
  file.require("is_causal", true);
  file.require("partial_rotary_factor", 1);
  file.require("rope_interleaved", false);
  file.require("quantization_config", nullptr);
  file.require("dual_chunk_attention_config", nullptr);
  file.require("auto_map", nullptr);  // The model has code of its own.

  Config config{.vocabulary = file.size("vocab_size"),
                .context = file.size("max_position_embeddings"),
                .width = file.size("hidden_size"),
                .hidden = file.size("intermediate_size"),
                .heads = file.size("num_attention_heads")};
  config.key_value_heads = file.size("num_key_value_heads", config.heads);
  config.depth = file.size("head_dim", family == "qwen3" ? 128 : config.width / config.heads);
  require_heads(config, file.origin());
  read_block_count(file, "num_hidden_layers", config);
  config.eps = file.positive("rms_norm_eps", 1e-6);
  config.tied = file.flag("tie_word_embeddings", family == "smollm3");
  config.out_bias = file.flag("attention_bias", false) && family != "qwen2" && family != "mistral";
  config.qkv_bias = config.out_bias || family == "qwen2";
  config.feed_forward_bias = file.flag("mlp_bias", false) && (family == "llama" || family == "smollm3");
  config.head_norms = family == "qwen3";

  config.rotary.base = file.positive("rope_theta", family == "smollm3" ? 2e6 : 1e4);
  read_rotary_scaling(file, config);
  if (family == "smollm3" && file.has("no_rope_layers")) {
    const Json& rotates = list_by_block(file, "no_rope_layers", config);
    for (std::size_t i = 0; i < config.blocks.size(); ++i)
      config.blocks[i].rotary = rotates[i] != 0 && rotates[i] != false;
  } else if (family == "smollm3") {
    skip_rotary(config, file.size("no_rope_layer_interval", 4));
  }
  read_windows(file, family, config);
  return config;
}

void read_gguf_rotary(const Settings& file, const Checkpoint& weights, Config& config) {
  file.require("rope.dimension_count", config.depth);
  config.rotary.base = file.positive("rope.freq_base", 1e4);
  if (weights.contains("rope_freqs.weight")) {
    const LoadOptions options{.shape = {config.depth / 2}, .dtype = DType::f64};
    const HostValues<double> divisors = weights.read("rope_freqs.weight", options).values<double>();
    config.rotary.divisors.assign(divisors.begin(), divisors.end());
  }
  const std::string type = file.text("rope.scaling.type", "linear");
  const double factor = file.positive("rope.scaling.factor", file.positive("rope.scale_linear", 1));
  if (type == "linear") {
    scale_linearly(config, factor);
  } else if (type == "yarn") {
    const Yarn yarn{factor, file.size("rope.scaling.original_context_length", config.context),
                    file.positive("rope.scaling.yarn_beta_fast", 32), file.positive("rope.scaling.yarn_beta_slow", 1)};
    yarn.apply(config);
    config.rotary.magnitude = yarn.magnitude();
  } else if (type != "none") {
    file.refuse("rope.scaling.type", "none, linear and yarn");
  }
  config.rotary.magnitude *= file.positive("rope.scaling.attn_factor", 1);
}

Config read_gguf_config(const ModelFiles& files) {
  const Settings general = Settings::of_gguf(files, "general.");
  const std::string family = general.text("architecture");
  if (!std::set<std::string_view>{"llama", "qwen2", "qwen3", "smollm3"}.contains(family)) {
    general.refuse("architecture", "llama, qwen2, qwen3 and smollm3");
  }
  const Settings file = Settings::of_gguf(files, family + ".");
  refuse_other_keys(file, {"vocab_size",
                           "context_length",
                           "embedding_length",
                           "feed_forward_length",
                           "block_count",
                           "attention.head_count",
                           "attention.head_count_kv",
                           "attention.key_length",
                           "attention.value_length",
                           "attention.layer_norm_rms_epsilon",
                           "attention.sliding_window",
                           "attention.causal",
                           "expert_count",
                           "expert_used_count",
                           "rope.dimension_count",
                           "rope.freq_base",
                           "rope.scale_linear",
                           "rope.scaling.type",
                           "rope.scaling.factor",
                           "rope.scaling.attn_factor",
                           "rope.scaling.original_context_length",
                           "rope.scaling.finetuned",
                           "rope.scaling.yarn_beta_fast",
                           "rope.scaling.yarn_beta_slow"});
  file.require("attention.causal", true);
  file.require("expert_count", 0);

  const Checkpoint weights = files.checkpoint();
  const Shape embedding = weights.info("token_embd.weight").shape;
  Config config{.vocabulary = embedding.rank() == 2 ? embedding[0] : file.size("vocab_size"),
                .context = file.size("context_length"),
                .width = file.size("embedding_length"),
                .hidden = file.size("feed_forward_length"),
                .heads = file.size("attention.head_count")};
  config.key_value_heads = file.size("attention.head_count_kv", config.heads);
  config.depth = file.size("attention.key_length", config.width / config.heads);
  file.require("attention.value_length", config.depth);
  require_heads(config, file.origin());
  read_block_count(file, "block_count", config);
  for (BlockConfig& block : config.blocks) block.window = file.size("attention.sliding_window", 0, 0);
  config.eps = file.positive("attention.layer_norm_rms_epsilon");
  config.tied = !weights.contains("output.weight");
  config.qkv_bias = weights.contains("blk.0.attn_q.bias");
  config.out_bias = weights.contains("blk.0.attn_output.bias");
  config.feed_forward_bias = weights.contains("blk.0.ffn_up.bias");
  config.head_norms = family == "qwen3";
  config.rotary.interleaved = family == "llama" || family == "smollm3";
  read_gguf_rotary(file, weights, config);
  if (family == "smollm3") skip_rotary(config, 4);
  return config;
}

}  // namespace

Config read_config(const ModelFiles& files) {
  return files.is_gguf() ? read_gguf_config(files) : read_json_config(Settings::of_file(files, "config.json"));
}

Config read_config_json(const std::string& path) { return read_json_config(Settings::of_path(path)); }

HostTensor rotary_angles(const Config& config) {
  const std::int64_t pairs = config.depth / 2;
  const std::vector<double>& divisors = config.rotary.divisors;
  if (!divisors.empty() && std::ssize(divisors) != pairs) {
    throw Error("rotary_angles: there are {} divisors for {} pairs. Give one for each.", divisors.size(), pairs);
  }
  std::vector<double> angles(2 * pairs);
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    const double angle = frequency(config, pair) / (divisors.empty() ? 1 : divisors[pair]);
    angles[pair] = -angle;
    angles[pairs + pair] = angle;
  }
  return {{2, pairs}, std::move(angles)};
}

}  // namespace dtensor::llm
