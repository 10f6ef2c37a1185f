// The commands that only read: inspect, verify and diff.
#include <cmath>
#include <complex>
#include <cstring>
#include <dtensor/core/detail/text.hpp>
#include <dtensor/sharding/detail/tiling.hpp>

#include "io/catalog.hpp"
#include "io/runs.hpp"
#include "tool.hpp"

namespace dtensor::tool {
namespace {

const io::StoredTensor& stored_in(const Checkpoint& file, const std::string& name) {
  return io::find_tensor(catalog_of(file), name);
}

/// Whether it can be read, if only as bytes.
bool is_readable(const io::StoredTensor& tensor) { return tensor.info.dtype || tensor.raw; }

std::int64_t total_bytes(const Checkpoint& file, const std::vector<TensorInfo>& tensors) {
  std::int64_t total = 0;
  for (const TensorInfo& info : tensors) total = detail::saturating_add(total, stored_in(file, info.name).bytes());
  return total;
}

/// With a summary of each array that a GGUF file has.
Metadata metadata_text(const Checkpoint& file) {
  Metadata metadata = file.metadata();
  for (const auto& [key, value] : file.gguf_metadata().entries()) metadata.emplace(key, to_string(value));
  return metadata;
}

std::string note_on(const TensorInfo& info) {
  std::vector<std::string> notes;
  if (!info.dtype) notes.emplace_back("cannot be loaded");
  if (info.sparse_rank) notes.emplace_back("sparse");
  if (info.table_id) notes.push_back(fmt::format("table {}", *info.table_id));
  if (info.slot_id) notes.push_back(fmt::format("slot {}", *info.slot_id));
  if (!info.mesh.empty()) notes.push_back(fmt::format("[{}] on {{{}}}", info.layout, info.mesh));
  return detail::join(notes, ", ");
}

Json json_of(const io::StoredTensor& tensor) {
  const TensorInfo& info = tensor.info;
  Json json = {{"name", info.name},
               {"dtype", io::type_name(info)},
               {"shape", io::json_of(info.shape)},
               {"loadable", info.dtype.has_value()},
               {"bytes", tensor.bytes()},
               {"parts", tensor.boxes().size()}};
  if (!info.mesh.empty()) json.update({{"mesh", info.mesh}, {"layout", info.layout}});
  if (info.sparse_rank) json["sparse_rank"] = *info.sparse_rank;
  if (info.table_id) json["table_id"] = *info.table_id;
  if (info.slot_id) json["slot_id"] = *info.slot_id;
  return json;
}

double tolerance(const Arguments& arguments, const std::string& name) {
  if (!arguments.has(name)) return 0;
  const std::string text(detail::trim(arguments.one(name)));
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  if (text.empty() || *end != '\0' || !(value >= 0))
    throw Error("--{} takes a number from 0, such as 1e-6, not '{}'.", name, text);
  return value;
}

/// Counts the elements of two tensors that differ, a piece at a time.
class Comparison {
 public:
  Comparison(double atol, double rtol) : atol_(atol), rtol_(rtol) {}

  /// The pieces start at the row-major `position` of their tensors.
  void add(const HostTensor& a, const HostTensor& b, std::int64_t position) {
    if (a.bytes().empty()) return;
    if (a.dtype() == b.dtype() && std::memcmp(a.bytes().data(), b.bytes().data(), a.bytes().size()) == 0) return;
    if (is_complex(a.dtype()) || is_complex(b.dtype())) return add_as<Complex>(a, b, position);
    if (is_float(a.dtype()) || is_float(b.dtype())) return add_as<double>(a, b, position);
    add_as<std::int64_t>(a, b, position);
  }

  [[nodiscard]] std::optional<Json> difference(const Shape& shape) const {
    if (count_ == 0) return std::nullopt;
    const Shape strides = detail::row_major_strides(shape);
    Shape index = shape;
    for (int d = 0; d < shape.rank(); ++d) index[d] = first_ / strides[d] % shape[d];
    return Json{{"kind", "values"},
                {"count", count_},
                {"largest", largest_},
                {"first", io::json_of(index)},
                {"detail", fmt::format("{} of {} values differ, by up to {:.3g}, first at {}", count_, shape.elements(),
                                       largest_, index)}};
  }

 private:
  using Complex = std::complex<double>;

  template <class T>
  static bool is_same(T a, T b) {
    return a == b || (std::isnan(a) && std::isnan(b));
  }
  static bool is_same(Complex a, Complex b) { return is_same(a.real(), b.real()) && is_same(a.imag(), b.imag()); }
  static double distance(long double a, long double b) { return static_cast<double>(std::abs(a - b)); }
  static double distance(Complex a, Complex b) { return std::abs(a - b); }

