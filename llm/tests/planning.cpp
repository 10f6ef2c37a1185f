// Automatic layouts for a Llama training step, beside the usual ones.
#include "fixture.hpp"
#include "plan_llm/llama_step.hpp"

namespace {

/// The seconds of the best usual strategy that fits, and whether data parallelism is among those.
std::pair<double, bool> best_usual(const llama::Job& job, const dt::Mesh& mesh) {
  std::pair<double, bool> best{INFINITY, false};
  for (const auto& [name, strategy] : llama::usual_strategies(mesh)) {
    try {
      best.first = std::min(best.first, llama::plan_step(job, mesh, strategy).report.seconds);
      best.second = best.second || name == "data";
    } catch (const dt::Error& error) {
      REQUIRE(error.code() == dt::ErrorCode::out_of_memory);
    }
  }
  return best;
}

void check_automatic(int blocks, const dt::Mesh& mesh, const std::optional<dt::Machine>& machine) {
  llama::Job job{.model = llama::llama3_8b(blocks), .sequences = mesh.size(), .length = 2048, .machine = machine};
  job.model.vocabulary = 32000;
  CAPTURE(blocks, mesh, machine.has_value());
  CHECK(llama::plan_step(job, mesh).report.seconds <= best_usual(job, mesh).first);

  job.memory_limit = llama::parameters_of(job.model) * 8;
  const auto [seconds, data_fits] = best_usual(job, mesh);
  const dt::Report fitted = llama::plan_step(job, mesh).report;
  CHECK_FALSE(data_fits);
  CHECK(llama::peak_bytes(fitted) <= *job.memory_limit);
  CHECK(fitted.seconds <= seconds);
}

const dt::Machine gpu_cluster{4e14, 2e12, 3e-6, {{8, 5e-6, 2e11}, {.latency = 2e-5, .bandwidth = 2.5e10}}};

TEST_CASE("automatic layouts are no worse than any usual ones, also where data parallelism does not fit", "[llama]") {
  check_automatic(2, dt::Mesh("x=8"), std::nullopt);
  check_automatic(2, dt::Mesh("x=8,y=8"), gpu_cluster);
}

TEST_CASE("automatic layouts are no worse than any usual ones on more meshes and depths", "[llama][long]") {
  for (const char* mesh : {"x=8", "x=2,y=4", "x=64", "x=8,y=8"}) {
    for (const int blocks : {1, 4, 16}) {
      check_automatic(blocks, dt::Mesh(mesh), std::nullopt);
      check_automatic(blocks, dt::Mesh(mesh), gpu_cluster);
    }
  }
}

TEST_CASE("a config.json gives the model's size, or an error that names the fault", "[llama]") {
  CHECK(llama::parameters_of(llama::llama3_8b()) == 8'030'261'248);
  const ModelFolder folder;
  const auto read = [&](const std::string& text) {
    folder.write("my model.json", text);
    return llm::read_config_json(folder / "my model.json");
  };
  const std::string sizes = R"({"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 8192,
    "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9)";
  const std::string rest = R"(, "num_key_value_heads": 3, "num_hidden_layers": 30, "tie_word_embeddings": true})";
  CHECK(llama::parameters_of(read(sizes + rest)) == 134'515'008);
  CHECK_THROWS_WITH(read(sizes + "}"), mentions("num_hidden_layers"));
  CHECK_THROWS_WITH(read(sizes), mentions("my model.json is cut short"));
}

TEST_CASE("a step is planned for each family, with activations as narrow as its weights", "[llama]") {
  const ModelFolder folder;
  folder.write_model(GENERATE("qwen2", "qwen3"));
  const llama::Job job{.model = llm::read_config(folder.files()), .sequences = 2, .length = 64};
  CHECK(llama::plan_step(job, dt::Mesh("x=2"), llama::Strategy{.model = {"x"}}).report.bytes_moved > 0);

  const dt::Runtime<dt::Cpu> cpu;
  const dt::Mesh mesh("x=1");
  const auto narrowed = [](const Tensor& x) { return dt::astype(x, dt::DType::bf16); };
  const auto weights = dt::tree_map<dt::Cpu>(narrowed, llm::load_weights(cpu, folder.files(), job.model, mesh));
  const Tensor ids = dt::iota(cpu, {1, 3}, 1, dt::Layout(mesh, "-,-"));
  CHECK(llm::Model<dt::Cpu>(cpu, job.model, mesh, dt::DType::bf16)(weights, ids).dtype() == dt::DType::bf16);
}

}  // namespace
