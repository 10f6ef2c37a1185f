#include "cpu/placement.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#ifdef DTENSOR_HAS_HWLOC
#include <hwloc.h>
#endif

namespace dtensor::cpu {

#ifdef DTENSOR_HAS_HWLOC
namespace {

/// Null for a machine with one node, which spares it the milliseconds that hwloc takes.
std::shared_ptr<hwloc_topology> load_topology() {
  const bool described = std::getenv("HWLOC_SYNTHETIC") != nullptr || std::getenv("HWLOC_XMLFILE") != nullptr;
  if (!described && access("/sys/devices/system/node/node1", F_OK) != 0) return nullptr;
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) return nullptr;
  std::shared_ptr<hwloc_topology> owner(topology, hwloc_topology_destroy);
  return hwloc_topology_load(topology) == 0 ? owner : nullptr;
}

hwloc_obj_t node_at(hwloc_topology_t topology, unsigned number) {
  return hwloc_get_obj_by_type(topology, HWLOC_OBJ_NUMANODE, number);
}

/// Cuts the topology down to where this thread may run, and lists the nodes that have cores of their own.
std::vector<unsigned> usable_nodes(hwloc_topology_t topology) {
  const std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)> cores(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  std::vector<unsigned> numbers;
  if (!cores || hwloc_get_cpubind(topology, cores.get(), HWLOC_CPUBIND_THREAD) != 0) return numbers;
  if (hwloc_topology_restrict(topology, cores.get(), HWLOC_RESTRICT_FLAG_REMOVE_CPULESS) != 0) return numbers;
  for (unsigned number = 0; node_at(topology, number) != nullptr; ++number) {
    const hwloc_const_cpuset_t own = node_at(topology, number)->cpuset;
    if (hwloc_bitmap_isincluded(own, cores.get()) == 0) continue;
    hwloc_bitmap_andnot(cores.get(), cores.get(), own);
    numbers.push_back(number);
  }
  return numbers;
}

}  // namespace

Placement::Placement(int devices, int threads) : devices_(devices), threads_(threads), topology_(load_topology()) {
  if (topology_) node_numbers_ = usable_nodes(topology_.get());
  nodes_ = std::clamp(static_cast<int>(node_numbers_.size()), 1, threads);
}

bool Placement::knows_nodes() { return true; }

// Binding only helps, so a refusal is ignored.

void Placement::bind_thread(int seat) const {
  if (nodes_ == 1) return;
  hwloc_set_cpubind(topology_.get(), node_at(topology_.get(), node_numbers_[node_of_seat(seat)])->cpuset,
                    HWLOC_CPUBIND_THREAD);
}

void Placement::bind_memory(void* address, std::size_t bytes, int node) const {
  // With fewer devices than nodes, a device's work spans nodes, and first touch places its pages better.
  if (nodes_ == 1 || devices_ < nodes_) return;
  hwloc_set_area_membind(topology_.get(), address, bytes, node_at(topology_.get(), node_numbers_[node])->nodeset,
                         HWLOC_MEMBIND_BIND, HWLOC_MEMBIND_BYNODESET);
}
#else
Placement::Placement(int devices, int threads) : devices_(devices), threads_(threads) {}
bool Placement::knows_nodes() { return false; }
void Placement::bind_thread(int /*seat*/) const {}
void Placement::bind_memory(void* /*address*/, std::size_t /*bytes*/, int /*node*/) const {}
#endif

int Placement::node_of(int item, int count) const {
  return static_cast<int>(std::int64_t{item % count} * nodes_ / count);
}

int Placement::first_of(int node, int count) const {
  return static_cast<int>((std::int64_t{node} * count + nodes_ - 1) / nodes_);
}

int Placement::home_of(int device) const {
  const int node = node_of_device(device);
  const int seats = first_seat_of(node + 1) - first_seat_of(node);
  return first_seat_of(node) + (device - first_of(node, devices_)) % seats;
}

}  // namespace dtensor::cpu
