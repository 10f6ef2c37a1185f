// Text to tokens and back, by byte-pair encoding: on bytes as in GPT-2, or on characters as in SentencePiece.
#pragma once
#include <dtensor/llm/files.hpp>

namespace dtensor::llm {

using Token = std::int64_t;
using Tokens = std::vector<Token>;

/// A token that is found in the text before the rest is cut into words.
struct AddedToken {
  Token id = 0;
  std::string text{};
  /// It steers the model, as <|im_end|> does. The file calls it special, or it is spelled in that way.
  bool is_control = false;
};

struct EncodeOptions {
  /// Adds what the model expects round every text, such as Llama's <s>.
  bool add_special_tokens = false;
  /// Whether the spelling of a control token stands for that token. Never set it for text from a user.
  bool control_tokens = false;
};

/// A stretch of a text of which only some may spell control tokens.
struct TextPart {
  std::string_view text;
  bool control_tokens = false;
};

/// Immutable and cheap to copy.
class Tokenizer {
 public:
  /// Reads a GGUF file's tokenizer, or tokenizer.json, or else GPT-2's vocab.json and merges.txt. Throws Error if it is
  /// missing or malformed, or has a step or a setting that is not implemented.
  explicit Tokenizer(const ModelFiles& files);

  /// Throws Error unless `text` is UTF-8.
  [[nodiscard]] Tokens encode(std::string_view text, const EncodeOptions& options = {}) const;
  /// The tokens of the parts' joined text. A control token is one only if it lies wholly in a part that allows it.
  [[nodiscard]] Tokens encode(std::span<const TextPart> parts) const;
  /// The text of `tokens`, less the space that SentencePiece puts before it. Control tokens are spelled out.
  [[nodiscard]] std::string decode(std::span<const Token> tokens) const;

  /// What a token stands for, which may be part of a character. Nothing for an id that the vocabulary lacks: many
  /// models have more rows than tokens.
  [[nodiscard]] std::string bytes_of(Token token) const;
  /// One more than the highest id.
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] std::vector<AddedToken> added_tokens() const;
  /// The special tokens that go before a text.
  [[nodiscard]] const Tokens& opening_tokens() const;
  /// The tokens with which the model ends a text or a turn.
  [[nodiscard]] const Tokens& stop_tokens() const;
  /// Whether encoding puts a space before the text.
  [[nodiscard]] bool adds_space() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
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

}  // namespace dtensor::llm
