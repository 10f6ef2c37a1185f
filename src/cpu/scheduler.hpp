// Runs schedules on a team of threads. A thread runs the next job of a device if one is ready, and else helps with
// the loops of jobs that are running.
//
// The team has a seat for each thread, and seat 0 is for a caller. A caller that finds it taken works alone, and tries
// again at each loop.
#pragma once
#include <thread>

#include "cpu/schedule.hpp"
#include "cpu/signal.hpp"

namespace dtensor::cpu {

class Scheduler {
 public:
  static constexpr int no_seat = -1;

  /// Threads start when they are first needed.
  explicit Scheduler(const Placement& placement);
  ~Scheduler();

  [[nodiscard]] int threads() const { return placement_.threads(); }
  void run(const Schedule& schedule, const backend::Frame& frame);
  void parallel_for(int seat, Index count, detail::FunctionRef<void(Index)> body);

 private:
  class CallerSeat;
  class Loop;
  class Run;

  struct Seat {
    Offer<Loop> loop;
    /// Whether the thread is awake and looking for work, so that its lane is best left to it.
    alignas(64) std::atomic<bool> is_watching = false;
    /// The failure of the run whose job the thread is in, if any.
    const Failure* run_failure = nullptr;
  };

  struct alignas(64) LaneState {
    std::atomic<int> done = 0;
    std::atomic<bool> is_taken = false;
  };

  void start_workers();
  void work_until(int seat, detail::FunctionRef<bool()> done);
  bool help_a_loop(int seat);

  const Placement& placement_;
  Signal signal_;
  Offer<Run> run_;
  std::vector<Seat> seats_;
  std::atomic<bool> is_stopping_ = false;
  std::atomic<bool> caller_is_seated_ = false;
  // Only the seated caller changes these.
  std::vector<LaneState> lanes_;
  std::vector<std::thread> workers_;
  bool has_started_ = false;
};

}  // namespace dtensor::cpu
