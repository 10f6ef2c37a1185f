// Saves in dtensor's format. New data files get names that no earlier save used, and renaming the index over the old
// one is the commit, so the folder holds one whole checkpoint at every moment.
#include <set>
#include <utility>

#include "checksum.hpp"
#include "formats.hpp"
#include "index.hpp"
#include "safetensors.hpp"

namespace dtensor::detail::io {
namespace {

constexpr std::string_view own_prefix = "dtensor-";
constexpr std::string_view draft_suffix = ".partial";
constexpr std::size_t token_digits = 16;

/// The token of the save that made a file, if one did. No other file is ever removed.
std::optional<std::string_view> token_in(std::string_view name) {
  if (!name.starts_with(own_prefix) || !(name.ends_with(safetensors_suffix) || name.ends_with(draft_suffix)))
    return std::nullopt;
  name.remove_prefix(own_prefix.size());
  if (name.find_first_not_of("0123456789abcdef") != token_digits) return std::nullopt;
  return name.substr(0, token_digits);
}

/// What cannot be removed now is tried again by the next save.
template <class Predicate>
void discard_own_files(const fs::path& folder, const Predicate& is_stale) noexcept {
  try {
    for (const std::string& name : names_in(folder)) {
      if (token_in(name) && is_stale(name)) discard(folder / name);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

void discard_unlisted(const fs::path& folder, const Index& index) {
  std::set<std::string> listed;
  for (const Index::DataFile& file : index.files) listed.insert(file.name);
  discard_own_files(folder, [&](const std::string& name) { return !listed.contains(name); });
}

std::optional<Index> index_if_sound(const fs::path& folder) {
  try {
    return read_index(folder);
  } catch (const Error&) {
    return std::nullopt;
  }
}

void require_checkpoint_or_empty(const fs::path& folder) {
  if (is_file(folder))
    throw Error(ErrorCode::failed_precondition, "that is a file, but a checkpoint is a folder. Use another path.");
  if (is_file(folder / index_name)) return;
  for (const std::string& name : names_in(folder)) {
    if (token_in(name) || name == "lost+found") continue;
    throw Error(ErrorCode::failed_precondition,
                "the folder holds '{}' and is not a checkpoint. Save to a new or empty folder, or to a checkpoint.",
                name);
  }
}

/// The arrays that go into one data file.
struct FilePlan {
  using Array = std::pair<std::string, const SourceArray*>;

  std::size_t number;  // In the index.
  std::vector<Array> arrays = {};
  std::int64_t bytes = 0;
};

class FolderWriter final : public Writer {
 public:
  using Writer::Writer;

  std::string write() override {
    const fs::path& folder = plan().path;
    require_checkpoint_or_empty(folder);
    made_folder_ = make_folder(folder, plan().options.sync);
    if (plan().leads()) lock_.emplace(folder, File::Mode::folder).lock();
    if (plan().processes.count == 1) discard_leftovers();

    std::map<std::string, Group> groups;
    for (const SourceTensor& tensor : plan().tensors) {
      groups[tensor.group].push_back(&tensor);
      index_.tensors[tensor.info.name] = {tensor.info, {}, tensor.stamp};
    }
    const std::optional<Index> previous = plan().previous.empty() ? std::nullopt : index_if_sound(plan().previous);
    for (const auto& [name, group] : groups) {
      if (!previous || !can_link(*previous, name, group)) {
        plan_files(name, group);
      } else if (plan().leads()) {
        link_files(*previous, group);
      }
    }
    std::int64_t bytes = 0;
    for (const FilePlan& file : files_) bytes += file.bytes;
    ProgressMeter meter(plan().options.progress, bytes);
    // One thread for each file, as file systems let only one write to a file at a time.
    parallel_for(files_.size(), threads_for(bytes, plan().threads),
                 [&](std::size_t i) { write_file(files_[i], meter); });
    if (plan().options.sync) {
      for (const FilePlan& file : files_) File(folder / index_.files[file.number].name, File::Mode::share).sync();
    }
    return index_text(index_);
  }

  void commit(const std::vector<std::string>& reports) override {
    const fs::path& folder = plan().path;
    const fs::path draft = folder / fmt::format("{}{}-index{}", own_prefix, plan().token, draft_suffix);
    Index index;
    for (const std::string& report : reports) index.merge(parse_index(draft, report));
    index.metadata = plan().options.metadata;
    write_whole(draft, index_text(index), plan().options.sync);
    // What would not load must not replace what does.
    require_complete(parse_index(draft, read_whole(draft)));
    if (plan().options.sync) sync_folder(folder);
    rename_file(draft, folder / index_name);
    committed_ = true;
    if (plan().options.sync) sync_folder(folder);
    discard_unlisted(folder, index);
  }

  void abandon() noexcept override {
    if (committed_) return;
    discard_own_files(plan().path, [&](const std::string& name) { return token_in(name) == plan().token; });
    if (made_folder_) discard(plan().path);
  }

  [[nodiscard]] fs::path report_file(int process, bool is_draft) const override {
    return plan().path /
           fmt::format("{}{}-{}-{}{}", own_prefix, plan().token, process, is_draft ? "draft" : "report", draft_suffix);
  }

 private:
  using Group = std::vector<const SourceTensor*>;

  /// Frees the space of saves that were killed. With other processes already writing, this waits for the commit.
  void discard_leftovers() const {
    const std::optional<Index> current = is_file(plan().path / index_name) ? index_if_sound(plan().path) : Index{};
    if (current) discard_unlisted(plan().path, *current);
  }

  std::size_t add_file(const std::string& group) {
    const std::string name = fmt::format("{}{}-{}-{}{}", own_prefix, plan().token, plan().processes.rank,
                                         index_.files.size(), safetensors_suffix);
    index_.files.push_back({name, 0, "", group});
    return index_.files.size() - 1;
  }

  [[nodiscard]] bool can_link(const Index& previous, const std::string& name, const Group& group) const {
    const auto is_intact = [&](const Index::Part& part) {
      const Index::DataFile& file = previous.files[part.file];
      return file.group == name && file.is_whole_in(plan().previous);
    };
    return !name.empty() && std::all_of(group.begin(), group.end(), [&](const SourceTensor* tensor) {
      const auto found = previous.tensors.find(tensor->info.name);
      return tensor->unchanged && found != previous.tensors.end() && found->second.info == tensor->info &&
             found->second.stamp == tensor->stamp &&
             std::all_of(found->second.parts.begin(), found->second.parts.end(), is_intact);
    });
  }

  void link_files(const Index& previous, const Group& group) {
    std::map<std::size_t, std::size_t> linked;
    for (const SourceTensor* tensor : group) {
      for (const Index::Part& part : previous.tensors.at(tensor->info.name).parts) {
        if (!linked.contains(part.file)) {
          const Index::DataFile& old = previous.files[part.file];
          Index::DataFile& file = index_.files[linked[part.file] = add_file(old.group)];
          file.bytes = old.bytes;
          file.header_checksum = old.header_checksum;
          link_or_copy(plan().previous / old.name, plan().path / file.name, plan().options.sync);
        }
        index_.tensors[tensor->info.name].parts.push_back({part.box, linked[part.file], part.entries});
      }
    }
  }

  /// As many files as a tensor has shards, or more for much data, so that threads can share the work.
  static std::size_t file_count(const Group& group) {
    constexpr std::int64_t most_files = 16;
    constexpr std::int64_t bytes_worth_a_file = 64 << 20;
    std::int64_t shards = 0;
    std::int64_t widest = 0;
    std::int64_t bytes = 0;
    for (const SourceTensor* tensor : group) {
      shards += std::ssize(tensor->shards);
      widest = std::max<std::int64_t>(widest, std::ssize(tensor->shards));
      bytes += tensor->local_bytes();
    }
    return std::min({most_files, shards, std::max(widest, bytes / bytes_worth_a_file)});
  }

  void plan_files(const std::string& name, const Group& group) {
    const auto first = std::ssize(files_);
    for (std::size_t left = file_count(group); left > 0; --left) files_.push_back({add_file(name)});
    for (const SourceTensor* tensor : group) {
      for (const SourceShard& shard : tensor->shards) {
        FilePlan& file =
            *std::min_element(files_.begin() + first, files_.end(), [](const FilePlan& a, const FilePlan& b) {
              return std::pair(a.bytes, a.arrays.size()) < std::pair(b.bytes, b.arrays.size());
            });
        const std::string key = part_key(tensor->info.name, shard.box);
        file.arrays.emplace_back(shard.indices ? key + values_suffix : key, &shard.values);
        if (shard.indices) file.arrays.emplace_back(key + indices_suffix, &*shard.indices);
        file.bytes += shard.bytes();
        const std::int64_t entries = shard.indices ? shard.indices->box()[0].size() : 0;
        index_.tensors[tensor->info.name].parts.push_back({shard.box, file.number, entries});
      }
    }
  }

  /// The header holds the blocks' checksums, so it is measured with blanks for them, and written last.
  void write_file(FilePlan& planned, ProgressMeter& meter) {
    sort_for_alignment(planned.arrays, [](const FilePlan::Array& array) { return array.second->dtype(); });
    std::vector<TensorInfo> arrays;
    Metadata hashes;
    for (const auto& [key, array] : planned.arrays) {
      arrays.push_back({.name = key, .dtype = array->dtype(), .shape = array->box().shape()});
      hashes[key].resize(block_hashes_length(array->bytes()), '0');
    }
    Index::DataFile& listed = index_.files[planned.number];
    std::int64_t offset = std::ssize(safetensors_header(arrays, hashes));
    listed.bytes = offset + planned.bytes;
    File file(plan().path / listed.name, File::Mode::create);
    file.reserve(listed.bytes);
    for (const auto& [key, array] : planned.arrays) {
      hashes[key] = write_array(file, offset, *array, meter);
      offset += array->bytes();
    }
    const std::string header = safetensors_header(arrays, hashes);
    listed.header_checksum = xxh3_text(header);
    file.write(0, header);
    if (plan().options.sync) file.start_sync(0, listed.bytes);
    file.close();
  }

  /// Returns the checksums. A chunk is hashed just after the kernel has copied it, while it is still in the cache. It
  /// is written in one call, since that gives it large pages in the page cache, which read back faster.
  std::string write_array(const File& file, std::int64_t offset, const SourceArray& array, ProgressMeter& meter) const {
    std::string hashes;
    std::vector<std::byte> buffer;
    for (std::int64_t i = 0; i < array.chunk_count(); ++i, offset += chunk_bytes) {
      const std::span<const std::byte> chunk = array.chunk(i, buffer);
      write_data(file, offset, chunk, plan().options.sync, meter);
      for (std::int64_t done = 0; done < std::ssize(chunk); done += block_bytes) {
        hashes += hash_text(xxh3(chunk.subspan(done, std::min(block_bytes, std::ssize(chunk) - done))));
      }
    }
    return hashes;
  }

  void require_complete(const Index& index) const {
    for (const auto& listed : index.tensors) {
      with_context([&] { return fmt::format("tensor '{}'", listed.first); },
                   [&] { require_covered(Box::whole(listed.second.info.shape), listed.second.boxes()); });
    }
    for (const Index::DataFile& file : index.files) {
      if (!is_file(plan().path / file.name)) {
        throw Error(ErrorCode::io, "'{}' was written but is not there. Save to a folder that all processes share.",
                    file.name);
      }
    }
  }

  std::optional<File> lock_;
  Index index_;
  std::vector<FilePlan> files_;
  bool made_folder_ = false;
  bool committed_ = false;
};

}  // namespace

std::unique_ptr<Writer> folder_writer(const SavePlan& plan) { return std::make_unique<FolderWriter>(plan); }

bool is_own_file(std::string_view name) { return token_in(name).has_value(); }

void remove_checkpoint(const fs::path& folder) noexcept {
  discard(folder / index_name);
  if (is_file(folder / index_name)) return;
  discard_own_files(folder, [](const std::string& /*name*/) { return true; });
  std::error_code ignored;
  if (!fs::is_symlink(folder, ignored)) discard(folder);
}

}  // namespace dtensor::detail::io
