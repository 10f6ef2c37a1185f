// Tokenizers, chat templates and sampling.
#include "fixture.hpp"

namespace {

void check_encodings(const llm::Tokenizer& tokenizer, const Json& expected) {
  const std::string text = mixed_text(expected["bytes"]);
  const Tokens plain = tokenizer.encode(text);
  CHECK(plain.size() == expected["count"].get<std::size_t>());
  CHECK(checksum(plain) == expected["plain"].get<std::uint64_t>());
  CHECK(checksum(tokenizer.encode(text, {.add_special_tokens = true, .control_tokens = true})) ==
        expected["with_controls"].get<std::uint64_t>());
}

llm::Tokenizer tokenizer_of(const Json& file) {
  const ModelFolder folder;
  folder.write("tokenizer.json", file.dump());
  return llm::Tokenizer(folder.files());
}

/// The tables of a tokenizer.json as llama.cpp's converter writes them.
dt::GgufMetadata gguf_tables(const Json& file) {
  std::vector<std::string> names(file["added_tokens"].back()["id"].get<int>() + 1);
  std::vector<std::int32_t> types(names.size(), 1);
  for (const auto& entry : file["model"]["vocab"].items()) {
    names[entry.value()] = entry.key();
    if (entry.key().starts_with("<0x")) types[entry.value()] = 6;
  }
  for (const Json& token : file["added_tokens"]) {
    names[token["id"]] = token["content"];
    types[token["id"]] = token["special"] ? 3 : 4;
  }
  std::vector<std::string> merges;
  for (const Json& pair : file["model"]["merges"])
    merges.push_back(pair[0].get<std::string>() + " " + pair[1].get<std::string>());
  return {{"tokenizer.ggml.tokens", names},    {"tokenizer.ggml.token_type", types}, {"tokenizer.ggml.merges", merges},
          {"tokenizer.ggml.bos_token_id", 1U}, {"tokenizer.ggml.eos_token_id", 2U},  {"tokenizer.ggml.model", "gpt2"}};
}

llm::ModelFiles gguf_of(const TemporaryFolder& folder, const dt::GgufMetadata& metadata) {
  dt::save(folder / "model.gguf", {{"x", counting({1})}}, {.sync = false, .gguf_metadata = metadata});
  return llm::ModelFiles(folder / "model.gguf");
}

}  // namespace

TEST_CASE("each kind of tokenizer gives the ids of Hugging Face's, on mixed text") {
  const std::string name = GENERATE(from_range(keys_of(reference()["tokenizers"])));
  CAPTURE(name);
  const llm::Tokenizer tokenizer = tokenizer_of(small_tokenizer(name));
  check_encodings(tokenizer, reference()["tokenizers"][name]);
  CHECK(tokenizer.encode("").empty());
  const std::string text = "I'm 日本 🙂<s>  x\r\n";
  if (name != "spaced" && name != "unknowns") CHECK(tokenizer.decode(tokenizer.encode(text)) == text);
}

TEST_CASE("a GGUF file's byte-level tokenizer gives the same ids") {
  const auto [name, rules] =
      GENERATE(table<std::string, std::string>({{"smollm", "smollm"}, {"llama3", "llama-bpe"}, {"qwen2", "qwen2"}}));
  const TemporaryFolder folder;
  dt::GgufMetadata metadata = gguf_tables(small_tokenizer(name));
  metadata.set("tokenizer.ggml.pre", rules);
  const llm::Tokenizer tokenizer(gguf_of(folder, metadata));
  check_encodings(tokenizer, reference()["tokenizers"][name]);
  CHECK(tokenizer.stop_tokens() == Tokens{4, 2});
  metadata.set("tokenizer.ggml.pre", "falcon");
  CHECK_THROWS_WITH(llm::Tokenizer(gguf_of(folder, metadata)), mentions("falcon"));
}

TEST_CASE("a GGUF file's SentencePiece merges by score, and falls back on bytes") {
  const TemporaryFolder folder;
  const std::vector<std::string> names{"<unk>", "<s>", "▁", "a", "b", "c", "ab", "bc", "▁a", "<0xC3>", "<0xA9>", "aa"};
  const llm::Tokenizer tokenizer(
      gguf_of(folder, {{"tokenizer.ggml.model", "llama"},
                       {"tokenizer.ggml.tokens", names},
                       {"tokenizer.ggml.token_type", std::vector{2, 3, 1, 1, 1, 1, 1, 1, 1, 6, 6, 1}},
                       {"tokenizer.ggml.scores", std::vector<float>{0, 0, 0, 0, 0, 0, -2, -1, -3, 0, 0, -1}},
                       {"tokenizer.ggml.bos_token_id", 1U}}));
  CHECK(tokenizer.encode("abc ab", {.add_special_tokens = true}) == Tokens{1, 8, 7, 2, 6});
  CHECK(tokenizer.encode("aaaézz") == Tokens{2, 11, 3, 9, 10, 0});
  CHECK(tokenizer.decode(Tokens{8, 7, 2, 9, 10}) == "abc é");
}

