// What the devices of one process do for one call.
#pragma once
#include <dtensor/graph/kernel.hpp>
#include <dtensor/sharding/mesh.hpp>
#include <string>
#include <vector>

namespace dtensor::backend {

/// A strided window on a buffer.
struct View {
  /// Stands for `buffer` when the data is in another process, or when there are no elements.
  static constexpr int no_buffer = -1;

  DeviceId device = 0;
  /// Indexes the call's buffers.
  int buffer = no_buffer;
  /// In bytes, to the element at index 0.
  std::int64_t offset = 0;
  DType dtype = DType::f32;
  Shape shape{};
  /// In elements.
  Shape strides{};
  /// The global index of the element at index 0.
  Shape origin{};
};

/// One run of a step's kernel on one device.
struct Task {
  DeviceId device = 0;
  std::vector<View> inputs{};
  std::vector<View> outputs{};
  /// Tasks of other devices that must finish first. Tasks are numbered from 0 through the whole program.
  std::vector<int> waits{};
};

/// The tasks of a step are independent of each other.
struct Step {
  /// The user's op, for errors and profiles.
  std::string op{};
  Kernel kernel{};
  std::vector<Task> tasks{};
  /// Where a backend runs this step for another that wraps it: the user's number for its device 0.
  DeviceId first_device = 0;
};

/// What the processes that run a program together have in common.
struct Rendezvous {
  /// Equal for equal calls.
  Fingerprint key{};
  /// For people: a line for each transfer, then some for the rest of the call.
  std::string description{};
  /// Those of every mesh that data leaves or enters, ascending.
  std::vector<DeviceId> devices{};
};

/// Running the tasks one after another is right. So is running each device's tasks in order, on their own, as far as
/// their `waits` allow. Every process gets the same steps, though some may have no task for it.
struct Program {
  std::vector<Step> steps{};
  int buffer_count = 0;
  /// Set in a runtime of several processes, if data moves between devices.
  std::optional<Rendezvous> rendezvous{};
};

}  // namespace dtensor::backend
