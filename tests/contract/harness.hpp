// What the cases of the contract share.
#pragma once
#include <dtensor/dtensor.hpp>

#include "contract/suite.hpp"
#include "support/testing.hpp"

namespace contract {

/// Stands for whichever backend is under test. Tensors and runtimes are thin fronts over one engine, so only the name
/// of the type matters here.
struct AnyBackend : dt::DryRun {
  using DryRun::DryRun;
};
using Runtime = dt::Runtime<AnyBackend>;
using Tensor = dt::TensorWithLayout<AnyBackend>;
using Tensors = std::vector<Tensor>;
using Variable = dt::ResourceWithLayout<AnyBackend>;

const std::vector<Subject>& subjects();

/// Runs `test` on a runtime of each registered backend.
void for_each_backend(const std::function<void(const Runtime&)>& test);

/// A runtime of the toy backend, which has no optional kernel and shares no code with another backend's.
Runtime reference_runtime();

/// False for a backend that only counts.
bool has_data(const Runtime& runtime);

/// Checks the dtype and shape of `got`, and each shard of it that is in this process.
void check_shards(const Tensor& got, const dt::HostTensor& want, Tolerance tolerance = {});

}  // namespace contract
