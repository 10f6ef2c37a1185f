// LevelDB's sorted table, in which TensorFlow keeps the index of a bundle.
#pragma once
#include <map>

#include "file.hpp"

namespace dtensor::detail::io {

using SortedTable = std::map<std::string, std::string>;

/// Checks every block's checksum. Refuses a table that would expand past `max_header_bytes`.
SortedTable parse_sorted_table(const fs::path& file, std::string_view bytes);

/// A block closes once it has `block_size` bytes.
std::string sorted_table_bytes(const SortedTable& table, std::size_t block_size = 256 << 10);

}  // namespace dtensor::detail::io
