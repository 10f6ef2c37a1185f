// How products are cut into blocks. The host includes this file too.
#pragma once

namespace tiling {

/// A block is a square of threads with this side.
constexpr int side = 16;
constexpr int threads = side * side;
/// The part of a product that it computes at once.
constexpr int rows = 2 * side;
constexpr int columns = 4 * side;
/// The columns of one query's result that a block of `AttendOne` computes.
constexpr int query_columns = 128;

}  // namespace tiling
