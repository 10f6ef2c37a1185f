// The model, the decoder and generation.
#include <numeric>

#include "fixture.hpp"

namespace {

using Decoder = llm::Decoder<dt::Cpu>;
constexpr Tolerance as_f32{.rtol = 1e-4, .atol = 2e-4};

Tokens reference_ids() { return reference()["ids"]; }

double mean_of(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

/// The rows of each head, from its two halves to neighbouring pairs.
dt::HostTensor interleaved(const dt::HostTensor& halves, std::int64_t depth) {
  const std::int64_t columns = halves.shape().elements() / halves.shape()[0];
  std::vector<float> pairs;
  for (std::int64_t row = 0; row < halves.shape()[0]; ++row) {
    const float* first =
        halves.values<float>().data() + (row - row % depth + row % 2 * depth / 2 + row % depth / 2) * columns;
    pairs.insert(pairs.end(), first, first + columns);
  }
  return {halves.shape(), pairs};
}

/// Writes a model of the reference as llama.cpp's converter would, with `extra` for its other settings.
std::string write_gguf(const ModelFolder& folder, const std::string& name, const std::string& family,
                       const dt::GgufMetadata& extra, std::optional<dt::Quantization> quantization = {}) {
  folder.write_model(name);
  const llm::Config config = llm::read_config(folder.files());
  dt::GgufMetadata metadata{{"general.architecture", family}};
  for (const auto& [key, value] :
       std::map<std::string, std::int64_t>{{"context_length", config.context},
                                           {"embedding_length", config.width},
                                           {"feed_forward_length", config.hidden},
                                           {"block_count", config.blocks.size()},
                                           {"attention.head_count", config.heads},
                                           {"attention.head_count_kv", config.key_value_heads},
                                           {"attention.key_length", config.depth}}) {
    metadata.set(family + "." + key, static_cast<std::uint32_t>(value));
  }
  metadata.set(family + ".attention.layer_norm_rms_epsilon", static_cast<float>(config.eps));
  metadata.set(family + ".rope.freq_base", static_cast<float>(config.rotary.base));
  for (const auto& [key, value] : extra.entries()) metadata.set(family + "." + key, value);

  const dt::Runtime<dt::Cpu> cpu;
  const std::map<std::string, dt::HostTensor> weights = small_weights(config);
  dt::NamedTrees tensors;
  if (name == "llama3") tensors.add({"rope_freqs.weight", tensor_of({config.depth / 2}, config.rotary.divisors)});
  llm::Weights<dt::Cpu> none;
  llm::for_each_layer(config, none, [&](const llm::LayerInfo& info, const auto& /*layer*/) {
    for (const std::string part : {".weight", ".bias"}) {
      if (!weights.contains(info.name + part)) continue;
      dt::HostTensor values = weights.at(info.name + part);
      if (!family.starts_with("qwen") && (info.role == "attn_q" || info.role == "attn_k"))
        values = interleaved(values, config.depth);
      if (quantization && values.shape().rank() == 2) {
        tensors.add({info.gguf_name + part, dt::quantize(dt::broadcast(cpu, values, dt::Mesh("x=1")), *quantization)});
      } else {
        tensors.add({info.gguf_name + part, values});
      }
    }
  });
  dt::save(folder / "model.gguf", tensors, {.sync = false, .gguf_metadata = metadata});
  return folder / "model.gguf";
}

}  // namespace

TEST_CASE("every family gives the logits of transformers, in chunks and token by token, on any mesh") {
  const std::vector<std::string> names = keys_of(reference()["models"]);
  const std::size_t index = GENERATE_COPY(range<std::size_t>(0, names.size()));
  const dt::Mesh mesh(std::array{"model=2", "model=1", "model=3", "x=2,y=2", "model=5"}[index % 5]);
  CAPTURE(names[index], mesh);
  const Json& expected = reference()["models"][names[index]];
  const ModelFolder folder;
  folder.write_model(names[index]);
  const dt::Runtime<dt::Cpu> cpu({.devices = mesh.size()});
  Decoder decoder(cpu, folder.files(), mesh, {.capacity = 19, .chunk = 7});
  const Tokens ids = reference_ids();
  CHECK_CLOSE(row_of(decoder.predict({ids}), 0), floats_of(expected["logits"]), as_f32);
  CHECK(mean_of(decoder.losses(ids)) == Approx(expected["loss"].get<double>()).epsilon(1e-4));

  static_cast<void>(decoder.predict({{ids[0]}}));
  const std::int64_t plans = cpu.stats().plans_built;
  dt::HostTensor logits;
  for (auto end = ids.begin() + 1; end != ids.end();) logits = decoder.predict({Tokens(ids.begin(), ++end)});
  CHECK_CLOSE(row_of(logits, 0), floats_of(expected["logits"]), as_f32);
  CHECK(cpu.stats().plans_built == plans);
}

TEST_CASE("the same definition gives the loss and the gradient of transformers") {
  const std::string name = GENERATE("mistral", "qwen3");
  const Json& expected = reference()["models"][name];
  const ModelFolder folder;
  folder.write_model(name);
  const dt::Runtime<dt::Cpu> cpu({.devices = 3});
  const dt::Mesh mesh("x=3");
  const llm::Config config = llm::read_config(folder.files());
  const llm::Model<dt::Cpu> model(cpu, config, mesh);
  const Tensor ids = dt::broadcast(cpu, dt::HostTensor({1, 19}, reference_ids()), mesh);
  const auto [loss, gradient] = dt::value_and_grad([&](const llm::Weights<dt::Cpu>& weights) {
    return dt::cross_entropy(model(weights, dt::slice_axis(ids, 1, 0, 18)), dt::slice_axis(ids, 1, 1, 19));
  })(llm::load_weights(cpu, folder.files(), config, mesh));
  CHECK(dt::to_host(loss).item<double>() == Approx(expected["loss"].get<double>()).epsilon(1e-4));
  CHECK_CLOSE(row_of(dt::to_host(gradient.blocks[0].query.weight), 1), floats_of(expected["slope"]), as_f32);
}

TEST_CASE("a saved model has its adapters merged in") {
  const ModelFolder folder;
  folder.write_model("qwen2");
  const dt::Runtime<dt::Cpu> cpu({.devices = 2});
  const dt::Mesh mesh("x=2");
  const llm::Config config = llm::read_config(folder.files());
  llm::Weights<dt::Cpu> weights = llm::load_weights(cpu, folder.files(), config, mesh);
  Random random(1);
  weights.blocks[1].value.lora_b = dt::broadcast(cpu, random_tensor(random, {16, 3}), mesh);
  weights.blocks[1].value.lora_a = dt::broadcast(cpu, random_tensor(random, {3, 32}), mesh);
  llm::save_model(folder / "tuned", folder.files(), config, weights);
  const dt::HostTensor adapted = Decoder(cpu, config, weights).predict({reference_ids()});
  CHECK_CLOSE(Decoder(cpu, llm::ModelFiles(folder / "tuned"), dt::Mesh("x=1")).predict({reference_ids()}), adapted,
              as_f32);
  CHECK(!mismatch(row_of(adapted, 0), floats_of(reference()["models"]["qwen2"]["logits"]), {.atol = 0.1}).empty());
  CHECK_THROWS_WITH(llm::save_model(folder / ".", folder.files(), config, weights), mentions("came from"));
}

TEST_CASE("a save that fails leaves the folder as it was") {
  const ModelFolder source, target;
  source.write_model("qwen2");
  const llm::Config config = llm::read_config(source.files());
  const auto weights = llm::load_weights(dt::Runtime<dt::Cpu>(), source.files(), config, dt::Mesh("x=1"));
  target.write("config.json", R"({"theme": "dark"})");
  CHECK_THROWS_WITH(llm::save_model(target.path(), source.files(), config, weights), mentions("would be lost"));

  target.write("config.json", reference()["models"]["qwen3"]["config"].dump());
  std::filesystem::create_directories(target / "model.safetensors/in the way");
  CHECK_THROWS_AS(llm::save_model(target.path(), source.files(), config, weights), dt::Error);
  CHECK(llm::read_config(target.files()).head_norms);
}

TEST_CASE("a GGUF file gives the same logits") {
  const dt::GgufMetadata yarn{
      {"rope.scaling.type", "yarn"}, {"rope.scaling.factor", 4.0F}, {"rope.scaling.original_context_length", 16U}};
  const std::vector<std::tuple<std::string, std::string, dt::GgufMetadata>> models{
      {"llama", "llama", {}},
      {"llama3", "llama", {}},
      {"linear", "llama", {{"rope.scaling.factor", 3.0F}}},
      {"mistral", "llama", {{"attention.sliding_window", 5U}}},
      {"yarn", "qwen2", yarn},
      {"qwen3", "qwen3", {}},
      {"smollm3", "smollm3", {}}};
  const dt::Runtime<dt::Cpu> cpu;
  for (const auto& [name, family, extra] : models) {
    CAPTURE(name);
    const ModelFolder folder;
    Decoder decoder(cpu, llm::ModelFiles(write_gguf(folder, name, family, extra)), dt::Mesh("x=1"));
    CHECK_CLOSE(row_of(decoder.predict({reference_ids()}), 0), floats_of(reference()["models"][name]["logits"]),
                as_f32);
  }
  const ModelFolder folder;
  CHECK_THROWS_WITH(llm::read_config(llm::ModelFiles(write_gguf(folder, "llama", "gemma", {}))), mentions("gemma"));
  for (const char* key : {"expert_count", "rope.dimension_count", "attn_logit_softcapping"}) {
    CHECK_THROWS_WITH(llm::read_config(llm::ModelFiles(write_gguf(folder, "llama", "llama", {{key, 2U}}))),
                      mentions(key));
  }
}

TEST_CASE("quantized weights stay quantized, and give nearly the same loss") {
  const ModelFolder folder;
  const llm::ModelFiles files(write_gguf(folder, "qwen3", "qwen3", {}, dt::Quantization::q8_0));
  const dt::Runtime<dt::Cpu> cpu({.devices = 2});
  Decoder decoder(cpu, files, dt::Mesh("x=2"));
  CHECK(decoder.weights().blocks[1].down.quantized.quantization() == dt::Quantization::q8_0);
  CHECK(mean_of(decoder.losses(reference_ids())) ==
        Approx(reference()["models"]["qwen3"]["loss"].get<double>()).epsilon(0.01));
}

TEST_CASE("texts of different lengths get in a batch what they get alone, whatever the cache held") {
  const ModelFolder folder;
  folder.write_model("qwen2");
  const dt::Runtime<dt::Cpu> cpu({.devices = 2});
  Decoder together(cpu, folder.files(), dt::Mesh("x=2"), {.sequences = 3, .capacity = 12, .chunk = 4});
  Decoder alone(cpu, folder.files(), dt::Mesh("x=1"), {.capacity = 12});
  Random random(3);
  std::vector<Tokens> texts(3);
  for (int round = 0; round < 12; ++round) {
    for (Tokens& text : texts) {
      text.resize(random.between(0, static_cast<int>(text.size())));
      const int length = random.between(1, 12);
      while (std::ssize(text) < length) text.push_back(random.between(0, 36));
    }
    const dt::HostTensor logits = together.predict(texts);
    for (int i = 0; i < 3; ++i) {
      alone.forget();
      CHECK_CLOSE(row_of(logits, i), row_of(alone.predict({texts[i]}), 0), as_f32);
    }
  }

  const std::vector<Tokens> prompts{{5}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, {7, 7, 7}};
  llm::GenerateOptions options{.max_tokens = 6, .sampling = {.temperature = 2, .seed = 10}};
  const Tokens unstopped = llm::generate(together, prompts, options)[2].tokens;
  options.stop_tokens = {unstopped[3]};
  std::vector<Tokens> told(3);
  options.on_token = [&](std::int64_t sequence, llm::Token token) { told[sequence].push_back(token); };
  const std::vector<llm::Continuation> results = llm::generate(together, prompts, options);
  options.on_token = {};
  for (int i = 0; i < 3; ++i, ++options.sampling.seed) {
    CHECK(results[i].tokens == llm::generate(alone, {prompts[i]}, options)[0].tokens);
    CHECK(results[i].tokens == told[i]);
  }
  CHECK((results[0].end == llm::Continuation::End::max_tokens && results[0].tokens.size() == 6));
  CHECK((results[1].end == llm::Continuation::End::capacity && results[1].tokens.size() == 3));
  CHECK((results[2].end == llm::Continuation::End::stop_token && results[2].tokens.size() <= 3));

  CHECK_THROWS_WITH(alone.predict({Tokens(13, 1)}), mentions("13 tokens") && mentions("12"));
  CHECK_THROWS_WITH(alone.predict({{37}}), mentions("token 37"));
  CHECK_THROWS_WITH(alone.predict({Tokens()}), mentions("no tokens"));
  CHECK_THROWS_WITH(alone.predict(prompts), mentions("3 texts"));
  CHECK_THROWS_WITH(Decoder(cpu, folder.files(), dt::Mesh("x=1"), {.capacity = 65}), mentions("at most 64"));
}

TEST_CASE("a reproducible runtime samples the same text on any mesh, alone or in a batch, whole or in chunks") {
  const bool quantized = GENERATE(false, true);
  const ModelFolder folder;
  const std::string gguf =
      write_gguf(folder, "qwen3", "qwen3", {{"attention.sliding_window", 9U}}, dt::Quantization::q8_0);
  const llm::ModelFiles files = quantized ? llm::ModelFiles(gguf) : folder.files();
  const dt::Runtime<dt::Cpu> exact({.devices = 3, .reproducible = true});
  // The tokens of the first text, and the logits after them.
  const auto outcome = [&](const char* mesh, const llm::DecoderOptions& options) {
    Decoder decoder(exact, files, dt::Mesh(mesh), options);
    std::vector<Tokens> texts{reference_ids(), {3, 1, 4}, Tokens(22, 5)};
    texts.resize(options.sequences);
    const Tokens sampled = llm::generate(decoder, texts, {.max_tokens = 8, .sampling = {.temperature = 2}})[0].tokens;
    texts[0].insert(texts[0].end(), sampled.begin(), sampled.end());
    return std::pair(sampled, row_of(decoder.predict(texts), 0));
  };
  const auto expected = outcome("x=1", {.capacity = 27});
  CAPTURE(quantized);
  CHECK((outcome("x=1", {.capacity = 64, .chunk = 1}) == expected));
  CHECK((outcome("x=2", {.sequences = 3, .capacity = 40}) == expected));
  CHECK((outcome("x=3", {.capacity = 33, .chunk = 7}) == expected));
}

TEST_CASE("perplexity scores the second half of each whole window") {
  const ModelFolder folder;
  folder.write_model("llama");
  Decoder decoder(dt::Runtime<dt::Cpu>(), folder.files(), dt::Mesh("x=1"), {.capacity = 8});
  const Tokens ids = reference_ids();
  std::vector<float> scored;
  for (const int start : {0, 8}) {
    Tokens window(ids.begin() + start, ids.begin() + start + 8);
    window[0] = 9;
    const std::vector<float> losses = decoder.losses(window);
    scored.insert(scored.end(), losses.end() - 3, losses.end());
  }
  CHECK(llm::perplexity(decoder, ids, {9}) == Approx(std::exp(mean_of(scored))).epsilon(1e-4));
  CHECK_THROWS_WITH(llm::perplexity(decoder, {1, 2, 3}), mentions("3 tokens"));
}

TEST_CASE("an architecture, a setting or a tensor that is not implemented is refused by name") {
  const ModelFolder folder;
  CHECK_THROWS_WITH(llm::ModelFiles(folder / "absent"), mentions("no model"));
  CHECK_THROWS_WITH(llm::read_config(folder.files()), mentions("config.json"));
  folder.write_model("llama");
  CHECK_THROWS_WITH(llm::ModelFiles(folder / "model.safetensors"), mentions("folder"));
  const auto load_with = [&](const char* changes) {
    Json config = reference()["models"]["llama"]["config"];
    config.update(Json::parse(changes));
    folder.write("config.json", "\xef\xbb\xbf" + config.dump());
    llm::load_weights(dt::Runtime<dt::Cpu>(), folder.files(), llm::read_config(folder.files()), dt::Mesh("x=1"));
  };
  load_with("{}");
  CHECK_THROWS_WITH(load_with(R"({"model_type": "mixtral"})"), mentions("mixtral"));
  CHECK_THROWS_WITH(load_with(R"({"hidden_act": "gelu"})"), mentions("hidden_act"));
  CHECK_THROWS_WITH(load_with(R"({"is_causal": false})"), mentions("is_causal"));
  CHECK_THROWS_WITH(load_with(R"({"tie_word_embeddings": true})"), mentions("Set tie_word_embeddings to false"));
  CHECK_THROWS_WITH(load_with(R"({"rope_scaling": {"type": "longrope"}})"), mentions("longrope"));
  CHECK_THROWS_WITH(load_with(R"({"rope_scaling": {"type": "yarn", "llama_4_scaling_beta": 1}})"), mentions("llama_4"));
  CHECK_THROWS_WITH(load_with(R"({"quantization_config": {"bits": 4}})"), mentions("quantization_config"));
  CHECK_THROWS_WITH(load_with(R"({"num_key_value_heads": 3})"), mentions("3 key-value heads"));
  CHECK_THROWS_WITH(load_with(R"({"hidden_size": "wide"})"), mentions("hidden_size"));
  CHECK_THROWS_WITH(load_with(R"({"mlp_bias": false})"), mentions("down_proj.bias"));
  CHECK_THROWS_WITH(load_with(R"({"num_hidden_layers": 3})"), mentions("lacks the tensor model.layers.2"));
  CHECK_THROWS_WITH(load_with(R"({"intermediate_size": 64})"), mentions("[32,64]"));
}

TEST_CASE("a tied model may store its embedding twice, and its original context may stand outside the scaling") {
  const ModelFolder folder;
  folder.write_model("llama3");
  const llm::Config usual = llm::read_config(folder.files());
  Json moved = reference()["models"]["llama3"]["config"];
  const std::string key = "original_max_position_embeddings";
  moved[key] = moved["rope_scaling"][key];
  moved["rope_scaling"].erase(key);
  folder.write("config.json", moved.dump());
  CHECK(llm::read_config(folder.files()).rotary.divisors == usual.rotary.divisors);

  std::map<std::string, dt::HostTensor> weights = small_weights(usual);
  weights["lm_head.weight"] = weights.at("model.embed_tokens.weight");
  dt::save(folder / "model.safetensors", weights, {.sync = false});
  CHECK_NOTHROW(llm::load_weights(dt::Runtime<dt::Cpu>(), folder.files(), usual, dt::Mesh("x=1")));
}

TEST_CASE("SmolLM2 gives the greedy tokens and the logits of transformers", "[external]") {
  if (skip_without(smollm2_folder() + "/model.safetensors")) return;
  const Json& expected = reference()["smollm2"];
  for (const int devices : {1, 2, 4, 7}) {
    CAPTURE(devices);
    const dt::Runtime<dt::Cpu> cpu({.devices = devices});
    Decoder decoder(cpu, llm::ModelFiles(smollm2_folder()), dt::Mesh({{"model", devices}}), {.capacity = 80});
    constexpr std::int64_t weight_bytes = 269'000'000;
    CHECK(std::ranges::max(cpu.stats().bytes_held) < weight_bytes / devices + weight_bytes / 10);
    Tokens text = expected["prompt"];
    for (const Json& step : expected["steps"]) {
      const dt::HostValues<float> logits = decoder.predict({text}).values<float>();
      text.push_back(llm::Sampler({})(logits));
      REQUIRE(text.back() == step["token"].get<llm::Token>());
      std::vector<float> some;
      for (std::size_t at = 0; at < logits.size(); at += expected["stride"].get<int>()) some.push_back(logits[at]);
      CHECK_CLOSE(dt::HostTensor({std::ssize(some)}, some), floats_of(step["logits"]), {.rtol = 0, .atol = 1e-3});
    }
  }
}
