// The order in which a shard's dimensions lie in memory.
#pragma once
#include <dtensor/core/fingerprint.hpp>
#include <functional>

namespace dtensor {

/// A permutation of the dimensions, slowest first. It never changes a result.
class MemoryOrder {
 public:
  /// Row-major at any rank.
  MemoryOrder() = default;
  /// Throws Error unless `major_to_minor` is a permutation of 0, 1, 2 and so on.
  explicit MemoryOrder(const Shape& major_to_minor);
  explicit MemoryOrder(std::initializer_list<std::int64_t> major_to_minor) : MemoryOrder(Shape(major_to_minor)) {}
  static MemoryOrder column_major(int rank);

  [[nodiscard]] bool is_row_major() const { return dims_.empty(); }
  /// Throws Error if this order is for another rank.
  [[nodiscard]] Shape major_to_minor(int rank) const;
  /// In elements, for a dense array of `shape` stored in this order.
  [[nodiscard]] Shape strides(const Shape& shape) const;

  friend bool operator==(const MemoryOrder&, const MemoryOrder&) = default;
  friend void hash_into(detail::Hasher& hasher, const MemoryOrder& order) { hasher.add(order.dims_); }
  /// "row-major", or the permutation.
  friend std::string to_string(const MemoryOrder& order) {
    return order.is_row_major() ? "row-major" : to_string(order.dims_);
  }

 private:
  Shape dims_;  // Empty for row-major.
};

/// What a device would like for a shape; the policy's second callback decides what that means.
enum class OrderPreference : std::uint8_t { none, compact, linear };

constexpr std::string_view to_string(OrderPreference preference) {
  constexpr std::string_view names[] = {"none", "compact", "linear"};
  return names[static_cast<int>(preference)];
}

/// Chooses the memory order of new tensors and of each output of a function. Both callbacks are optional. They see
/// the first shard's shape for a split tensor, else the global shape, and what they throw reaches the caller.
struct MemoryOrderPolicy {
  std::function<OrderPreference(const Shape&, DType)> preference{};
  std::function<MemoryOrder(const Shape&, DType, bool fast_memory, OrderPreference)> order{};
};

}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::MemoryOrder);
DTENSOR_FORMATTER(dtensor::OrderPreference);
