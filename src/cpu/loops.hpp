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

/// One step of a chain of arithmetic, whose running value stays in registers.
struct Link {
  enum class Op : std::uint8_t { start, add, subtract, subtract_from, multiply };
  struct Operand {
    const std::byte* data;
    /// Whether the first element of a row stands for all.
    bool is_single;
    Index row_bytes;
  };
  static constexpr int most = 16;

  Op op;
  /// The step takes the first, or if there is a second, their rounded product.
  Operand operands[2];
};
/// `out`, whose rows are contiguous, may be an operand.
using ChainLoop = void (*)(Index rows, Index columns, const Tile& out, const Link* links, int length);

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

/// An array indexed by an enum of `count` values.
template <class Key, std::size_t count, class Value>
struct Table {
  [[gnu::always_inline]] Value& operator[](Key key) { return values[static_cast<int>(key)]; }
  [[gnu::always_inline]] const Value& operator[](Key key) const { return values[static_cast<int>(key)]; }
  Value values[count]{};
};
template <class Value>
using ByDType = Table<DType, std::size(all_dtypes), Value>;
template <class Value>
using ByReduction = Table<backend::Reduction, std::size(backend::all_reductions), Value>;
template <class Value>
using ByScalarOp = Table<backend::ScalarOp, std::size(backend::all_scalar_ops), Value>;

/// Room for one element of any dtype.
struct AnyElement {
  alignas(detail::largest_element) std::byte bytes[detail::largest_element]{};
};

struct Loops {
  Isa isa = Isa::baseline;
  /// Whether sums take the order of a reproducible runtime.
  bool keeps_order = false;
  /// By the register type of the last operand. Conditions and the results of comparisons are i32. The commonest
  /// ops also have loops from and to the narrower dtypes.
  ByScalarOp<ByDType<BlockLoop>> apply;
  /// Roughly the nanoseconds that each of those takes for an element.
  ByScalarOp<ByDType<float>> cost;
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
  ByScalarOp<ByDType<BlockLoop>> apply_to_one[2];
  /// Likewise, for results that are whole, aligned cache lines and are written past the caches.
  ByScalarOp<ByDType<BlockLoop>> apply_past_caches;
  /// Writes `size` numbers from `start` on.
  void (*count)(Index size, Index* out, Index start, Index step) = nullptr;
  /// For f64 and f32.
  ByDType<ChainLoop> chain;
  /// Copies contiguous rows of at least 64 bytes past the caches. Its sizes and strides count bytes. It may be null.
  CopyLoop stream = nullptr;
};

const Loops& loops_for(Isa isa, bool keeps_order = false);

/// The loop that takes an element at a time, for a register type.
BlockLoop plain_loop_for(backend::ScalarOp op, DType dtype);

/// Throws Error for the first index outside its range. The kernels cannot, as they must not include Error's code.
void check_each_index(Index count, const Index* indices, const Index* starts, const Index* stops);

/// Replaces the two parts of a complex number with those of its exponential. Nor may they include std::complex's code.
void exponentiate_exactly(double* parts);

/// Copies and converts. The tiles do not overlap.
void copy_tile(const Loops& loops, Index rows, Index columns, DType from_dtype, const Tile& from, DType to_dtype,
               const Tile& to);

DTENSOR_DECLARE_PER_ISA(void add_elementwise_loops(Loops& loops))
DTENSOR_DECLARE_PER_ISA(void add_function_loops(Loops& loops))
DTENSOR_DECLARE_PER_ISA(void add_division_loops(Loops& loops))
DTENSOR_DECLARE_PER_ISA(void add_chain_loops(Loops& loops))
DTENSOR_DECLARE_PER_ISA(void add_copy_loops(Loops& loops))
DTENSOR_DECLARE_PER_ISA(void add_row_loops(Loops& loops))
DTENSOR_DECLARE_PER_ISA(void add_ordered_loops(Loops& loops))
DTENSOR_DECLARE_PER_ISA(void add_sparse_loops(Loops& loops))
DTENSOR_DECLARE_PER_ISA(void add_complex_loops(Loops& loops))

}  // namespace dtensor::cpu
