#include "checksum.hpp"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <cstring>

#include "xxh3_parts.hpp"

#if defined(__x86_64__)
#include <nmmintrin.h>
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#endif

namespace dtensor::detail::io {
namespace {

static_assert(std::endian::native == std::endian::little, "Files are read and written as they lie in memory.");

constexpr std::array<std::uint32_t, 256> crc_table = [] {
  constexpr std::uint32_t castagnoli = 0x82f63b78;
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
    std::uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * castagnoli);
    table[byte] = crc;
  }
  return table;
}();

/// Takes whole words off the front of `bytes`, if the processor has an instruction for them.
#if defined(__x86_64__)
[[gnu::target("sse4.2")]]
#endif
std::uint32_t
crc_of_words(std::span<const std::byte>& bytes, std::uint32_t crc) {
  std::size_t done = 0;
  for (std::uint64_t word = 0; done + sizeof word <= bytes.size(); done += sizeof word) {
    std::memcpy(&word, bytes.data() + done, sizeof word);
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("sse4.2")) break;
    crc = static_cast<std::uint32_t>(_mm_crc32_u64(crc, word));
#elif defined(__ARM_FEATURE_CRC32)
    crc = __crc32cd(crc, word);
#else
    break;
#endif
  }
  bytes = bytes.subspan(done);
  return crc;
}

}  // namespace

std::uint64_t xxh3(std::span<const iovec> parts) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return xxh3_of_parts_avx512(parts.data(), parts.size());
  if (__builtin_cpu_supports("avx2")) return xxh3_of_parts_avx2(parts.data(), parts.size());
#endif
  return xxh3_of_parts(parts.data(), parts.size());
}

std::uint64_t xxh3(std::span<const std::byte> bytes) {
  const iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  return xxh3(std::span(&part, 1));
}

std::string hash_text(std::uint64_t hash) { return fmt::format("{:016x}", hash); }

std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t so_far) {
  std::uint32_t crc = crc_of_words(bytes, ~so_far);
  for (const std::byte byte : bytes) crc = (crc >> 8U) ^ crc_table[(crc ^ static_cast<std::uint32_t>(byte)) & 0xffU];
  return ~crc;
}

std::uint32_t masked_crc(std::uint32_t crc) { return std::rotr(crc, 15) + 0xa282ead8U; }

}  // namespace dtensor::detail::io
