#include "text.hpp"

#include <algorithm>
#include <cctype>
#include <dtensor/core/error.hpp>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <vector>

namespace fs = std::filesystem;
using dtensor::Error;
using dtensor::ErrorCode;

namespace {

std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(entry->path());
    }
  }
  std::sort(files.begin(), files.end());
  return files;
}

}  // namespace

std::string read_text(const std::string& path) {
  constexpr std::size_t most = std::size_t{2} << 30U;
  if (!fs::exists(path))
    throw Error(ErrorCode::not_found, "there is no '{}'. Name a file or a folder with --text.", path);
  std::string text;
  std::vector<char> block(1 << 16);
  for (const fs::path& name : fs::is_directory(path) ? files_in(path) : std::vector<fs::path>{path}) {
    const std::size_t stated = fs::is_regular_file(name) ? fs::file_size(name) : 0;
    std::ifstream file(name, std::ios::binary);
    for (const std::size_t before = text.size(); file;) {
      file.read(block.data(), std::ssize(block));
      text.append(block.data(), static_cast<std::size_t>(file.gcount()));
      if (std::max(text.size(), before + stated) > most) throw Error("'{}' holds over 2 GiB. Use a part of it.", path);
    }
    if (!file.eof()) throw Error(ErrorCode::io, "cannot read '{}'. Check its permissions.", name.string());
  }
  return text;
}

std::string_view example_of(std::string_view text, std::uint64_t seed, std::int64_t number, std::int64_t length) {
  constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15;  // Its fraction, times 2^64.
  const std::uint64_t fraction = ((seed << 32U) + static_cast<std::uint64_t>(number)) * golden_ratio >> 32U;
  const auto size = static_cast<std::size_t>(length);
  return text.substr(fraction * (text.size() - size + 1) >> 32U, size);
}

std::string printable(std::string bytes) {
  std::erase_if(bytes, [](unsigned char byte) { return std::iscntrl(byte) != 0 && byte != '\t' && byte != '\n'; });
  using nlohmann::json;
  return json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace)).get<std::string>();
}
