#include "matrix_market.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <fstream>

namespace examples {
namespace {

namespace dt = dtensor;

/// A text file as lines of words in lower case.
class Lines {
 public:
  explicit Lines(const std::string& path) : path_(path), file_(path, std::ios::binary) {
    if (!file_ || std::filesystem::is_directory(path)) throw dt::Error("cannot read '{}'. Give a .mtx file.", path);
  }

  /// The next line that has any words, less its comment; none at the end. In the banner, '%' is only a space.
  const std::vector<std::string>& next(bool is_banner = false) {
    words_.clear();
    while (words_.empty() && file_.peek() != EOF) read_line(is_banner);
    return words_;
  }

  template <class... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) const {
    throw dt::Error("{}:{}: {}", path_, std::max<std::int64_t>(line_, 1),
                    fmt::format(message, std::forward<Args>(args)...));
  }

  [[nodiscard]] double number(std::size_t place) const {
    std::string word = words_[place].substr(words_[place].starts_with('+') ? 1 : 0);
    std::ranges::replace(word, 'd', 'e');  // Fortran's exponent.
    double value = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    if (error != std::errc{} || end != word.data() + word.size() || !std::isfinite(value)) {
      fail("'{}' is not a finite number. Write it like -1234.5 or 1.2e3.", words_[place]);
    }
    return value;
  }

  [[nodiscard]] std::int64_t integer(std::size_t place, std::string_view what, std::int64_t least,
                                     std::int64_t most) const {
    const double value = number(place);
    if (value != std::floor(value) || value < static_cast<double>(least) || value > static_cast<double>(most)) {
      fail("the {} is {}, but must be a whole number from {} to {}.", what, words_[place], least, most);
    }
    return static_cast<std::int64_t>(value);
  }

 private:
  void read_line(bool is_banner) {
    constexpr std::size_t longest = 1024;
    std::streambuf& bytes = *file_.rdbuf();
    ++line_;
    std::size_t length = 0;
    bool in_word = false;
    bool in_comment = false;
    int byte = bytes.sbumpc();
    for (; byte != EOF && byte != '\n' && byte != '\r'; byte = bytes.sbumpc()) {
      if (byte == 0) fail("this is no plain text. Unpack the file if it is compressed, or save it as UTF-8.");
      in_comment = in_comment || (byte == '%' && !is_banner);
      if (in_comment) continue;
      if (++length > longest) fail("the line is longer than the {} characters that the format allows.", longest);
      const bool was_in_word = std::exchange(in_word, std::isspace(byte) == 0 && byte != '%');
      if (in_word && !was_in_word) words_.emplace_back();
      if (in_word) words_.back() += static_cast<char>(std::tolower(byte));
    }
    if (byte == '\r' && bytes.sgetc() == '\n') bytes.sbumpc();
    if (line_ == 1) std::erase(words_, "\xEF\xBB\xBF");  // A byte order mark.
  }

  std::string path_;
  std::ifstream file_;
  std::int64_t line_ = 0;
  std::vector<std::string> words_;
};

struct Header {
  bool is_array = false;
  bool is_pattern = false;
  /// What the value at (i, j) is multiplied by to give that at (j, i), or 0 if both are listed.
  int mirror = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t entries = 0;

