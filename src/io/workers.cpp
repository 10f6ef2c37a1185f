#include "workers.hpp"

#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <system_error>
#include <thread>

namespace dtensor::detail::io {
namespace {

int allowed_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

/// The threads that help one calling thread. A new thread can take longer to get a core than a tensor takes to read, so
/// each waits a moment for more work before it ends.
class Helpers : public std::enable_shared_from_this<Helpers> {
 public:
  static Helpers& of_this_thread() {
    thread_local std::shared_ptr<Helpers> helpers;
    // A forked child has none of the threads. Their references keep the old object, which it must not touch, alive.
    if (!helpers || helpers->process_ != ::getpid()) helpers = std::make_shared<Helpers>();
    return *helpers;
  }

  /// Runs `job`, and so do up to `count` helpers if they are ready before it returns.
  void run(int count, FunctionRef<void()> job) {
    std::unique_lock lock(mutex_);
    if (job_ != nullptr) {  // The caller is inside a job already.
      lock.unlock();
      return job();
    }
    try {
      for (; alive_ < count; ++alive_) std::thread(&Helpers::serve, shared_from_this()).detach();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the threads that did start do all the work.
    }
    job_ = &job;
    wanted_ = count;
    lock.unlock();
    offered_.notify_all();
    job();
    lock.lock();
    wanted_ = 0;
    finished_.wait(lock, [this] { return busy_ == 0; });
    job_ = nullptr;
  }

 private:
  void serve() {
    constexpr std::chrono::milliseconds patience(5);
    std::unique_lock lock(mutex_);
    while (offered_.wait_for(lock, patience, [this] { return wanted_ > 0; })) {
      --wanted_;
      ++busy_;
      lock.unlock();
      (*job_)();
      lock.lock();
      if (--busy_ == 0) finished_.notify_one();
    }
    --alive_;
  }

  const pid_t process_ = ::getpid();
  std::mutex mutex_;
  std::condition_variable offered_;
  std::condition_variable finished_;
  const FunctionRef<void()>* job_ = nullptr;
  int wanted_ = 0;
  int busy_ = 0;
  int alive_ = 0;
};

}  // namespace

int threads_for(std::int64_t bytes, int limit) {
  constexpr int most_threads = 16;  // Enough to fill a disk or the memory bus; it also bounds the buffers.
  constexpr std::int64_t least_bytes_each = 1 << 20;
  const int most = std::min({allowed_cores(), most_threads, limit > 0 ? limit : most_threads});
  return static_cast<int>(std::max<std::int64_t>(1, std::min<std::int64_t>(most, bytes / least_bytes_each)));
}

void parallel_for(std::size_t count, int threads, FunctionRef<void(std::size_t)> work) {
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto drain = [&] {
    try {
      for (std::size_t i = next++; i < count && !failed; i = next++) work(i);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  const auto helpers = static_cast<int>(std::min<std::size_t>(threads, count)) - 1;
  helpers > 0 ? Helpers::of_this_thread().run(helpers, drain) : drain();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace dtensor::detail::io
