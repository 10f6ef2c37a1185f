// The --backend option: one program, written as a template, on whichever backend the user names.
#pragma once
#include <dtensor/dtensor.hpp>

#include "command_line.hpp"

#ifdef DTENSOR_EXAMPLES_CUDA
#include <dtensor/backends/cuda.hpp>
#endif
#ifdef DTENSOR_EXAMPLES_MPI
#include <dtensor/backends/mpi.hpp>
#endif

namespace examples {

inline void add_backend_option(CommandLine& command_line, std::string& backend) {
  backend = "cpu";
  command_line.choice("backend", backend, {"cpu", "mpi", "cuda"}, "What the devices are");
}

/// Calls `program(runtime)`. Throws Error if the backend was not built.
template <class Program>
void with_runtime(const std::string& backend, const dtensor::RuntimeOptions& options, const Program& program) {
  if (backend == "cpu") return program(dtensor::Runtime<dtensor::Cpu>(options));
#ifdef DTENSOR_EXAMPLES_MPI
  if (backend == "mpi") return program(dtensor::Runtime<dtensor::Mpi<dtensor::Cpu>>(options));
#endif
#ifdef DTENSOR_EXAMPLES_CUDA
  if (backend == "cuda") return program(dtensor::Runtime<dtensor::Cuda>(options));
#endif
  throw dtensor::Error(dtensor::ErrorCode::unsupported,
                       "this build has no {} backend. Install what it needs, and configure again.", backend);
}

/// How many processes run the program.
inline int process_count(const std::string& backend) {
  int count = 0;
  with_runtime(backend, {}, [&](const auto& runtime) { count = runtime.process_count(); });
  return count;
}

/// Whether this is the one process that should print.
template <dtensor::Backend B>
bool speaks(const dtensor::Runtime<B>& runtime) {
  return runtime.is_local(0);
}

}  // namespace examples
