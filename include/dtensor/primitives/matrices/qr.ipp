// a = q r by Householder reflections, which keep q orthonormal whatever the condition or the rank of a.
#pragma once
#include <dtensor/primitives/matrices/primitive.hpp>

namespace dtensor::detail::build::matrices {

/// v, t and r, as `backend::Factorize` describes them. Only decompositions use it, so it needs no gradient.
struct Householder final : MatrixPrimitive {
  [[nodiscard]] std::string_view name() const override { return "householder"; }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override {
    const Value a = operands[0];
    const ValueType small{a.dtype(), batch_and(a, {width(a), width(a)})};
    return {{a.dtype(), a.shape()}, small, small};
  }
  [[nodiscard]] std::optional<backend::Kernel> kernel(const Call& /*call*/) const override {
    return backend::Factorize{backend::Factorize::Kind::householder};
  }

  /// As in LAPACK, each reflector is kept below the diagonal in the column that it clears.
  [[nodiscard]] Values decompose(ValueSpan operands, std::span<const Tiling> /*tilings*/) const override {
    const Value a = operands[0];
    const auto step = [&](Value j, ValueSpan now) -> Values {
      const Value row = row_numbers(a);
      const Value column = column_numbers(a);
      const Value below = only_where(row >= j, column_at(now[0], j));
      // What is left of a dependent column may be subnormal, and too coarse for an orthogonal reflection.
      const Value scale = one_if_zero(max(abs(below), -2, true));
      const Value x = below / scale;
      const Value alpha = row_at(x, j);
      const Value beta = -copysign(norm(x, -2, true), real(alpha));
      const Value tau = (beta - alpha) / one_if_zero(beta);
      const Value v = where(equal(row, j), number(x, 1), x / one_if_zero(alpha - beta));
      const Value dots = matmul(adjoint(v), now[0]);
      const Value kept = where(row > j, v, where(equal(row, j), beta * scale, column_at(now[0], j)));
      const Value earlier = matmul(now[1], adjoint(only_where(column < j, dots)));
      return {where(column > j, now[0] - v * (conj(tau) * dots), where(equal(column, j), kept, now[0])),
              where(equal(column, j), tau * where(equal(row_numbers(now[1]), j), number(x, 1), -earlier), now[1])};
    };
    const Value t = beside(a, full(a.graph(), batch_and(a, {width(a), width(a)}), 0, a.dtype()));
    const Values last = for_each_step(width(a), {a, t}, step);
    return {unit_lower(last[0]), last[1], triu(up_to(last[0], -2, width(a)), 0)};
  }
};

struct Reflections {
  explicit Reflections(Value a) {
    const Values results = emit_all(Householder(), {&a, 1});
    std::tie(v, t, r) = std::tuple(results[0], results[1], results[2]);
  }

  /// (1 - v t vᴴ) [top; 0].
  [[nodiscard]] Value times(Value top) const {
    // A square v is no larger than the other factors, and this order keeps the fewest of them alive.
    if (height(v) == width(v)) return top - matmul(v, matmul(matmul(t, adjoint(v)), top));
    const Value head = up_to(v, -2, width(v));
    const Value weights = -matmul(t, matmul(adjoint(head), top));
    const Value first = top + matmul(head, weights);
    return replace_at(matmul(v, weights), iota(v.graph(), {width(v)}, 0), first, v.rank() - 2);
  }

  Value v, t, r;
};

/// [..., n]: what makes the diagonal of `r` positive, and so the factors the same whatever the order of the work.
inline Value signs_of(Value r) {
  return astype(where(real(diagonal_of(r)) < 0, number(r, -1), number(r, 1)), real_dtype(r.dtype()));
}

/// Factors blocks of rows, then their r in stacks of four, and so on up a tree. On the way down each q multiplies its
/// part of the q above. Padding is rows of zeros at the bottom, which no reflection touches.
class QrTree {
 public:
  /// Takes the r of a level, and returns what its q is to be multiplied by.
  using Above = FunctionRef<Value(Value)>;

