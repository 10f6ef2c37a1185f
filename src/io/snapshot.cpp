#include "snapshot.hpp"

#include <dtensor/ops/relayout.hpp>
#include <dtensor/runtime/engine.hpp>
#include <dtensor/tensor/data.hpp>

namespace dtensor::detail::io {
namespace {

AnyTensor value_of(const NamedLeaf& leaf) { return leaf.variable ? read_variable(*leaf.variable) : leaf.tensor; }

AnyTensor combined(const AnyTensor& x) {
  if (!x.layout().is_partial()) return x;
  return apply<AnyTensor>({"relayout", {}}, build::relayout, x, x.layout().partial({}));
}

SourceTensor source_of(const NamedLeaf& leaf) {
  SourceTensor source{info_of(leaf)};
  if (source.info.table_id) source.group = fmt::format("table {}", *source.info.table_id);
  const AnyTensor value = combined(value_of(leaf));
  for (const LocalShard& shard : local_shards("save", value, /*distinct=*/true)) {
    if (!shard.box.empty())
      source.shards.push_back({shard.box, *value.mesh().position_of(shard.device), {shard.box, shard.data}});
  }
  return source;
}

/// Meets the other processes at once, so that a fault in earlier work stops the save in all of them.
ProcessGroup processes_of(const EnginePtr& engine) {
  backend::ProcessGroup* processes = engine->processes();
  if (processes == nullptr) return {};
  processes->agree("save");
  return {processes->index(), processes->count(),
          [engine](const std::string& text) { return engine->processes()->all_gather("save", text); }};
}

}  // namespace

int thread_limit_of(const EnginePtr& engine) { return engine->options().threads; }

TensorInfo info_of(const NamedLeaf& leaf) {
  const AnyTensor value = value_of(leaf);
  if (value.is_traced())
    throw Error(ErrorCode::failed_precondition,
                "it is being traced, and has no data. Save it outside the compiled function.");
  TensorInfo info{.name = leaf.path,
                  .dtype = value.dtype(),
                  .shape = value.shape(),
                  .mesh = to_string(value.mesh()),
                  .layout = to_string(value.layout().partial({}))};
  if (const auto embedding = leaf.variable ? leaf.variable->embedding_attributes() : std::nullopt) {
    info.table_id = embedding->table_id;
    info.slot_id = embedding->slot_id;
  }
  return info;
}

SavePlan take_snapshot(const fs::path& path, const NamedTrees& trees, const SaveOptions& options) {
  SavePlan plan{path, {}, options};
  if (!trees.leaves().empty()) plan.processes = processes_of(engine_of(value_of(trees.leaves().front())));
  for (const NamedLeaf& leaf : trees.leaves()) {
    plan.tensors.push_back(
        with_context([&] { return fmt::format("save to '{}': tensor '{}'", path.native(), leaf.path); },
                     [&] { return source_of(leaf); }));
  }
  if (!trees.leaves().empty()) plan.threads = thread_limit_of(engine_of(value_of(trees.leaves().front())));
  return plan;
}

}  // namespace dtensor::detail::io
