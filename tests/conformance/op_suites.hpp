// The suites that run ops, on any backend.
#pragma once
#include <dtensor/runtime/runtime.hpp>

#include "conformance/corpus.hpp"

namespace dtensor::conformance {

/// Makes a runtime with the given number of devices.
using RuntimeMaker = std::function<detail::AnyRuntime(int)>;

/// ops.jsonl, ops_invalid.jsonl and traffic.jsonl. They share one runtime, made when a case first needs it.
std::vector<Suite> op_suites(const RuntimeMaker& make_runtime, std::uint64_t seed);

template <Backend B>
detail::AnyRuntime runtime_of(int devices) {
  return Runtime<B>({.devices = devices});
}

}  // namespace dtensor::conformance
