#include "mpi/report.hpp"

#include <dtensor/core/format.hpp>
#include <vector>

namespace dtensor::mpi {
namespace {

constexpr std::string_view same_calls = "Every rank must make the same collective calls, in the same order.";

/// "rank 2", or "ranks 0-3, 6".
std::string name_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    runs.push_back(first == last ? fmt::format("{}", ranks[first]) : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  return (ranks.size() == 1 ? "rank " : "ranks ") + detail::join(runs, ", ");
}

std::string_view after_first_line(std::string_view text) {
  return text.substr(std::min(first_line(text).size() + 1, text.size()));
}

}  // namespace

std::string_view first_line(std::string_view text) { return text.substr(0, text.find('\n')); }

std::string describe_mismatch(int rank, std::string_view call, int other_rank, std::string_view other_call) {
  if (first_line(call) != first_line(other_call)) {
    return fmt::format(R"(the ranks disagree. Rank {} is in "{}", but rank {} is in "{}". {})", rank, first_line(call),
                       other_rank, first_line(other_call), same_calls);
  }
  const std::string both =
      fmt::format(R"(the ranks disagree. Ranks {} and {} are both in a call that starts with "{}")", rank, other_rank,
                  first_line(call));
  if (call == other_call)
    return fmt::format("{}, but its ops differ in their order or attributes. {}", both, same_calls);
  while (first_line(call) == first_line(other_call)) {
    call = after_first_line(call);
    other_call = after_first_line(other_call);
  }
  return fmt::format(R"({}, but rank {} has "{}" where rank {} has "{}". {})", both, rank, first_line(call), other_rank,
                     first_line(other_call), same_calls);
}

std::string describe_departure(int rank, bool by_exception) {
  if (by_exception)
    return fmt::format("rank {} threw an exception, and its runtime is gone. See what it reports.", rank);
  return fmt::format("rank {} has finished with its runtime. {}", rank, same_calls);
}

std::string describe_roll(const std::map<int, std::string>& calls, int ranks, std::optional<Seconds> timeout) {
  std::vector<int> absent;
  std::map<std::string_view, std::vector<int>> present;
  for (int rank = 0; rank < ranks; ++rank) {
    const auto call = calls.find(rank);
    (call == calls.end() ? absent : present[call->second]).push_back(rank);
  }
  if (timeout && !absent.empty()) {
    return fmt::format(
        "{} did not arrive within {:g} s. If that is too soon, raise the timeout or DTENSOR_MPI_TIMEOUT.",
        name_ranks(absent), timeout->count());
  }
  std::vector<std::string> places;
  places.reserve(present.size());
  for (const auto& [call, callers] : present) places.push_back(fmt::format(R"({} in "{}")", name_ranks(callers), call));
  if (timeout && present.size() == 1) {
    return fmt::format(
        "a wait took over {:g} s, with {}. Check the network, or raise the timeout or DTENSOR_MPI_TIMEOUT.",
        timeout->count(), places[0]);
  }
  return fmt::format("the ranks disagree: {}. {}", detail::join(places, "; "), same_calls);
}

}  // namespace dtensor::mpi
