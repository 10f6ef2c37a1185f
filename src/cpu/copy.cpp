#include "cpu/copy.hpp"

namespace dtensor::cpu {
namespace {

constexpr Index block_elements = 512;
constexpr Index least_streamed_row = 1024;

/// Through the source's register type, which is exact, and which has the vector loops.
void convert(const Loops& loops, Index count, DType from_dtype, const std::byte* from, DType to_dtype, std::byte* to) {
  const DType wide = backend::register_type(from_dtype);
  if (wide == from_dtype || wide == to_dtype) {
    return loops.convert[from_dtype][to_dtype](count, to, from, nullptr, nullptr);
  }
  alignas(64) std::byte widened[block_elements * sizeof(Index)];
  loops.convert[from_dtype][wide](count, widened, from, nullptr, nullptr);
  loops.convert[wide][to_dtype](count, to, widened, nullptr, nullptr);
}

void convert_block(const Loops& loops, Index rows, Index columns, DType from_dtype, const Tile& from, DType to_dtype,
                   const Tile& to) {
  alignas(64) std::byte gathered[block_elements * detail::largest_element];
  alignas(64) std::byte converted[block_elements * detail::largest_element];
  const std::byte* source = from.is_dense(rows, columns) ? from.data : gathered;
  std::byte* target = to.is_dense(rows, columns) ? to.data : converted;
  if (source == gathered) loops.copy[from_dtype](rows, columns, from, {gathered, columns, 1});
  convert(loops, rows * columns, from_dtype, source, to_dtype, target);
  if (target == converted) loops.copy[to_dtype](rows, columns, {converted, columns, 1}, to);
}

}  // namespace

void copy_tile(const Loops& loops, Index rows, Index columns, DType from_dtype, const Tile& from, DType to_dtype,
               const Tile& to) {
  if (rows == 0 || columns == 0) return;
  if (from_dtype == to_dtype) return loops.copy[to_dtype](rows, columns, from, to);
  if (rows > 1 && from.is_dense(rows, columns) && to.is_dense(rows, columns)) {
    return copy_tile(loops, 1, rows * columns, from_dtype, {from.data}, to_dtype, {to.data});
  }
  const Extent block = block_extent(rows, columns, block_elements, from.is_transposed() || to.is_transposed());
  for (Index r = 0; r < rows; r += block.rows) {
    for (Index c = 0; c < columns; c += block.columns) {
      convert_block(loops, std::min(block.rows, rows - r), std::min(block.columns, columns - c), from_dtype,
                    from.from(r, c, from_dtype), to_dtype, to.from(r, c, to_dtype));
    }
  }
}

Copy::Copy(const Shape& shape, DType from_dtype, const Shape& from_strides, DType to_dtype, const Shape& to_strides,
           const Loops& loops)
    : loops_(&loops),
      from_dtype_(from_dtype),
      to_dtype_(to_dtype),
      cost_(static_cast<double>(shape.elements()) * (access_cost(from_dtype) + access_cost(to_dtype))),
      tiling_(shape, {to_strides, from_strides}, access_cost(from_dtype) + access_cost(to_dtype)),
      streams_(loops.stream != nullptr && from_dtype == to_dtype &&
               shape.elements() * size_of(to_dtype) >= least_streamed_bytes && tiling_.column_stride(0) == 1 &&
               tiling_.column_stride(1) == 1) {}

void Copy::run(const std::byte* from, std::byte* to, const Context& context) const {
  context.parallel_for(tiling_.chunks(), [&](Index chunk) {
    tiling_.for_each_tile(chunk, [&](Index rows, Index columns, const Offsets& offsets) {
      const Tile source = tiling_.tile(1, const_cast<std::byte*>(from), from_dtype_, offsets);
      const Tile target = tiling_.tile(0, to, to_dtype_, offsets);
      const Index size = size_of(to_dtype_);
      if (streams_ && columns * size >= least_streamed_row) {
        return loops_->stream(rows, columns * size, {source.data, source.row_stride * size},
                              {target.data, target.row_stride * size});
      }
      copy_tile(*loops_, rows, columns, from_dtype_, source, to_dtype_, target);
    });
  });
}

}  // namespace dtensor::cpu
