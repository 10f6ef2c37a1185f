// The checksums of dtensor's and TensorFlow's files.
#pragma once
#include <sys/uio.h>

#include <cstdint>
#include <span>
#include <string>

namespace dtensor::detail::io {

/// The 64-bit XXH3 hash of `parts`, one after another.
std::uint64_t xxh3(std::span<const iovec> parts);
std::uint64_t xxh3(std::span<const std::byte> bytes);

/// 16 hexadecimal digits.
std::string hash_text(std::uint64_t hash);
inline std::string xxh3_text(std::string_view text) { return hash_text(xxh3(std::as_bytes(std::span(text)))); }

/// The CRC-32C of `bytes`, following on bytes whose CRC was `so_far`.
std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t so_far = 0);

/// The form in which TensorFlow stores a CRC.
std::uint32_t masked_crc(std::uint32_t crc);

}  // namespace dtensor::detail::io
