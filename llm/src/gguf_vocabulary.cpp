// The tokenizer of a GGUF file, which holds the tables and only names the rules.
#include <algorithm>
#include <cmath>

#include "settings.hpp"
#include "vocabulary.hpp"

namespace dtensor::llm {
namespace {

enum GgufTokenType : std::uint8_t { normal_token = 1, unknown_token = 2, control_token = 3, user_defined_token = 4 };

/// Llama 3's pattern, with `digits` for a number.
std::string llama3_words(std::string_view digits) {
  return fmt::format(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{})"
                     R"(| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                     digits);
}

std::string tekken_words() {
  return fmt::format(R"({0}{1}*{2}+|{0}{1}+{2}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                     R"([^\r\n\p{L}\p{N}]?)", R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])");
}

/// Returns whether texts open with a special token, if the file does not say.
bool read_byte_level_rules(const Settings& file, const GgufMetadata& tables, Vocabulary& vocabulary) {
  vocabulary.spells_bytes = true;
  const auto merges = tables.get<std::vector<std::string>>("tokenizer.ggml.merges");
  vocabulary.merges.reserve(merges.size());
  for (const std::string& merge : merges) vocabulary.add_merge(merge);

  const auto cut_by = [&](std::string_view pattern) { vocabulary.steps.push_back({.pattern = WordPattern(pattern)}); };
  const std::string rules = file.text("pre");
  const bool is_llama3 = rules == "llama-bpe" || rules == "llama3" || rules == "llama-v3";
  if (rules == "gpt-2" || rules == "smollm") {
    if (rules == "smollm") cut_by(R"(\p{N})");
    cut_by(gpt2_words);
  } else if (is_llama3 || rules == "smaug-bpe" || rules == "tekken") {  // SmolLM3's are called smaug-bpe.
    cut_by(rules == "tekken" ? tekken_words() : llama3_words(R"(\p{N}{1,3})"));
    vocabulary.takes_whole_words = true;
  } else if (rules == "qwen2" || rules == "deepseek-r1-qwen") {
    vocabulary.normalizers.emplace_back([](std::string_view text) { return normal_form(text, "NFC"); });
    cut_by(llama3_words(R"(\p{N})"));
  } else {
    file.refuse("pre", "gpt-2, smollm, llama-bpe, smaug-bpe, tekken, qwen2 and deepseek-r1-qwen");
  }
  return is_llama3 || rules == "tekken";
}

/// Any two tokens merge whose join is one, and the join with the highest score goes first.
void read_sentencepiece_rules(const Settings& file, const GgufMetadata& tables, const std::vector<int>& types,
                              Vocabulary& vocabulary) {
  const auto scores = tables.get<std::vector<float>>("tokenizer.ggml.scores");
  if (scores.size() != types.size() || std::ranges::any_of(scores, [](float each) { return std::isnan(each); })) {
    file.malformed("scores", "a number for each token");
  }
  file.require("remove_extra_whitespaces", false);
  for (std::int32_t id = 0; id < std::ssize(types); ++id) {
    if (types[id] != normal_token) continue;
    const std::string_view name = vocabulary.names[id];
    for (std::size_t cut = 1; cut < name.size(); ++cut) {
      const std::optional<Token> left = vocabulary.names.find(name.substr(0, cut));
      const std::optional<Token> right = left ? vocabulary.names.find(name.substr(cut)) : left;
      if (!right) continue;
      vocabulary.merges.push_back(
          {static_cast<std::int32_t>(*left), static_cast<std::int32_t>(*right), id, -scores[id]});
    }
  }
  vocabulary.byte_fallback = true;
  vocabulary.fuses_unknown = true;
  vocabulary.adds_space = file.flag("add_space_prefix", true);
  vocabulary.normalizers.emplace_back([prefix = std::string(vocabulary.adds_space ? " " : "")](std::string_view text) {
    return replace_all(prefix + std::string(text), " ", space_mark);
  });
}

}  // namespace

void read_gguf_vocabulary(const ModelFiles& files, Vocabulary& vocabulary) {
  const Settings file = Settings::of_gguf(files, "tokenizer.ggml.");
  const std::string model = file.text("model");
  if (model != "gpt2" && model != "llama") file.refuse("model", "gpt2 and llama");
  vocabulary.origin = files.path();
  const Checkpoint checkpoint = files.checkpoint();
  const GgufMetadata& tables = checkpoint.gguf_metadata();
  vocabulary.names = TokenNames(tables.get<std::vector<std::string>>("tokenizer.ggml.tokens"));
  const auto types = tables.get<std::vector<int>>("tokenizer.ggml.token_type");
  if (std::ssize(types) != vocabulary.names.size()) file.malformed("token_type", "a number for each token");
  for (Token id = 0; id < std::ssize(types); ++id) {
    constexpr std::size_t longest_name = 4096;
    const std::string name(vocabulary.names[id]);
    if (name.size() > longest_name) file.malformed("tokens", fmt::format("texts of at most {} bytes", longest_name));
    const bool is_added = types[id] == user_defined_token;
    const bool is_control = types[id] == control_token || types[id] == unknown_token || (is_added && is_marker(name));
    if (is_control || is_added) vocabulary.added.push_back({{id, name, is_control}});
    if (types[id] == unknown_token) vocabulary.unknown = id;
    // A file names one token that ends a text, where its source has a list.
    for (const char* stop : {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}) {
      if (is_control && name == stop) vocabulary.stop_tokens.push_back(id);
    }
  }

  bool usually_opens = true;
  if (model == "gpt2") {
    usually_opens = read_byte_level_rules(file, tables, vocabulary);
  } else {
    read_sentencepiece_rules(file, tables, types, vocabulary);
  }
  if (file.flag("add_bos_token", usually_opens)) vocabulary.opening = {file.size("bos_token_id", {}, 0)};
  if (file.flag("add_eos_token", false)) vocabulary.closing = {file.size("eos_token_id", {}, 0)};
  for (const char* key : {"eos_token_id", "eot_token_id", "eom_token_id"}) {
    if (file.has(key) && std::ranges::count(vocabulary.stop_tokens, file.size(key, {}, 0)) == 0) {
      vocabulary.stop_tokens.push_back(file.at(key));
    }
  }
}

}  // namespace dtensor::llm