  /// Above the first level of parents, each level has devices of its own, so that none holds the factors of several.
  static Value across(Value a, const Grid& leaves, Above above, int level = 0) {
    using enum Over;
    const Grid grid = level == 0 ? leaves : leaves.thinned(level - 1, 1 << (2 * level));
    a = grid.place(a, {rows, none});
    if (grid.size() == 1) return within(a, above);
    const auto at_parents = [&](Value r) {
      const Value q = across(joined(r, grid.size() * width(a)), leaves, above, level + 1);
      return grid.place(cut(grid.place(q, {rows, none}), grid.size()), {rows, none, none});
    };
    const Value q = within(grid.place(cut(a, grid.size()), {rows, none, none}), at_parents);
    return grid.place(joined(grid.place(q, {rows, none, none}), height(a)), {rows, none});
  }

  /// On one device, where blocks that fit the cache pay.
  static Value within(Value a, Above above) {
    const std::int64_t count = block_count(height(a), width(a));
    const Reflections blocks(count > 1 ? cut(a, count) : a);
    if (count == 1) return blocks.times(above(blocks.r));
    return joined(blocks.times(cut(within(joined(blocks.r, count * width(a)), above), count)), height(a));
  }

 private:
  /// One that divides the rows, if there is one nearby, spares a padded copy.
  static std::int64_t block_count(std::int64_t m, std::int64_t n) {
    constexpr std::int64_t cached_elements = 32768;
    const std::int64_t fewest = ceil_divide(m, std::max(16 * n, cached_elements / n));
    for (std::int64_t count = fewest; count < 2 * fewest; ++count) {
      if (m % count == 0) return count;
    }
    return fewest;
  }

