// Must not compile, and the message must name the member that is missing.
#include <dtensor/runtime/runtime.hpp>

namespace dt = dtensor;

struct Incomplete {
  explicit Incomplete(const dt::RuntimeOptions& options);

  std::byte* allocate(dt::DeviceId device, std::size_t bytes);
  void deallocate(dt::DeviceId device, std::byte* address, std::size_t bytes);
  void write(dt::DeviceId device, std::byte* address, std::span<const std::byte> host);
  void read(dt::DeviceId device, const std::byte* address, std::span<std::byte> host);
  dt::backend::Program compile(dt::backend::Program program);
  void run(const dt::backend::Program& compiled, const dt::backend::Frame& frame);
};

const dt::Runtime<Incomplete> runtime({.devices = 2});
