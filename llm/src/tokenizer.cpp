#include <algorithm>
#include <array>
#include <charconv>
#include <dtensor/llm/tokenizer.hpp>
#include <queue>
#include <unordered_map>

#include "vocabulary.hpp"

namespace dtensor::llm {
namespace {

using Added = Vocabulary::Added;
/// Whether the bytes from a start, and of a size, may be a control token.
using Allows = std::function<bool(std::size_t, std::size_t)>;

/// GPT-2 spells each byte as a printable character: its own in Latin-1, or else the next from U+0100 on.
struct ByteSpellings {
  ByteSpellings() {
    char32_t spare = 0x100;
    for (char32_t byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
      of_byte[byte] = utf8_of(printable ? byte : spare++);
      bytes.emplace(of_byte[byte], static_cast<char>(byte));
    }
  }

  std::array<std::string, 256> of_byte;
  std::unordered_map<std::string_view, char> bytes;
};

const ByteSpellings& byte_spellings() {
  static const ByteSpellings spellings;
  return spellings;
}

/// Merges the pair of the lowest rank, leftmost first, until none is left. A token is known by its first part's place.
void merge_tokens(const Vocabulary& vocabulary, Tokens& tokens) {
  constexpr Token gone = -1;
  const auto size = std::ssize(tokens);
  std::vector<std::int64_t> next(size);
  std::vector<std::int64_t> previous(size + 1);
  for (std::int64_t at = 0; at <= size; ++at) previous[at] = at - 1;
  for (std::int64_t at = 0; at < size; ++at) next[at] = at + 1;

  const auto merge_at = [&](std::int64_t at) -> const Vocabulary::Merge* {
    if (at < 0 || tokens[at] == gone || next[at] == size) return nullptr;
    const std::int64_t pair = tokens[at] << 32U | tokens[next[at]];
    const auto found = std::ranges::lower_bound(vocabulary.merges, pair, {}, &Vocabulary::Merge::pair);
    return found == vocabulary.merges.end() || found->pair() != pair ? nullptr : &*found;
  };
  using RankedPlace = std::pair<float, std::int64_t>;
  std::priority_queue<RankedPlace, std::vector<RankedPlace>, std::greater<>> candidates;
  const auto offer = [&](std::int64_t at) {
    if (const Vocabulary::Merge* merge = merge_at(at)) candidates.emplace(merge->rank, at);
  };
  for (std::int64_t at = 0; at < size; ++at) offer(at);
  while (!candidates.empty()) {
    const auto [rank, at] = candidates.top();
    candidates.pop();
    const Vocabulary::Merge* merge = merge_at(at);
    if (merge == nullptr || merge->rank != rank) continue;  // One of the two has changed since.
    tokens[at] = merge->result;
    tokens[next[at]] = gone;
    next[at] = next[next[at]];
    previous[next[at]] = at;
    offer(previous[at]);
    offer(at);
  }
  std::erase(tokens, gone);
}

}  // namespace

/// Finds added tokens in a text: the leftmost, and of those the longest.
class AddedTokenFinder {
 public:
  void add(std::string spelling, const Added& token) {
    if (spelling.empty()) return;
    auto& list = by_first_byte_[static_cast<unsigned char>(spelling[0])];
    const auto is_shorter = [&](const auto& other) { return other.first.size() < spelling.size(); };
    list.emplace(std::ranges::find_if(list, is_shorter), std::move(spelling), &token);
  }

  /// Appends each to `out`, and gives `between(piece, whether it opens the text)` the text before and after it.
  void cut(std::string_view text, const Allows& allows, Tokens& out,
           const std::function<void(std::string_view, bool)>& between) const {
    std::size_t start = 0;
    for (std::size_t at = 0; at < text.size();) {
      const auto& list = by_first_byte_[static_cast<unsigned char>(text[at])];
      const auto found = std::ranges::find_if(list, [&](const auto& each) {
        return text.substr(at).starts_with(each.first) && (!each.second->is_control || allows(at, each.first.size()));
      });
      if (found == list.end()) {
        ++at;
        continue;
      }
      const Added& token = *found->second;
      const std::string_view before = text.substr(start, at - start);
      between(token.strips_left ? without_trailing_space(before) : before, start == 0);
      out.push_back(token.id);
      const std::string_view after = text.substr(at + found->first.size());
      start = at = text.size() - (token.strips_right ? without_leading_space(after) : after).size();
    }
    between(text.substr(start), start == 0);
  }

