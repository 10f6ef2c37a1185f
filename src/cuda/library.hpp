// CUDA's libraries, loaded when they are first needed, so that a program starts where they are missing.
#pragma once
#include <cuda.h>

#include <dtensor/core/error.hpp>
#include <memory>
#include <string>

namespace dtensor::cuda {

/// Each library defines this for its type of result.
template <class Result>
[[noreturn]] void throw_failure(const char* function, Result result);
template <>
[[noreturn]] void throw_failure(const char* function, CUresult result);

template <class Signature>
struct Function;

/// Throws Error unless the function gives 0, which means success in all these libraries.
template <class Result, class... Arguments>
struct Function<Result(Arguments...)> {
  void operator()(Arguments... arguments) const {
    if (const Result result = unchecked(arguments...); result != Result{}) throw_failure(name, result);
  }

  const char* name;
  Result (*unchecked)(Arguments...);
};

/// It is never unloaded.
class Library {
 public:
  /// Looks where the system does, and then in the toolkit of the build. Throws Error with `advice` if both fail.
  Library(std::string file, const char* advice);

  /// Throws Error if the library lacks the function.
  template <class Signature>
  [[nodiscard]] Function<Signature> find(const char* name) const {
    return {name, reinterpret_cast<Signature*>(address_of(name))};
  }

 private:
  [[nodiscard]] void* address_of(const char* name) const;

  std::string file_;
  void* handle_;
};

inline constexpr int toolkit_major = CUDA_VERSION / 1000;
inline constexpr const char* toolkit_advice = "Install the CUDA toolkit, or add its libraries to LD_LIBRARY_PATH.";

#define DTENSOR_QUOTED(symbol) #symbol
/// A member of a struct that starts with a `library`. CUDA's headers rename many functions to their latest version.
#define DTENSOR_IMPORT(name) Function<decltype(::name)> name = library.find<decltype(::name)>(DTENSOR_QUOTED(name))

struct Driver {
  Library library{"libcuda.so.1", "Install NVIDIA's driver, or use Runtime<Cpu>."};
  DTENSOR_IMPORT(cuInit);
  DTENSOR_IMPORT(cuDriverGetVersion);
  DTENSOR_IMPORT(cuGetErrorString);
  DTENSOR_IMPORT(cuDeviceGetCount);
  DTENSOR_IMPORT(cuDeviceGet);
  DTENSOR_IMPORT(cuDeviceGetAttribute);
  DTENSOR_IMPORT(cuDeviceGetUuid);
  DTENSOR_IMPORT(cuDeviceTotalMem);
  DTENSOR_IMPORT(cuDeviceCanAccessPeer);
  DTENSOR_IMPORT(cuDevicePrimaryCtxRetain);
  DTENSOR_IMPORT(cuCtxPushCurrent);
  DTENSOR_IMPORT(cuCtxPopCurrent);
  DTENSOR_IMPORT(cuModuleLoadData);
  DTENSOR_IMPORT(cuModuleGetFunction);
  DTENSOR_IMPORT(cuLaunchKernel);
  DTENSOR_IMPORT(cuStreamCreate);
  DTENSOR_IMPORT(cuStreamDestroy);
  DTENSOR_IMPORT(cuStreamQuery);
  DTENSOR_IMPORT(cuStreamSynchronize);
  DTENSOR_IMPORT(cuStreamWaitEvent);
  DTENSOR_IMPORT(cuStreamBeginCapture);
  DTENSOR_IMPORT(cuStreamEndCapture);
  DTENSOR_IMPORT(cuEventCreate);
  DTENSOR_IMPORT(cuEventDestroy);
  DTENSOR_IMPORT(cuEventRecord);
  DTENSOR_IMPORT(cuMemPoolCreate);
  DTENSOR_IMPORT(cuMemPoolDestroy);
  DTENSOR_IMPORT(cuMemPoolSetAccess);
  DTENSOR_IMPORT(cuMemPoolSetAttribute);
  DTENSOR_IMPORT(cuMemAllocFromPoolAsync);
  DTENSOR_IMPORT(cuMemFreeAsync);
  DTENSOR_IMPORT(cuMemHostAlloc);
  DTENSOR_IMPORT(cuMemFreeHost);
  DTENSOR_IMPORT(cuMemcpyHtoDAsync);
  DTENSOR_IMPORT(cuMemcpyDtoHAsync);
  DTENSOR_IMPORT(cuMemcpyDtoDAsync);
  DTENSOR_IMPORT(cuMemcpyPeerAsync);
  DTENSOR_IMPORT(cuGraphCreate);
  DTENSOR_IMPORT(cuGraphDestroy);
  DTENSOR_IMPORT(cuGraphAddKernelNode);
  DTENSOR_IMPORT(cuGraphAddChildGraphNode);
  DTENSOR_IMPORT(cuGraphInstantiate);
  DTENSOR_IMPORT(cuGraphExecKernelNodeSetParams);
  DTENSOR_IMPORT(cuGraphExecChildGraphNodeSetParams);
  DTENSOR_IMPORT(cuGraphExecDestroy);
  DTENSOR_IMPORT(cuGraphLaunch);
};

/// Throws Error if there is no driver.
const Driver& driver();

/// A library's handle, with the function that destroys it.
template <class Handle, class Result = CUresult>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Result (*)(Handle)>;

/// Calls `create(&handle, arguments...)`.
template <class Handle, class Result, class Create, class... Arguments>
Owned<Handle, Result> make_owned(const Function<Result(Handle)>& destroy, const Create& create,
                                 Arguments... arguments) {
  Handle handle = nullptr;
  create(&handle, arguments...);
  return {handle, destroy.unchecked};
}

}  // namespace dtensor::cuda
