// The small files of a model's folder.
#pragma once
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

namespace gpt {

/// Both throw Error if the file is missing or malformed.
std::string read_text(const std::filesystem::path& path);
nlohmann::json read_json_object(const std::filesystem::path& path);

}  // namespace gpt
