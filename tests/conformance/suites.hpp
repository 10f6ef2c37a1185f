// Every suite that dtensor-conformance knows.
#pragma once
#include "conformance/op_suites.hpp"

namespace dtensor::conformance {

/// uneven.jsonl.
Suite uneven_suite();

/// files, tf_checkpoints, tf_layouts.jsonl, tf_layouts_invalid.jsonl and xla_shardings.jsonl. `seed` picks the layouts
/// into which tensors are loaded.
std::vector<Suite> file_suites(const RuntimeMaker& make_runtime, std::uint64_t seed);

}  // namespace dtensor::conformance
