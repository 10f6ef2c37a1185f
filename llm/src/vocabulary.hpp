// A tokenizer's tables and rules, whichever file they come from.
#pragma once
#include <dtensor/llm/tokenizer.hpp>

#include "text.hpp"

namespace dtensor::llm {

/// What SentencePiece writes for a space.
inline constexpr std::string_view space_mark = "\u2581";

/// How GPT-2 cuts text into words.
inline constexpr std::string_view gpt2_words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// The names of tokens, and their ids. Maps and strings of their own would take a tenth as much memory as a small
/// model.
class TokenNames {
 public:
  TokenNames() = default;
  /// By id; blank where there is no token.
  explicit TokenNames(const std::vector<std::string>& names);

  [[nodiscard]] Token size() const { return std::ssize(starts_) - 1; }
  [[nodiscard]] std::string_view operator[](Token id) const {
    return {&text_[starts_[id]], starts_[id + 1] - starts_[id]};
  }
  /// The lowest id with that name.
  [[nodiscard]] std::optional<Token> find(std::string_view name) const;

 private:
  /// Where in `slots_` the name is, or would be.
  [[nodiscard]] std::size_t slot_of(std::string_view name) const;

  std::string text_;
  std::vector<std::size_t> starts_{0};
  /// A hash table of ids, with -1 in the free slots.
  std::vector<std::int32_t> slots_{-1};
};

/// Text goes through these in order: `added`, `normalizers`, `steps`, and within each word, `merges`.
struct Vocabulary {
  struct Added : AddedToken {
    /// It takes the white space on that side with it.
    bool strips_left = false;
    bool strips_right = false;
    /// It is looked for after normalising.
    bool is_normalized = false;
  };

  /// Rewrites a piece of text, if it has `rewrite`, and then cuts it, if it has `pattern`.
  struct Step {
    std::function<std::string(std::string_view piece, bool opens_text)> rewrite{};
    std::optional<WordPattern> pattern{};
  };

  struct Merge {
    std::int32_t left, right, result;
    /// The lowest goes first.
    float rank;

    [[nodiscard]] std::int64_t pair() const { return std::int64_t{left} << 32U | right; }
  };

  /// Ranks it after the earlier ones. Throws Error unless both names and their join are tokens.
  void add_merge(std::string_view left, std::string_view right);
  /// Likewise for "left right".
  void add_merge(std::string_view pair);

  /// For messages.
  std::string origin;
  TokenNames names;
  /// Sorted by pair, once the vocabulary is read.
  std::vector<Merge> merges;
  std::vector<Added> added;
  std::vector<std::function<std::string(std::string_view)>> normalizers;
  std::vector<Step> steps;

  /// Names spell bytes, as GPT-2's do. Otherwise they are text, with `space_mark` for a space.
  bool spells_bytes = false;
  /// A character that is no token becomes tokens such as <0xE2>.
  bool byte_fallback = false;
  /// Failing that it becomes this token, or is left out.
  std::optional<Token> unknown;
  bool fuses_unknown = false;
  /// A word that is a token is not built up by merges.
  bool takes_whole_words = false;
  bool adds_space = false;

  /// The special tokens round a text.
  Tokens opening, closing;
  Tokens stop_tokens;
};

/// Whether an added token is spelled as those that mark turns are. Some models do not call all of those special.
bool is_marker(std::string_view name);

/// The text that a folder gives for `key`, such as "eos_token".
std::optional<std::string> named_token(const ModelFiles& files, const std::string& key);

// Each fills an empty vocabulary, or throws Error.
void read_folder_vocabulary(const ModelFiles& files, Vocabulary& vocabulary);
void read_gguf_vocabulary(const ModelFiles& files, Vocabulary& vocabulary);

}  // namespace dtensor::llm
