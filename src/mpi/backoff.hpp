// How a rank passes the time between two looks at a request.
#pragma once
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <thread>

namespace dtensor::mpi {

using Seconds = std::chrono::duration<double>;

/// Spins, then yields, then sleeps for a small part of the time that has passed.
class Backoff {
 public:
  /// MPI moves data only while it is polled, so the more `bytes` are on their way, the later and shorter the sleeps.
  /// Where ranks outnumber cores, the one that is awaited may need this core, and there is no spinning.
  Backoff(std::int64_t bytes, bool is_crowded)
      : spin_(is_crowded ? 0 : 50e-6),
        stay_awake_((is_crowded ? 100e-6 : 1e-3) + static_cast<double>(bytes) * 1e-9),
        longest_sleep_(bytes > 0 ? 100e-6 : 1e-3) {}

  [[nodiscard]] Seconds waited() const { return Clock::now() - start_; }

  /// Returns whether the wait has become a long one.
  [[nodiscard]] bool pause() const {
    const Seconds so_far = waited();
    if (so_far < spin_) return false;
    if (so_far < stay_awake_) {
      std::this_thread::yield();
      return false;
    }
    std::this_thread::sleep_for(std::min(so_far / 16, longest_sleep_));
    return true;
  }

 private:
  using Clock = std::chrono::steady_clock;

  Seconds spin_;
  Seconds stay_awake_;
  Seconds longest_sleep_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace dtensor::mpi
