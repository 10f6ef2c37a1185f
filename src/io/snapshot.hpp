// From tensors on devices to the plan of a save, which refers to their memory and needs no runtime.
#pragma once
#include <dtensor/io/named_trees.hpp>

#include "source.hpp"

namespace dtensor::detail::io {

/// The runtime's cap on threads, or 0.
int thread_limit_of(const EnginePtr& engine);

TensorInfo info_of(const NamedLeaf& leaf);

/// Collective. Combines partial values, and copies only shards that are not row-major in host memory.
SavePlan take_snapshot(const fs::path& path, const NamedTrees& trees, const SaveOptions& options);

}  // namespace dtensor::detail::io