 private:
  std::array<std::vector<std::pair<std::string, const Added*>>, 256> by_first_byte_;
};

bool is_marker(std::string_view name) {
  return name.size() > 4 && ((name.starts_with("<|") && name.ends_with("|>")) ||
                             (name.starts_with("<\uFF5C") && name.ends_with("\uFF5C>")));
}

TokenNames::TokenNames(const std::vector<std::string>& names) : slots_(2 * names.size() + 1, -1) {
  starts_.reserve(names.size() + 1);
  for (const std::string& name : names) starts_.push_back(text_.append(name).size());
  for (auto id = static_cast<std::int32_t>(size()); id-- > 0;) {
    if (!names[id].empty()) slots_[slot_of(names[id])] = id;
  }
}

std::size_t TokenNames::slot_of(std::string_view name) const {
  std::size_t slot = std::hash<std::string_view>()(name) % slots_.size();
  while (slots_[slot] >= 0 && (*this)[slots_[slot]] != name) slot = (slot + 1) % slots_.size();
  return slot;
}

std::optional<Token> TokenNames::find(std::string_view name) const {
  const Token id = slots_[slot_of(name)];
  return id < 0 ? std::nullopt : std::optional(id);
}

void Vocabulary::add_merge(std::string_view left, std::string_view right) {
  const auto id_of = [&](std::string_view name) {
    if (const std::optional<Token> id = names.find(name)) return static_cast<std::int32_t>(*id);
    throw Error(ErrorCode::corrupt_data, "{} has a merge with '{}', which is no token. Fetch the model again.", origin,
                name);
  };
  const std::int32_t result = id_of(std::string(left).append(right));
  merges.push_back({id_of(left), id_of(right), result, static_cast<float>(merges.size())});
}

void Vocabulary::add_merge(std::string_view pair) {
  const std::size_t space = std::min(pair.find(' ', 1), pair.size());
  add_merge(pair.substr(0, space), pair.substr(std::min(space + 1, pair.size())));
}

struct Tokenizer::State : Vocabulary {
  explicit State(const ModelFiles& files) {
    (files.is_gguf() ? read_gguf_vocabulary : read_folder_vocabulary)(files, *this);
    for (const Added& token : added) {
      require_utf8(token.text);
      added_by_id.emplace(token.id, &token);
      if (token.is_normalized && !token.is_control) {
        in_normalized_text.add(normalized(token.text), token);
      } else {
        in_raw_text.add(token.text, token);
      }
    }
    std::erase_if(merges, [&](const Merge& merge) { return is_control(merge.result); });
    std::ranges::stable_sort(merges, {}, &Merge::pair);
  }

  [[nodiscard]] bool is_control(Token id) const {
    const auto token = added_by_id.find(id);
    return token != added_by_id.end() && token->second->is_control;
  }

  /// A word never is a control token, nor merges into one.
  [[nodiscard]] std::optional<Token> plain_token(std::string_view name) const {
    const std::optional<Token> id = names.find(name);
    return id && is_control(*id) ? std::nullopt : id;
  }

  [[nodiscard]] std::string normalized(std::string_view text) const {
    std::string result(text);
    for (const auto& normalizer : normalizers) result = normalizer(result);
    return result;
  }

  void encode(std::string_view text, const Allows& allows, Tokens& out) const {
    require_utf8(text);
    in_raw_text.cut(text, allows, out, [&](std::string_view raw, bool opens_text) {
      if (raw.empty()) return;
      in_normalized_text.cut(normalized(raw), allows, out, [&](std::string_view piece, bool opens_raw) {
        encode_piece(piece, 0, opens_text && opens_raw, out);
      });
    });
  }

  /// Takes `piece` through the steps from `index` on.
  void encode_piece(std::string_view piece, std::size_t index, bool opens_text, Tokens& out) const {
    if (piece.empty()) return;
    if (index == steps.size()) return encode_word(piece, out);
    const Step& step = steps[index];
    std::string rewritten;
    if (step.rewrite) piece = rewritten = step.rewrite(piece, opens_text);
    if (!step.pattern) return encode_piece(piece, index + 1, opens_text, out);
    for (const std::string_view part : step.pattern->split(piece)) {
      encode_piece(part, index + 1, opens_text && part.data() == piece.data(), out);
    }
  }