  static Value cut(Value a, std::int64_t count) {
    const std::int64_t rows = ceil_divide(height(a), count);
    return reshape(pad_axis(a, -2, 0, count * rows - height(a)), batch_and(a, {count, rows, width(a)}));
  }
  static Value joined(Value blocks, std::int64_t rows) { return up_to(flatten(blocks, -3, -2), -2, rows); }
};

inline Values qr_by_tree(Value a, const Grid& home) {
  using enum Over;
  Value r;
  const auto at_root = [&](Value root) {
    const Value signs = as_column(signs_of(root));
    r = triu(root * signs, 0);
    return astype(only_where(on_diagonal(root), signs), a.dtype());
  };
  const Value q = QrTree::across(a, home.with_rows(home.size()), at_root);
  return {home.place(q, {rows, columns}), home.place(r, {none, none})};
}

/// (1 - v t vᴴ) x, for a panel v[M, b, b] and tiles x[M, b, K, b].
inline Value reflected(const Grid& grid, Value v, Value t, Value x) {
  using enum Over;
  const Value dots = grid.place(product("irc,irjd->cjd", conj(v), x), {none, none, columns_then_rows});
  const Value weights = grid.place(product("ec,cjd->ejd", grid.place(t, {none, none}), dots), {none, none, columns});
  return grid.place(x - product("ire,ejd->irjd", v, weights), {none, rows, none, columns});
}

/// The devices take turns to factor a panel. Each keeps its reflections, and sends them again when q is formed.
inline Values qr_by_tiles(Value a, const Grid& home) {
  using enum Over;
  Graph& graph = a.graph();
  const std::int64_t order = std::min(height(a), width(a));
  const Tiles tiles = Tiles::of(order, home, static_cast<double>(width(a)),
                                static_cast<double>(height(a)) - static_cast<double>(order) / 2);
  const Grid& grid = tiles.grid;
  const std::int64_t b = tiles.size;
  const std::int64_t down = ceil_divide(height(a), b);
  const std::int64_t across = ceil_divide(width(a), b);
  Value rest = grid.place(tiled(a, {down, b, across, b}), {none, rows, none, columns});
  std::vector<Reflections> panels;
  Values strips;
  for (std::int64_t k = 0; k < tiles.count; ++k) {
    Reflections& panel =
        panels.emplace_back(flatten(grid.member(k).place(at(rest, -2, 0), {none, none, none}), -3, -2));
    panel.v = reshape(panel.v, batch_and(a, {down - k, b, b}));
    const Value signs = as_column(signs_of(panel.r));
    Values parts{full(graph, batch_and(a, {b, k, b}), 0, a.dtype()), expand_dims(triu(panel.r * signs, 0), -2)};
    if (k + 1 < across) {
      rest = reflected(grid, grid.place(panel.v, {none, rows, none}), adjoint(panel.t), from(rest, -2, 1));
      parts.push_back(at(rest, -4, 0) * as_column(grid.place(signs, {rows, none})));
      rest = from(rest, -4, 1);
    }
    for (Value& part : parts) part = grid.place(part, {rows, none, columns});
    strips.push_back(grid.place(concat(parts, -2), {rows, none, columns}));
  }
  const Value r =
      untiled(grid.place(stack(strips, -4), {none, rows, none, columns}), batch_and(a, {order, width(a)}), home);
  Value q;
  for (std::int64_t k = tiles.count - 1; k >= 0; --k) {
    const Value is_diagonal = is_zero(index_sum(graph, {down - k, b, 1, b}, {b, 1, 0, -1}));
    const Value signs = grid.place(signs_of(panels[k].r), {columns});
    const Value first = astype(only_where(is_diagonal, expand_dims(signs, {-4, -3, -2})), a.dtype());
    q = grid.place(q ? concat(Values{first, pad_axis(q, -4, 1, 0)}, -2) : first, {none, rows, none, columns});
    // As a transpose it is another value, so the copies that the first pass sent are not kept for this one.
    const Value v = transposed(grid.place(transposed(panels[k].v), {none, none, rows}));
    q = reflected(grid, v, panels[k].t, q);
  }
  return {untiled(q, batch_and(a, {height(a), order}), home), r};
}

/// For a matrix so wide that every device can hold q.
inline Values qr_by_first_columns(Value a, const Grid& home) {
  using enum Over;
  const Values square = qr_factors(home.place(up_to(a, -1, height(a)), {none, none}));
  const Value r =
      home.place(matmul(adjoint(square[0]), home.place(a, {none, columns_then_rows})), {none, columns_then_rows});
  // Rounding must leave neither entries below the diagonal nor a sign on it.
  return {square[0], home.place(where(on_diagonal(r), abs(r), triu(r, 0)), {rows, columns})};
}

struct Qr final : MatrixPrimitive {
  [[nodiscard]] std::string_view name() const override { return "qr"; }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override {
    const Value a = operands[0];
    const std::int64_t order = std::min(height(a), width(a));
    return {{a.dtype(), batch_and(a, {height(a), order})}, {a.dtype(), batch_and(a, {order, width(a)})}};
  }
  [[nodiscard]] std::vector<ShardingRule> other_ways(const ShardingRule& blank) const override {
    return where_they_lie(blank);
  }
  [[nodiscard]] Values decompose(ValueSpan operands, std::span<const Tiling> tilings) const override {
    const Value a = operands[0];
    const Grid grid(tilings[0]);
    const bool is_small = grid.size() == 1 && std::min(height(a), width(a)) <= widest_untiled;
    if (height(a) >= width(a)) return is_small || is_tall(a, grid) ? qr_by_tree(a, grid) : qr_by_tiles(a, grid);
    return is_small || is_tall(transposed(a), grid) ? qr_by_first_columns(a, grid) : qr_by_tiles(a, grid);
  }

  /// It exists only where the first columns, up to a square, have full rank. The rest are q times the rest of r.
  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override {
    const Value q = call.results[0];
    const Value r = up_to(call.results[1], -1, width(q));
    const Value of_r = backward.gradients[1] ? backward.gradients[1] : zeros_like(call.results[1]);
    const bool is_wide = width(of_r) > width(q);
    const Value of_rest = from(of_r, -1, width(q));
    Value of_q = backward.gradients[0];
    if (is_wide) {
      const Value through_rest = matmul(from(call.operands[0], -1, width(q)), adjoint(of_rest));
      of_q = of_q ? of_q + through_rest : through_rest;
    }
    Value inner = matmul(r, adjoint(up_to(of_r, -1, width(q))));
    if (of_q) inner = inner - matmul(adjoint(of_q), q);
    const Value turned = matmul(q, mirrored(inner));
    const Value first = right_solve(adjoint(r), of_q ? of_q + turned : turned, lower_triangle);
    return {is_wide ? concat(Values{first, matmul(q, of_rest)}, -1) : first};
  }
};

DTENSOR_INLINE Values qr_factors(Value a) { return emit_all(Qr(), {&a, 1}); }

}  // namespace dtensor::detail::build::matrices
