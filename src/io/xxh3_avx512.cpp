// Built with -mavx512f on x86-64, and called only where the processor has it.
#include "xxh3_parts.hpp"

std::uint64_t dtensor::detail::io::xxh3_of_parts_avx512(const iovec* parts, std::size_t count) {
  return xxh3_of_parts(parts, count);
}