  template <class T>
  void add_as(const HostTensor& a, const HostTensor& b, std::int64_t position) {
    const HostValues<T> left = a.astype(dtype_of<T>).template values<T>();
    const HostValues<T> right = b.astype(dtype_of<T>).template values<T>();
    for (std::size_t i = 0; i < left.size(); ++i) {
      if (is_same(left[i], right[i])) continue;
      const double gap = distance(left[i], right[i]);
      if (!std::is_integral_v<T> && std::isfinite(gap) && gap <= atol_ + rtol_ * distance(right[i], T{})) continue;
      if (count_++ == 0) first_ = position + static_cast<std::int64_t>(i);
      largest_ = std::isnan(gap) ? gap : std::max(largest_, gap);
    }
  }

  double atol_;
  double rtol_;
  std::int64_t count_ = 0;
  std::int64_t first_ = 0;
  double largest_ = 0;
};

constexpr std::int64_t piece_elements = 1 << 20;

/// For a dtype that dtensor lacks.
std::optional<Json> compare_bytes(const io::StoredArray& a, const io::StoredArray& b, io::ProgressMeter& meter) {
  const Json different{{"kind", "bytes"}, {"detail", "the stored bytes differ"}};
  if (a.shape != b.shape) return different;
  for (std::int64_t start = 0; start < a.shape[0]; start += piece_elements) {
    const Box box{{start, std::min(start + piece_elements, a.shape[0])}};
    if (io::read_box(a, box, {a.shape, a.dtype}) != io::read_box(b, box, {b.shape, b.dtype})) return different;
    meter.advance(box.elements());
  }
  return std::nullopt;
}

std::optional<Json> compare_values(const Checkpoint& a, const Checkpoint& b, const TensorInfo& info,
                                   Comparison comparison, io::ProgressMeter& meter) {
  if (!info.dtype) return compare_bytes(*stored_in(a, info.name).raw, *stored_in(b, info.name).raw, meter);
  const Box all = Box::whole(info.shape);
  if (info.sparse_rank) {
    const HostSparseTensor left = a.read_sparse(info.name);
    const HostSparseTensor right = b.read_sparse(info.name);
    meter.advance(stored_in(a, info.name).bytes());
    if (left.indices != right.indices)
      return Json{{"kind", "indices"}, {"detail", "the entries are at different indices"}};
    comparison.add(left.values, right.values, 0);
    return comparison.difference(left.values.shape());
  }
  for (std::int64_t start = 0; start < all.elements(); start += piece_elements) {
    io::for_each_box_in(
        all, {start, std::min(start + piece_elements, all.elements())}, [&](const Box& box, std::int64_t position) {
          comparison.add(a.read(info.name, {.slice = box}), b.read(info.name, {.slice = box}), position);
        });
    const std::int64_t done = std::min(piece_elements, all.elements() - start);
    meter.advance(info.quantization ? done / block_size(*info.quantization) * bytes_per_block(*info.quantization)
                                    : done * size_of(*info.dtype));
  }
  return comparison.difference(info.shape);
}

/// How two tensors of one name differ, short of their values.
std::optional<Json> compare_types(const TensorInfo& a, const TensorInfo& b, bool ignore_dtype) {
  const auto differ = [](std::string_view kind, const auto& left, const auto& right) {
    return Json{{"kind", kind}, {"detail", fmt::format("{} {} against {}", kind, left, right)}};
  };
  if (a.shape != b.shape) return differ("shape", a.shape, b.shape);
  if (a.sparse_rank != b.sparse_rank)
    return differ("sparse rank", a.sparse_rank.value_or(0), b.sparse_rank.value_or(0));
  if (io::type_name(a) != io::type_name(b) && !(ignore_dtype && a.dtype && b.dtype))
    return differ("dtype", io::type_name(a), io::type_name(b));
  return std::nullopt;
}

std::string unread_text(const Json& names) {
  return names.empty()
             ? ""
             : fmt::format("Not read, being of a kind that dtensor lacks: {}. Leave them out with --exclude.\n",
                           printable(detail::join(names.get<std::vector<std::string>>(), ", ")));
}

Status status_of(const Json& faults, const Json& unread) {
  return !faults.empty() ? Status::fault_found : !unread.empty() ? Status::error : Status::success;
}

void require_some_chosen(std::size_t chosen, const Arguments& arguments) {
  if (chosen == 0 && arguments.has("exclude")) throw Error("that leaves no tensor to read. Leave out fewer.");
}

}  // namespace

Outcome inspect(const Arguments& arguments) {
  const Checkpoint file(arguments.paths[0]);
  const std::vector<TensorInfo> tensors = chosen_tensors(arguments, file);
  const std::int64_t bytes = total_bytes(file, tensors);
  const Metadata metadata = metadata_text(file);
  Json json = {{"path", file.path()},
               {"format", to_string(file.format())},
               {"bytes", bytes},
               {"metadata", metadata},
               {"tensors", Json::array()}};
  std::vector<std::vector<std::string>> rows;
  for (const TensorInfo& info : tensors) {
    const io::StoredTensor& stored = stored_in(file, info.name);
    json["tensors"].push_back(json_of(stored));
    rows.push_back({info.name, io::type_name(info), to_string(info.shape),
                    is_readable(stored) ? bytes_text(stored.bytes()) : "", note_on(info)});
  }
  std::string text = table_text(rows);
  for (const auto& [key, value] : metadata) text += printable(fmt::format("metadata {}: {}", key, value)) + "\n";
  return {json, text + fmt::format("{} in {} format, {}\n", counted(tensors.size(), "tensor"), file.format(),
                                   bytes_text(bytes))};
}

Outcome verify(const Arguments& arguments) {
  const Checkpoint file(arguments.paths[0]);
  const std::vector<TensorInfo> tensors = chosen_tensors(arguments, file);
  require_some_chosen(tensors.size(), arguments);
  const std::int64_t bytes = total_bytes(file, tensors);
  io::ProgressMeter meter(progress_for(arguments, "verified"), bytes);
  Json damaged = Json::array();
  Json unread = Json::array();
  std::string text;
  for (const TensorInfo& info : tensors) {
    if (!is_readable(stored_in(file, info.name))) {
      unread.push_back(info.name);
      continue;
    }
    try {
      io::verify_tensor(stored_in(file, info.name), meter);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::io) throw;  // A failure to read says nothing of the data.
      damaged.push_back({{"name", info.name}, {"error", error.what()}});
      text += printable(fmt::format("{}: {}", info.name, error.what())) + "\n";
    }
  }
  const bool has_checksums = file.format() == FileFormat::dtensor || file.format() == FileFormat::tensorflow;
  text += unread_text(unread) +
          fmt::format("{}, {}: {} damaged.", counted(tensors.size(), "tensor"), bytes_text(bytes), damaged.size());
  text += has_checksums ? "\n"
                        : fmt::format(" The {} format has no checksums, so only sizes were checked.\n", file.format());
  return {{{"ok", damaged.empty() && unread.empty()},
           {"tensors", tensors.size()},
           {"bytes", bytes},
           {"checksums", has_checksums},
           {"damaged", damaged},
           {"unread", unread}},
          text,
          status_of(damaged, unread)};
}

