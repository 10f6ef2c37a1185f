// A layout as a grid of blocks, for drawing.
#pragma once
#include <dtensor/sharding/layout.hpp>

namespace dtensor {
namespace detail {

/// Columns are the blocks of the last dimension, and rows those of all the others.
struct BlockGrid {
  struct Cell {
    Box box;
    /// In mesh order.
    std::vector<DeviceId> devices;
  };

  /// Keeps the first rows and columns only. Throws Error if the ranks differ.
  BlockGrid(const Shape& shape, const Layout& layout, int most_rows, int most_columns);

  std::vector<std::vector<Cell>> rows;
  /// "the first 16 x 8 of 128 x 8 blocks", or nothing if all are shown.
  std::string omitted;
};

/// "0-3,8", cut short if there are many runs.
std::string device_ranges(std::vector<DeviceId> devices);

}  // namespace detail

/// A text drawing of which device holds which box of a tensor of `shape`. Throws Error if the ranks differ.
std::string diagram(const Shape& shape, const Layout& layout);

}  // namespace dtensor
