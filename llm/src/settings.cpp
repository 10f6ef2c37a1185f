#include "settings.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "process.hpp"

namespace dtensor::llm {
namespace {

/// Settings are never in arrays, which may be large, so those become their descriptions.
Json json_of(const GgufValue& value) {
  const auto* number = std::get_if<HostTensor>(&value.contents());
  if (number == nullptr || value.is_array()) return to_string(value);
  if (number->dtype() == DType::boolean) return number->item<bool>();
  return is_float(number->dtype()) ? Json(number->item<double>()) : Json(number->item<std::int64_t>());
}

/// Copying and printing JSON recurse.
constexpr int deepest = 64;

bool nests_within(const Json& value, int levels) {
  const auto fits = [&](const Json& inner) { return nests_within(inner, levels - 1); };
  return !value.is_structured() || (levels > 0 && std::all_of(value.begin(), value.end(), fits));
}

}  // namespace

std::string read_file(const std::string& path) {
  const OpenFile file(std::fopen(path.c_str(), "rb"));
  if (!file) throw Error(ErrorCode::not_found, "cannot open '{}': {}.", path, std::strerror(errno));
  return read_rest(file.get(), path);
}

std::string read_lines(const std::string& path) {
  const std::string bytes = read_file(path);
  std::string text;
  for (std::size_t at = bytes.starts_with("\xef\xbb\xbf") ? 3 : 0; at < bytes.size(); ++at) {
    if (bytes.compare(at, 2, "\r\n") != 0) text += bytes[at];
  }
  return text;
}

Settings::Settings(Json values, std::string origin) : values_(std::move(values)), origin_(std::move(origin)) {
  if (!values_.is_object()) {
    throw Error(ErrorCode::corrupt_data,
                "{} has something that is not a JSON object where one must be. Fetch it again.", origin_);
  }
}

Settings Settings::of_path(const std::string& path) {
  Json values = Json::parse(read_file(path), nullptr, false);
  if (values.is_discarded()) {
    throw Error(ErrorCode::corrupt_data, "{} is cut short, or is not JSON. Fetch it again.", path);
  }
  if (!nests_within(values, deepest)) {
    throw Error(ErrorCode::corrupt_data, "{} nests more than {} levels deep. Fetch it again.", path, deepest);
  }
  return {std::move(values), path};
}

Settings Settings::of_file(const ModelFiles& files, const std::string& name) {
  const std::optional<std::string> path = files.find(name);
  if (!path) {
    throw Error(ErrorCode::not_found, "'{}' has no {}. Name a model's folder as Hugging Face has it, or a GGUF file.",
                files.path(), name);
  }
  return of_path(*path);
}

Settings Settings::of_optional_file(const ModelFiles& files, const std::string& name) {
  return files.find(name) ? of_file(files, name) : Settings(Json::object(), files.path());
}

Settings Settings::of_gguf(const ModelFiles& files, const std::string& prefix) {
  const Checkpoint file = files.checkpoint();
  Json values = Json::object();
  for (const auto& [key, value] : file.gguf_metadata().entries()) {
    if (key.starts_with(prefix)) values[key.substr(prefix.size())] = json_of(value);
  }
  return {std::move(values), fmt::format("{} (under {}*)", files.path(), prefix)};
}

const Json& Settings::at(const std::string& key) const {
  if (!has(key)) throw Error(ErrorCode::corrupt_data, "{} lacks {}. Fetch the model again.", origin_, key);
  return values_[key];
}

const Json& Settings::list(const std::string& key) const {
  if (!at(key).is_array()) malformed(key, "a list");
  return at(key);
}

std::string Settings::text(const std::string& key, const std::optional<std::string>& usual) const {
  if (usual && !has(key)) return *usual;
  if (!at(key).is_string()) malformed(key, "text");
  return at(key);
}

bool Settings::flag(const std::string& key, bool usual) const {
  if (!has(key)) return usual;
  if (!at(key).is_boolean()) malformed(key, "true or false");
  return at(key);
}

std::int64_t Settings::size(const std::string& key, std::optional<std::int64_t> usual, int least) const {
  if (usual && !has(key)) return *usual;
  if (!at(key).is_number_integer() || at(key) < least || at(key) > largest_size) {
    malformed(key, fmt::format("a whole number from {} to {}", least, largest_size));
  }
  return at(key);
}

double Settings::positive(const std::string& key, std::optional<double> usual) const {
  if (usual && !has(key)) return *usual;
  if (!at(key).is_number() || !(at(key) > 0) || !std::isfinite(at(key).get<double>()))
    malformed(key, "a positive number");
  return at(key);
}

void Settings::require(const std::string& key, const Json& implemented) const {
  if (has(key) && at(key) != implemented) refuse(key, implemented.is_null() ? "its absence" : implemented.dump());
}

void Settings::refuse(const std::string& key, std::string_view implemented) const {
  throw Error(ErrorCode::unsupported, "{}, but dtensor::llm implements only {}. Use another model.", quote(key),
              implemented);
}

void Settings::malformed(const std::string& key, std::string_view expected) const {
  throw Error(ErrorCode::corrupt_data, "{}, which must be {}. Fetch the model again.", quote(key), expected);
}

std::string Settings::quote(const std::string& key) const {
  constexpr std::size_t longest = 80;
  const std::string value = at(key).dump(-1, ' ', true, Json::error_handler_t::replace);
  return fmt::format("{} has {} = {}{}", origin_, key, value.substr(0, longest), value.size() > longest ? "..." : "");
}

}  // namespace dtensor::llm
