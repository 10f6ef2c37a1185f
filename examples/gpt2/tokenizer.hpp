// GPT-2's byte-level byte-pair encoding.
#pragma once
#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <unordered_map>
#include <vector>

namespace gpt {

class Tokenizer {
 public:
  /// Reads vocab.json and merges.txt from `folder`. Throws Error if either is missing or malformed.
  explicit Tokenizer(const std::filesystem::path& folder);

  /// "<|endoftext|>" in `text` is that token. Throws Error unless `text` is UTF-8.
  [[nodiscard]] std::vector<std::int64_t> encode(std::string_view text) const;
  /// What a token stands for, which may be only part of a character. Throws Error if there is no such token.
  [[nodiscard]] const std::string& bytes_of(std::int64_t id) const;
  [[nodiscard]] std::int64_t end_of_text() const { return end_of_text_; }

 private:
  struct Merge {
    int rank;
    std::int64_t result;
  };

  void encode_word(std::string_view word, std::vector<std::int64_t>& ids) const;

  std::unordered_map<std::int64_t, std::string> bytes_;
  std::array<std::int64_t, 256> id_of_byte_{};
  /// By the two ids, packed into one number.
  std::unordered_map<std::int64_t, Merge> merges_;
  std::int64_t end_of_text_ = 0;
};

/// Turns the bytes of tokens into valid UTF-8 as they come. Bytes that form no character become U+FFFD.
class TextStream {
 public:
  /// The text that is now certain.
  [[nodiscard]] std::string add(std::string_view bytes);
  /// The rest.
  [[nodiscard]] std::string finish();

 private:
  std::string pending_;
};

}  // namespace gpt
