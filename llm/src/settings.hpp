// Reading a model's settings, which strangers wrote: every fault is an Error that names the file and the key.
#pragma once
#include <dtensor/llm/files.hpp>
#include <nlohmann/json.hpp>

namespace dtensor::llm {

using Json = nlohmann::json;

/// The whole file. Throws Error if it cannot be read.
std::string read_file(const std::string& path);
/// Likewise, less a byte order mark, and with CRLF as LF.
std::string read_lines(const std::string& path);

/// A JSON object, and where it is from. A key whose value is null counts as absent.
class Settings {
 public:
  /// Throws Error unless `values` is an object.
  Settings(Json values, std::string origin);

  static Settings of_path(const std::string& path);
  /// A JSON file of the folder. Throws Error if there is none.
  static Settings of_file(const ModelFiles& files, const std::string& name);
  /// Likewise, but empty if there is none.
  static Settings of_optional_file(const ModelFiles& files, const std::string& name);
  /// The keys of a GGUF file that start with `prefix`, less that.
  static Settings of_gguf(const ModelFiles& files, const std::string& prefix);

  [[nodiscard]] const Json& values() const { return values_; }
  [[nodiscard]] const std::string& origin() const { return origin_; }
  [[nodiscard]] bool has(const std::string& key) const { return values_.contains(key) && !values_[key].is_null(); }
  /// Throws Error if it is absent.
  [[nodiscard]] const Json& at(const std::string& key) const;

  // Each of these throws Error for a value of another type, or for an absent key that has no `usual` value.
  [[nodiscard]] Settings child(const std::string& key) const { return {at(key), origin_}; }
  /// As `child`, but moves it out.
  [[nodiscard]] Settings take(const std::string& key) { return {std::move(values_[key]), origin_}; }
  [[nodiscard]] const Json& list(const std::string& key) const;
  [[nodiscard]] std::string text(const std::string& key, const std::optional<std::string>& usual = {}) const;
  [[nodiscard]] bool flag(const std::string& key, bool usual) const;
  /// A whole number from `least` to `largest_size`.
  [[nodiscard]] std::int64_t size(const std::string& key, std::optional<std::int64_t> usual = {}, int least = 1) const;
  [[nodiscard]] double positive(const std::string& key, std::optional<double> usual = {}) const;

  /// Refuses any value but `implemented`.
  void require(const std::string& key, const Json& implemented) const;
  /// Throws an `unsupported` Error.
  [[noreturn]] void refuse(const std::string& key, std::string_view implemented) const;
  /// Throws a `corrupt_data` Error.
  [[noreturn]] void malformed(const std::string& key, std::string_view expected) const;

  static constexpr std::int64_t largest_size = 1 << 24;

 private:
  [[nodiscard]] std::string quote(const std::string& key) const;

  Json values_;
  std::string origin_;
};

}  // namespace dtensor::llm