Outcome diff(const Arguments& arguments) {
  const Comparison comparison(tolerance(arguments, "atol"), tolerance(arguments, "rtol"));
  const Checkpoint a(arguments.paths[0]);
  const Checkpoint b(arguments.paths[1]);
  std::map<std::string, std::optional<Json>> found;
  std::vector<TensorInfo> comparable;
  Json unread = Json::array();
  for (const std::string& name : b.names()) {
    if (is_chosen(arguments, name)) found[name] = Json{{"kind", "only_in_b"}, {"detail", "only in " + b.path()}};
  }
  for (const TensorInfo& info : chosen_tensors(arguments, a)) {
    found[info.name] = b.contains(info.name)
                           ? compare_types(info, b.info(info.name), arguments.has("ignore-dtype"))
                           : std::optional(Json{{"kind", "only_in_a"}, {"detail", "only in " + a.path()}});
    if (found[info.name]) continue;
    const bool is_read = is_readable(stored_in(a, info.name)) && is_readable(stored_in(b, info.name));
    is_read ? comparable.push_back(info) : unread.push_back(info.name);
  }
  require_some_chosen(found.size(), arguments);
  io::ProgressMeter meter(progress_for(arguments, "compared"), total_bytes(a, comparable));
  for (const TensorInfo& info : comparable) found[info.name] = compare_values(a, b, info, comparison, meter);
  Json differences = Json::array();
  std::string text;
  for (auto& [name, difference] : found) {
    if (!difference) continue;
    (*difference)["name"] = name;
    differences.push_back(*difference);
    text += printable(name + ": " + difference->at("detail").get<std::string>()) + "\n";
  }
  text += unread_text(unread) + fmt::format("{}: {} different.\n", counted(found.size(), "tensor"), differences.size());
  return {{{"equal", differences.empty() && unread.empty()},
           {"tensors", found.size()},
           {"differences", differences},
           {"unread", unread}},
          text,
          status_of(differences, unread)};
}

}  // namespace dtensor::tool
