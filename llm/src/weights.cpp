#include <unistd.h>

#include <cstring>
#include <dtensor/llm/weights.hpp>
#include <filesystem>
#include <fstream>
#include <random>

#include "settings.hpp"

namespace dtensor::llm {
namespace {

constexpr const char* tokenizer_files[] = {"generation_config.json", "tokenizer.json", "tokenizer_config.json",
                                           "special_tokens_map.json", "chat_template.jinja"};

/// Every process of a job writes the same bytes, so each takes a name of its own first.
void replace_file(const std::string& path, const std::string& bytes) {
  const std::string partial = fmt::format("{}.{:x}.partial", path, std::random_device()());
  std::ofstream file(partial, std::ios::binary);
  file << bytes;
  file.close();
  if (file && std::rename(partial.c_str(), path.c_str()) == 0) return;
  const std::string reason = std::strerror(errno);
  std::remove(partial.c_str());
  throw Error(ErrorCode::io, "cannot write '{}': {}.", path, reason);
}

/// Some files of tied models store the embedding again as `output`. Where that differs, transformers unties them.
void require_same_as_embedding(const Checkpoint& file, const TensorInfo& output) {
  const TensorInfo embedding = file.info("model.embed_tokens.weight");
  bool is_same = output.shape == embedding.shape && output.dtype == embedding.dtype;
  constexpr std::int64_t rows_at_once = 256;
  for (std::int64_t row = 0; is_same && row < output.shape[0]; row += rows_at_once) {
    const LoadOptions rows{.slice = Box{{row, std::min(row + rows_at_once, output.shape[0])}, {0, output.shape[1]}}};
    is_same = file.read(output.name, rows) == file.read(embedding.name, rows);
  }
  if (is_same) return;
  throw Error(ErrorCode::corrupt_data,
              "'{}' has an {} that is not its embedding, but its configuration ties the two. Set tie_word_embeddings "
              "to false in config.json.",
              file.path(), output.name);
}

}  // namespace

Layout split_over(const Mesh& mesh, int rank, std::optional<int> dimension) {
  std::vector<AxisNames> dims(rank);
  for (const MeshAxis& axis : mesh.axes()) {
    if (dimension) dims.at(*dimension).push_back(axis.name);
  }
  return {mesh, dims};
}

void require_tensors(const Checkpoint& file, std::map<std::string, Shape> tensors) {
  const std::string output = "lm_head.weight";
  const bool repeats_embedding = tensors.contains("model.embed_tokens.weight") && !tensors.contains(output);
  for (const TensorInfo& stored : file.tensors()) {
    const auto expected = tensors.extract(stored.name);
    // The configuration says all that these do.
    const bool is_redundant = stored.name.ends_with("rotary_emb.inv_freq") || stored.name == "rope_freqs.weight" ||
                              (repeats_embedding && stored.name == output);
    if (!expected && !is_redundant) {
      throw Error(ErrorCode::unsupported,
                  "'{}' has the tensor {}, for which dtensor::llm has no place. Use another model.", file.path(),
                  stored.name);
    }
    if (expected && expected.mapped() != stored.shape) {
      throw Error(ErrorCode::corrupt_data,
                  "'{}' has {} of shape {}, but its configuration calls for {}. Fetch the model again.", file.path(),
                  stored.name, stored.shape, expected.mapped());
    }
    if (expected && stored.dtype && !stored.quantization && !is_float(*stored.dtype)) {
      throw Error(ErrorCode::unsupported,
                  "'{}' has {} as {}, but weights must be floats or GGUF's blocks. Use another model.", file.path(),
                  stored.name, *stored.dtype);
    }
  }
  if (!tensors.empty()) {
    throw Error(ErrorCode::corrupt_data, "'{}' lacks the tensor {}. Fetch the model again.", file.path(),
                tensors.begin()->first);
  }
  if (repeats_embedding && file.contains(output)) require_same_as_embedding(file, file.info(output));
}

void prepare_model_folder(const ModelFiles& source, const std::string& folder) {
  if (source.is_gguf()) {
    throw Error(ErrorCode::unsupported,
                "'{}' is GGUF, and lacks the files that transformers needs. Start from the model's folder or name.",
                source.path());
  }
  std::error_code failure;
  if (std::filesystem::equivalent(source.path(), folder, failure)) {
    throw Error("'{}' is the folder that the model came from. Save to another.", folder);
  }
  std::filesystem::create_directories(folder, failure);
  if (failure) throw Error(ErrorCode::io, "cannot make the folder '{}': {}.", folder, failure.message());
  if (access(folder.c_str(), W_OK) != 0) {
    throw Error(ErrorCode::io, "cannot write to '{}': {}.", folder, std::strerror(errno));
  }
  const std::string config = folder + "/config.json";
  if (std::filesystem::exists(config, failure) &&
      !Json::parse(read_file(config), nullptr, false).contains("model_type")) {
    throw Error(ErrorCode::failed_precondition, "'{}' is not a model's, and would be lost. Save to another folder.",
                config);
  }
  for (const char* name : tokenizer_files) static_cast<void>(source.find(name));  // A download may fail.
}

void detail::copy_model_files(const ModelFiles& source, const std::string& folder) {
  Json config = Settings::of_file(source, "config.json").values();
  config["dtype"] = config["torch_dtype"] = "float32";
  replace_file(folder + "/config.json", config.dump(2) + "\n");
  for (const std::string name : tokenizer_files) {
    if (const std::optional<std::string> path = source.find(name)) {
      replace_file(folder + "/" + name, read_file(*path));
    } else {
      std::remove((folder + "/" + name).c_str());
    }
  }
}

}  // namespace dtensor::llm
