// How a backend tells a profile when its tasks ran.
#pragma once
#include <chrono>
#include <dtensor/graph/program.hpp>

namespace dtensor::backend {

/// Hears when each task ran. It may be called from any thread.
class Observer {
 public:
  using Time = std::chrono::steady_clock::time_point;
  virtual ~Observer() = default;
  virtual void record(const Step& step, DeviceId device, Time start, Time stop) = 0;
};

}  // namespace dtensor::backend
