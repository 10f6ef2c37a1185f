#include "gpt2/tokenizer.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <dtensor/core/error.hpp>
#include <memory>
#include <numeric>
#include <set>
#include <sstream>
#include <utility>

#include "gpt2/files.hpp"

namespace gpt {
namespace {

using dtensor::Error;
using dtensor::ErrorCode;

constexpr std::string_view end_of_text_name = "<|endoftext|>";

/// GPT-2's own pattern, with Unicode's White_Space spelled out, which is not quite what \s means to PCRE2.
constexpr std::string_view word_pattern = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\t-\r\x85\p{Z}\p{L}\p{N}]+|)"
                                          R"([\t-\r\x85\p{Z}]+(?![^\t-\r\x85\p{Z}])|[\t-\r\x85\p{Z}]+)";

/// Cuts `text` into the words within which tokens merge.
std::vector<std::string_view> split_words(std::string_view text) {
  int error = 0;
  PCRE2_SIZE error_at = 0;
  const std::unique_ptr<pcre2_code, decltype(&pcre2_code_free)> pattern(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(word_pattern.data()), word_pattern.size(), PCRE2_UTF | PCRE2_ANCHORED,
                    &error, &error_at, nullptr),
      pcre2_code_free);
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(pcre2_match_data_create(1, nullptr),
                                                                                  pcre2_match_data_free);
  std::vector<std::string_view> words;
  for (std::size_t at = 0; at < text.size(); at += words.back().size()) {
    // The first match checks all of the text.
    error = pcre2_match(pattern.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                        at == 0 ? 0 : PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (error < 0) {
      std::array<char, 256> reason{};
      pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(reason.data()), reason.size());
      throw Error("cannot read the text ({}). Convert it to UTF-8.", reason.data());
    }
    words.push_back(text.substr(at, pcre2_get_ovector_pointer(match.get())[1] - at));
  }
  return words;
}

/// The files spell each byte as a printable character: its own in Latin-1, or else the next from U+0100 on.
std::array<std::string, 256> byte_spellings() {
  std::array<std::string, 256> spellings;
  int spare = 0x100;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    const int code = printable ? byte : spare++;
    spellings[byte] = code < 0x80
                          ? std::string(1, static_cast<char>(code))
                          : std::string{static_cast<char>(0xc0 + code / 64), static_cast<char>(0x80 + code % 64)};
  }
  return spellings;
}

std::string unspell(const std::string& name, const std::unordered_map<std::string, char>& byte_of) {
  std::string bytes;
  for (std::size_t at = 0; at < name.size(); ++at) {
    const auto pair = static_cast<unsigned char>(name[at]) < 0x80 ? byte_of.end() : byte_of.find(name.substr(at, 2));
    bytes += pair == byte_of.end() ? name[at] : pair->second;
    at += pair == byte_of.end() ? 0 : 1;
  }
  return bytes;
}

std::int64_t pair_key(std::int64_t left, std::int64_t right) { return left * (std::int64_t{1} << 32U) + right; }

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& folder) {
  const std::filesystem::path vocabulary_path = folder / "vocab.json";
  const nlohmann::json vocabulary = read_json_object(vocabulary_path);
  // The merges look up 150,000 names, which takes a tenth of a second in the JSON object's tree.
  std::unordered_map<std::string_view, std::int64_t> ids(vocabulary.size());
  for (auto entry = vocabulary.begin(); entry != vocabulary.end(); ++entry) {
    if (entry->is_number_unsigned() && *entry <= std::numeric_limits<int>::max())
      ids.emplace(entry.key(), entry->get<std::int64_t>());
  }
  const auto id_of = [&](const std::string& name) {
    const auto entry = ids.find(name);
    if (entry == ids.end()) {
      throw Error("{} has no id for the token '{}'. Fetch the model again.", vocabulary_path.string(), name);
    }
    return entry->second;
  };

  std::unordered_map<std::string, char> byte_of;
  for (int byte = 0; const std::string& spelling : byte_spellings()) {
    id_of_byte_[byte] = id_of(spelling);
    byte_of.emplace(spelling, static_cast<char>(byte++));
  }
  for (const auto& entry : vocabulary.items()) bytes_[id_of(entry.key())] = unspell(entry.key(), byte_of);
  end_of_text_ = id_of(std::string(end_of_text_name));

  std::istringstream merges(read_text(folder / "merges.txt"));
  std::string left;
  std::string right;
  if (merges.view().substr(0, 16).find("#version") != std::string_view::npos) std::getline(merges, left);
  for (int rank = 0; merges >> left >> right; ++rank) {
    merges_.emplace(pair_key(id_of(left), id_of(right)), Merge{rank, id_of(left + right)});
  }
  // Every token is a byte, a merge or the end of the text.
  if (bytes_.size() > id_of_byte_.size() + merges_.size() + 1) {
    throw Error("{} has only {} merges for {} tokens. Fetch the model again.", (folder / "merges.txt").string(),
                merges_.size(), bytes_.size());
  }
}

