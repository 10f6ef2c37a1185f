#pragma once
#include <dtensor/function/detail/traced_call.hpp>
#include <dtensor/function/map_shards.hpp>
#include <dtensor/graph/rewriter.hpp>
#include <dtensor/primitives/elementwise.hpp>
#include <dtensor/primitives/shards.hpp>
#include <dtensor/sharding/detail/packing.hpp>

namespace dtensor {

DTENSOR_INLINE std::string to_string(const Shard& shard) {
  return fmt::format("device {} {}", shard.device, shard.box);
}

namespace detail {

DTENSOR_INLINE const KernelArray& kernel_array(const char* role, const std::vector<KernelArray>& arrays, int index,
                                               std::optional<DType> dtype) {
  if (index < 0 || index >= std::ssize(arrays)) {
    throw Error(ErrorCode::out_of_range, "the kernel asks for {} {}, but there are {}.", role, index, arrays.size());
  }
  if (dtype && *dtype != arrays[index].dtype) {
    throw Error("the kernel asks for {} {} as {}, but it is {}. Make them agree.", role, index, *dtype,
                arrays[index].dtype);
  }
  return arrays[index];
}

inline std::vector<Box> boxes_at(const std::vector<Tiling>& tilings, int position) {
  std::vector<Box> boxes;
  for (const Tiling& tiling : tilings) boxes.push_back(tiling.box_at(position));
  return boxes;
}

inline Shard shard_at(const std::vector<Tiling>& inputs, int position) {
  return {inputs[0].mesh.devices()[position], inputs[0].box_at(position), boxes_at(inputs, position)};
}

/// One call of `map_shards`, in the trace that is active or else in one of its own.
class ShardMapper {
 public:
  explicit ShardMapper(const ShardMapping& mapping)
      : mapping_(checked(mapping)),
        mesh_(mapping.outputs[0].layout.mesh()),
        scope_(engine_of(mapping.inputs[0])),
        no_defaults_(thread_defaults(), {}) {
    trace().begin_op("map_shards", mapping.site);
    Values inputs;
    for (const AnyTensor& input : mapping.inputs) {
      inputs.push_back(trace().graph.on_mesh(trace().value_of(input), mesh_));
      tilings_.push_back(Tiling::of(layout_of(input, inputs.back()), input.shape()));
      idle_ &= tilings_.back().replica_axes();
    }
    for (const ShardOutput& output : mapping.outputs) idle_ &= axes_of(output).replica_axes();
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      shards_.push_back(build::take_shards(inputs[i], tilings_[i].layout(), halo(i), idle_));
    }
  }

  [[nodiscard]] Trace& trace() const { return scope_.trace(); }
  [[nodiscard]] const std::vector<Tiling>& input_tilings() const { return tilings_; }

  /// `work(position, its shards of the inputs)` gives its shards of the outputs.
  AnyTensors run(std::span<const ShardOutput> outputs, FunctionRef<Values(int, ValueSpan)> work) && {
    std::vector<Values> parts(outputs.size());
    for (int position = 0; position < mesh_.size(); ++position) {
      Values inputs;
      for (std::size_t i = 0; i < shards_.size(); ++i) {
        inputs.push_back(
            build::complete_halo(shards_[i][position], tilings_[i].box_at(position), tilings_[i].shape, halo(i)));
      }
      const Values results = with_captures(position, [&] { return work(position, inputs); });
      trace().begin_op("map_shards", mapping_.site);
      if (results.size() != outputs.size()) {
        throw Error("the function returns {} tensors for {} outputs. Give a layout for each.", results.size(),
                    outputs.size());
      }
      for (std::size_t i = 0; i < results.size(); ++i) parts[i].push_back(on_device(results[i], position));
    }
    Values joined;
    for (std::size_t i = 0; i < outputs.size(); ++i) joined.push_back(join(std::move(parts[i]), outputs[i]));
    return scope_.finish(joined);
  }

 private:
  /// Runs `work`, in which a tensor of the whole mesh stands for a copy of all of it on the device at `position`.
  Values with_captures(int position, FunctionRef<Values()> work) {
    const std::function<Value(Value)> outer = trace().localize;
    Graph& graph = trace().graph;
    const auto localize = [&](Value value) {
      if (outer) value = outer(value);
      if (graph.mesh(value.id()) != mesh_ || mesh_.rank() == 0 || value.type().sparse_rank > 0) return value;
      Values& copies = captures_[value.id()];
      if (copies.empty()) {
        const ScopedValue origin(graph.origin, {"map_shards", mapping_.site, graph.origin.phase, graph.origin.call});
        copies = build::take_shards(value, Layout::replicated(mesh_, value.rank()), {}, idle_);
      }
      return copies[position];
    };
    const ScopedValue<std::function<Value(Value)>> scope(trace().localize, localize);
    return work();
  }

