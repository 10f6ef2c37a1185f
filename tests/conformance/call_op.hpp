// From an op's name and attributes in the corpus to a call of the public function.
#pragma once
#include <dtensor/runtime/dry_run.hpp>
#include <dtensor/tensor/tensor.hpp>

#include "conformance/corpus.hpp"

namespace dtensor::conformance {

/// A tensor's backend is only a tag: the runtime that made it does the work. One tag therefore serves every backend,
/// and the ops are compiled once.
using AnyBackend = DryRun;
using Tensor = TensorWithLayout<AnyBackend>;
using Tensors = std::vector<Tensor>;

/// A case that the C++ types cannot express, such as an unknown option.
class Inexpressible : public Failure {
 public:
  using Failure::Failure;
};

/// The outputs of the op that `test` names, with its attributes, on `inputs`.
Tensors call_op(const Json& test, const Tensors& inputs);

}  // namespace dtensor::conformance
