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
std::vector<Suite> op_suites(std::uint64_t seed) {
  return op_suites([](int devices) -> detail::AnyRuntime { return Runtime<B>({.devices = devices}); }, seed);
}

}  // namespace dtensor::conformance