std::vector<std::int64_t> Tokenizer::encode(std::string_view text) const {
  std::vector<std::int64_t> ids;
  while (true) {
    const std::size_t end = text.find(end_of_text_name);
    for (const std::string_view word : split_words(text.substr(0, end))) encode_word(word, ids);
    if (end == std::string_view::npos) return ids;
    ids.push_back(end_of_text_);
    text.remove_prefix(end + end_of_text_name.size());
  }
}

/// Merges the pair of the lowest rank, leftmost first, until none is left. A token is known by its first byte's place.
void Tokenizer::encode_word(std::string_view word, std::vector<std::int64_t>& ids) const {
  const auto size = std::ssize(word);
  std::vector<std::int64_t> tokens;
  for (const char byte : word) tokens.push_back(id_of_byte_[static_cast<unsigned char>(byte)]);
  std::vector<std::int64_t> next(size);
  std::vector<std::int64_t> previous(size + 1);
  std::iota(next.begin(), next.end(), 1);
  std::iota(previous.begin(), previous.end(), -1);

  std::set<std::pair<int, std::int64_t>> candidates;
  const auto merge_at = [&](std::int64_t at) {
    return at < 0 || next[at] == size ? merges_.end() : merges_.find(pair_key(tokens[at], tokens[next[at]]));
  };
  const auto offer = [&](std::int64_t at) {
    if (const auto merge = merge_at(at); merge != merges_.end()) candidates.emplace(merge->second.rank, at);
  };
  const auto withdraw = [&](std::int64_t at) {
    if (const auto merge = merge_at(at); merge != merges_.end()) candidates.erase({merge->second.rank, at});
  };
  for (std::int64_t at = 0; at < size; ++at) offer(at);
  while (!candidates.empty()) {
    const std::int64_t at = candidates.begin()->second;
    for (const std::int64_t pair : {previous[at], at, next[at]}) withdraw(pair);
    tokens[at] = merge_at(at)->second.result;
    next[at] = next[next[at]];
    previous[next[at]] = at;
    offer(previous[at]);
    offer(at);
  }
  for (std::int64_t at = 0; at < size; at = next[at]) ids.push_back(tokens[at]);
}

const std::string& Tokenizer::bytes_of(std::int64_t id) const {
  const auto entry = bytes_.find(id);
  if (entry == bytes_.end())
    throw Error(ErrorCode::out_of_range, "vocab.json has no token {}. Use the model's own.", id);
  return entry->second;
}

std::string TextStream::add(std::string_view bytes) {
  pending_ += bytes;
  const std::string held = pending_;
  std::string text = finish();
  if (!text.ends_with("\xef\xbf\xbd")) return text;
  pending_ = held;  // The next token may complete the character.
  return {};
}

std::string TextStream::finish() {
  const nlohmann::json bytes = std::exchange(pending_, {});
  return nlohmann::json::parse(bytes.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

}  // namespace gpt
