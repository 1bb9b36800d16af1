// The backend that trains on the CPU: blocked matrix products, and vectorized loops around them.
#pragma once

#include <memory>

#include "worker/trainer/backend/backend.h"

namespace trainshed::trainer {

// With `threads` of 0, takes what OMP_NUM_THREADS says, or else one for each CPU that the process
// may run on. The count changes the size of workspaces, but no bit of any result. No thread starts
// before Allocate.
// `prefer_library` has oneDNN multiply bfloat16, as it always does on a CPU with AMX.
std::unique_ptr<Backend> MakeCpuBackend(int threads = 0, bool prefer_library = false);

}  // namespace trainshed::trainer
