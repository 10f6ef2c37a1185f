// Messages between the GPUs of several processes.
#pragma once
#include <dtensor/runtime/process_group.hpp>

#include "cuda/machine.hpp"

namespace dtensor::cuda {

class NcclLink : public backend::Link {
 public:
  /// Every process must call this. All get null if one lacks NCCL, or if two share a GPU, which NCCL refuses.
  static std::unique_ptr<NcclLink> connect(Machine& machine, backend::ProcessGroup& processes);

  /// Waits for the messages that were queued. Throws Error if the network fails, where waiting for a stream would hang.
  virtual void wait() = 0;
};

}  // namespace dtensor::cuda
