// Running a user's own code on each shard.
#pragma once
#include <dtensor/tensor/tree.hpp>
#include <functional>

namespace dtensor {

/// Where one call of a function given to `map_shards` works.
struct Shard {
  DeviceId device = 0;
  /// The global indices of its part of the first input, without the halo. It may be empty.
  Box box{};
  /// The same for every input.
  std::vector<Box> input_boxes{};
};

/// "device 1 [2:4]".
std::string to_string(const Shard& shard);

namespace detail {

struct KernelArray {
  DType dtype;
  Shape shape;
  std::byte* data;
};

/// Throws Error unless there is such an array, of `dtype` if one is given.
const KernelArray& kernel_array(const char* role, const std::vector<KernelArray>& arrays, int index,
                                std::optional<DType> dtype);

}  // namespace detail

/// The data of one shard, for a C++ kernel. Spans are row-major and last for the call. The accessors throw Error for a
/// wrong index or element type.
class KernelShard : public Shard {
 public:
  KernelShard(Shard shard, std::vector<Box> output_boxes, std::vector<detail::KernelArray> inputs,
              std::vector<detail::KernelArray> outputs)
      : Shard(std::move(shard)),
        output_boxes_(std::move(output_boxes)),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)) {}

  /// With its halo.
  template <Element T>
  [[nodiscard]] std::span<const T> input(int index = 0) const {
    return span_of<T>(detail::kernel_array("input", inputs_, index, dtype_of<T>));
  }
  [[nodiscard]] const Shape& input_shape(int index = 0) const {
    return detail::kernel_array("input", inputs_, index, {}).shape;
  }

  /// Starts as zeros.
  template <Element T>
  [[nodiscard]] std::span<T> output(int index = 0) const {
    return span_of<T>(detail::kernel_array("output", outputs_, index, dtype_of<T>));
  }
  /// The global indices of `output(index)`.
  [[nodiscard]] const Box& output_box(int index = 0) const {
    detail::kernel_array("output", outputs_, index, {});
    return output_boxes_[index];
  }

 private:
  template <class T>
  static std::span<T> span_of(const detail::KernelArray& array) {
    return {reinterpret_cast<T*>(array.data), static_cast<std::size_t>(array.shape.elements())};
  }

  std::vector<Box> output_boxes_;
  std::vector<detail::KernelArray> inputs_;
  std::vector<detail::KernelArray> outputs_;
};

/// How the shards that a function gives make one tensor: side by side along the axes that split `layout`, added up
/// along its partial axes, and equal along the rest. A shape or dtype left out is that which tensor code gives, and for
/// a kernel that of the first input.
struct ShardOutput {
  ShardOutput(Layout place) : layout(std::move(place)) {}
  ShardOutput(Layout place, DType type) : layout(std::move(place)), dtype(type) {}
  ShardOutput(Layout place, const Shape& global, std::optional<DType> type = {})
      : layout(std::move(place)), shape(global), dtype(type) {}

  Layout layout;
  std::optional<Shape> shape;
  std::optional<DType> dtype;
};

struct MapShardsOptions {
  /// For the first inputs: how many more indices a shard gets on both sides of each dimension. Past the edges of the
  /// tensor they are zeros. `{}` is no halo.
  std::vector<Shape> halos{};
};