  static const ShardMapping& checked(const ShardMapping& mapping) {
    const std::vector<Shape>& halos = mapping.options.halos;
    if (mapping.inputs.empty() || mapping.outputs.empty() || halos.size() > mapping.inputs.size()) {
      throw Error(
          "there are {} inputs, {} outputs and {} halos. Give at least one input and one output, and at most one halo "
          "for each input.",
          mapping.inputs.size(), mapping.outputs.size(), halos.size());
    }
    for (std::size_t i = 0; i < halos.size(); ++i) {
      const auto is_negative = [](std::int64_t width) { return width < 0; };
      if (!halos[i].empty() &&
          (halos[i].rank() != mapping.inputs[i].rank() || std::any_of(halos[i].begin(), halos[i].end(), is_negative))) {
        throw Error("halo {} does not suit {}. Give a width of 0 or more for each dimension.", halos[i],
                    to_string(mapping.inputs[i]));
      }
    }
    return mapping;
  }

  [[nodiscard]] Shape halo(std::size_t input) const {
    return input < mapping_.options.halos.size() ? mapping_.options.halos[input] : Shape();
  }

  void require_mesh(const Mesh& mesh) const {
    if (mesh == mesh_) return;
    throw Error("the inputs and outputs are on different meshes, {{{}}} and {{{}}}. Use copy_to_mesh before or after.",
                mesh, mesh_);
  }

  Layout layout_of(const AnyTensor& input, Value value) {
    require_mesh(*trace().graph.mesh(value.id()));
    if (value.type().sparse_rank > 0) throw Error("{} is sparse. Use to_dense or unpack.", to_string(input));
    return state_of(input).type ? input.layout() : trace().layout_of(value.id());
  }

  /// A tiling with the output's axes, but no size.
  [[nodiscard]] Tiling axes_of(const ShardOutput& output) const {
    require_mesh(output.layout.mesh());
    return Tiling::of(output.layout, Shape::filled(output.layout.rank(), 0));
  }

  Value on_device(Value part, int position) {
    const Mesh device = device_mesh(mesh_, position);
    part = trace().graph.on_mesh(part, device);
    if (trace().graph.mesh(part.id()) != device || part.type().sparse_rank > 0) {
      throw Error(
          "the function returns {}, which is not a dense shard. Compute it from tensors on the mesh of the inputs.",
          to_string(trace().wrap(part)));
    }
    return part;
  }

  void require_equal_replicas(const Values& parts, const ShardOutput& output) const {
    const Graph& graph = trace().graph;
    const NodeId first = graph.producer(shards_[0][0].id());
    const NodeId last = graph.producer(shards_.back()[0].id());
    std::vector<ValueId> roots;
    for (const Value& part : parts) roots.push_back(part.id());
    const std::vector<NodeId> used = ancestors_of(graph, roots, [&](NodeId id) { return id >= first && id <= last; });
    for (std::size_t i = 0; i < shards_.size(); ++i) {
      const AxisList varying = AxisList::of(axes_of(output).replica_axes() & ~tilings_[i].replica_axes());
      if (varying.count(mesh_) == 1 || !std::ranges::binary_search(used, graph.producer(shards_[i][0].id()))) continue;
      throw Error(
          "an output with {} is the same on all devices along '{}', but it depends on input {}, whose layout [{}] "
          "varies there. Split the output along that axis, or make it partial to add the shards up.",
          describe(output.layout), detail::join(axis_names(mesh_, varying)), i, tilings_[i].layout());
    }
  }

  Value join(Values parts, const ShardOutput& output) {
    require_equal_replicas(parts, output);
    const DType dtype = output.dtype.value_or(parts[0].dtype());
    std::vector<Shape> shapes;
    for (Value& part : parts) {
      if (!output.dtype && part.dtype() != dtype)
        throw Error("the shards mix {} and {}. Return one dtype.", dtype, part.dtype());
      if (part.dtype() != axes_of(output).stored(dtype)) part = build::astype(part, dtype);
      shapes.push_back(part.shape());
    }
    const Shape shape = packed_shape(shapes, output.layout);
    if (shape != output.shape.value_or(shape)) {
      throw Error("the shards make a tensor of shape {}, but the output is said to have {}. Make them agree.", shape,
                  *output.shape);
    }
    return build::relayout(build::join_shards(parts, {dtype, shape}, output.layout, idle_), output.layout);
  }

