// The kernels of the operations in array_ops.h.
#pragma once

#include "worker/trainer/gpu/kernels/elementwise.h"
#include "worker/trainer/gpu/kernels/embedding.h"
#include "worker/trainer/gpu/kernels/kernel_list.h"
#include "worker/trainer/gpu/kernels/maps.h"
#include "worker/trainer/gpu/kernels/rows.h"

namespace trainshed::trainer::gpu {

using ArrayKernels =
    KernelList<BlendKernel, ActivateKernel, ActivateBackwardKernel, DrawKernel, WarpKernel,
               CollectKernel, SoftmaxKernel, SoftmaxBackwardKernel, MaskKernel, GatherKernel,
               MergeKernel, PieceSumsKernel, ScatterKernel, MapKernel, MapFoldKernel,
               ResampleKernel, ToIndicesKernel>;

}  // namespace trainshed::trainer::gpu
