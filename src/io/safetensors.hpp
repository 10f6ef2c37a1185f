// The header of a safetensors file: 8 bytes of length, then JSON that places each array in the bytes that follow.
#pragma once
#include "stored.hpp"

namespace dtensor::detail::io {

struct SafetensorsHeader {
  struct Array {
    TensorInfo info;
    /// From the start of the file.
    std::int64_t offset = 0;
  };
  std::vector<Array> arrays;
  Metadata metadata;
};

/// All bytes before the data.
std::string read_safetensors_header(const InputFile& file);

/// Throws Error unless the arrays fill the rest of the file exactly.
SafetensorsHeader parse_safetensors_header(const InputFile& file, std::string_view bytes);

/// All bytes before the data, for arrays that follow one another in the order given.
std::string safetensors_header(const std::vector<TensorInfo>& arrays, const Metadata& metadata);

/// Puts wider elements first, which keeps every array aligned.
template <class T, class DTypeOf>
void sort_for_alignment(std::vector<T>& arrays, const DTypeOf& dtype) {
  std::stable_sort(arrays.begin(), arrays.end(),
                   [&](const T& a, const T& b) { return size_of(dtype(a)) > size_of(dtype(b)); });
}

}  // namespace dtensor::detail::io
