// Which NUMA node each device and each thread belongs to.
#pragma once
#include <cstddef>
#include <memory>
#include <vector>

struct hwloc_topology;

namespace dtensor::cpu {

/// Spreads devices and threads evenly, in order, over the nodes where the process may run. Without hwloc there is one
/// node. Threads are numbered by seat, and seat 0 is the caller's, which is never bound.
class Placement {
 public:
  Placement(int devices, int threads);

  /// Whether this build has hwloc.
  static bool knows_nodes();
  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] int nodes() const { return nodes_; }
  [[nodiscard]] int node_of_device(int device) const { return nodes_ == 1 ? 0 : node_of(device, devices_); }
  [[nodiscard]] int node_of_seat(int seat) const { return node_of(seat, threads_); }
  [[nodiscard]] int first_seat_of(int node) const { return first_of(node, threads_); }
  /// The seat, on its own node, that runs a device's tasks unless it is busy.
  [[nodiscard]] int home_of(int device) const;

  /// Keeps the calling thread on the node of `seat`.
  void bind_thread(int seat) const;
  /// Asks that untouched pages come from `node`.
  void bind_memory(void* address, std::size_t bytes, int node) const;

 private:
  [[nodiscard]] int node_of(int item, int count) const;
  [[nodiscard]] int first_of(int node, int count) const;

  int devices_;
  int threads_;
  int nodes_ = 1;
  std::shared_ptr<hwloc_topology> topology_;
  /// hwloc's numbers for the nodes.
  std::vector<unsigned> node_numbers_;
};

}  // namespace dtensor::cpu