  void encode_word(std::string_view word, Tokens& out) const {
    std::string spelled;
    if (spells_bytes) {
      for (const unsigned char byte : word) spelled += byte_spellings().of_byte[byte];
      word = spelled;
    }
    if (const auto whole = takes_whole_words ? plain_token(word) : std::nullopt) return out.push_back(*whole);
    Tokens tokens;
    for (std::size_t size = 0; !word.empty(); word.remove_prefix(size)) {
      size = character_size(word);
      add_character(word.substr(0, size), tokens);
    }
    merge_tokens(*this, tokens);
    out.insert(out.end(), tokens.begin(), tokens.end());
  }

  void add_character(std::string_view character, Tokens& tokens) const {
    if (const std::optional<Token> id = plain_token(character)) return tokens.push_back(*id);
    Tokens bytes;
    for (const unsigned char byte : byte_fallback ? character : "") {
      if (const std::optional<Token> id = names.find(fmt::format("<0x{:02X}>", byte))) bytes.push_back(*id);
    }
    if (bytes.size() == character.size()) {
      tokens.insert(tokens.end(), bytes.begin(), bytes.end());
    } else if (unknown && !(fuses_unknown && !tokens.empty() && tokens.back() == *unknown)) {
      tokens.push_back(*unknown);
    }
  }

  std::unordered_map<Token, const Added*> added_by_id;
  AddedTokenFinder in_raw_text, in_normalized_text;
};

Tokenizer::Tokenizer(const ModelFiles& files) : state_(std::make_shared<const State>(files)) {}

Tokens Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  Tokens tokens = options.add_special_tokens ? state_->opening : Tokens();
  const auto allows = [&](std::size_t /*start*/, std::size_t /*size*/) { return options.control_tokens; };
  state_->encode(text, allows, tokens);
  if (options.add_special_tokens) tokens.insert(tokens.end(), state_->closing.begin(), state_->closing.end());
  return tokens;
}

Tokens Tokenizer::encode(std::span<const TextPart> parts) const {
  std::string text;
  std::vector<std::size_t> ends;
  for (const TextPart& part : parts) ends.push_back(text.append(part.text).size());
  const auto allows = [&](std::size_t start, std::size_t size) {
    const auto end = std::ranges::upper_bound(ends, start);
    return parts[end - ends.begin()].control_tokens && start + size <= *end;
  };
  Tokens tokens;
  state_->encode(text, allows, tokens);
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens) const {
  TextStream stream;
  std::string text;
  for (const Token token : tokens) text += stream.add(bytes_of(token));
  text += stream.finish();
  return text.erase(0, adds_space() && text.starts_with(' ') ? 1 : 0);
}

std::string Tokenizer::bytes_of(Token token) const {
  if (const auto added = state_->added_by_id.find(token); added != state_->added_by_id.end())
    return added->second->text;
  if (token < 0 || token >= size()) return {};
  std::string_view name = state_->names[token];
  if (!state_->spells_bytes) {
    unsigned char byte = 0;
    const bool is_byte = state_->byte_fallback && name.size() == 6 && name.starts_with("<0x") && name.ends_with('>') &&
                         std::from_chars(&name[3], &name[5], byte, 16).ptr == &name[5];
    return is_byte ? std::string(1, static_cast<char>(byte)) : replace_all(name, space_mark, " ");
  }
  std::string bytes;
  while (!name.empty()) {
    const std::string_view character = name.substr(0, std::max<std::size_t>(character_size(name), 1));
    const auto byte = byte_spellings().bytes.find(character);
    bytes += byte == byte_spellings().bytes.end() ? character : std::string_view(&byte->second, 1);
    name.remove_prefix(character.size());
  }
  return bytes;
}

std::int64_t Tokenizer::size() const { return state_->names.size(); }

std::vector<AddedToken> Tokenizer::added_tokens() const { return {state_->added.begin(), state_->added.end()}; }

const Tokens& Tokenizer::opening_tokens() const { return state_->opening; }

const Tokens& Tokenizer::stop_tokens() const { return state_->stop_tokens; }

bool Tokenizer::adds_space() const { return state_->adds_space; }

}  // namespace dtensor::llm
