// The index of a TensorFlow bundle: an entry for each tensor, and one for each slice of a tensor that is stored in
// parts.
#pragma once
#include "stored.hpp"

namespace dtensor::detail::io {

/// A start and a length for each dimension. A length of -1 means all of it.
using BundleSlice = std::vector<std::pair<std::int64_t, std::int64_t>>;

struct BundleEntry {
  /// TensorFlow's number for it.
  std::int64_t dtype = 0;
  Shape shape = {};
  std::int64_t file = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  std::uint32_t masked_crc = 0;
  /// If there are any, each has the data in an entry of its own, under `slice_key`.
  std::vector<BundleSlice> slices = {};
};

struct BundleIndex {
  std::int64_t file_count = 0;
  bool big_endian = false;
  std::map<std::string, BundleEntry> entries = {};
};

BundleIndex read_bundle_index(const fs::path& prefix);
std::string bundle_index_bytes(const BundleIndex& index);

fs::path bundle_index_path(const fs::path& prefix);
fs::path bundle_data_path(const fs::path& prefix, std::int64_t file, std::int64_t file_count);

std::string slice_key(const std::string& name, const BundleSlice& slice);
inline bool is_slice_key(std::string_view key) { return key.starts_with('\0'); }
/// For messages.
inline std::string_view tensor_name_in(const std::string& key) { return key.c_str() + (is_slice_key(key) ? 1 : 0); }

std::int64_t bundle_dtype(DType dtype);
TensorInfo bundle_tensor_info(const std::string& name, const BundleEntry& entry);

/// The box of each slice of a tensor. Throws Error if they overlap or stray outside it.
std::vector<Box> slice_boxes(const fs::path& index, const std::string& name, const BundleEntry& entry);

}  // namespace dtensor::detail::io
