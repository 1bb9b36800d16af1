// What the user who started the server was given, on a machine that others use too. A shell or a
// batch system says that in the environment.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/units.h"
#include "server/machine/gpu/sample.h"

namespace trainshed::server {

// Those of `gpus` that CUDA_VISIBLE_DEVICES and ROCm's variables leave visible, in the same order.
std::vector<GpuSample> VisibleGpus(std::vector<GpuSample> gpus);

// Those variables with their values, for a message. Empty if none is set.
std::string DescribeVisibility();

// The memory of the Slurm allocation on this node. Unset outside one, or if it has the whole node.
std::optional<Bytes> SlurmMemory();

}  // namespace trainshed::server
