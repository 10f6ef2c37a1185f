// A user's program on dtensor::llm. It exits with 0 if SmolLM2 knows the capital of France, or has not been fetched.
#include <dtensor/llm.hpp>
#include <filesystem>

namespace dt = dtensor;
namespace llm = dt::llm;

int main() {
  const std::string folder = llm::cache_folder() + "/HuggingFaceTB/SmolLM2-135M-Instruct";
  if (!std::filesystem::exists(folder + "/model.safetensors")) {
    fmt::print("SKIPPED: there is no model in {}\n", folder);
    return 0;
  }
  const dt::Runtime<dt::Cpu> cpu({.devices = 2});
  const llm::ModelFiles files(folder);
  const llm::Tokenizer tokenizer(files);
  llm::Decoder decoder(cpu, files, dt::Mesh("model=2"), {.capacity = 16});
  const auto texts = llm::generate(decoder, {tokenizer.encode("The capital of France is")},
                                   {.max_tokens = 1, .sampling = {.temperature = 0}});
  return tokenizer.decode(texts[0].tokens) == " Paris" ? 0 : 1;
}
