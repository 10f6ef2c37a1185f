// Fills the table: a plain loop for every row of the tables of dtypes and scalar functions, and then the vector ones.
#include "cpu/loops.hpp"

#include <dtensor/core/host_tensor.hpp>
#include <dtensor/graph/scalar_functions.hpp>
#include <mutex>

namespace dtensor::cpu {
namespace {

using backend::Reduction;
using backend::ScalarOp;
using backend::scalar::compute;

template <ScalarOp op, class T>
void plain_loop(Index count, void* out, const void* a, const void* b, const void* /*c*/) {
  using Result = std::conditional_t<is_comparison(op), std::int32_t, decltype(compute<op>(T{}))>;
  const auto* x = static_cast<const T*>(a);
  const auto* y = static_cast<const T*>(arity(op) == 2 ? b : a);
  for (Index i = 0; i < count; ++i) static_cast<Result*>(out)[i] = static_cast<Result>(compute<op>(x[i], y[i]));
}

template <class T>
void select_loop(Index count, void* out, const void* conditions, const void* yes, const void* no) {
  for (Index i = 0; i < count; ++i) {
    static_cast<T*>(out)[i] = static_cast<const T*>(static_cast<const std::int32_t*>(conditions)[i] != 0 ? yes : no)[i];
  }
}

template <ScalarOp op, class T, bool along_rows>
void reduce_loop(Index rows, Index columns, const void* in, Index stride, void* out) {
  for (Index r = 0; r < rows; ++r) {
    const T* row = static_cast<const T*>(in) + r * stride;
    for (Index c = 0; c < columns; ++c) {
      T& total = static_cast<T*>(out)[along_rows ? r : c];
      total = (along_rows ? c : r) == 0 ? row[c] : compute<op>(total, row[c]);
    }
  }
}

template <DType from, DType to>
void convert_loop(Index count, void* out, const void* in, const void* /*b*/, const void* /*c*/) {
  detail::convert_elements(count, from, static_cast<const std::byte*>(in), to, static_cast<std::byte*>(out));
}

template <class T, Reduction... reductions>
void add_plain_reductions(Loops& loops) {
  ((loops.reduce_rows[reductions][dtype_of<T>] = reduce_loop<scalar_op_of(reductions), T, true>), ...);
  ((loops.reduce_columns[reductions][dtype_of<T>] = reduce_loop<scalar_op_of(reductions), T, false>), ...);
}

template <class T>
void add_plain_loops(Loops& loops) {
  constexpr DType dtype = dtype_of<T>;
  for (const DType to : all_dtypes) {
    loops.convert[dtype][to] = visit_dtype(to, []<class To>(To) { return &convert_loop<dtype_of<T>, dtype_of<To>>; });
  }
  if constexpr (backend::register_type(dtype) == dtype) {
#define DTENSOR_ROW(name, ...)                             \
  if constexpr (backend::scalar::takes<ScalarOp::name, T>) \
    loops.apply[ScalarOp::name][dtype] = plain_loop<ScalarOp::name, T>;
    DTENSOR_SCALAR_FUNCTIONS(DTENSOR_ROW)
#undef DTENSOR_ROW
    loops.apply[ScalarOp::select][dtype] = select_loop<T>;
    add_plain_reductions<T, Reduction::sum, Reduction::product, Reduction::max, Reduction::min>(loops);
  }
}

/// Roughly the nanoseconds for each f32 element of a vector loop.
float vector_cost(ScalarOp op) {
  using enum ScalarOp;
  if (op == pow || op == logaddexp) return 3;
  if (op == remainder || op == fmod || op == floor_divide || op == atan2 || op == hypot) return 1;
  const bool is_series = arity(op) == 1 && detail::row_of(op).domain.below == detail::Domain::Below::made_float;
  return is_series || op == threefry || op == check_range ? 0.7F : 0.04F;
}

const Loops& plain_loops() {
  static const Loops loops = [] {
    Loops all;
    for (const DType dtype : all_dtypes) visit_dtype(dtype, [&]<class T>(T) { add_plain_loops<T>(all); });
    return all;
  }();
  return loops;
}

void fill(Loops& loops, Isa isa, bool keeps_order) {
  constexpr float plain_cost = 5;
  loops = plain_loops();
  loops.isa = isa;
  loops.keeps_order = keeps_order;
  DTENSOR_FOR_ISA(isa, add_elementwise_loops)(loops);
  DTENSOR_FOR_ISA(isa, add_function_loops)(loops);
  DTENSOR_FOR_ISA(isa, add_division_loops)(loops);
  DTENSOR_FOR_ISA(isa, add_chain_loops)(loops);
  DTENSOR_FOR_ISA(isa, add_copy_loops)(loops);
  DTENSOR_FOR_ISA(isa, add_row_loops)(loops);
  DTENSOR_FOR_ISA(isa, add_sparse_loops)(loops);
  DTENSOR_FOR_ISA(isa, add_complex_loops)(loops);
  if (keeps_order) {
    DTENSOR_FOR_ISA(isa, add_ordered_loops)(loops);
    add_plain_reductions<std::complex<float>, Reduction::sum, Reduction::product>(loops);
    add_plain_reductions<std::complex<double>, Reduction::sum, Reduction::product>(loops);
  }
  for (const DType dtype : all_dtypes) {
    for (const DType other : all_dtypes) {
      if (loops.copy[dtype] == nullptr && size_of(other) == size_of(dtype)) loops.copy[dtype] = loops.copy[other];
    }
    for (const ScalarOp op : backend::all_scalar_ops) {
      const float cost = loops.apply[op][dtype] == plain_loop_for(op, dtype) ? plain_cost : vector_cost(op);
      loops.cost[op][dtype] = is_complex(dtype) ? 4 * cost : cost;
    }
  }
}

}  // namespace

void check_each_index(Index count, const Index* indices, const Index* starts, const Index* stops) {
  for (Index i = 0; i < count; ++i) backend::scalar::check_range(indices[i], starts[i], stops[i]);
}

void exponentiate_exactly(double* parts) {
  const std::complex<double> value = std::exp(std::complex(parts[0], parts[1]));
  parts[0] = value.real();
  parts[1] = value.imag();
}

BlockLoop plain_loop_for(ScalarOp op, DType dtype) { return plain_loops().apply[op][dtype]; }

const Loops& loops_for(Isa isa, bool keeps_order) {
  constexpr std::size_t isas = 3;
  static Table<bool, 2, Table<Isa, isas, Loops>> tables;
  static Table<bool, 2, Table<Isa, isas, std::once_flag>> filled;
  std::call_once(filled[keeps_order][isa], fill, tables[keeps_order][isa], isa, keeps_order);
  return tables[keeps_order][isa];
}

}  // namespace dtensor::cpu
