// A program's launches, and the two ways to queue them: one by one, or as a CUDA graph.
#pragma once
#include "cuda/machine.hpp"

namespace dtensor::cuda {

class Executable {
 public:
  Executable(Machine& machine, backend::Program program);
  ~Executable();
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;

  /// The machine must be locked. Returns whether it ran as a graph.
  bool run(Machine& machine, const backend::Frame& frame);

 private:
  class Call;
  class Graph;

  struct Task {
    DeviceId device;
    /// Its device's place in `devices_`.
    int lane;
    std::vector<Launch> launches;
    /// The lanes whose earlier steps it waits for.
    std::vector<int> waits;
  };
  struct Step {
    std::vector<Task> tasks;
    /// The lanes that any task waits for.
    std::vector<int> awaited;
  };

  int lane_of(DeviceId device);
  void launch_each(const Machine& machine, Call& call, backend::Observer* observer) const;
  bool replay(const Machine& machine, Call& call);

  backend::Program program_;
  std::vector<Step> steps_;
  /// Those that have a task, or memory that a task uses.
  std::vector<DeviceId> devices_;
  std::vector<Index> scratch_bytes_;  // By lane.
  /// Whether a device uses the memory of another, so that their streams must meet before and after.
  bool shares_memory_ = false;
  bool suits_graph_ = false;
  bool has_run_ = false;
  std::unique_ptr<Graph> graph_;
};

}  // namespace dtensor::cuda
