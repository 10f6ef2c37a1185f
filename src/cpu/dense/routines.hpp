// The inner loops of the dense kernels, which are compiled once for each instruction set.
//
// They see only the fields of their arguments: a member function compiled for one instruction set could be the copy
// that the linker keeps for all.
#pragma once
#include "cpu/dense/upcoming.hpp"

namespace dtensor::cpu::dense {

/// Rows of the block of results that the inner loop holds in registers.
inline constexpr Index register_rows = 6;
/// Products with at most this many rows stream their second operand instead of packing it.
inline constexpr Index skinny_rows = 4;

/// Fetches the block of `b` that is packed next, a few lines at each step of the inner loop, so that packing never
/// waits for memory. That is why no packed copy of a model's weights has to be kept.
struct Lookahead {
  static constexpr Index lines = 256;
  /// The steps through the depth in which two lines are fetched.
  static constexpr int steps_per_pair = 4;

  /// After `delay` blocks of results in registers, each fetches the lines at `pairs` pairs of offsets from here, and
  /// moves `at` on by `step`.
  const std::byte* at;
  const std::int32_t* offsets;
  Index pairs;
  Index step;
  Index delay;
};

/// An f32 or f64 matrix cut into panels whose rows have `Routines::panel_bytes`. Its rows can be read up to a whole
/// vector.
struct Panels {
  const void* data = nullptr;
  Index row_stride = 0;
  Index panel_stride = 0;
  /// What to fetch meanwhile, if anything.
  Lookahead* next = nullptr;
  Upcoming* upcoming = nullptr;
  /// If set, the panels are yet to be written, from this matrix of whole panels with contiguous rows. The first rows of
  /// `a`, at least `least_packing_rows`, read it and write them as they go, which takes no time of its own.
  const Matrix* unpacked = nullptr;
};

inline constexpr Index least_packing_rows = 4;

/// An f32 matrix whose row k starts at `data + offsets[k]`. Its rows are whole vectors long.
struct Shifted {
  const float* data = nullptr;
  const Index* offsets = nullptr;
  Index rows = 0;
  Index columns = 0;
};

/// What attention does between its products. Rows are contiguous, and those of scores are whole vectors long.
template <class T>
struct SoftmaxSteps {
  struct Sum {
    T maximum;
    T total;
  };
  /// Replaces each score by exp(score - maximum).
  Sum (*exponentiate_row)(T* scores, Index count);
  /// Likewise down each column, for the next tile of several. It updates the running `maxima` and `totals`, and gives
  /// the `shrinks` by which other sums that were relative to the old maxima must be multiplied.
  void (*exponentiate_columns)(const Matrix& scores, T* maxima, T* totals, T* shrinks);
  /// Turns scores into weights, and the gradients of the weights, which have the same strides, into those of the
  /// scores. A weight is exp(score - top - rest). Both are 0 where the score is -inf.
  void (*differentiate_columns)(const Matrix& scores, const Matrix& gradients, const T* tops, const T* rests,
                                const T* means);
  bool (*is_finite)(const Matrix& matrix);
  /// Multiplies row i by `factors[i * step]`.
  void (*scale_rows)(const Matrix& matrix, const T* factors, Index step);
  /// For each row, the sum of the products of its elements in `a` and in `b`.
  void (*dot_rows)(const Matrix& a, const Matrix& b, T* sums);
};

inline constexpr Index winograd_products = 16;

/// What Winograd's method does around its products, in f32. Each product's array is `stride` after the one before.
struct WinogradSteps {
  /// From the nine rows of `taps` to a row for each product.
  void (*transform_taps)(const Matrix& taps, float* to, Index stride);
  /// From 16 rows for each channel to panels with a row for each channel.
  void (*transform_pixels)(const Shifted& pixels, float* panels, Index stride);
  /// From a row of whole vectors for each product, to the upper pixels of all the tiles and then the lower. Returns
  /// whether they are finite.
  bool (*transform_sums)(const Matrix& sums, float* rows);
};

struct Rotation {
  double cosine;
  double sine;
};

struct Routines {
  Index vector_bytes;
  Index panel_bytes;

  /// Copies floats to the dtype in which they are summed, with contiguous rows.
  void (*widen)(const Matrix& from, const Matrix& to);
  /// Likewise to row-major panels, the last one padded with zeros.
  void (*pack)(const Matrix& b, void* panels, Index panel_stride);
  /// Likewise, with no gaps between the panels.
  void (*pack_shifted)(const Shifted& b, float* panels);
  /// Likewise for bf16 with contiguous rows. Each element of a panel holds those of two rows.
  void (*pack_pairs)(const Matrix& b, float* panels);

  // These compute c = a b, or c += a b, where c has contiguous rows and no size is 0.

  /// All in f32, or all in f64.
  void (*multiply_panels)(const Matrix& a, const Panels& b, const Matrix& c, bool add);
  /// As `multiply_panels`, but each element of `a` and `b` holds two bf16 that follow each other along the depth.
  /// Subnormals count as zero. Null unless the processor does this faster than f32.
  void (*multiply_pairs)(const Matrix& a, const Panels& b, const Matrix& c, bool add);
  /// All in f32. It reads `b` once for each row of `a`.
  void (*multiply_shifted)(const Matrix& a, const Shifted& b, const Matrix& c, bool add);
  /// `a` has the dtype of `c`, and at most `skinny_rows` contiguous rows. `b` is contiguous along either side.
  void (*multiply_skinny)(const Matrix& a, const Matrix& b, const Matrix& c, bool add);
  /// Likewise for a `b` with contiguous rows, where each result is one chain through the depth, as in
  /// `multiply_panels`.
  void (*multiply_in_order)(const Matrix& a, const Matrix& b, const Matrix& c, bool add);

  /// Turns the row `last` of an f64 panel against the row before it, then that against the one before, and so on.
  void (*rotate)(double* last, const Rotation* rotations, Index count);

  WinogradSteps winograd;
  SoftmaxSteps<float> softmax_f32;
  SoftmaxSteps<double> softmax_f64;
};

}  // namespace dtensor::cpu::dense

namespace dtensor::cpu {

DTENSOR_DECLARE_PER_ISA(const dense::Routines& dense_routines())

}  // namespace dtensor::cpu
