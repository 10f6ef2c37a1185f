// How threads wait for each other, and how they share work that lives on one thread's stack.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace dtensor::cpu {

/// Says that something changed. Read `epoch`, look at the shared state, and then wait for the epoch to pass.
class Signal {
 public:
  explicit Signal(std::chrono::microseconds spin_time) : spin_time_(spin_time) {}

  [[nodiscard]] std::uint64_t epoch() const { return epoch_; }

  /// Makes no system call unless a thread sleeps.
  void notify() {
    ++epoch_;
    if (!has_sleepers_) return;
    {
      const std::lock_guard lock(mutex_);
      has_sleepers_ = false;
    }
    changed_.notify_all();
  }

  /// Returns whether the epoch passed within the spinning time.
  [[nodiscard]] bool spin_past(std::uint64_t epoch) const {
    const auto deadline = std::chrono::steady_clock::now() + spin_time_;
    do {
      for (int i = 0; i < 64; ++i) {
        if (epoch_ != epoch) return true;
        relax();
      }
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
  }

  void sleep_past(std::uint64_t epoch) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] {
      has_sleepers_ = true;
      return epoch_ != epoch;
    });
  }

 private:
  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  alignas(64) std::atomic<std::uint64_t> epoch_ = 0;
  std::atomic<bool> has_sleepers_ = false;
  std::chrono::microseconds spin_time_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

/// Lets other threads at an owner's work until the owner withdraws it.
template <class Work>
class alignas(64) Offer {
 public:
  void publish(Work& work, Signal& signal) {
    work_ = &work;
    signal.notify();
  }

  /// Returns when no other thread touches the work.
  void withdraw(Signal& signal) {
    work_ = nullptr;
    for (std::uint64_t epoch = signal.epoch(); visitors_ != 0; epoch = signal.epoch()) {
      if (!signal.spin_past(epoch)) signal.sleep_past(epoch);
    }
  }

  /// Returns `help(work)`, or false if nothing is on offer.
  template <class Help>
  bool visit(Signal& signal, const Help& help) {
    if (work_ == nullptr) return false;
    ++visitors_;
    Work* work = work_;
    const bool helped = work != nullptr && help(*work);
    if (--visitors_ == 0 && work_ == nullptr) signal.notify();
    return helped;
  }

 private:
  std::atomic<Work*> work_ = nullptr;
  std::atomic<int> visitors_ = 0;
};

/// The first exception that any thread met.
class Failure {
 public:
  [[nodiscard]] bool happened() const { return happened_; }
  /// Call in a catch block.
  void record() {
    if (!happened_.exchange(true)) error_ = std::current_exception();
  }
  /// Call once the other threads are done.
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::atomic<bool> happened_ = false;
  std::exception_ptr error_;
};

}  // namespace dtensor::cpu
