#include "cuda/gpu.hpp"

#include <dlfcn.h>
#include <nvrtc.h>

#include <map>
#include <mutex>
#include <vector>

namespace dtensor::cuda {
namespace {

void* open_in_toolkit(const std::string& file) {
  return dlopen(fmt::format("{}/{}", DTENSOR_CUDA_LIBRARY_DIR, file).c_str(), RTLD_NOW);
}

struct Nvrtc {
  Nvrtc() {
    // NVRTC loads this by name, and would not look in the toolkit.
    open_in_toolkit(fmt::format("libnvrtc-builtins.so.{}.{}", toolkit_major, CUDA_VERSION % 1000 / 10));
  }

  Library library{fmt::format("libnvrtc.so.{}", toolkit_major), toolkit_advice};
  DTENSOR_IMPORT(nvrtcGetErrorString);
  DTENSOR_IMPORT(nvrtcCreateProgram);
  DTENSOR_IMPORT(nvrtcDestroyProgram);
  DTENSOR_IMPORT(nvrtcCompileProgram);
  DTENSOR_IMPORT(nvrtcGetProgramLogSize);
  DTENSOR_IMPORT(nvrtcGetProgramLog);
  DTENSOR_IMPORT(nvrtcGetCUBINSize);
  DTENSOR_IMPORT(nvrtcGetCUBIN);
};

const Nvrtc& nvrtc() {
  static const Nvrtc loaded;
  return loaded;
}

struct KernelFile {
  const char* name;
  const char* text;
};

constexpr KernelFile kernel_files[] = {
#include "kernel_files.inc"
};

/// Outlives every runtime, even a static one.
struct Shared {
  std::mutex mutex;
  std::map<int, Gpu> gpus;
  std::unordered_map<Fingerprint, std::string> machine_code;
};

Shared& shared() {
  static auto* const state = new Shared;
  return *state;
}

std::string_view text_of(CUresult result) {
  const char* text = nullptr;
  return driver().cuGetErrorString.unchecked(result, &text) == CUDA_SUCCESS ? text : "unknown error";
}

}  // namespace

Library::Library(std::string file, const char* advice)
    : file_(std::move(file)), handle_(dlopen(file_.c_str(), RTLD_NOW)) {
  if (handle_ != nullptr) return;
  const std::string reason = dlerror();
  handle_ = open_in_toolkit(file_);
  if (handle_ == nullptr) throw Error(ErrorCode::unsupported, "Cuda: cannot load {}. {}", reason, advice);
}

void* Library::address_of(const char* name) const {
  if (void* address = dlsym(handle_, name)) return address;
  throw Error(ErrorCode::unsupported, "Cuda: {} has no {}. Update it for CUDA {}.", file_, name, toolkit_major);
}

const Driver& driver() {
  static const auto* const loaded = new Driver;
  return *loaded;
}

template <>
void throw_failure(const char* function, CUresult result) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    throw Error(ErrorCode::out_of_memory, "Cuda: {} ran out of memory. Free some tensors.", function);
  }
  throw Error(ErrorCode::device_failure,
              "Cuda: {} failed with error {}, {}. If later calls fail too, restart the program.", function,
              static_cast<int>(result), text_of(result));
}

template <>
void throw_failure(const char* function, nvrtcResult result) {
  throw Error(ErrorCode::device_failure, "Cuda: {} failed with {}.", function,
              nvrtc().nvrtcGetErrorString.unchecked(result));
}

std::string compile_kernel(const std::string& text, int architecture) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const KernelFile& file : kernel_files) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  const Nvrtc& api = nvrtc();
  nvrtcProgram program = nullptr;
  api.nvrtcCreateProgram(&program, text.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(),
                         names.data());
  const Owned<nvrtcProgram*, nvrtcResult> owner(&program, api.nvrtcDestroyProgram.unchecked);

  // Without --fmad, fusing never changes a value, and random numbers are the CPU's to the bit.
  const std::string target = fmt::format("--gpu-architecture=sm_{}", architecture);
  const char* const options[] = {target.c_str(), "--std=c++20", "--device-as-default-execution-space", "--minimal",
                                 "--fmad=false"};
  std::size_t size = 0;
  if (api.nvrtcCompileProgram.unchecked(program, std::size(options), options) != NVRTC_SUCCESS) {
    api.nvrtcGetProgramLogSize(program, &size);
    std::string log(size, '\0');
    api.nvrtcGetProgramLog(program, log.data());
    throw Error(ErrorCode::device_failure,
                "Cuda: NVRTC {} cannot compile for sm_{}. Use a toolkit that knows this GPU.\n{}", toolkit_major,
                architecture, log.c_str());
  }
  api.nvrtcGetCUBINSize(program, &size);
  std::string code(size, '\0');
  api.nvrtcGetCUBIN(program, code.data());
  return code;
}

int Gpu::count() {
  const CUresult result = driver().cuInit.unchecked(0);
  int gpus = 0;
  if (result == CUDA_SUCCESS) driver().cuDeviceGetCount(&gpus);
  if (gpus == 0) {
    throw Error(ErrorCode::unsupported, "Cuda: no GPU can be used: {}. Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
                text_of(result == CUDA_SUCCESS ? CUDA_ERROR_NO_DEVICE : result));
  }
  int version = 0;
  driver().cuDriverGetVersion(&version);
  if (version / 1000 < toolkit_major) {
    throw Error(ErrorCode::unsupported, "Cuda: the driver is for CUDA {}, but this build for {}. Update the driver.",
                version / 1000, toolkit_major);
  }
  return gpus;
}

Gpu& Gpu::numbered(int number) {
  nvrtc();
  const std::scoped_lock lock(shared().mutex);
  const auto known = shared().gpus.find(number);
  return (known != shared().gpus.end() ? known : shared().gpus.emplace(number, Gpu(number)).first)->second;
}

std::int64_t Gpu::kernels_compiled() {
  const std::scoped_lock lock(shared().mutex);
  return std::ssize(shared().machine_code);
}

Gpu::Gpu(int number) : number_(number) {
  int major = 0;
  int minor = 0;
  driver().cuDeviceGet(&device_, number);
  driver().cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device_);
  driver().cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device_);
  architecture_ = 10 * major + minor;
  driver().cuDeviceTotalMem(&memory_bytes_, device_);
  // The primary context is the one that other CUDA code in the process uses too.
  driver().cuDevicePrimaryCtxRetain(&context_, device_);
}

std::string Gpu::identity() const {
  CUuuid uuid{};
  driver().cuDeviceGetUuid(&uuid, device_);
  return {uuid.bytes, sizeof(uuid.bytes)};
}

bool Gpu::can_reach(const Gpu& other) const {
  int answer = 0;
  driver().cuDeviceCanAccessPeer(&answer, device_, other.device_);
  return answer != 0;
}

CUfunction Gpu::load(const Source& source) {
  const Fingerprint key = detail::fingerprint_of(source.text, architecture_);
  std::unique_lock lock(shared().mutex);
  auto& machine_code = shared().machine_code;
  if (!machine_code.contains(key)) {
    lock.unlock();
    std::string code = compile_kernel(source.text, architecture_);
    lock.lock();
    machine_code.emplace(key, std::move(code));
  }
  CUfunction& function = functions_[key];
  if (function == nullptr) {
    const Current current(*this);
    CUmodule loaded = nullptr;
    driver().cuModuleLoadData(&loaded, machine_code.at(key).data());
    driver().cuModuleGetFunction(&function, loaded, source.name.c_str());
  }
  return function;
}

}  // namespace dtensor::cuda
