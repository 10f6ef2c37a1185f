// What every backend must do. The cases are compiled once, in the library dtensor_contract, and run over each backend
// that the test program registers:
//
//   const contract::Registration toy({"toy", [] { return dt::Runtime<Toy>({.devices = contract::devices}); }});
#pragma once
#include <dtensor/runtime/runtime.hpp>
#include <functional>
#include <string>

namespace contract {

/// The cases use devices 0 to 7. With several processes, each checks the shards that it holds.
inline constexpr int devices = 8;

struct Subject {
  std::string name;
  /// Gives a runtime of at least `devices` devices, which need not be new.
  std::function<dtensor::detail::AnyRuntime()> runtime;
  /// Whether several threads may make calls at once.
  bool threads = true;
};

struct Registration {
  explicit Registration(Subject subject);
};

}  // namespace contract
