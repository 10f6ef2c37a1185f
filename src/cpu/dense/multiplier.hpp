// Matrix products on one thread: cuts them into blocks that fit the caches and picks the inner loop for each.
#pragma once
#include <dtensor/core/detail/function_ref.hpp>
#include <optional>

#include "cpu/dense/routines.hpp"
#include "cpu/scratch.hpp"

namespace dtensor::cpu::dense {

class Temporary;

class Multiplier {
 public:
  // The sizes of the blocks in which products are done.
  static constexpr Index block_rows = 1026;
  static constexpr Index block_depth = 512;
  static constexpr Index block_columns = 256;

  /// Hears of each block of the result, by rows and columns, once it is final and while it is still in cache.
  using Finished = detail::FunctionRef<void(Interval, Interval)>;

  struct Options {
    /// Whether the product is added to what the result holds.
    bool add = false;
    const Finished* finished = nullptr;
    Upcoming* upcoming = nullptr;
  };

  explicit Multiplier(const Loops& loops);
  Multiplier(const Loops& loops, const Routines& routines) : loops_(loops), routines_(routines) {}

  [[nodiscard]] const Routines& routines() const { return routines_; }
  /// The elements in a vector of sums of `dtype`, and in a row of a panel.
  [[nodiscard]] Index lanes(DType dtype = DType::f32) const { return routines_.vector_bytes / sum_bytes(dtype); }
  [[nodiscard]] Index panel_width(DType dtype) const { return routines_.panel_bytes / sum_bytes(dtype); }
  [[nodiscard]] bool keeps_order() const { return loops_.keeps_order; }

  /// Copies and converts.
  void copy(const Matrix& from, const Matrix& to) const;
  /// Adds up `rows`, which are at least one, into the one row of `total`.
  void sum_rows(const Matrix& rows, const Matrix& total) const;

  /// c = a b. The operands have any strides and dtypes that widen to that of `c`, whose rows are contiguous.
  void multiply(const Matrix& a, const Matrix& b, const Matrix& c, const Options& options) const;

  /// Whether `multiply` reads `b` as it lies, once, and so is bound by memory.
  static bool is_skinny(const Matrix& a, const Matrix& b);

  /// Whether `multiply` reads `a` with no copy, for a product of so many columns.
  static bool reads_in_place(const Matrix& a, Index columns);

  /// c = a b, or c += a b, where `c` is f32 and as wide as `b`.
  void multiply(const Matrix& a, const Shifted& b, const Matrix& c, bool add) const;

 private:
  using PanelLoop = decltype(Routines::multiply_panels);

  static Index sum_bytes(DType dtype) { return size_of(detail::widened(dtype)); }
  [[nodiscard]] bool goes_by_pairs(const Matrix& a, const Matrix& b) const;
  [[nodiscard]] Matrix readable(const Matrix& a, Index columns, bool by_pairs, std::optional<Temporary>& room) const;
  [[nodiscard]] Panels pairs_of(const Matrix& b, std::optional<Scratch>& room) const;
  void multiply_skinny(const Matrix& a, const Matrix& b, const Matrix& c, bool add) const;
  void multiply_panels(const Matrix& a, const Matrix& b, const Matrix& c, const Options& options,
                       Index first_row) const;
  void multiply_block(PanelLoop loop, const Matrix& a, Panels b, const Matrix& c, bool add,
                      const Finished* finished) const;
  void multiply_integers(const Matrix& a, const Matrix& b, const Matrix& c, bool add) const;
  [[nodiscard]] Panels panels_of(const Matrix& b, Index rows, std::optional<Scratch>& room) const;
  [[nodiscard]] Pieces depth_blocks(Index depth, Index element_bytes) const;
  [[nodiscard]] Pieces column_blocks(const Matrix& c, Index steps) const;

  const Loops& loops_;
  const Routines& routines_;
};

/// A matrix in scratch memory, and so a local variable. Its rows are contiguous, and at least `stride` apart.
class Temporary : public Matrix {
 public:
  Temporary(DType type, Index row_count, Index column_count, Index stride = 0);
  /// A widened copy.
  Temporary(const Multiplier& multiplier, const Matrix& from, Index stride = 0);

 private:
  Scratch memory_;
};

/// Roughly the nanoseconds that one thread needs for a product that is summed in `dtype`.
constexpr double product_cost(DType dtype, Index rows, Index columns, Index depth) {
  const double multiplication = is_float(dtype) ? static_cast<double>(size_of(dtype)) / 160 : 0.3;
  const double per_column = static_cast<double>(rows + 8) * static_cast<double>(depth + 4) * multiplication;
  return 40 + per_column * static_cast<double>(columns);
}

/// Sets a matrix with contiguous rows to zero.
void clear(const Matrix& matrix);

}  // namespace dtensor::cpu::dense
