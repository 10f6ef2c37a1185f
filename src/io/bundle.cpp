// Reads, writes and merges TensorFlow checkpoints.
#include <dtensor/sharding/layout.hpp>
#include <set>

#include "bundle_index.hpp"
#include "checksum.hpp"
#include "formats.hpp"

namespace dtensor::detail::io {
namespace {

/// Opens each data file when an entry first needs it.
class DataFiles {
 public:
  DataFiles(fs::path prefix, std::int64_t count) : prefix_(std::move(prefix)), count_(count) {}

  std::shared_ptr<Extent> locate(const BundleEntry& entry) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<const InputFile>& file = files_[entry.file];
    if (!file) file = std::make_shared<const InputFile>(bundle_data_path(prefix_, entry.file, count_));
    if (entry.offset > file->size() - entry.bytes) {
      throw_corrupt(file->path(), "it has {} bytes, too few to hold {} from byte {}", file->size(), entry.bytes,
                    entry.offset);
    }
    std::shared_ptr<Extent>& extent = extents_[{entry.file, entry.offset, entry.bytes}];
    if (!extent) (extent = std::make_shared<Extent>(file, entry.offset))->unchecked_crc = entry.masked_crc;
    return extent;
  }

 private:
  fs::path prefix_;
  std::int64_t count_;
  std::mutex mutex_;
  std::map<std::int64_t, std::shared_ptr<const InputFile>> files_;
  std::map<std::array<std::int64_t, 3>, std::shared_ptr<Extent>> extents_;
};

StoredTensor stored_tensor(const fs::path& path, const BundleIndex& index, const std::string& name,
                           const std::shared_ptr<DataFiles>& files) {
  const BundleEntry& entry = index.entries.at(name);
  StoredTensor tensor{bundle_tensor_info(name, entry)};
  if (!tensor.info.dtype) return tensor;
  tensor.dense = {*tensor.info.dtype, entry.shape, {}, index.big_endian};
  const auto add_piece = [&](const Box& box, const BundleEntry& data) {
    if (data.dtype != entry.dtype || data.shape != box.shape() || !data.slices.empty() ||
        data.bytes != checked_bytes(data.shape, tensor.dense.dtype)) {
      throw_corrupt(path, "the part {} of tensor '{}' is stored with shape {} in {} bytes", box, name, data.shape,
                    data.bytes);
    }
    tensor.dense.pieces.push_back({box, [files, data] { return files->locate(data); }});
  };
  if (entry.slices.empty()) add_piece(Box::whole(entry.shape), entry);
  const std::vector<Box> boxes = slice_boxes(path, name, entry);
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    const auto found = index.entries.find(slice_key(name, entry.slices[i]));
    if (found != index.entries.end()) add_piece(boxes[i], found->second);  // Else a load reports the gap.
  }
  return tensor;
}

/// TensorFlow cannot join f16 slices, nor any of a higher rank, and has no slice of length 0.
bool is_written_whole(const TensorInfo& info) {
  constexpr int max_sliced_rank = 8;
  return info.dtype == DType::f16 || info.shape.rank() > max_sliced_rank || info.shape.elements() == 0;
}

int position_count(const std::vector<TensorInfo>& tensors) {
  int count = 1;
  for (const TensorInfo& info : tensors) count = std::max(count, Mesh(info.mesh).size());
  return count;
}

std::string prefix_of(const std::string& prefix, int position, int count) {
  return fmt::format("{}_dev-{:0{}}-of-{}", prefix, position, fmt::formatted_size("{}", count), count);
}

BundleSlice slice_of(const Box& box, const Shape& shape) {
  BundleSlice slice;
  for (int d = 0; d < box.rank(); ++d) slice.emplace_back(box[d].start, box[d].size() == shape[d] ? -1 : box[d].size());
  return slice;
}

