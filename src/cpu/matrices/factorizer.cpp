#include "cpu/matrices/factorizer.hpp"

#include <complex>

namespace dtensor::cpu::matrices {
namespace {

using Complex = std::complex<double>;

/// The first part is a multiple of `unit`.
std::pair<Interval, Interval> halves(Index size, Index unit) {
  const Index middle = dense::round_up(size / 2, unit);
  return {{0, middle}, {middle, size}};
}

/// Complex columns as real ones of twice the length.
Matrix as_parts(const Matrix& m) { return {m.data, DType::f64, 2 * m.rows, m.columns, 1, 2 * m.column_stride}; }

template <class T>
std::span<T> column_of(const Matrix& m, Index column) {
  return {reinterpret_cast<T*>(m.at(0, column)), static_cast<std::size_t>(m.rows)};
}

}  // namespace

void Factorizer::copy(const Factor& from, const Matrix& to) const {
  multiplier_.copy(from.matrix.transposed(), to.transposed());
  for (Index j = 0; from.is_conjugated && is_complex(to.dtype) && j < to.columns; ++j) {
    for (Complex& z : column_of<Complex>(to, j)) z = std::conj(z);
  }
}

void Factorizer::multiply_real(const Matrix& a, const Matrix& b, const Matrix& c, bool add) const {
  constexpr double least_shared = 4e6;
  const bool is_large = static_cast<double>(c.rows * c.columns) * static_cast<double>(a.columns) >= least_shared;
  const auto down = dense::Pieces::at_most(c.rows, is_large ? 1024 : c.rows, 8);
  const auto across = dense::Pieces::at_most(c.columns, is_large ? 256 : c.columns, 8);
  context_.parallel_for(down.count() * across.count(), [&](Index piece) {
    const Interval rows = down[piece % down.count()];
    const Interval columns = across[piece / down.count()];
    multiplier_.multiply(b.column_range(columns).transposed(), a.row_range(rows).transposed(),
                         c.block(rows, columns).transposed(), {.add = add});
  });
}

void Factorizer::multiply(const Factor& a, const Matrix& b, const Matrix& c, Update update) const {
  const bool subtracts = update == Update::subtract;
  const Matrix& left = a.matrix;
  if (is_complex(c.dtype)) {
    // Each column of a, and then i times it, meets the real and then the imaginary parts in a row of b.
    const Columns doubled(c.dtype, left.rows, 2 * left.columns);
    copy(a, {doubled.data, c.dtype, left.rows, left.columns, 1, 2 * left.rows});
    for (Index j = 0; j < left.columns; ++j) {
      Complex* turned = column_of<Complex>(doubled, 2 * j + 1).data();
      for (Complex& z : column_of<Complex>(doubled, 2 * j)) {
        if (subtracts) z = -z;
        *turned++ = {-z.imag(), z.real()};
      }
    }
    return multiply_real(as_parts(doubled), as_parts(b), as_parts(c), subtracts);
  }
  if (!subtracts) return multiply_real(left, b, c, false);
  const bool negates_b = b.columns <= left.rows;
  const Matrix smaller = negates_b ? b : left;
  const Columns negated(c.dtype, smaller.rows, smaller.columns);
  copy({smaller}, negated);
  for (double& x : std::span(reinterpret_cast<double*>(negated.data), negated.rows * negated.columns)) x = -x;
  multiply_real(negates_b ? left : negated, negates_b ? negated : b, c, true);
}

void Factorizer::subtract_square(const Matrix& a, const Matrix& c) const {
  if (c.columns <= 4 * small_triangle) return multiply(adjoint(a), a, c, Update::subtract);
  const auto [first, second] = halves(c.columns, small_triangle);
  subtract_square(a.column_range(first), c.block(first, first));
  multiply(adjoint(a.column_range(first)), a.column_range(second), c.block(first, second), Update::subtract);
  subtract_square(a.column_range(second), c.block(second, second));
}

void Factorizer::cholesky(const Matrix& a) const {
  if (a.columns <= small_triangle) return small_cholesky(a);
  const auto [first, second] = halves(a.columns, small_triangle);
  cholesky(a.block(first, first));
  solve(adjoint(a.block(first, first)), a.block(first, second), {});
  subtract_square(a.block(first, second), a.block(second, second));
  cholesky(a.block(second, second));
}

void Factorizer::solve(const Factor& a, const Matrix& b, const backend::TriangularSolve& triangle) const {
  // With many columns, even small products are faster than Eigen's portable loop.
  const Index small = b.columns < small_triangle ? small_triangle : small_panel;
  if (b.rows <= small) return small_solve(a, b, triangle.lower, triangle.unit_diagonal);
  auto [first, second] = halves(b.rows, small);
  if (!triangle.lower) std::swap(first, second);
  solve(a.block(first, first), b.row_range(first), triangle);
  multiply(a.block(second, first), b.row_range(first), b.row_range(second), Update::subtract);
  solve(a.block(second, second), b.row_range(second), triangle);
}

void Factorizer::lu(const Matrix& a, Index* pivots) const {
  if (a.columns <= small_panel) return small_lu(a, pivots);
  const auto [first, second] = halves(a.columns, small_panel);
  const Interval below{first.stop, a.rows};
  lu(a.column_range(first), pivots);
  swap_rows(a.column_range(second), pivots, first);
  solve({a.block(first, first)}, a.block(first, second), {.unit_diagonal = true});
  multiply({a.block(below, first)}, a.block(first, second), a.block(below, second), Update::subtract);
  lu(a.block(below, second), pivots + first.stop);
  for (Index j = second.start; j < second.stop; ++j) pivots[j] += first.stop;
  swap_rows(a.column_range(first), pivots, second);
}

void Factorizer::householder(const Matrix& a, const Matrix& t, const Matrix& r) const {
  if (a.columns <= small_panel) return small_householder(a, t, r);
  const auto [first, second] = halves(a.columns, small_panel);
  const Interval below{first.stop, a.rows};
  const Matrix v = a.column_range(first);
  householder(v, t.block(first, first), r.block(first, first));

  const Columns dots(a.dtype, first.size(), second.size());
  const Columns weights(a.dtype, first.size(), second.size());
  multiply(adjoint(v), a.column_range(second), dots, Update::assign);
  multiply(adjoint(t.block(first, first)), dots, weights, Update::assign);
  multiply({v}, weights, a.column_range(second), Update::subtract);
  copy({a.block(first, second)}, r.block(first, second));
  clear_columns(a.block(first, second));
  householder(a.block(below, second), t.block(second, second), r.block(second, second));

  multiply(adjoint(v.row_range(below)), a.block(below, second), dots, Update::assign);
  multiply({t.block(first, first)}, dots, weights, Update::assign);
  multiply({weights}, t.block(second, second), t.block(first, second), Update::subtract);
}

/// Jacobi's method is accurate but slow, unless its matrix is nearly diagonal. The eigenvectors of aᴴ a, and then a QR
/// factorization, make it so. Both are unitary however inexact they are as guesses, so they cost no accuracy.
void Factorizer::svd(const Matrix& a, double* values, const Matrix& v) const {
  const Index n = a.columns;
  if (n <= small_panel) return small_svd(a, values, v);
  const int exponent = normalize(a);
  const Columns guess(a.dtype, n, n);
  const Columns reflectors(a.dtype, n, n);
  const Columns t(a.dtype, n, n);
  const Columns turn(a.dtype, n, n);
  multiply(adjoint(a), a, v, Update::assign);
  eigh(v, values);
  copy({{v.at(0, n - 1), v.dtype, n, n, 1, -n}}, guess);
  multiply({a}, guess, reflectors, Update::assign);
  clear_columns(t);
  clear_columns(a);
  householder(reflectors, t, a);
  small_svd(a, values, turn);
  multiply({guess}, turn, v, Update::assign);
  multiply(adjoint(reflectors), a, guess, Update::assign);
  multiply({t}, guess, turn, Update::assign);
  multiply({reflectors}, turn, a, Update::subtract);
  for (double& value : std::span(values, n)) value = std::ldexp(value, exponent);
}

}  // namespace dtensor::cpu::matrices
