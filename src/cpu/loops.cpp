// Fills the table: a scalar loop for everything that lacks a vector one.
#include "cpu/loops.hpp"

#include <dtensor/graph/scalar_functions.hpp>
#include <mutex>

namespace dtensor::cpu {
namespace {

using backend::ScalarOp;

template <class T, ScalarOp op>
[[gnu::flatten]] void scalar_loop(Index count, void* out, const void* a, const void* b, const void* /*c*/) {
  const auto* x = static_cast<const T*>(a);
  const auto* y = static_cast<const T*>(backend::arity(op) == 2 ? b : a);
  for (Index i = 0; i < count; ++i) static_cast<T*>(out)[i] = backend::scalar::apply(op, x[i], y[i]);
}

template <class T, ScalarOp... ops>
void add_scalar_loops(Loops& loops) {
  ((loops.apply[ops][dtype_of<T>] = scalar_loop<T, ops>), ...);
}

template <class From, class To>
void convert_loop(Index count, void* out, const void* in, const void* /*b*/, const void* /*c*/) {
  for (Index i = 0; i < count; ++i) static_cast<To*>(out)[i] = detail::convert<To>(static_cast<const From*>(in)[i]);
}

void fill(Loops& loops, Isa isa) {
  using enum ScalarOp;
  loops.isa = isa;
  add_scalar_loops<double, remainder, floor_divide, atan2>(loops);
  add_scalar_loops<float, floor_divide>(loops);
  add_scalar_loops<std::int64_t, pow, remainder, floor_divide>(loops);
  add_scalar_loops<std::int32_t, pow, remainder, floor_divide>(loops);
  for (const DType from : all_dtypes) {
    for (const DType to : all_dtypes) {
      loops.convert[from][to] = visit_dtype(from, [&]<class From>(From) {
        return visit_dtype(to, []<class To>(To) -> BlockLoop { return convert_loop<From, To>; });
      });
    }
  }
  DTENSOR_FOR_ISA(isa, add_elementwise_loops)(loops);
  DTENSOR_FOR_ISA(isa, add_copy_loops)(loops);
  DTENSOR_FOR_ISA(isa, add_row_loops)(loops);
  DTENSOR_FOR_ISA(isa, add_sparse_loops)(loops);
}

}  // namespace

void check_each_index(Index count, const Index* indices, const Index* starts, const Index* stops) {
  for (Index i = 0; i < count; ++i) backend::scalar::check_range(indices[i], starts[i], stops[i]);
}

const Loops& loops_for(Isa isa) {
  static Table<Isa, Isa::avx512, Loops> tables;
  static Table<Isa, Isa::avx512, std::once_flag> filled;
  std::call_once(filled[isa], fill, tables[isa], isa);
  return tables[isa];
}

}  // namespace dtensor::cpu