class BundleWriter final : public StagedWriter {
 public:
  BundleWriter(const SavePlan& plan, bool merge) : StagedWriter(plan, folder_of(plan.path)), merge_(merge) {
    refuse_metadata();
    if (!plan.path.has_filename()) throw Error("that is a folder. Add a prefix for the files, as in 'folder/ckpt'.");
    for (const SourceTensor& tensor : plan.tensors) {
      const TensorInfo& info = tensors_.emplace_back(tensor.info);
      if (info.name.empty() || is_slice_key(info.name))
        throw Error("TensorFlow reserves empty names, and those that start with a zero byte.");
      if (!is_written_whole(info)) {
        for (const SourceShard& shard : tensor.shards) arrays_[shard.position].emplace_back(&tensor.info, shard.values);
      } else if (info.shape.elements() == 0 ? plan.leads() : tensor.local_bytes() == tensor.whole().bytes()) {
        arrays_[0].emplace_back(&tensor.info, tensor.whole());
      } else if (tensor.local_bytes() > 0) {
        throw Error(ErrorCode::unsupported,
                    "TensorFlow restores {} only from one piece, but several processes hold it. Replicate it.", info);
      }
    }
    if (tensors_.empty() && plan.leads()) arrays_[0];
  }

  /// Returns the names of the bundles, each followed by a slash.
  std::string write() override {
    std::vector<std::pair<fs::path, const Arrays*>> bundles;
    std::string report;
    const int count = position_count(tensors_);
    for (const auto& [position, arrays] : arrays_) {
      // With several meshes, two processes can hold the same position.
      const std::string name = merge_ ? fmt::format("{}_{}", position, plan().processes.rank)
                                      : prefix_of(plan().path.filename(), position, count);
      bundles.emplace_back(staged(merge_ ? plan().token + name : name), &arrays);
      report += bundles.back().first.filename().native() + '/';
    }
    ProgressMeter meter(plan().options.progress, plan().local_bytes());
    parallel_for(bundles.size(), threads_for(plan().local_bytes(), plan().threads),
                 [&](std::size_t i) { write_bundle(bundles[i].first, *bundles[i].second, meter); });
    return report;
  }

  void commit(const std::vector<std::string>& reports) override {
    if (!merge_) return publish();
    std::vector<std::string> prefixes;
    for (const std::string& report : reports) {
      for (const fs::path& name : fs::path(report)) {
        if (!name.empty()) prefixes.push_back(staged(name));
      }
    }
    merge_bundles(prefixes, plan().path, plan().options.sync);
    publish();
  }

 private:
  using Arrays = std::vector<std::pair<const TensorInfo*, SourceArray>>;

  void write_bundle(const fs::path& prefix, const Arrays& arrays, ProgressMeter& meter) const {
    BundleIndex index{.file_count = 1};
    File file(bundle_data_path(prefix, 0, 1), File::Mode::create);
    std::vector<std::byte> buffer;
    std::int64_t offset = 0;
    for (const auto& [info, array] : arrays) {
      std::uint32_t crc = 0;
      for (std::int64_t i = 0; i < array.chunk_count(); ++i) {
        const std::span<const std::byte> chunk = array.chunk(i, buffer);
        crc = crc32c(chunk, crc);
        write_data(file, offset + i * chunk_bytes, chunk, plan().options.sync, meter);
      }
      const BundleEntry data{
          bundle_dtype(array.dtype()), array.box().shape(), 0, offset, array.bytes(), masked_crc(crc)};
      offset += array.bytes();
      if (data.shape == info->shape) {
        index.entries[info->name] = data;
      } else {
        const BundleSlice slice = slice_of(array.box(), info->shape);
        index.entries[info->name] = {.dtype = data.dtype, .shape = info->shape, .slices = {slice}};
        index.entries[slice_key(info->name, slice)] = data;
      }
    }
    if (plan().options.sync) file.sync();
    file.close();
    write_whole(bundle_index_path(prefix), bundle_index_bytes(index), plan().options.sync && !merge_);
  }

  bool merge_;
  std::vector<TensorInfo> tensors_;
  std::map<int, Arrays> arrays_;  // By mesh position.
};

