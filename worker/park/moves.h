// Moves other processes' GPU memory to the host and back. Any call may hang.
#pragma once

#include <sys/types.h>

#include <vector>

#include "absl/status/status.h"

namespace trainshed::park {

// Those of `processes` that have started CUDA. A forked child has only its library.
std::vector<pid_t> FindCudaProcesses(const std::vector<pid_t>& processes);

// After an error some may be locked or parked, and RestoreProcesses brings them back.
absl::Status ParkProcesses(const std::vector<pid_t>& processes, unsigned lock_timeout_ms);

// A process that has ended is no error.
absl::Status RestoreProcesses(const std::vector<pid_t>& processes);

}  // namespace trainshed::park
