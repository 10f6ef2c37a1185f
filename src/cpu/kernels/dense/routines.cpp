// The table of dense inner loops, and those of them that attention alone needs.
#include "cpu/kernels/dense/leaves.hpp"
#include "cpu/kernels/vector_math.hpp"

namespace dtensor::cpu::DTENSOR_ISA {
namespace {

/// Passes over a NaN in `candidate`, which still reaches the result through its exponential.
template <class V>
DTENSOR_SIMD V larger(V best, V candidate) {
  return larger_or(candidate, best);
}

/// What to take off scores whose maximum this is. Scores that are all hidden so far must give zeros, not NaN.
template <class V>
DTENSOR_SIMD V shift_for(V largest) {
  return largest == -FloatTraits<V>::infinity ? V{} : largest;
}

template <class T>
typename dense::SoftmaxSteps<T>::Sum exponentiate_row(T* scores, Index count) {
  using V = Vector<T>;
  V largest = splat<V>(-FloatTraits<V>::infinity);
  for (Index j = 0; j < count; j += lanes<T>) largest = larger(largest, load<V>(scores + j));
  const V shift = shift_for(splat<V>(maximum_of_lanes(largest)));
  V total{};
  for (Index j = 0; j < count; j += lanes<T>) {
    const V weights = quick_exp(load<V>(scores + j) - shift);
    store(scores + j, weights);
    total += weights;
  }
  return {shift[0], sum_of_lanes(total)};
}

template <class T>
void exponentiate_columns(const Matrix& scores, T* maxima, T* totals, T* shrinks) {
  using V = Vector<T>;
  const Index stride = scores.row_stride;
  const Index end = scores.rows * stride;
  for (Index j = 0; j < scores.columns; j += lanes<T>) {
    T* const column = reinterpret_cast<T*>(scores.data) + j;
    const V before = load<V>(maxima + j);
    V largest = before;
    V other = before;
#pragma GCC unroll 2
    for (Index at = 0, back = end - stride; at <= back; at += stride, back -= stride) {
      largest = larger(largest, load<V>(column + at));
      other = larger(other, load<V>(column + back));
    }
    largest = larger(largest, other);
    const V shift = shift_for(largest);
    V total{};
#pragma GCC unroll 4
    for (Index at = 0; at < end; at += stride) {
      const V weights = quick_exp(load<V>(column + at) - shift);
      store(column + at, weights);
      total += weights;
    }
    const V shrink = quick_exp(before - shift);
    store(maxima + j, largest);
    store(totals + j, multiply_add(load<V>(totals + j), shrink, total));
    store(shrinks + j, shrink);
  }
}

template <class T>
void differentiate_columns(const Matrix& scores, const Matrix& gradients, const T* tops, const T* rests,
                           const T* means) {
  using V = Vector<T>;
  const Index columns = scores.columns;
  for (Index i = 0; i < scores.rows; ++i) {
    T* const row = reinterpret_cast<T*>(scores.data) + i * scores.row_stride;
    T* const slopes = reinterpret_cast<T*>(gradients.data) + i * scores.row_stride;
    for (Index j = 0; j < columns; j += lanes<T>) {
      const V score = load<V>(row + j);
      const V weights = quick_exp(score - load<V>(tops + j) - load<V>(rests + j));
      const auto is_hidden = score == -FloatTraits<V>::infinity;
      store(row + j, is_hidden ? V{} : weights);
      store(slopes + j, is_hidden ? V{} : weights * (load<V>(slopes + j) - load<V>(means + j)));
    }
  }
}

template <class T>
bool is_finite(const Matrix& matrix) {
  using V = Vector<T>;
  BitsOf<V> strays{};
  for (Index i = 0; i < matrix.rows; ++i) {
    const T* const row = reinterpret_cast<const T*>(matrix.data) + i * matrix.row_stride;
    for_each_vector<lanes<T>>(matrix.columns, [&](Index j, Index count) DTENSOR_BODY {
      strays |= bits_as<BitsOf<V>>(load<V>(row + j, count) * T{0});
    });
  }
  return !any_lane(bits_as<V>(strays) != V{});
}

template <class T>
void scale_rows(const Matrix& matrix, const T* factors, Index step) {
  const Index columns = matrix.columns;
  const Index stride = matrix.row_stride;
  T* row = reinterpret_cast<T*>(matrix.data);
  for (Index left = matrix.rows; left > 0; --left, row += stride, factors += step) {
    const T factor = *factors;
    if (factor == 1) continue;
    for_each_vector<lanes<T>>(columns, [&](Index j, Index count) DTENSOR_BODY {
      store(row + j, load<Vector<T>>(row + j, count) * factor, count);
    });
  }
}

template <class T>
void dot_rows(const Matrix& a, const Matrix& b, T* sums) {
  using V = Vector<T>;
  for (Index i = 0; i < a.rows; ++i) {
    const T* const left = reinterpret_cast<const T*>(a.data) + i * a.row_stride;
    const T* const right = reinterpret_cast<const T*>(b.data) + i * b.row_stride;
    V sum{};
    for_each_vector<lanes<T>>(a.columns, [&](Index j, Index count) DTENSOR_BODY {
      sum = multiply_add(load<V>(left + j, count), load<V>(right + j, count), sum);
    });
    sums[i] = sum_of_lanes(sum);
  }
}

template <class T>
constexpr dense::SoftmaxSteps<T> softmax_steps{exponentiate_row<T>, exponentiate_columns<T>, differentiate_columns<T>,
                                               is_finite<T>,        scale_rows<T>,           dot_rows<T>};

}  // namespace

const dense::Routines& dense_routines() {
  static const dense::Routines routines{.vector_bytes = vector_bytes,
                                        .panel_bytes = panel_vectors * vector_bytes,
                                        .widen = widen_matrix,
                                        .pack = pack_panels,
                                        .pack_shifted = pack_shifted,
                                        .pack_pairs = pack_pairs,
                                        .multiply_panels = multiply_panels,
                                        .multiply_pairs = pair_multiplier(),
                                        .multiply_shifted = multiply_shifted,
                                        .multiply_skinny = multiply_skinny,
                                        .multiply_in_order = multiply_in_order,
                                        .rotate = rotate_rows,
                                        .winograd = winograd_steps(),
                                        .softmax_f32 = softmax_steps<float>,
                                        .softmax_f64 = softmax_steps<double>};
  return routines;
}

}  // namespace dtensor::cpu::DTENSOR_ISA
