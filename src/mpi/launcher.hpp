// What an MPI launcher tells each process of the whole job, of which a communicator may show only a part.
#pragma once
#include <cstdlib>
#include <dtensor/core/detail/text.hpp>
#include <dtensor/core/limits.hpp>
#include <utility>

namespace dtensor::mpi {

/// A process among those on its host.
struct Seat {
  int place = 0;
  int ranks = 0;
};

/// It has no ranks if the launcher does not say.
inline Seat seat_in_job() {
  const auto number_in = [](const char* name) {
    const char* text = std::getenv(name);
    return text != nullptr ? detail::parse_integer(text).value_or(-1) : -1;
  };
  for (const auto& [of_place, of_ranks] : {std::pair("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
                                           std::pair("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
                                           std::pair("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
                                           std::pair("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")}) {
    const std::int64_t place = number_in(of_place);
    const std::int64_t ranks = number_in(of_ranks);
    if (place >= 0 && place < ranks && ranks <= max_devices) return {static_cast<int>(place), static_cast<int>(ranks)};
  }
  return {};
}

}  // namespace dtensor::mpi