  const ShardMapping& mapping_;
  Mesh mesh_;
  TransformScope scope_;
  ScopedValue<Defaults> no_defaults_;  // What the function creates belongs on its own device.
  std::vector<Tiling> tilings_;
  std::vector<Values> shards_;  // By input, then by position.
  std::unordered_map<ValueId, Values> captures_;
  AxisMask idle_ = ~AxisMask{0};
};

DTENSOR_INLINE AnyTensors map_code(const ShardMapping& mapping, ShardCode code) try {
  ShardMapper mapper(mapping);
  Trace& trace = mapper.trace();
  const std::vector<Tiling>& tilings = mapper.input_tilings();
  return std::move(mapper).run(mapping.outputs, [&](int position, ValueSpan shards) {
    return trace.values_of(code(trace.wrap_all(shards), shard_at(tilings, position)));
  });
} catch (...) {
  rethrow_from_op("map_shards");
}

/// Hands one task's views to a user's kernel. Under `vmap` they have further dimensions in front, which count examples.
struct KernelAdapter {
  void operator()(const backend::Task& task, const backend::Frame& frame) const {
    std::deque<HostTensor> row_major_copies;
    std::vector<KernelArray> given;
    for (const backend::View& view : task.inputs) {
      KernelArray& array = given.emplace_back(KernelArray{view.dtype, view.shape, frame.address(view)});
      const Shape strides = row_major_strides(view.shape);
      if (view.strides == strides || view.shape.elements() == 0) continue;
      row_major_copies.push_back(HostTensor::generate(view.shape, view.dtype, [&](std::span<std::byte> to) {
        copy_strided(view.shape, size_of(view.dtype), array.data, view.strides, to.data(), strides);
        array.data = to.data();
      }));
    }
    std::vector<KernelArray> wanted;
    for (const backend::View& view : task.outputs) {
      wanted.push_back({view.dtype, view.shape, frame.address(view)});
      std::fill_n(wanted.back().data, view.shape.elements() * size_of(view.dtype), std::byte{0});
    }
    const int position = inputs[0].mesh.position_of(task.device).value();
    const int lead = given[0].shape.rank() - inputs[0].rank();
    const std::int64_t examples = Shape(std::span(given[0].shape).first(lead)).elements();
    for (std::int64_t example = 0; example < examples; ++example) {
      kernel(KernelShard(shard_at(inputs, position), boxes_at(outputs, position), example_of(given, lead, example),
                         example_of(wanted, lead, example)));
    }
  }

  static std::vector<KernelArray> example_of(std::vector<KernelArray> arrays, int lead, std::int64_t example) {
    for (KernelArray& array : arrays) {
      array.shape = Shape(std::span(array.shape).subspan(lead));
      array.data += example * array.shape.elements() * size_of(array.dtype);
    }
    return arrays;
  }

  ShardKernel kernel;
  std::vector<Tiling> inputs;
  std::vector<Tiling> outputs;
};

DTENSOR_INLINE AnyTensors map_kernel(const ShardMapping& mapping, ShardKernel kernel) try {
  ShardMapper mapper(mapping);
  Trace& trace = mapper.trace();
  std::vector<ShardOutput> outputs = mapping.outputs;
  std::vector<Tiling> tilings;
  for (ShardOutput& output : outputs) {
    output = {output.layout, output.shape.value_or(mapping.inputs[0].shape()),
              output.dtype.value_or(mapping.inputs[0].dtype())};
    checked_bytes(*output.shape, *output.dtype);
    tilings.push_back(Tiling::of(output.layout, *output.shape));
  }
  // The plan holds only the kernel's number, so that a cached plan never runs what an earlier call captured.
  const int function = static_cast<int>(trace.host_functions.size());
  trace.host_functions.emplace_back(KernelAdapter{std::move(kernel), mapper.input_tilings(), tilings});
  return std::move(mapper).run(outputs, [&](int position, ValueSpan shards) {
    ValueTypes types;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      types.push_back({tilings[i].stored(*outputs[i].dtype), tilings[i].box_at(position).shape()});
    }
    return trace.graph.add(std::make_shared<const HostKernel>(function, std::move(types)), shards);
  });
} catch (...) {
  rethrow_from_op("map_shards");
}

}  // namespace detail
}  // namespace dtensor
