// XXH3 with internal linkage, so that each including file gets it in its own instruction set.
#pragma once
#define XXH_INLINE_ALL
#include <sys/uio.h>
#include <xxhash.h>

#include <cstdint>

namespace dtensor::detail::io {

static std::uint64_t xxh3_of_parts(const iovec* parts, std::size_t count) {
  if (count == 1) return XXH3_64bits(parts[0].iov_base, parts[0].iov_len);
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  for (std::size_t i = 0; i < count; ++i) XXH3_64bits_update(&state, parts[i].iov_base, parts[i].iov_len);
  return XXH3_64bits_digest(&state);
}

std::uint64_t xxh3_of_parts_avx2(const iovec* parts, std::size_t count);
std::uint64_t xxh3_of_parts_avx512(const iovec* parts, std::size_t count);

}  // namespace dtensor::detail::io
