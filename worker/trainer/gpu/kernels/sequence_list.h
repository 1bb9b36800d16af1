// The kernels of the operations in sequence_ops.h.
#pragma once

#include "worker/trainer/gpu/kernels/attention.h"
#include "worker/trainer/gpu/kernels/kernel_list.h"
#include "worker/trainer/gpu/kernels/recurrent.h"

namespace trainshed::trainer::gpu {

using SequenceKernels =
    KernelList<RecurrentLoadKernel, RecurrentStoreKernel, RecurrentStepKernel<CellKind::kSimple>,
               RecurrentStepKernel<CellKind::kGru>, RecurrentStepKernel<CellKind::kLstm>,
               AttentionKernel, AttentionBackwardKernel>;

}  // namespace trainshed::trainer::gpu
