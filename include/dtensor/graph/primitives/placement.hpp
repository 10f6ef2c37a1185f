// The two primitives that the planner knows by name.
#pragma once
#include <dtensor/graph/graph.hpp>

namespace dtensor::detail {

/// All that a plan needs to know of a stored tensor.
struct StoredType {
  DType dtype;
  Shape shape;
  Layout layout;
  MemoryOrder order{};
  int sparse_rank = 0;

  friend bool operator==(const StoredType&, const StoredType&) = default;
  friend void hash_into(Hasher& hasher, const StoredType& type) {
    hasher.add(type.dtype, type.shape, type.layout, type.order, type.sparse_rank);
  }
};

/// The tensor that a call passes at `index`.
struct Argument final : Primitive {
  Argument(int argument_index, StoredType stored_type) : index(argument_index), type(std::move(stored_type)) {}

  [[nodiscard]] std::string_view name() const override { return "argument"; }
  void hash(Hasher& hasher) const override { hasher.add(index, type); }
  [[nodiscard]] ValueTypes infer(ValueSpan /*operands*/) const override {
    return {{type.dtype, type.shape, false, type.sparse_rank}};
  }

  int index;
  StoredType type;
};

/// Operand 0 in `layout`, or without one, laid out as operand 1 is.
struct Relayout final : Primitive {
  explicit Relayout(std::optional<Layout> target, std::optional<MemoryOrder> memory_order = std::nullopt) : layout(std::move(target)), order(std::move(memory_order)) {}

  [[nodiscard]] std::string_view name() const override { return "relayout"; }
  void hash(Hasher& hasher) const override { hasher.add(layout, order); }
  [[nodiscard]] ValueTypes infer(ValueSpan operands) const override;
  [[nodiscard]] Values vjp(const Call& call, const Backward& backward) const override;

  std::optional<Layout> layout;
  /// The order in which the result is stored, if that matters.
  std::optional<MemoryOrder> order;
};

/// Which of the call's scalars `primitive` is, if it is one.
std::optional<int> parameter_index(const Primitive& primitive);

namespace build {
Value argument(Graph& graph, int index, const StoredType& type);
}  // namespace build

}  // namespace dtensor::detail
