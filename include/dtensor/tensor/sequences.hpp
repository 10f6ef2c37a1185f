// Variables that hold up to a fixed number of like tensors.
#pragma once
#include <dtensor/tensor/resource.hpp>
#include <tuple>

namespace dtensor {
namespace detail {

/// Throws Error for a negative capacity.
AnyVariable make_sequence(const EnginePtr& engine, ResourceKind kind, std::int64_t capacity);
std::int64_t capacity_of(const AnyVariable& variable);

void write_element(const AnyVariable& elements, Operand position, const AnyTensor& value, Site site);
AnyTensor read_element(const AnyVariable& elements, Operand position, Site site);
void push_element(const AnyVariable& elements, const AnyVariable& count, const AnyTensor& value, Site site);
AnyTensor pop_element(const AnyVariable& elements, const AnyVariable& count, Site site);
AnyTensor count_elements(const AnyVariable& count, Site site);

}  // namespace detail

/// A variable of shape [capacity, element...] that is written by position. The first write fixes the elements' dtype,
/// shape and layout. A position is an integer or a rank-0 integer tensor, and builds no new plan when it changes.
template <Backend B>
class TensorArray : public detail::AnyVariable {
 public:
  using backend_type = B;

  /// Throws Error for a negative capacity.
  TensorArray(const Runtime<B>& runtime, std::int64_t capacity)
      : AnyVariable(detail::make_sequence(engine_of(runtime), ResourceKind::tensor_array, capacity)) {}
  template <std::same_as<detail::AnyVariable> Any>
  explicit TensorArray(Any variable) : AnyVariable(std::move(variable)) {}

  [[nodiscard]] std::int64_t capacity() const { return detail::capacity_of(*this); }

  /// Throws Error, and changes nothing, for a position outside the capacity or a value unlike the first.
  void write(detail::Operand position, const TensorWithLayout<B>& value, detail::Site site = {}) const {
    detail::write_element(*this, position, value, site);
  }
  /// Zeros at a position that was never written. Throws Error before the first write.
  [[nodiscard]] TensorWithLayout<B> read(detail::Operand position, detail::Site site = {}) const {
    return TensorWithLayout<B>(detail::read_element(*this, position, site));
  }
  /// Every position, along a new first axis.
  [[nodiscard]] TensorWithLayout<B> read_all() const { return TensorWithLayout<B>(detail::read_variable(*this)); }
};

/// Last in, first out. The first push fixes the elements' dtype, shape and layout. The size is data, so one plan serves
/// every depth. Copies refer to the same stack.
template <Backend B>
class TensorStack {
 public:
  using backend_type = B;

  /// Throws Error for a negative capacity.
  TensorStack(const Runtime<B>& runtime, std::int64_t capacity)
      : elements_(detail::make_sequence(engine_of(runtime), ResourceKind::stack, capacity)),
        count_(detail::make_variable(engine_of(runtime))) {}
  TensorStack(detail::AnyVariable elements, detail::AnyVariable count)
      : elements_(std::move(elements)), count_(std::move(count)) {}

  [[nodiscard]] std::int64_t capacity() const { return detail::capacity_of(elements_); }
  /// An i64 tensor of rank 0.
  [[nodiscard]] TensorWithLayout<B> size(detail::Site site = {}) const {
    return TensorWithLayout<B>(detail::count_elements(count_, site));
  }

  /// Throws Error, and changes nothing, if the stack is full or the value is unlike the first.
  void push(const TensorWithLayout<B>& value, detail::Site site = {}) const {
    detail::push_element(elements_, count_, value, site);
  }
  /// Throws Error, and changes nothing, if the stack is empty.
  TensorWithLayout<B> pop(detail::Site site = {}) const {  // NOLINT(modernize-use-nodiscard): may only drop the top.
    return TensorWithLayout<B>(detail::pop_element(elements_, count_, site));
  }

  /// As a tree, a stack is two variables.
  auto fields() { return std::tie(elements_, count_); }
  static constexpr const char* field_names[] = {"elements", "size"};

  friend const detail::AnyVariable& elements_of(const TensorStack& stack) { return stack.elements_; }
  friend std::string to_string(const TensorStack& stack) { return detail::to_string(stack.elements_); }

 private:
  detail::AnyVariable elements_;
  detail::AnyVariable count_;
};

}  // namespace dtensor

DTENSOR_FORMATTER_FOR_EACH(dtensor::TensorArray);
DTENSOR_FORMATTER_FOR_EACH(dtensor::TensorStack);
