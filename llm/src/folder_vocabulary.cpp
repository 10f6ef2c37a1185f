// The tokenizer of a Hugging Face folder.
#include <algorithm>
#include <sstream>

#include "settings.hpp"
#include "vocabulary.hpp"

namespace dtensor::llm {
namespace {

constexpr std::size_t most_steps = 64;

/// The steps under `key`, with each Sequence, which lists its own under `list`, opened.
std::vector<Settings> steps_under(const Settings& file, const std::string& key, const std::string& list) {
  std::vector<Settings> steps;
  std::vector<Settings> pending;
  if (file.has(key)) pending.emplace_back(file.at(key), fmt::format("the {} of {}", key, file.origin()));
  while (!pending.empty()) {
    const Settings step = std::move(pending.back());
    pending.pop_back();
    if (step.text("type") != "Sequence") {
      steps.push_back(step);
      continue;
    }
    const Json& inner = step.list(list);
    for (auto each = inner.rbegin(); each != inner.rend(); ++each) pending.emplace_back(*each, step.origin());
  }
  if (steps.size() > most_steps) file.refuse(key, fmt::format("{} steps", most_steps));
  return steps;
}

void read_normalizer(const Settings& step, Vocabulary& vocabulary) {
  const std::string type = step.text("type");
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    vocabulary.normalizers.emplace_back([type](std::string_view text) { return normal_form(text, type); });
  } else if (type == "Prepend") {
    vocabulary.adds_space = step.text("prepend") == space_mark;
    vocabulary.normalizers.emplace_back(
        [prefix = step.text("prepend")](std::string_view text) { return prefix + std::string(text); });
  } else if (type == "Replace") {
    const std::string from = step.child("pattern").text("String", "");
    if (from.empty()) step.refuse("pattern", "a String");
    vocabulary.normalizers.emplace_back(
        [from, to = step.text("content")](std::string_view text) { return replace_all(text, from, to); });
  } else {
    step.refuse("type", "NFC, NFD, NFKC, NFKD, Prepend and Replace");
  }
}

Vocabulary::Step metaspace_step(const Settings& step, Vocabulary& vocabulary) {
  step.require("replacement", space_mark);
  const std::string scheme = step.flag("add_prefix_space", true) ? step.text("prepend_scheme", "always") : "never";
  if (scheme != "always" && scheme != "first" && scheme != "never")
    step.refuse("prepend_scheme", "always, first, never");
  vocabulary.adds_space = vocabulary.adds_space || scheme != "never";
  Vocabulary::Step result{[scheme](std::string_view piece, bool opens_text) {
    const std::string marked = replace_all(piece, " ", space_mark);
    const bool prepends = (scheme == "always" || (scheme == "first" && opens_text)) && !marked.starts_with(space_mark);
    return prepends ? std::string(space_mark) + marked : marked;
  }};
  if (step.flag("split", true)) result.pattern.emplace(fmt::format("{0}[^{0}]*", space_mark));
  return result;
}

Vocabulary::Step pre_tokenizer_step(const Settings& step, Vocabulary& vocabulary) {
  const std::string type = step.text("type");
  if (vocabulary.spells_bytes) step.refuse("type", "ByteLevel as the last step");
  if (type == "Metaspace") return metaspace_step(step, vocabulary);
  Vocabulary::Step result;
  if (type == "Split") {
    step.require("behavior", "Isolated");
    step.require("invert", false);
    const Settings pattern = step.child("pattern");
    result.pattern.emplace(pattern.has("String") ? literal_pattern(pattern.text("String")) : pattern.text("Regex"));
  } else if (type == "Digits") {
    result.pattern.emplace(step.flag("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
  } else if (type == "ByteLevel") {
    vocabulary.spells_bytes = true;
    if (step.flag("use_regex", true)) result.pattern.emplace(gpt2_words);
    if (!step.flag("add_prefix_space", true)) return result;
    result.rewrite = [](std::string_view piece, bool /*opens_text*/) {
      return (piece.starts_with(' ') ? "" : " ") + std::string(piece);
    };
  } else {
    step.refuse("type", "ByteLevel, Digits, Metaspace and Split");
  }
  return result;
}

/// The ids under `key`, which has one or a list.
void append_ids(const Settings& settings, const std::string& key, Tokens& tokens) {
  if (!settings.has(key)) return;
  for (const Json& id : settings.at(key)) {
    if (!id.is_number_unsigned() || id > Settings::largest_size) settings.malformed(key, "token ids");
    tokens.push_back(id);
  }
}

void read_post_processor(const Settings& step, Vocabulary& vocabulary) {
  if (step.text("type") == "ByteLevel") return;  // It changes only offsets.
  if (step.text("type") != "TemplateProcessing") step.refuse("type", "ByteLevel and TemplateProcessing");
  Tokens* side = &vocabulary.opening;
  for (const Json& each : step.list("single")) {
    const Settings item(each, step.origin());
    if (item.has("Sequence")) {
      side = &vocabulary.closing;
    } else {
      append_ids(step.child("special_tokens").child(item.child("SpecialToken").text("id")), "ids", *side);
    }
  }
}

/// Decoding undoes encoding, so the file's steps need only be those that do that.
void check_decoder(const Settings& step) {
  for (const char* known : {"ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"}) {
    if (step.text("type") == known) return;
  }
  step.refuse("type", "ByteLevel, ByteFallback, Fuse, Metaspace, Replace and Strip");
}

/// `count` bounds the ids, so that a small file cannot ask for a large table.
void set_name(std::vector<std::string>& names, const Json& id, const std::string& name, std::size_t count,
              const std::string& origin) {
  if (!id.is_number_unsigned() || id > 2 * count + 65536) {
    throw Error(ErrorCode::corrupt_data, "{} gives '{}' the id {}, but has {} tokens. Fetch the model again.", origin,
                name, id.dump(), count);
  }
  names.resize(std::max(names.size(), id.get<std::size_t>() + 1));
  names[id] = name;
}

std::vector<std::string> names_by_id(const Json& ids, const std::string& origin) {
  std::vector<std::string> names(ids.size());
  for (auto entry = ids.begin(); entry != ids.end(); ++entry) set_name(names, *entry, entry.key(), ids.size(), origin);
  return names;
}

void read_added_token(const Settings& token, std::size_t count, std::vector<std::string>& names,
                      Vocabulary& vocabulary) {
  token.require("single_word", false);
  const std::string name = token.text("content");
  set_name(names, token.at("id"), name, count, token.origin());
  vocabulary.added.push_back({{token.at("id"), name, token.flag("special", false) || is_marker(name)},
                              token.flag("lstrip", false),
                              token.flag("rstrip", false),
                              token.flag("normalized", false)});
}

void read_tokenizer_json(Settings file, Vocabulary& vocabulary) {
  vocabulary.origin = file.origin();
  const Settings model = file.take("model");
  model.require("type", "BPE");
  model.require("dropout", 0);
  model.require("continuing_subword_prefix", "");
  model.require("end_of_word_suffix", "");
  if (!model.at("vocab").is_object()) model.malformed("vocab", "an object");
  std::vector<std::string> names = names_by_id(model.at("vocab"), file.origin());
  if (file.has("added_tokens")) {
    const Json& added = file.list("added_tokens");
    const std::size_t count = names.size() + added.size();
    for (const Json& token : added) read_added_token({token, file.origin()}, count, names, vocabulary);
  }
  vocabulary.names = TokenNames(names);

  vocabulary.merges.reserve(model.list("merges").size());
  for (const Json& merge : model.list("merges")) {
    if (merge.is_string()) {
      vocabulary.add_merge(merge.get_ref<const std::string&>());
    } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
      vocabulary.add_merge(merge[0].get_ref<const std::string&>(), merge[1].get_ref<const std::string&>());
    } else {
      model.malformed("merges", "pairs of tokens");
    }
  }
  vocabulary.byte_fallback = model.flag("byte_fallback", false);
  vocabulary.fuses_unknown = model.flag("fuse_unk", false);
  vocabulary.takes_whole_words = model.flag("ignore_merges", false);
  vocabulary.unknown = vocabulary.names.find(model.text("unk_token", ""));

  for (const Settings& step : steps_under(file, "normalizer", "normalizers")) read_normalizer(step, vocabulary);
  for (const Settings& step : steps_under(file, "pre_tokenizer", "pretokenizers")) {
    vocabulary.steps.push_back(pre_tokenizer_step(step, vocabulary));
  }
  for (const Settings& step : steps_under(file, "post_processor", "processors")) read_post_processor(step, vocabulary);
  for (const Settings& step : steps_under(file, "decoder", "decoders")) check_decoder(step);
}

/// GPT-2's own files, which say nothing of the rules.
void read_gpt2_files(const ModelFiles& files, Vocabulary& vocabulary) {
  const std::string end_of_text = "<|endoftext|>";
  const Settings ids = Settings::of_file(files, "vocab.json");
  vocabulary.names = TokenNames(names_by_id(ids.values(), ids.origin()));
  vocabulary.added.push_back({{ids.size(end_of_text, {}, 0), end_of_text, true}});
  vocabulary.spells_bytes = true;
  vocabulary.steps.push_back({.pattern = WordPattern(gpt2_words)});

  vocabulary.origin = files.find("merges.txt").value_or(files.path() + "/merges.txt");
  std::istringstream merges(read_lines(vocabulary.origin));
  for (std::string line; std::getline(merges, line);) {
    if (!line.empty() && !line.starts_with("#version")) vocabulary.add_merge(line);
  }
  // Every token is a byte, a merge or the end of the text.
  if (ids.values().size() > 256 + vocabulary.merges.size() + 1) {
    throw Error(ErrorCode::corrupt_data, "{} has only {} merges for {} tokens. Fetch the model again.",
                vocabulary.origin, vocabulary.merges.size(), ids.values().size());
  }
}

}  // namespace

std::optional<std::string> named_token(const ModelFiles& files, const std::string& key) {
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    const Settings file = Settings::of_optional_file(files, name);
    if (!file.values().contains(key)) continue;
    if (!file.has(key)) break;
    return file.at(key).is_object() ? file.child(key).text("content") : file.text(key);
  }
  return std::nullopt;
}

void read_folder_vocabulary(const ModelFiles& files, Vocabulary& vocabulary) {
  const Settings config = Settings::of_optional_file(files, "config.json");
  if (config.text("model_type", "") == "gpt2" && !files.find("tokenizer.json")) {
    read_gpt2_files(files, vocabulary);
  } else {
    read_tokenizer_json(Settings::of_file(files, "tokenizer.json"), vocabulary);
  }
  const Settings generation = Settings::of_optional_file(files, "generation_config.json");
  append_ids(generation.has("eos_token_id") ? generation : config, "eos_token_id", vocabulary.stop_tokens);
  // Tuning for chat often gives the tokenizer the token that ends a turn, and leaves the model's settings as they were.
  const std::optional<Token> end = vocabulary.names.find(named_token(files, "eos_token").value_or(""));
  if (end && std::ranges::count(vocabulary.stop_tokens, *end) == 0) vocabulary.stop_tokens.push_back(*end);
}

}  // namespace dtensor::llm
