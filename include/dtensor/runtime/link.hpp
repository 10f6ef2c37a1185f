// A way for devices to reach those of other processes without passing through host memory.
#pragma once
#include <cstddef>
#include <span>

namespace dtensor::backend {

/// What a backend may offer to `Mpi`, as `backend::Link* link()`. It is used if no process returns null.
class Link {
 public:
  /// Bytes in the memory of this process's first device.
  struct Message {
    int process = 0;
    std::byte* address = nullptr;
    std::size_t bytes = 0;
  };

  virtual ~Link() = default;

  /// Queues all of these at once, after earlier work and before later work. Between two processes, messages arrive in
  /// the order in which they were given.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives) = 0;
};

}  // namespace dtensor::backend