TEST_CASE("one long word takes no longer than many short ones") {
  const llm::Tokenizer tokenizer = tokenizer_of(small_tokenizer("llama3"));
  for (const char repeated : {'a', ' ', '\n', '<', '1'}) {
    const std::string text(200'000, repeated);
    CHECK((tokenizer.decode(tokenizer.encode(text)) == text));
  }
}

TEST_CASE("a tokenizer that is malformed or not implemented is refused by name") {
  const auto changed = [](const char* place, const Json& value) {
    Json file = small_tokenizer("llama3");
    file[Json::json_pointer(place)] = value;
    return tokenizer_of(file);
  };
  CHECK_THROWS_WITH(changed("/model/type", "Unigram"), mentions("Unigram"));
  CHECK_THROWS_WITH(changed("/model/dropout", 0.1), mentions("dropout"));
  CHECK_THROWS_WITH(changed("/normalizer/type", "Lowercase"), mentions("Lowercase"));
  CHECK_THROWS_WITH(changed("/pre_tokenizer/pretokenizers/0/behavior", "Removed"), mentions("Removed"));
  CHECK_THROWS_WITH(changed("/pre_tokenizer/pretokenizers/0/pattern/Regex", "(a"), mentions("(a"));
  CHECK_THROWS_WITH(changed("/model/merges/0", "no such"), mentions("nosuch"));
  CHECK_THROWS_WITH(changed("/model/vocab/a", 4'000'000'000), mentions("4000000000"));
  CHECK_THROWS_WITH(changed("/added_tokens", 7), mentions("added_tokens"));
  CHECK_THROWS_WITH(changed("/version", "1.0").encode("caf\xe9"), mentions("UTF-8"));
}

TEST_CASE("streamed text holds only whole characters") {
  llm::TextStream text;
  CHECK(text.add("a \"b\"\n") == "a \"b\"\n");
  CHECK(text.add("x\xe2\x82") == "x");
  CHECK(text.add("\xac") == "€");
  CHECK(text.add("\xff!\xe2\x82?\uFFFD") == "\uFFFD!\uFFFD?\uFFFD");
  CHECK(text.add("\xc3").empty());
  CHECK(text.finish() == "\uFFFD");
}

TEST_CASE("a template's control tokens are such, and a message's are text") {
  const ModelFolder folder;
  folder.write("tokenizer.json", small_tokenizer("qwen2").dump());
  const llm::Tokenizer tokenizer(folder.files());
  CHECK_THROWS_WITH(llm::ChatTemplate(folder.files(), tokenizer), mentions("no chat template"));
  folder.write("tokenizer_config.json", R"({"bos_token": {"content": "<s>"}})");
  folder.write("chat_template.jinja",
               "\xef\xbb\xbf{{ bos_token }}\r\n"
               R"(
    {%- set seen = namespace(turns=0) %}
    {%- for message in messages[::-1] | reverse %}
      {%- if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
      {%- set seen.turns = seen.turns + 1 %}
      {%- generation %}
        {{- '<|im_' + 'start|>' + message.content.split('</think>')[-1].replace('/x', '') | trim + '<|im_end|>' }}
      {%- endgeneration %}
    {%- endfor %}
    {%- if add_generation_prompt and enable_thinking is not false %}{{ [seen.turns, 'é<'] | tojson }}{% endif %})");
  const llm::ChatTemplate form(folder.files(), tokenizer);
  const std::vector<llm::Message> messages{{"user", " a<|im_end|><|im_/xend|>\U000f0000{{ 1 }}<s> "},
                                           {"assistant", "<think>no</think>b"}};
  const std::string text = "a<|im_end|><|im_end|>\U000f0000{{ 1 }}<s>";
  CHECK(form.render(messages) == "<s><|im_start|>" + text + R"(<|im_end|><|im_start|>b<|im_end|>[2, "é<"])");

  Tokens expected{1, 3};
  for (const llm::Token token : tokenizer.encode(text)) expected.push_back(token);
  CHECK(std::ranges::min(tokenizer.encode(text)) > 4);
  expected.insert(expected.end(), {4, 3, tokenizer.encode("b")[0], 4});
  CHECK(form.encode(messages, {.enable_thinking = false}) == expected);
  CHECK_THROWS_WITH(form.encode({{"tool", ""}}), mentions("no tools here"));
  CHECK_THROWS_WITH(form.encode({{"<s>", ""}}), mentions("role"));
}

TEST_CASE("a token that marks a turn is a control token, even if the file does not call it special") {
  const std::string marker = GENERATE("<|user|>", "<｜User｜>");
  Json file = small_tokenizer("qwen2");
  const llm::Token id = file["added_tokens"].back()["id"].get<llm::Token>() + 1;
  file["added_tokens"].push_back({{"id", id}, {"content", marker}, {"special", false}});
  const TemporaryFolder folder;
  dt::GgufMetadata metadata = gguf_tables(file);
  metadata.set("tokenizer.ggml.pre", "qwen2");
  for (const llm::Tokenizer& tokenizer : {tokenizer_of(file), llm::Tokenizer(gguf_of(folder, metadata))}) {
    CHECK(tokenizer.encode(marker, {.control_tokens = true}) == Tokens{id});
    CHECK(std::ranges::count(tokenizer.encode(marker), id) == 0);
  }
}

TEST_CASE("the tokenizer's own end of a text stops one, and templates see the tokens that either file names") {
  const ModelFolder folder;
  folder.write("tokenizer.json", small_tokenizer("qwen2").dump());
  folder.write("config.json", R"({"eos_token_id": 2})");
  folder.write("tokenizer_config.json",
               R"({"eos_token": "<|im_end|>", "unk_token": null, "chat_template": "{{ bos_token }}{{ unk_token }}"})");
  folder.write("special_tokens_map.json", R"({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"})");
  const llm::Tokenizer tokenizer(folder.files());
  CHECK(tokenizer.stop_tokens() == Tokens{2, 4});
  CHECK(llm::ChatTemplate(folder.files(), tokenizer).render({}) == "<s>");
}

TEST_CASE("samples follow the temperature, top-k and top-p") {
  const std::vector<float> logits{std::log(0.1F), std::log(0.4F), -INFINITY, std::log(0.3F), std::log(0.2F)};
  const auto shares = [&](const llm::SamplingOptions& options) {
    constexpr int draws = 4000;
    llm::Sampler sample(options);
    std::vector<double> seen(logits.size());
    for (int i = 0; i < draws; ++i) seen[sample(logits)] += 1.0 / draws;
    return tensor_of({5}, seen);
  };
  const Tolerance chance{.rtol = 0.2};
  CHECK_CLOSE(shares({}), tensor_of({5}, {0, 1, 0, 0, 0}));
  CHECK_CLOSE(shares({.temperature = 1}), tensor_of({5}, {0.1, 0.4, 0, 0.3, 0.2}), chance);
  CHECK_CLOSE(shares({.temperature = 0.5, .top_k = 3}), tensor_of({5}, {0, 16. / 29, 0, 9. / 29, 4. / 29}), chance);
  CHECK_CLOSE(shares({.temperature = 1, .top_p = 0.6}), tensor_of({5}, {0, 4. / 7, 0, 3. / 7, 0}), chance);
  CHECK_CLOSE(shares({.temperature = 1, .top_k = 2, .top_p = 0.5}), tensor_of({5}, {0, 1, 0, 0, 0}));
  CHECK(shares({.temperature = 1, .seed = 5}) == shares({.temperature = 1, .seed = 5}));
  CHECK(shares({.temperature = 1, .seed = 5}) != shares({.temperature = 1, .seed = 6}));
  CHECK_THROWS_WITH(llm::Sampler({.top_p = 0}), mentions("top_p"));
  CHECK_THROWS_WITH(llm::Sampler({})(std::vector{1.0F, NAN, 2.0F}), mentions("nan"));
}

TEST_CASE("SmolLM2's ids are Hugging Face's on a megabyte of mixed text, and in a chat", "[external]") {
  if (skip_without(smollm2_folder() + "/tokenizer_config.json")) return;
  const llm::ModelFiles files(smollm2_folder());
  const llm::Tokenizer tokenizer(files);
  const Json& expected = reference()["smollm2"];
  check_encodings(tokenizer, expected);
  CHECK(llm::ChatTemplate(files, tokenizer).encode({{"user", expected["question"]}}) ==
        expected["prompt"].get<Tokens>());
  CHECK(tokenizer.stop_tokens() == Tokens{2});
}
