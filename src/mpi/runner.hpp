// Runs schedules: the local backend computes, and exchanges go by MPI, through the host, or over a link.
#pragma once
#include <dtensor/runtime/link.hpp>

#include "mpi/schedule.hpp"

namespace dtensor::mpi {

class Runner {
 public:
  /// `link` may be null.
  Runner(Group& group, detail::Devices& local, backend::Link* link) : group_(group), local_(local), link_(link) {}

  [[nodiscard]] bool has_link() const { return link_ != nullptr; }

  /// After a fault it computes no more, but still sends and receives, so that no other rank is left waiting.
  void run(const Schedule& schedule, const backend::Frame& frame);

 private:
  class Run;

  Group& group_;
  detail::Devices& local_;
  backend::Link* link_;
  /// The host's copy of the staging buffer, for devices whose memory MPI cannot reach.
  std::vector<std::byte> mirror_;
};

}  // namespace dtensor::mpi
