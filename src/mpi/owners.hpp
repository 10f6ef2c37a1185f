// Which rank has which devices.
#pragma once
#include <algorithm>
#include <dtensor/sharding/mesh.hpp>

namespace dtensor::mpi {

/// Devices are dealt out in order, and the first ranks get those that are left over.
class Owners {
 public:
  Owners(int devices, int ranks, int rank) : each_(devices / ranks), extra_(devices % ranks), rank_(rank) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] DeviceId first_of(int rank) const { return rank * each_ + std::min(rank, extra_); }
  [[nodiscard]] int rank_of(DeviceId device) const {
    return device < first_of(extra_) ? device / (each_ + 1) : (device - extra_) / each_;
  }
  [[nodiscard]] DeviceId first() const { return first_of(rank_); }
  [[nodiscard]] int count() const { return first_of(rank_ + 1) - first(); }
  [[nodiscard]] bool is_local(DeviceId device) const { return device >= first() && device < first_of(rank_ + 1); }

  /// Ascending, and each once.
  [[nodiscard]] std::vector<int> ranks_of(const std::vector<DeviceId>& devices) const {
    std::vector<int> ranks(devices.size());
    std::ranges::transform(devices, ranks.begin(), [&](DeviceId device) { return rank_of(device); });
    std::ranges::sort(ranks);
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    return ranks;
  }

 private:
  int each_;
  int extra_;
  int rank_;
};

}  // namespace dtensor::mpi