namespace detail {

using ShardCode = FunctionRef<AnyTensors(std::span<const AnyTensor>, const Shard&)>;
using ShardKernel = std::function<void(const KernelShard&)>;

struct ShardMapping {
  AnyTensors inputs;
  std::vector<ShardOutput> outputs;
  MapShardsOptions options;
  Site site;
};

AnyTensors map_code(const ShardMapping& mapping, ShardCode code);
AnyTensors map_kernel(const ShardMapping& mapping, ShardKernel kernel);

template <class F, class... Args>
concept TensorCode = std::invocable<const F&, const Args&...> || std::invocable<const F&, const Args&..., const Shard&>;

/// `arguments(shards)` makes the arguments that `fn` takes if it is tensor code.
template <class F, class... Args>
AnyTensors map_code_or_kernel(const F& fn, const ShardMapping& mapping,
                              std::tuple<Args...> (*arguments)(std::span<const AnyTensor>)) {
  if constexpr (TensorCode<F, Args...>) {
    return map_code(mapping, [&](std::span<const AnyTensor> shards, [[maybe_unused]] const Shard& shard) {
      const auto leaves = [](const auto& result) { return tensors_of(walk_of(result)); };
      if constexpr (std::invocable<const F&, const Args&...>) {
        return leaves(std::apply(fn, arguments(shards)));
      } else {
        return leaves(std::apply(fn, std::tuple_cat(arguments(shards), std::tie(shard))));
      }
    });
  } else {
    static_assert(std::invocable<const F&, const KernelShard&>,
                  "map_shards needs a function of the inputs, then optionally a Shard; or one of a KernelShard.");
    return map_kernel(mapping, fn);
  }
}

template <class B, class F, class Arguments>
std::vector<TensorWithLayout<B>> map_shards(const F& fn, const ShardMapping& mapping, const Arguments& arguments) {
  const AnyTensors results = map_code_or_kernel(fn, mapping, +arguments);
  return std::vector<TensorWithLayout<B>>(results.begin(), results.end());
}

}  // namespace detail

/// Runs `fn` on each device's shard of the inputs, as they are laid out, and makes a tensor of its results for each of
/// `outputs`. Under a partial layout a shard is an addend, in f32 for f16 and bf16. `fn` is one of two things:
/// - Tensor code: `fn(a, b, ...)` or `fn(a, b, ..., shard)` returns a tensor or a tree. It is traced once for each
///   device, and has a gradient. A tensor that it captures is whole on each device.
/// - A kernel: `fn(const KernelShard&)` fills the outputs. It is copied, runs on several threads at once, and is
///   skipped where all outputs are empty. What it throws reaches the caller as an Error. Its gradient needs
///   `custom_gradient`.
///
/// Throws Error if the meshes differ, the results are not the shards of one tensor, or an output is replicated along an
/// axis along which an input that it depends on varies.
template <class F, Backend B, std::size_t Count>
std::vector<TensorWithLayout<B>> map_shards(const F& fn, const TensorWithLayout<B> (&inputs)[Count],
                                            const std::vector<ShardOutput>& outputs,
                                            const MapShardsOptions& options = {}, detail::Site site = {}) {
  const auto spread = [](std::span<const detail::AnyTensor> shards) {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      return std::make_tuple(TensorWithLayout<B>(shards[I])...);
    }(std::make_index_sequence<Count>());
  };
  return detail::map_shards<B>(fn, {{std::begin(inputs), std::end(inputs)}, outputs, options, site}, spread);
}

/// Likewise, and tensor code takes the shards as one vector.
template <class F, Backend B>
std::vector<TensorWithLayout<B>> map_shards(const F& fn, const std::vector<TensorWithLayout<B>>& inputs,
                                            const std::vector<ShardOutput>& outputs,
                                            const MapShardsOptions& options = {}, detail::Site site = {}) {
  const auto as_vector = [](std::span<const detail::AnyTensor> shards) {
    return std::make_tuple(std::vector<TensorWithLayout<B>>(shards.begin(), shards.end()));
  };
  return detail::map_shards<B>(fn, {{inputs.begin(), inputs.end()}, outputs, options, site}, as_vector);
}

/// Likewise for one input and one output.
template <class F, Backend B>
TensorWithLayout<B> map_shards(const F& fn, const TensorWithLayout<B>& input, const ShardOutput& output,
                               const MapShardsOptions& options = {}, detail::Site site = {}) {
  const TensorWithLayout<B> inputs[] = {input};
  return map_shards(fn, inputs, std::vector{output}, options, site)[0];
}

}  // namespace dtensor

DTENSOR_FORMATTER(dtensor::Shard);
DTENSOR_FORMATTER(dtensor::KernelShard);
