#include "mpi/cores.hpp"

#include <unistd.h>

#include <algorithm>
#include <dtensor/core/detail/text.hpp>
#include <iterator>
#include <limits>
#include <map>
#include <sstream>
#include <thread>

#include "cpu/machine.hpp"
#include "mpi/launcher.hpp"
#include "mpi/library.hpp"

#ifdef __linux__
#include <sched.h>
#endif

namespace dtensor::mpi {
namespace {

std::vector<int> allowed_cores([[maybe_unused]] pid_t process) {
  std::vector<int> cores;
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(process, sizeof(mask), &mask) == 0) {
    for (int core = 0; core < CPU_SETSIZE; ++core) {
      if (CPU_ISSET(core, &mask)) cores.push_back(core);
    }
    return cores;
  }
#endif
  for (unsigned core = 0; core < std::thread::hardware_concurrency(); ++core) cores.push_back(static_cast<int>(core));
  return cores;
}

std::string host_name() {
  const std::lock_guard lock(library_mutex());
  std::string name(MPI_MAX_PROCESSOR_NAME, ' ');
  int length = 0;
  MPI_Get_processor_name(name.data(), &length);
  return name.substr(0, length);
}

}  // namespace

std::vector<int> deal_cores(const std::vector<std::vector<int>>& allowed) {
  std::map<int, std::vector<int>> users;
  for (int rank = 0; rank < std::ssize(allowed); ++rank) {
    for (const int core : allowed[rank]) users[core].push_back(rank);
  }
  std::vector<int> counts(allowed.size());
  const auto claim = [&](int rank) { return std::pair(counts[rank], allowed[rank].size()); };
  for (const auto& [core, ranks] : users) ++counts[*std::ranges::min_element(ranks, {}, claim)];
  return counts;
}

int fair_share(int cores, int members, int ranks) {
  return members < ranks ? cores / ranks : std::numeric_limits<int>::max();
}

CoreShare share_cores(backend::ProcessGroup& group, std::string_view call) {
  const std::string host = host_name() + "\n";
  const std::vector<int> own = allowed_cores(0);
  const std::vector<std::string> offers = group.all_gather(call, host + detail::join(own, " "));
  std::vector<std::vector<int>> allowed;
  std::size_t place = 0;
  for (int rank = 0; rank < group.count(); ++rank) {
    if (!offers[rank].starts_with(host)) continue;
    if (rank == group.index()) place = allowed.size();
    std::istringstream numbers(offers[rank].substr(host.size()));
    allowed.emplace_back(std::istream_iterator<int>(numbers), std::istream_iterator<int>());
  }
  std::vector<int> counts = deal_cores(allowed);
  const int members = static_cast<int>(counts.size());
  const int ranks = std::max(seat_in_job().ranks, members);
  // A launcher that binds its ranks is not bound itself, so its cores are those of the job.
  int most = fair_share(static_cast<int>(std::max(own.size(), allowed_cores(getppid()).size())), members, ranks);
  // Fewer usable cores than allowed ones mean a quota, which the ranks of a host have in common.
  if (const int quota = cpu::usable_cores(); quota < std::ssize(own)) most = std::min(most, quota / ranks);
  for (int& count : counts) count = std::min(count, most);
  return {std::max(counts[place], 1), std::ranges::min(counts) == 0};
}

}  // namespace dtensor::mpi
