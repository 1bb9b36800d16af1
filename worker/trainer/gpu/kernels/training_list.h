// The kernels of the operations in training_ops.h.
#pragma once

#include "worker/trainer/gpu/kernels/kernel_list.h"
#include "worker/trainer/gpu/kernels/scores.h"
#include "worker/trainer/gpu/kernels/update.h"

namespace trainshed::trainer::gpu {

using TrainingKernels = KernelList<ScoreKernel, CountOutcomesKernel, AddTalliesKernel,
                                   EndBatchKernel, PenalizeKernel, UpdateKernel>;

}  // namespace trainshed::trainer::gpu
