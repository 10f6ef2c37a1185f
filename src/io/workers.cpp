#include "workers.hpp"

#include <sched.h>

#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace dtensor::detail::io {
namespace {

int allowed_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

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
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < std::min<std::size_t>(threads, count)) helpers.emplace_back(drain);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the threads that did start do all the work.
  }
  drain();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace dtensor::detail::io
