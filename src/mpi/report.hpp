// Words for what went wrong between ranks.
#pragma once
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "mpi/backoff.hpp"

namespace dtensor::mpi {

std::string_view first_line(std::string_view text);

/// Shows the first line in which the descriptions of two calls differ.
std::string describe_mismatch(int rank, std::string_view call, int other_rank, std::string_view other_call);

std::string describe_departure(int rank, bool by_exception);

/// `calls` has what the ranks that answered are waiting in. Without a `timeout`, they are known to disagree.
std::string describe_roll(const std::map<int, std::string>& calls, int ranks, std::optional<Seconds> timeout);

}  // namespace dtensor::mpi