void merge_index(BundleIndex& merged, const BundleIndex& part, const std::string& prefix) {
  if (!merged.entries.empty() && part.big_endian != merged.big_endian)
    throw Error("'{}' differs from the others in byte order.", prefix);
  for (auto [key, entry] : part.entries) {
    if (entry.slices.empty()) entry.file += merged.file_count;
    const auto [found, is_new] = merged.entries.try_emplace(key, entry);
    if (is_new) continue;
    BundleEntry& earlier = found->second;
    if (earlier.slices.empty() || entry.slices.empty() || earlier.dtype != entry.dtype ||
        earlier.shape != entry.shape) {
      throw Error("tensor '{}' of '{}' repeats or contradicts an earlier bundle's. Merge only the parts of one save.",
                  tensor_name_in(key), prefix);
    }
    earlier.slices.insert(earlier.slices.end(), entry.slices.begin(), entry.slices.end());
  }
  merged.file_count += part.file_count;
  merged.big_endian = part.big_endian;
}

}  // namespace

Catalog open_bundle(const fs::path& prefix) {
  const BundleIndex index = read_bundle_index(prefix);
  const auto files = std::make_shared<DataFiles>(prefix, index.file_count);
  Catalog catalog{.path = prefix, .format = FileFormat::tensorflow};
  for (const auto& [key, entry] : index.entries) {
    if (!is_slice_key(key)) catalog.tensors.emplace(key, stored_tensor(bundle_index_path(prefix), index, key, files));
  }
  return catalog;
}

std::unique_ptr<Writer> bundle_writer(const SavePlan& plan) { return std::make_unique<BundleWriter>(plan, true); }
std::unique_ptr<Writer> sharded_bundle_writer(const SavePlan& plan) {
  return std::make_unique<BundleWriter>(plan, false);
}

std::vector<std::string> bundle_prefixes(const std::string& prefix, const std::vector<TensorInfo>& tensors) {
  std::set<int> positions{0};
  for (const TensorInfo& info : tensors) {
    if (is_written_whole(info) || info.layout.empty()) continue;
    for (const auto& [box, position] : distinct_boxes(Layout(Mesh(info.mesh), info.layout), info.shape))
      positions.insert(position);
  }
  const int count = position_count(tensors);
  std::vector<std::string> prefixes;
  for (const int position : positions) prefixes.push_back(prefix_of(prefix, position, count));
  return prefixes;
}

void merge_bundles(const std::vector<std::string>& prefixes, const fs::path& merged, bool sync) {
  if (prefixes.empty()) throw Error("there is nothing to merge. Give at least one prefix.");
  BundleIndex index;
  std::vector<fs::path> files;
  for (const std::string& prefix : prefixes) {
    const BundleIndex part = read_bundle_index(prefix);
    for (std::int64_t file = 0; file < part.file_count; ++file)
      files.push_back(InputFile(bundle_data_path(prefix, file, part.file_count)).path());
    if (fs::path(prefix).lexically_normal() == merged.lexically_normal())
      throw Error("'{}' is both a part and the result. Merge into another prefix.", prefix);
    merge_index(index, part, prefix);
  }
  const fs::path path = bundle_index_path(merged);
  for (const auto& [name, entry] : index.entries) slice_boxes(path, name, entry);
  const fs::path folder = folder_of(merged);
  make_folder(folder, sync);
  const fs::path draft = fs::path(path) += "." + unique_token() + ".partial";
  write_whole(draft, bundle_index_bytes(index), sync);
  if (is_file(path)) discard(path);  // So that no reader takes the new data for the old.
  for (std::int64_t file = 0; file < index.file_count; ++file)
    rename_file(files[file], bundle_data_path(merged, file, index.file_count));
  rename_file(draft, path);
  if (sync) sync_folder(folder);
  for (const std::string& prefix : prefixes) discard(bundle_index_path(prefix));
  discard_stale_parts(folder, merged.filename().native() + ".data-", index.file_count);
}

}  // namespace dtensor::detail::io
