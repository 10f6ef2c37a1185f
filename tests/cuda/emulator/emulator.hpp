// Stands in for the driver, NVRTC, cuBLASLt and NCCL, so that the Cuda backend and its kernels run on the host.
//
// It is strict where a GPU would fail only now and then: streams run as late, and graphs in as odd an order, as their
// dependencies allow; memory starts as garbage, between guards; and GPU 2, unlike 0 and 1, is nobody's peer.
#pragma once
#include <cuda.h>

#include <functional>
#include <mutex>
#include <string_view>

#include "cuda/emulator/thread.hpp"

namespace emulator {

using Work = std::function<void()>;
using Kernel = void (*)(const void* argument, const EmulatedThread* thread);

/// Held by every call that touches streams or memory.
std::unique_lock<std::recursive_mutex> lock();

/// Prints `reason` and makes every later call fail, as a fault in a kernel does.
void break_gpu(std::string_view reason);

/// The stream's GPU must be current.
CUresult queue(CUstream stream, Work work);

/// Breaks the GPU unless these bytes lie in one allocation that the stream's GPU may use.
bool require_access(CUstream stream, const void* address, std::size_t bytes);

void run_grid(Kernel kernel, const void* argument, unsigned blocks, unsigned threads);

}  // namespace emulator
