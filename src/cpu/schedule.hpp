// A program made ready for threads: an operation for each task, and a queue of tasks for each device.
#pragma once
#include "cpu/operation.hpp"
#include "cpu/placement.hpp"

namespace dtensor::cpu {

class Schedule {
 public:
  /// A point in a lane: that many of its jobs are done.
  struct Progress {
    int lane = 0;
    int jobs = 0;
  };

  struct Job {
    /// Tells the frame's observer, and names the op and the device in what it throws.
    void run(const backend::Frame& frame, const Context& context) const;

    const backend::Step* step = nullptr;
    DeviceId device = 0;
    /// Null if the task has nothing to write.
    OperationPtr operation{};
    std::vector<Progress> waits{};
    bool is_awaited = false;
  };

  struct Lane {
    std::vector<int> jobs{};
    int home = 0;
    /// Whether no other lane has the same home.
    bool is_alone = false;
  };

  Schedule(backend::Program program, const Placement& placement, const Loops& loops);
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;

  /// Whether there is an operation for `kernel`.
  static bool supports(const backend::Kernel& kernel);

  /// In the program's order.
  [[nodiscard]] const std::vector<Job>& jobs() const { return jobs_; }
  [[nodiscard]] const std::vector<Lane>& lanes() const { return lanes_; }
  /// The sum of the operations' costs.
  [[nodiscard]] double cost() const { return cost_; }

 private:
  void add_job(const backend::Step& step, const backend::Task& task, const Loops& loops);

  backend::Program program_;
  std::vector<Job> jobs_;
  std::vector<Lane> lanes_;
  double cost_ = 0;
};

}  // namespace dtensor::cpu
