// The pool of the server's own machine: its memory, its CPUs and its GPUs, all as measured.
#pragma once

#include "scheduler/pool.h"
#include "scheduler/readings.h"

namespace trainshed::scheduler {

// `limits` are those of host memory. The GPUs come with their readings.
PoolMaker HostPoolOf(DeviceLimits limits);

}  // namespace trainshed::scheduler
