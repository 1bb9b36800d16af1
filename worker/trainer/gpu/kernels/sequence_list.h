// The kernels of the operations in sequence_ops.h.
#pragma once

#include "worker/trainer/gpu/kernels/kernel_list.h"
#include "worker/trainer/gpu/kernels/recurrent.h"

namespace trainshed::trainer::gpu {

using SequenceKernels = KernelList<RecurrentStepKernel<3>, RecurrentStepKernel<4>,
                                   RecurrentStepBackwardKernel<3>, RecurrentStepBackwardKernel<4>>;

}  // namespace trainshed::trainer::gpu
