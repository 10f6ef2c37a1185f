// A dense tensor that is split over a mesh.
#pragma once
#include <dtensor/core/host_tensor.hpp>
#include <dtensor/runtime/runtime.hpp>
#include <dtensor/sharding/layout.hpp>

namespace dtensor {
namespace detail {

struct TensorState;

/// What every tensor is, whatever its backend: stored shards, or a value in a function that is being traced.
class AnyTensor {
 public:
  AnyTensor() = default;
  explicit AnyTensor(std::shared_ptr<const TensorState> state) : state_(std::move(state)) {}

  /// False for a default-constructed tensor, on which everything else throws Error.
  [[nodiscard]] bool has_value() const { return state_ != nullptr; }
  /// Whether this stands for a value inside a function that is being traced, and so has no data.
  [[nodiscard]] bool is_traced() const;

  [[nodiscard]] DType dtype() const;
  /// The global shape.
  [[nodiscard]] const Shape& shape() const;
  [[nodiscard]] int rank() const { return shape().rank(); }
  /// The size of one dimension; negative ones count from the end.
  [[nodiscard]] std::int64_t size(int axis) const { return shape()[axis]; }
  /// How many leading dimensions a sparse tensor indexes; 0 for a dense one.
  [[nodiscard]] int sparse_rank() const;
  /// While tracing, only arguments and results of `relayout` have a layout yet; others throw Error.
  [[nodiscard]] const Layout& layout() const;
  /// Throws Error for a traced value that was computed from numbers alone, which has none yet.
  [[nodiscard]] const Mesh& mesh() const;
  [[nodiscard]] Shape local_shape(DeviceId device) const { return layout().local_shape(shape(), device); }
  [[nodiscard]] const MemoryOrder& memory_order() const;
  /// All of this tensor that shapes a plan: kind, dtype, shape, layout, mesh and memory order.
  [[nodiscard]] Fingerprint cache_key() const;

  /// The value of a replicated i32 or i64 tensor of at most `max_const_elements`; else nothing. While tracing, the
  /// arguments that it comes from become part of the function's key.
  [[nodiscard]] std::optional<HostTensor> const_value() const;

  friend const TensorState& state_of(const AnyTensor& tensor) { return tensor.state(); }
  friend bool is_only_handle(const AnyTensor& tensor) { return tensor.state_.use_count() == 1; }

 private:
  [[nodiscard]] const TensorState& state() const;

  std::shared_ptr<const TensorState> state_;
};

using AnyTensors = std::vector<AnyTensor>;

const EnginePtr& engine_of(const AnyTensor& tensor);

/// "f32[2,3] with layout [x,-] on mesh {x=2}".
std::string to_string(const AnyTensor& tensor);

/// Throws Error, naming `op`, if `tensor` is sparse.
const AnyTensor& require_dense(const char* op, const AnyTensor& tensor);

/// The values of a tensor that stands for a shape or for axes. Throws Error if they are not known.
Shape known_integers(const AnyTensor& tensor);

}  // namespace detail

inline constexpr int max_const_elements = max_rank;

/// A cheap, immutable handle. The same type serves eager code and code that `compile` traces.
template <Backend B>
class TensorWithLayout : public detail::AnyTensor {
 public:
  using backend_type = B;

  TensorWithLayout() = default;
  template <std::same_as<detail::AnyTensor> Any>
  explicit TensorWithLayout(Any tensor) : AnyTensor(std::move(tensor)) {}

  [[nodiscard]] Runtime<B> runtime() const { return Runtime<B>(engine_of(*this)); }
};

/// What dense tensors, sparse tensors and variables have in common.
template <class T>
concept ShardedTensor = requires(const T& tensor) {
  typename T::backend_type;
  { tensor.dtype() } -> std::same_as<DType>;
  { tensor.shape() } -> std::convertible_to<Shape>;
  { tensor.layout() } -> std::convertible_to<Layout>;
  { tensor.cache_key() } -> std::same_as<Fingerprint>;
};

namespace detail {

template <class T>
concept DenseTensor = std::is_same_v<T, TensorWithLayout<typename T::backend_type>>;

/// The summary, then each local shard with its device, box and values.
std::string debug_string(const AnyTensor& tensor);

}  // namespace detail

/// The long form of a tensor, which the format "{:?}" gives too: dtype, shape, layout, and each local shard.
template <Backend B>
std::string debug_string(const TensorWithLayout<B>& x) {
  return detail::debug_string(x);
}

}  // namespace dtensor

template <dtensor::Backend B>
inline constexpr bool dtensor::detail::is_printable<dtensor::TensorWithLayout<B>> = true;
template <dtensor::Backend B>
struct fmt::formatter<dtensor::TensorWithLayout<B>> {
  constexpr auto parse(fmt::format_parse_context& context) {
    debug = context.begin() != context.end() && *context.begin() == '?';
    return context.begin() + (debug ? 1 : 0);
  }
  template <class Context>
  auto format(const dtensor::TensorWithLayout<B>& x, Context& context) const {
    const std::string text = debug ? dtensor::debug_string(x) : dtensor::detail::to_string(x);
    return std::copy(text.begin(), text.end(), context.out());
  }

  bool debug = false;
};
