// What this process may use of the machine.
#pragma once
#include <cstdint>
#include <string>

namespace dtensor::cpu {

/// The limits of a control group and its ancestors, in version 1 or 2. Each is the largest number if there is none.
struct GroupLimits {
  std::int64_t cores;
  std::int64_t bytes;
};

/// `membership` lists the process's groups, whose files are under `root`.
GroupLimits read_group_limits(const std::string& membership = "/proc/self/cgroup",
                              const std::string& root = "/sys/fs/cgroup");

/// As far as the affinity mask and the quota allow.
int usable_cores();

/// Memory and swap, within the control group's limit.
std::int64_t usable_bytes();

}  // namespace dtensor::cpu
