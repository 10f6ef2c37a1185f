#include "cpu/scheduler.hpp"

#include "cpu/machine.hpp"

namespace dtensor::cpu {
namespace {

/// In nanoseconds. A cheaper program is done before another thread could be of use.
constexpr double least_shared_cost = 8000;

/// Long enough to bridge the gap between two calls. With more threads than cores, spinning only delays the others.
std::chrono::microseconds spin_time(int threads) {
  return std::chrono::microseconds(threads <= usable_cores() ? 200 : 0);
}

}  // namespace

/// Holds seat 0, if that was free.
class Scheduler::CallerSeat {
 public:
  explicit CallerSeat(Scheduler& team) : team_(team), is_held_(!team.caller_is_seated_.exchange(true)) {}
  ~CallerSeat() {
    if (is_held_) team_.caller_is_seated_ = false;
  }
  CallerSeat(const CallerSeat&) = delete;
  CallerSeat& operator=(const CallerSeat&) = delete;

  [[nodiscard]] bool is_held() const { return is_held_; }

 private:
  Scheduler& team_;
  bool is_held_;
};

/// Each thread starts on a stretch of the indices that depends only on its seat, so that from one loop to the next it
/// meets the data that its caches and its NUMA node hold. Then it helps with the other stretches.
class Scheduler::Loop {
 public:
  Loop(Index count, detail::FunctionRef<void(Index)> body, int threads, const Failure* run_failure)
      : body_(body), run_failure_(run_failure), parts_(std::min<Index>({count, threads, most_parts})) {
    for (Index part = 0; part < parts_; ++part) {
      stretches_[part].next.store(count * part / parts_, std::memory_order_relaxed);
      stretches_[part].stop = count * (part + 1) / parts_;
    }
  }

  /// For the thread that sits `place` seats past the loop's owner. Returns whether there was anything left to do.
  bool help(int place) {
    bool helped = false;
    try {
      for (Index i = 0; i < parts_; ++i) helped |= work_through(stretches_[(place + i) % parts_]);
    } catch (...) {
      failure_.record();
    }
    return helped;
  }

  [[nodiscard]] const Failure& failure() const { return failure_; }

 private:
  static constexpr int most_parts = 32;

  struct alignas(64) Stretch {
    std::atomic<Index> next = 0;
    Index stop = 0;
  };

  bool work_through(Stretch& stretch) {
    bool helped = false;
    while (stretch.next < stretch.stop && !failure_.happened()) {
      if (run_failure_ != nullptr && run_failure_->happened()) throw Error("stopped, as another device failed");
      const Index index = stretch.next++;
      if (index >= stretch.stop) break;
      helped = true;
      body_(index);
    }
    return helped;
  }

  detail::FunctionRef<void(Index)> body_;
  const Failure* run_failure_;
  Failure failure_;
  Index parts_;
  std::array<Stretch, most_parts> stretches_;
};

class Scheduler::Run {
 public:
  Run(Scheduler& team, const Schedule& schedule, const backend::Frame& frame)
      : team_(team), schedule_(schedule), frame_(frame), lanes_left_(std::ssize(schedule.lanes())) {
    const std::size_t lanes = schedule.lanes().size();
    if (team.lanes_.size() < lanes) team.lanes_ = std::vector<LaneState>(lanes);
    for (std::size_t lane = 0; lane < lanes; ++lane) team.lanes_[lane].done.store(0, std::memory_order_relaxed);
  }

  [[nodiscard]] bool is_over() const { return lanes_left_ == 0 || failure_.happened(); }
  [[nodiscard]] const Failure& failure() const { return failure_; }

  /// Takes this seat's own lanes as far as they go. Failing that, runs one job for a seat that is not about to.
  bool help(int seat) {
    const std::vector<Schedule::Lane>& lanes = schedule_.lanes();
    bool helped = false;
    for (std::size_t lane = 0; lane < lanes.size(); ++lane) {
      if (lanes[lane].home == seat) helped |= advance(lane, seat);
    }
    for (std::size_t lane = 0; lane < lanes.size() && !helped; ++lane) {
      const bool is_spoken_for = lanes[lane].is_alone && team_.seats_[lanes[lane].home].is_watching;
      if (!is_spoken_for) helped = advance(lane, seat);
    }
    return helped;
  }

