// The formats: each opens into a Catalog and has a Writer.
#pragma once
#include "stored.hpp"
#include "writer.hpp"

namespace dtensor::detail::io {

inline constexpr std::string_view index_name = "dtensor.index.json";
inline constexpr std::string_view safetensors_suffix = ".safetensors";
inline constexpr std::string_view safetensors_set_suffix = ".safetensors.index.json";
inline constexpr std::string_view npy_suffix = ".npy";
inline constexpr std::string_view bundle_suffix = ".index";

Catalog open_folder(const fs::path& folder);
Catalog open_safetensors(const fs::path& file);
Catalog open_safetensors_set(const fs::path& index);
/// A file, or a folder of them.
Catalog open_npy(const fs::path& path);
Catalog open_bundle(const fs::path& prefix);

std::unique_ptr<Writer> folder_writer(const SavePlan& plan);
std::unique_ptr<Writer> safetensors_writer(const SavePlan& plan);
std::unique_ptr<Writer> npy_writer(const SavePlan& plan);
std::unique_ptr<Writer> bundle_writer(const SavePlan& plan);
/// Leaves a bundle for each mesh position, unmerged.
std::unique_ptr<Writer> sharded_bundle_writer(const SavePlan& plan);

/// Whether a save in dtensor's format made a file of this name, other than the index.
bool is_own_file(std::string_view name);
/// Removes dtensor's own files from `folder`, the index first, and then the folder if that empties it.
void remove_checkpoint(const fs::path& folder) noexcept;

/// The prefixes of the bundles that `sharded_bundle_writer` leaves.
std::vector<std::string> bundle_prefixes(const std::string& prefix, const std::vector<TensorInfo>& tensors);
/// Makes one bundle of several, moving their data files.
void merge_bundles(const std::vector<std::string>& prefixes, const fs::path& merged, bool sync);

}  // namespace dtensor::detail::io
