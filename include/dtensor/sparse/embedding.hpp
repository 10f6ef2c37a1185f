// Looking up rows of a table that may be far larger than all that is done with it.
#pragma once
#include <dtensor/sparse/tensor.hpp>

namespace dtensor {

/// How the rows of a bag of ids become one.
enum class Pooling : std::uint8_t { none, sum, mean };

constexpr std::string_view to_string(Pooling pooling) {
  constexpr std::string_view names[] = {"none", "sum", "mean"};
  return names[static_cast<int>(pooling)];
}

struct LookupOptions {
  /// Unless `none`, the last dimension of the ids lists a bag, and the result lacks it.
  Pooling pooling = Pooling::none;
  /// An id that stands for no row, and need not be in range. It reads as zeros, does not count in a mean, and gets no
  /// gradient. A bag with nothing else gives zeros.
  std::optional<std::int64_t> padding_id{};

  friend bool operator==(const LookupOptions&, const LookupOptions&) = default;
  friend void hash_into(detail::Hasher& hasher, const LookupOptions& options) {
    hasher.add(options.pooling, options.padding_id);
  }
};

namespace detail::build {

Value embedding(Value table, Value ids, const LookupOptions& options);
/// Sparse, with an entry for each row that was looked up, and laid out like `table`, which is not read.
Value embedding_gradient(Value table, Value ids, Value gradient, const LookupOptions& options);
/// `table` with the entries of `rows`, whose first dimension is indexed, in place of its own.
Value replace_rows(Value table, Value rows);

}  // namespace detail::build

/// The rows of `table` [rows, width] at integer `ids`: [ids' shape..., width]. However the table is split, only
/// ids and the rows that they name move, unless all its rows are fewer. Its gradient under `grad` is dense; see
/// `embedding_gradient`. Throws Error for an id that is out of range and not the padding id.
template <Backend B>
TensorWithLayout<B> embedding(const TensorWithLayout<B>& table, const TensorWithLayout<B>& ids,
                              const LookupOptions& options = {}, detail::Site site = {}) {
  return detail::apply<TensorWithLayout<B>>({"embedding", site}, detail::build::embedding, table, ids, options);
}

/// From the `gradient` of `embedding(table, ids, options)`, that of the table: a sparse tensor in its shape and layout,
/// with one entry for each distinct row that was looked up. Throws Error as `embedding` does, or for another shape.
template <Backend B>
SparseTensorWithLayout<B> embedding_gradient(const TensorWithLayout<B>& table, const TensorWithLayout<B>& ids,
                                             const TensorWithLayout<B>& gradient, const LookupOptions& options = {},
                                             detail::Site site = {}) {
  return detail::apply<SparseTensorWithLayout<B>>({"embedding_gradient", site}, detail::build::embedding_gradient,
                                                  table, ids, gradient, options);
}

}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::Pooling);
