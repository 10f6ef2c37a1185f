#include "cpu/nest.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>

namespace dtensor::cpu {
namespace {

using detail::ceil_divide;

bool continues(const Level& outer, const Level& inner) {
  return std::ranges::equal(outer.strides, inner.strides, [&](Index a, Index b) { return a == b * inner.size; });
}

/// The level along which some array is denser than along `columns`.
std::optional<std::size_t> transposed_level(const std::vector<Level>& levels, const Level& columns) {
  for (int array = 0; array < std::ssize(columns.strides); ++array) {
    std::optional<std::size_t> best;
    Index least = std::abs(columns.strides[array]);
    for (std::size_t i = 0; i < levels.size(); ++i) {
      const Index stride = std::abs(levels[i].strides[array]);
      if (stride == 0 || stride >= least) continue;
      least = stride;
      best = i;
    }
    if (best) return best;
  }
  return std::nullopt;
}

Level take_rows(Nest& nest, const Level& columns) {
  constexpr Index tiny_tile = 64;
  const std::vector<Level>& levels = nest.levels();
  if (levels.empty()) return nest.take_innermost();
  const std::size_t level = transposed_level(levels, columns).value_or(levels.size() - 1);
  if (levels[level].size * columns.size >= tiny_tile) return nest.take(level);
  return nest.take(std::ranges::max_element(levels, {}, &Level::size) - levels.begin());
}

}  // namespace

Shape slice(const Shape& shape, int first, int last) { return std::span(shape.begin() + first, shape.begin() + last); }

Nest::Nest(const Shape& shape, const std::vector<Shape>& strides, Order order) : arrays_(strides.size()) {
  std::vector<Level> all;
  for (int d = 0; d < shape.rank(); ++d) {
    if (shape[d] == 1) continue;
    Level& level = all.emplace_back(Level{shape[d], {}});
    for (const Shape& array : strides) level.strides.push_back(array[d]);
  }
  if (order == Order::first_array) {
    // Broadcast dimensions go outermost.
    std::ranges::stable_sort(all, std::greater{}, [](const Level& level) {
      return level.strides[0] == 0 ? std::numeric_limits<Index>::max() : std::abs(level.strides[0]);
    });
  }
  for (Level& level : all) {
    if (!levels_.empty() && continues(levels_.back(), level)) {
      level.size *= levels_.back().size;
      levels_.pop_back();
    }
    levels_.push_back(std::move(level));
  }
}

Index Nest::size() const {
  Index size = 1;
  for (const Level& level : levels_) size *= level.size;
  return size;
}

Level Nest::take(std::size_t level) {
  Level taken = std::move(levels_[level]);
  levels_.erase(levels_.begin() + static_cast<std::ptrdiff_t>(level));
  return taken;
}

Level Nest::take_innermost() { return levels_.empty() ? Level{1, Offsets(arrays_, 0)} : take(levels_.size() - 1); }

void Nest::advance(Index position, Offsets& offsets) const {
  for (auto level = levels_.rbegin(); position > 0; ++level) {
    level->advance(position % level->size, offsets);
    position /= level->size;
  }
}

Tiling::Tiling(const Shape& shape, const std::vector<Shape>& strides, double cost)
    : outer_(shape, strides), columns_(outer_.take_innermost()), rows_(take_rows(outer_, columns_)) {
  if (shape.elements() == 0) return;
  constexpr Index transposed_columns = 256;
  const Index grain = std::max<Index>(items_per_chunk(cost), 1024);
  const bool transposed = transposed_level({rows_}, columns_).has_value();
  // Equal parts, and whole cache lines.
  const auto part = [](Index size, Index most, Index unit) {
    return std::min(size, ceil_divide(ceil_divide(size, ceil_divide(size, most)), unit) * unit);
  };
  tile_columns_ = part(columns_.size, transposed ? std::max(transposed_columns, grain / rows_.size) : grain, 64);
  tile_rows_ = part(rows_.size, std::max<Index>(1, grain / tile_columns_), transposed ? 32 : 1);
  tiles_ = outer_.size() * ceil_divide(rows_.size, tile_rows_) * ceil_divide(columns_.size, tile_columns_);
  tiles_per_chunk_ = std::max<Index>(1, grain / (tile_rows_ * tile_columns_));
  chunks_ = ceil_divide(tiles_, tiles_per_chunk_);
}

void Tiling::for_each_tile(Index chunk, detail::FunctionRef<void(Index, Index, const Offsets&)> visit) const {
  const Offsets zeros(rows_.strides.size(), 0);
  if (tiles_ == 1) return visit(rows_.size, columns_.size, zeros);
  const Index across = ceil_divide(columns_.size, tile_columns_);
  const Index down = ceil_divide(rows_.size, tile_rows_);
  for (Index tile = chunk * tiles_per_chunk_; tile < std::min(tiles_, (chunk + 1) * tiles_per_chunk_); ++tile) {
    const Index column = tile % across * tile_columns_;
    const Index row = tile / across % down * tile_rows_;
    Offsets offsets = zeros;
    outer_.advance(tile / across / down, offsets);
    rows_.advance(row, offsets);
    columns_.advance(column, offsets);
    visit(std::min(tile_rows_, rows_.size - row), std::min(tile_columns_, columns_.size - column), offsets);
  }
}

Extent block_extent(Index rows, Index columns, Index elements, bool transposed) {
  // A row this long is worth a block of its own, which spares gathering several.
  constexpr Index long_row = 128;
  constexpr Index transposed_rows = 16;
  if (!transposed && columns >= long_row) return {1, std::min(columns, elements)};
  const Index width = std::min(columns, transposed ? elements / std::min(rows, transposed_rows) : elements);
  return {std::min(rows, elements / width), width};
}

Index items_per_chunk(double cost) {
  constexpr double chunk_cost = 10'000;
  return static_cast<Index>(std::ceil(chunk_cost / std::max(cost, 0.01)));
}

}  // namespace dtensor::cpu