  /// Where an array's listing of `column` starts.
  [[nodiscard]] std::int64_t first_row(std::int64_t column) const {
    return mirror == 0 ? 0 : column + (mirror < 0 ? 1 : 0);
  }
};

Header read_banner(Lines& lines) {
  const std::vector<std::string>& words = lines.next(/*is_banner=*/true);
  if (words.size() != 5 || words[0] != "matrixmarket" || words[1] != "matrix") {
    lines.fail("the file must start with a line like '%%MatrixMarket matrix coordinate real general'.");
  }
  const auto choice = [&](std::size_t place, std::initializer_list<std::string_view> choices) {
    const auto* found = std::ranges::find(choices, words[place]);
    if (found == choices.end()) {
      lines.fail("'{}' cannot be read. Use {}.", words[place], fmt::join(choices.begin(), choices.end(), " or "));
    }
    return found - choices.begin();
  };
  constexpr std::array mirrors{0, 1, 1, -1};
  return {.is_array = choice(2, {"coordinate", "array"}) == 1,
          .is_pattern = choice(3, {"pattern", "real", "double", "integer", "unsigned-integer"}) == 0,
          .mirror = mirrors.at(choice(4, {"general", "symmetric", "hermitian", "skew-symmetric"}))};
}

Header read_header(Lines& lines) {
  Header header = read_banner(lines);
  if (header.is_array && header.is_pattern) lines.fail("an array cannot be a pattern. Use coordinate, or real.");
  if (lines.next().size() != (header.is_array ? 2 : 3)) {
    lines.fail("expected the sizes, as 'rows columns{}'. Start a comment with %.", header.is_array ? "" : " entries");
  }
  constexpr std::int64_t largest_side = 1'000'000'000;
  header.rows = lines.integer(0, "number of rows", 0, largest_side);
  header.columns = lines.integer(1, "number of columns", 0, largest_side);
  if (header.mirror != 0 && header.rows != header.columns) lines.fail("a symmetric matrix must be square.");
  const std::int64_t listed =
      header.mirror == 0 ? header.rows * header.columns : header.rows * (header.rows + header.mirror) / 2;
  header.entries = header.is_array ? listed : lines.integer(2, "number of entries", 0, largest_side * largest_side);
  return header;
}

using Position = std::array<std::int64_t, 2>;

/// Either half of a symmetric matrix may be listed, but an entry together with its mirror image would count twice.
void require_one_half(const std::string& path, const std::vector<Position>& listed) {
  std::vector<Position> mirrored;
  for (const auto& [row, column] : listed) {
    if (row < column) mirrored.push_back({column, row});
  }
  std::ranges::sort(mirrored);
  for (const Position& each : listed) {
    if (!std::ranges::binary_search(mirrored, each)) continue;
    throw dt::Error("{0}: both ({1}, {2}) and ({2}, {1}) are listed. List one, or call the matrix general.", path,
                    each[0] + 1, each[1] + 1);
  }
}

dt::HostSparseTensor assemble(const Header& header, const std::vector<Position>& listed,
                              const std::vector<double>& given) {
  std::vector<std::int64_t> indices;
  std::vector<double> values;
  for (std::size_t i = 0; i < listed.size(); ++i) {
    const auto [row, column] = listed[i];
    indices.insert(indices.end(), {row, column});
    values.push_back(given[i]);
    if (header.mirror == 0 || row == column) continue;
    indices.insert(indices.end(), {column, row});
    values.push_back(header.mirror * given[i]);
  }
  const std::int64_t count = std::ssize(values);
  return {{{count, 2}, std::move(indices)}, {{count}, std::move(values)}, {header.rows, header.columns}};
}

}  // namespace

dt::HostSparseTensor read_matrix_market(const std::string& path) {
  Lines lines(path);
  const Header header = read_header(lines);
  const std::string_view form = header.is_array ? "value" : header.is_pattern ? "row column" : "row column value";
  const auto wanted = static_cast<std::size_t>(std::ranges::count(form, ' ') + 1);
  std::vector<Position> positions;
  std::vector<double> values;
  Position at{header.first_row(0) - 1, 0};
  for (std::int64_t entry = 0; entry < header.entries; ++entry) {
    const std::size_t words = lines.next().size();
    if (words == 0) lines.fail("the file ends after {} of its {} entries. Is it complete?", entry, header.entries);
    if (words != wanted) lines.fail("expected '{}', with spaces between, as the first line says.", form);
    if (!header.is_array) {
      at = {lines.integer(0, "row", 1, header.rows) - 1, lines.integer(1, "column", 1, header.columns) - 1};
    } else if (++at[0] == header.rows) {
      at = {header.first_row(at[1] + 1), at[1] + 1};
    }
    const double value = header.is_pattern ? 1 : lines.number(wanted - 1);
    if (header.is_array && value == 0) continue;
    positions.push_back(at);
    values.push_back(value);
  }
  if (!lines.next().empty())
    lines.fail("there is more than the {} entries that the sizes give. Correct them.", header.entries);
  if (header.mirror != 0) require_one_half(path, positions);
  return assemble(header, positions, values);
}

}  // namespace examples