 private:
  /// The lane's next job, if it can start.
  [[nodiscard]] const Schedule::Job* ready_job(std::size_t lane) const {
    const std::vector<int>& queue = schedule_.lanes()[lane].jobs;
    const int done = team_.lanes_[lane].done;
    if (done == std::ssize(queue) || failure_.happened()) return nullptr;
    const Schedule::Job& job = schedule_.jobs()[queue[done]];
    const auto is_reached = [&](Schedule::Progress point) { return team_.lanes_[point.lane].done >= point.jobs; };
    return std::ranges::all_of(job.waits, is_reached) ? &job : nullptr;
  }

  bool advance(std::size_t lane, int seat) {
    LaneState& state = team_.lanes_[lane];
    if (state.is_taken || ready_job(lane) == nullptr || state.is_taken.exchange(true)) return false;
    team_.seats_[seat].run_failure = &failure_;
    try {
      run_jobs(lane, seat);
    } catch (...) {
      failure_.record();
    }
    team_.seats_[seat].run_failure = nullptr;
    state.is_taken = false;
    team_.signal_.notify();
    return true;
  }

  void run_jobs(std::size_t lane, int seat) {
    const Schedule::Lane& queue = schedule_.lanes()[lane];
    while (const Schedule::Job* job = ready_job(lane)) {
      job->run(frame_, Context(team_, seat));
      if (++team_.lanes_[lane].done == std::ssize(queue.jobs)) --lanes_left_;
      if (queue.home != seat) return;
      if (job->is_awaited) team_.signal_.notify();
    }
  }

  Scheduler& team_;
  const Schedule& schedule_;
  const backend::Frame& frame_;
  Failure failure_;
  std::atomic<Index> lanes_left_;
};

Scheduler::Scheduler(const Placement& placement)
    : placement_(placement), signal_(spin_time(placement.threads())), seats_(placement.threads()) {}

Scheduler::~Scheduler() {
  is_stopping_ = true;
  signal_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void Scheduler::run(const Schedule& schedule, const backend::Frame& frame) {
  const bool is_shared = threads() > 1 && schedule.cost() >= least_shared_cost;
  if (is_shared && schedule.lanes().size() > 1) {
    if (const CallerSeat seat(*this); seat.is_held()) {
      start_workers();
      Run run(*this, schedule, frame);
      seats_[0].is_watching = true;
      run_.publish(run, signal_);
      work_until(0, [&] { return run.is_over(); });
      run_.withdraw(signal_);
      return run.failure().rethrow();
    }
  }
  const Context context = is_shared ? Context(*this, no_seat) : Context();
  for (const Schedule::Job& job : schedule.jobs()) job.run(frame, context);
}

void Scheduler::parallel_for(int seat, Index count, detail::FunctionRef<void(Index)> body) {
  if (seat == no_seat) {
    const CallerSeat caller(*this);
    if (!caller.is_held()) return Context().parallel_for(count, body);
    start_workers();
    return parallel_for(0, count, body);
  }
  Loop loop(count, body, threads(), seats_[seat].run_failure);
  seats_[seat].loop.publish(loop, signal_);
  loop.help(0);
  seats_[seat].loop.withdraw(signal_);
  loop.failure().rethrow();
}

void Scheduler::start_workers() {
  if (std::exchange(has_started_, true)) return;
  try {
    for (int seat = 1; seat < threads(); ++seat) {
      workers_.emplace_back([this, seat] {
        placement_.bind_thread(seat);
        work_until(seat, [this] { return is_stopping_.load(); });
      });
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the others do a missing thread's work.
  }
}

void Scheduler::work_until(int seat, detail::FunctionRef<bool()> done) {
  std::atomic<bool>& is_watching = seats_[seat].is_watching;
  const auto help_run = [&](Run& run) { return run.help(seat); };
  while (true) {
    is_watching = false;
    const std::uint64_t epoch = signal_.epoch();
    if (done()) return;
    if (run_.visit(signal_, help_run) || help_a_loop(seat)) continue;
    is_watching = true;
    if (signal_.spin_past(epoch)) continue;
    is_watching = false;
    signal_.sleep_past(epoch);
  }
}

bool Scheduler::help_a_loop(int seat) {
  const int nearest = placement_.first_seat_of(placement_.node_of_seat(seat));
  for (int i = 0; i < threads(); ++i) {
    const int owner = (nearest + i) % threads();
    const auto help = [&](Loop& loop) { return loop.help((seat - owner + threads()) % threads()); };
    if (seats_[owner].loop.visit(signal_, help)) return true;
  }
  return false;
}

Context::Context(Scheduler& scheduler, int seat) : scheduler_(&scheduler), seat_(seat), threads_(scheduler.threads()) {}

void Context::share(Index count, detail::FunctionRef<void(Index)> body) const {
  scheduler_->parallel_for(seat_, count, body);
}

}  // namespace dtensor::cpu
