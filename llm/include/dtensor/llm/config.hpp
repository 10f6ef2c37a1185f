// What sets one model of the Llama family apart from another.
#pragma once
#include <dtensor/llm/files.hpp>

namespace dtensor::llm {

/// Pair j of a head turns by position * base^(-2j / depth) / divisors[j]. Every scaling is a choice of the divisors
/// and the magnitude.
struct Rotary {
  double base = 10000;
  /// One for each pair, or none.
  std::vector<double> divisors{};
  /// Multiplies queries and keys.
  double magnitude = 1;
  /// Pair j is elements 2j and 2j + 1, as in GGUF's Llama, and not j and j + depth / 2.
  bool interleaved = false;
};

struct BlockConfig {
  /// A token sees only so many, of which it is the last; 0 for no limit.
  std::int64_t window = 0;
  bool rotary = true;
};

struct Config {
  std::int64_t vocabulary = 0;
  /// The most tokens that the model can see.
  std::int64_t context = 0;
  std::int64_t width = 0;
  /// The units of a feed-forward layer.
  std::int64_t hidden = 0;
  std::int64_t heads = 0;
  std::int64_t key_value_heads = 0;
  /// Of a head.
  std::int64_t depth = 0;
  std::vector<BlockConfig> blocks{};
  double eps = 1e-5;
  Rotary rotary{};
  /// Whether the output matrix is the embedding.
  bool tied = false;
  bool qkv_bias = false;
  bool out_bias = false;
  bool feed_forward_bias = false;
  /// Whether each head's query and key are normalised, as in Qwen3.
  bool head_norms = false;
};

/// From config.json, or from a GGUF file's metadata. Throws Error if that is malformed, and names an architecture or a
/// setting that is not implemented.
Config read_config(const ModelFiles& files);
/// Likewise from a config.json alone, under any name.
Config read_config_json(const std::string& path);

/// The f64 angles [2, depth / 2] by which the pairs turn at position 1: negated, and then as they are.
HostTensor rotary_angles(const Config& config);

}  // namespace dtensor::llm
