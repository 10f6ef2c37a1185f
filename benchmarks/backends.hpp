// The backends that --backend can name. Each has a file of its own, which is built if the backend is.
#pragma once
#include "harness.hpp"

namespace bench {

void run_on_cpu(const Options& options);
void run_on_mpi(const Options& options);
void run_on_cuda(const Options& options);

}  // namespace bench
