// The kernels that work a row at a time: Softmax, Normalize and its gradient, Scan, ArgReduce and Sort.
#include <algorithm>
#include <cmath>
#include <dtensor/graph/scalar_math.hpp>

#include "cpu/nest.hpp"
#include "cpu/operations/row_walk.hpp"

namespace dtensor::cpu {
namespace {

using backend::Task;

/// A task's first input, as rows over its last `dims` dimensions.
struct RowShape {
  explicit RowShape(const Task& task, int dims = 1)
      : dtype(backend::register_type(task.inputs[0].dtype)),
        outer_rank(task.inputs[0].shape.rank() - dims),
        length(slice(task.inputs[0].shape, outer_rank, outer_rank + dims).elements()) {}

  DType dtype;
  int outer_rank;
  Index length;
};

/// For the kernels that never see complex numbers.
template <class Visit>
auto visit_real(DType dtype, const Visit& visit) {
  return backend::visit_register_type(
      dtype, [&]<class T>(T) { return visit(typename detail::ElementOf<real_dtype(dtype_of<T>)>::Type{}); });
}

template <class T, backend::ScalarOp op>
void scan(Index length, std::byte* const* rows) {
  const auto* in = reinterpret_cast<const T*>(rows[0]);
  auto* out = reinterpret_cast<T*>(rows[1]);
  using Inexact = std::conditional_t<detail::Complex<T>, std::complex<double>, double>;
  std::conditional_t<std::is_integral_v<T>, std::uint64_t, Inexact> total = 0;
  for (Index i = 0; i < length; ++i) {
    const auto term = static_cast<decltype(total)>(in[i]);
    out[i] = static_cast<T>(
        total = op == backend::ScalarOp::multiply && i == 0 ? term : backend::scalar::compute<op>(total, term));
  }
}

/// Finds the winning block with `extreme`, and searches only that.
template <class T>
void arg_reduce(Index length, ReduceLoop extreme, bool largest, std::byte* const* rows) {
  constexpr Index block = 256;
  const auto* in = reinterpret_cast<const T*>(rows[0]);
  T best = in[0];
  Index at = 0;
  for (Index first = 0; first < length && best == best; first += block) {
    T value{};
    extreme(1, std::min(block, length - first), in + first, 0, &value);
    if (largest ? value <= best : value >= best) continue;
    best = value;
    at = first;
  }
  while (in[at] != best && in[at] == in[at]) ++at;
  *reinterpret_cast<Index*>(rows[1]) = at;
}

/// An unsigned number that orders as `value` sorts: NaN is last, and the two zeros are equal.
template <class T>
auto sort_key(T value) {
  using Key = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
  constexpr Key sign = Key{1} << (8 * sizeof(T) - 1);
  if constexpr (std::is_integral_v<T>) {
    return static_cast<Key>(value) ^ (std::is_signed_v<T> ? sign : 0);
  } else {
    const auto bits = std::bit_cast<Key>(value + 0);
    return value != value ? ~Key{0} : (bits >= sign ? ~bits : bits | sign);
  }
}

template <class Key>
struct Ranked {
  friend bool operator<(const Ranked& a, const Ranked& b) {
    return a.key != b.key ? a.key < b.key : a.position < b.position;
  }
  Key key;
  Index position;
};

/// A stable sort by one byte of the key after another. Returns whichever array holds the result.
template <class Key>
Ranked<Key>* radix_sort(Ranked<Key>* entries, Ranked<Key>* spare, Index length) {
  for (unsigned shift = 0; shift < 8 * sizeof(Key); shift += 8) {
    const auto digit = [&](const Ranked<Key>& entry) { return (entry.key >> shift) & 0xffU; };
    Index next[256]{};
    for (Index i = 0; i < length; ++i) ++next[digit(entries[i])];
    if (next[digit(entries[0])] == length) continue;
    Index start = 0;
    for (Index& count : next) count = std::exchange(start, start + count);
    for (Index i = 0; i < length; ++i) spare[next[digit(entries[i])]++] = entries[i];
    std::swap(entries, spare);
  }
  return entries;
}

template <class T>
void sort(Index length, Index k, bool descending, std::byte* const* rows) {
  using Key = decltype(sort_key(T{}));
  const auto* in = reinterpret_cast<const T*>(rows[0]);
  const Key flip = descending ? ~Key{0} : 0;
  const auto ranked = [&](Index i) { return Ranked<Key>{sort_key(in[i]) ^ flip, i}; };
  const Index held = k * 32 <= length ? k : length;
  const Scratch scratch(2 * held * static_cast<Index>(sizeof(Ranked<Key>)));
  auto* best = scratch.data<Ranked<Key>>();
  for (Index i = 0; i < held; ++i) best[i] = ranked(i);
  if (held < length) {  // A heap of the best so far, which few elements enter.
    std::make_heap(best, best + k);
    for (Index i = k; i < length; ++i) {
      if (ranked(i).key >= best[0].key) continue;
      std::pop_heap(best, best + k);
      best[k - 1] = ranked(i);
      std::push_heap(best, best + k);
    }
    std::sort_heap(best, best + k);
  } else if (length > 64) {
    best = radix_sort(best, best + length, length);
  } else {
    std::sort(best, best + length);
  }
  for (Index i = 0; i < k; ++i) {
    reinterpret_cast<T*>(rows[1])[i] = in[best[i].position];
    reinterpret_cast<Index*>(rows[2])[i] = best[i].position;
  }
}

template <backend::ScalarOp op>
OperationPtr prepare_scan(const Task& task, const Loops& loops) {
  const RowShape row(task);
  const auto loop = backend::visit_register_type(row.dtype, []<class T>(T) { return &scan<T, op>; });
  const auto body = [=](std::byte* const* rows) { loop(row.length, rows); };
  return walk_rows(task, {row.outer_rank, {row.dtype, row.dtype}, 1, body}, loops);
}

}  // namespace

OperationPtr prepare(const backend::Softmax& kernel, const Task& task, const Loops& loops) {
  const RowShape row(task);
  const auto body = [=, loop = loops.rows[row.dtype].softmax](std::byte* const* rows) {
    loop(row.length, rows[1], rows[0], kernel.log);
  };
  return walk_rows(task, {row.outer_rank, {row.dtype, row.dtype}, 0.8, body}, loops);
}

OperationPtr prepare(const backend::Normalize& kernel, const Task& task, const Loops& loops) {
  const RowShape row(task, kernel.dims);
  const std::size_t inputs = task.inputs.size();
  const auto body = [=, loop = loops.rows[row.dtype].normalize](std::byte* const* rows) {
    loop(row.length, rows[inputs], rows[0], inputs > 1 ? rows[1] : nullptr, inputs > 2 ? rows[2] : nullptr,
         kernel.centered, kernel.epsilon);
  };
  return walk_rows(task, {row.outer_rank, std::vector(inputs + 1, row.dtype), 0.3, body}, loops);
}

OperationPtr prepare(const backend::NormalizeGradient& kernel, const Task& task, const Loops& loops) {
  const RowShape row(task, kernel.forward.dims);
  const auto body = [=, loop = loops.rows[row.dtype].normalize_gradient](std::byte* const* rows) {
    loop(row.length, rows[2], rows[0], rows[1], kernel.forward.centered, kernel.forward.epsilon);
  };
  return walk_rows(task, {row.outer_rank, std::vector(3, row.dtype), 0.5, body}, loops);
}

OperationPtr prepare(const backend::Scan& /*kernel*/, const Task& task, const Loops& loops) {
  return prepare_scan<backend::ScalarOp::add>(task, loops);
}

OperationPtr prepare(const backend::RunningProduct& /*kernel*/, const Task& task, const Loops& loops) {
  return prepare_scan<backend::ScalarOp::multiply>(task, loops);
}

OperationPtr prepare(const backend::ArgReduce& kernel, const Task& task, const Loops& loops) {
  const RowShape row(task);
  const auto reduction = kernel.largest ? backend::Reduction::max : backend::Reduction::min;
  const auto loop = visit_real(row.dtype, []<class T>(T) { return &arg_reduce<T>; });
  const auto body = [=, extreme = loops.reduce_rows[reduction][row.dtype]](std::byte* const* rows) {
    loop(row.length, extreme, kernel.largest, rows);
  };
  return walk_rows(task, {row.outer_rank, {row.dtype, DType::i64}, 0.2, body}, loops);
}

OperationPtr prepare(const backend::Sort& kernel, const Task& task, const Loops& loops) {
  const RowShape row(task);
  const Index k = task.outputs[0].shape.back();
  const auto loop = visit_real(row.dtype, []<class T>(T) { return &sort<T>; });
  const auto body = [=](std::byte* const* rows) { loop(row.length, k, kernel.descending, rows); };
  const double cost = k * 32 <= row.length ? 1.5 : 15;
  return walk_rows(task, {row.outer_rank, {row.dtype, row.dtype, DType::i64}, cost, body}, loops);
}

}  // namespace dtensor::cpu
