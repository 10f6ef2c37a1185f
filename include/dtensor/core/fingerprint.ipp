#pragma once
#ifndef XXH_INLINE_ALL
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

#include <dtensor/core/fingerprint.hpp>

namespace dtensor::detail {

DTENSOR_INLINE Fingerprint fingerprint_bytes(const void* data, std::size_t size) {
  const XXH128_hash_t hash = XXH3_128bits(data, size);
  return {hash.low64, hash.high64};
}

}  // namespace dtensor::detail
