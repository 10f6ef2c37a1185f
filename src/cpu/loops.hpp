// The leaf loops from which operations are made, as a table for one instruction set. Strides count elements.
#pragma once
#include <cstdlib>
#include <dtensor/graph/expression.hpp>
#include <dtensor/sharding/reduction.hpp>

#include "cpu/isa.hpp"

namespace dtensor::cpu {

using Index = std::int64_t;

/// Where the rows and columns of a two-dimensional array are.
struct Tile {
  /// The part that starts at the given element.
  [[nodiscard]] Tile from(Index row, Index column, DType dtype) const {
    return {data + (row * row_stride + column * column_stride) * size_of(dtype), row_stride, column_stride};
  }
  /// Whether that many rows and columns lie in row-major order with no gaps.
  [[nodiscard]] bool is_dense(Index rows, Index columns) const {
    return (column_stride == 1 || columns == 1) && (rows == 1 || row_stride == columns);
  }
  /// Whether a column's elements lie closer together than a row's.
  [[nodiscard]] bool is_transposed() const { return row_stride != 0 && std::abs(row_stride) < std::abs(column_stride); }

  std::byte* data = nullptr;
  Index row_stride = 0;
  Index column_stride = 1;
};

/// out[i] = op(a[i], b[i], c[i]). `out` may be an operand of its own element size.
using BlockLoop = void (*)(Index count, void* out, const void* a, const void* b, const void* c);
using CopyLoop = void (*)(Index rows, Index columns, const Tile& from, const Tile& to);
/// Reduces rows of contiguous elements, `stride` apart, into contiguous results. Neither size is 0.
using ReduceLoop = void (*)(Index rows, Index columns, const void* in, Index stride, void* out);

/// Loops over one row of `count` > 0 floats.
struct RowLoops {
  void (*softmax)(Index count, void* out, const void* x, bool log) = nullptr;
  /// `scale` and `shift` may be null.
  void (*normalize)(Index count, void* out, const void* x, const void* scale, const void* shift, bool centered,
                    double epsilon) = nullptr;
  void (*normalize_gradient)(Index count, void* out, const void* x, const void* gradient, bool centered,
                             double epsilon) = nullptr;
};

struct SparseBlock;
using SparseLoop = void (*)(const SparseBlock& block);

/// `combine` sets each row of `by_row` to the sum of its values times their rows of `by_column`. `spread` adds each
/// value times its row of `by_row` to that of `by_column`.
struct SparseLoops {
  SparseLoop combine = nullptr;
  SparseLoop spread = nullptr;
};

/// An array indexed by an enum.
template <class Key, Key last, class Value>
struct Table {
  [[gnu::always_inline]] Value& operator[](Key key) { return values[static_cast<int>(key)]; }
  [[gnu::always_inline]] const Value& operator[](Key key) const { return values[static_cast<int>(key)]; }
  Value values[static_cast<int>(last) + 1]{};
};
template <class Value>
using ByDType = Table<DType, DType::boolean, Value>;
template <class Value>
using ByReduction = Table<backend::Reduction, backend::Reduction::min, Value>;

struct Loops {
  Isa isa = Isa::baseline;
  /// By the register type of the last operand. Conditions and the results of comparisons are i32. The commonest
  /// ops also have loops from and to the narrower dtypes.
  Table<backend::ScalarOp, backend::ScalarOp::check_range, ByDType<BlockLoop>> apply;
  /// From, then to.
  ByDType<ByDType<BlockLoop>> convert;
  ByDType<CopyLoop> copy;
  /// A result for each row, and a result for each column. By register type.
  ByReduction<ByDType<ReduceLoop>> reduce_rows;
  ByReduction<ByDType<ReduceLoop>> reduce_columns;
  /// For f64 and f32.
  ByDType<RowLoops> rows;
  ByDType<SparseLoops> sparse;
  /// As `apply`, for a few ops: the loops whose first, and whose second, operand is one element for all.
  Table<backend::ScalarOp, backend::ScalarOp::check_range, ByDType<BlockLoop>> apply_to_one[2];
};

const Loops& loops_for(Isa isa);

/// Throws Error for the first index outside its range. The kernels cannot, as they must not include Error's code.
void check_each_index(Index count, const Index* indices, const Index* starts, const Index* stops);

/// Copies and converts. The tiles do not overlap.
void copy_tile(const Loops& loops, Index rows, Index columns, DType from_dtype, const Tile& from, DType to_dtype,
               const Tile& to);

DTENSOR_DECLARE_PER_ISA(void add_elementwise_loops(Loops& loops))
DTENSOR_DECLARE_PER_ISA(void add_copy_loops(Loops& loops))
DTENSOR_DECLARE_PER_ISA(void add_row_loops(Loops& loops))
DTENSOR_DECLARE_PER_ISA(void add_sparse_loops(Loops& loops))

}  // namespace dtensor::cpu
