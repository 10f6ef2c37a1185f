// Winograd's F(2×2, 3×3): each tile of 2×2 results takes 16 multiplications for a pair of channels, and not 36.
//
// A result is made only from the pixels in its own window, and small whole numbers stay exact. The larger forms of the
// method have neither property.
#pragma once
#include "cpu/dense/operand.hpp"
#include "cpu/dense/unfolding.hpp"

namespace dtensor::cpu::dense {

class Winograd {
 public:
  /// Nothing unless it fits the window and saves time. Its arguments outlive it.
  static std::optional<Winograd> over(const Window& axes, const backend::View& source, const backend::View& result,
                                      const Multiplier& multiplier);

  /// Does one group, whose `weights` have a row for each output. Returns false if a result is not finite, since the
  /// differences that it takes would turn an infinity into NaN.
  [[nodiscard]] bool run(const Matrix& weights, Index group, const backend::Frame& frame, const Context& context) const;

 private:
  Winograd(const Window& axes, const backend::View& source, const backend::View& result, const Multiplier& multiplier);

  /// Gives `transformed` the matrix of each of the 16 products, one below the other.
  void transform(const Matrix& weights, const Matrix& transformed, const Context& context) const;
  [[nodiscard]] bool run_patch(const Image& source, const Matrix& weights, Index weight_stride, const Image& result,
                               Interval outputs, const Patch& tiles) const;

  const backend::View& source_;
  const backend::View& result_;
  const Multiplier& multiplier_;
  /// Whether the taps run backwards, as for a gradient.
  bool is_flipped_;
  /// These count tiles, whose pixels are taps.
  Patches patches_;
  ShiftedTaps pixels_;
};

}  // namespace dtensor::cpu::dense
