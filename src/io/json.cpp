#include "json.hpp"

#include <set>

namespace dtensor::detail::io {
namespace {

constexpr std::size_t max_depth = 32;
constexpr std::int64_t max_values = 1 << 22;
constexpr int max_quoted = 200;

/// Walks the text without building anything.
class Checker final : public nlohmann::json_sax<Json> {
 public:
  explicit Checker(const fs::path& file) : file_(file) {}

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) throw_corrupt(file_, "its JSON lists '{}' twice", name);
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    throw_corrupt(file_, "its JSON does not parse ({})", std::string_view(error.what()).substr(0, max_quoted));
  }

 private:
  bool count() {
    if (++values_ <= max_values && keys_.size() <= max_depth) return true;
    throw Error(ErrorCode::out_of_range, "'{}' has JSON past the limits of {} values and {} levels.", file_.native(),
                max_values, max_depth);
  }
  bool enter() {
    keys_.emplace_back();
    return count();
  }
  bool leave() {
    keys_.pop_back();
    return true;
  }

  const fs::path& file_;
  std::vector<std::set<std::string>> keys_;
  std::int64_t values_ = 0;
};

}  // namespace

Json parse_json(const fs::path& file, std::string_view text) {
  Checker checker(file);
  Json::sax_parse(text, &checker);
  Json value = Json::parse(text);
  if (!value.is_object()) throw_corrupt(file, "its JSON is not an object");
  return value;
}

void read_fields(const fs::path& file, std::string_view what, FunctionRef<void()> read) {
  try {
    read();
  } catch (const Json::exception& error) {
    throw_corrupt(file, "{} is malformed ({})", what, error.what());
  } catch (const std::domain_error& error) {
    throw_corrupt(file, "{} is malformed ({})", what, error.what());
  }
}

std::int64_t size_from(const Json& value) {
  if (!value.is_number_unsigned() || value.get<std::int64_t>() < 0) {
    throw std::domain_error(value.dump().substr(0, max_quoted) + " is not a size");
  }
  return value.get<std::int64_t>();
}

Shape sizes_from(const Json& values) {
  Shape sizes;
  for (const Json& value : values.get_ref<const Json::array_t&>()) sizes.push_back(size_from(value));
  return sizes;
}

const Json::object_t& fields_of(const Json& value) { return value.get_ref<const Json::object_t&>(); }

std::string json_text(const Json& value, int indent) {
  try {
    return value.dump(indent);
  } catch (const Json::exception& error) {
    throw Error("names and metadata must be UTF-8 text ({}).", error.what());
  }
}

}  // namespace dtensor::detail::io
