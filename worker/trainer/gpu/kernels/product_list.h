// The kernels of the operations in product_ops.h.
#pragma once

#include "worker/trainer/gpu/kernels/bfloat16.h"
#include "worker/trainer/gpu/kernels/depthwise.h"
#include "worker/trainer/gpu/kernels/kernel_list.h"
#include "worker/trainer/gpu/kernels/normalization.h"
#include "worker/trainer/gpu/kernels/sums.h"
#include "worker/trainer/gpu/kernels/windows.h"

namespace trainshed::trainer::gpu {

using ProductKernels =
    KernelList<SumKernel<PlainTerm>, SumKernel<SquareTerm>, SumKernel<ScaleTerm>,
               SumKernel<PickedTerm>, RowStatisticsKernel, ColumnMeansKernel,
               ColumnStatisticsKernel, NormalizeKernel, RowNormalizeBackwardKernel,
               ColumnNormalizeBackwardKernel, UnfoldKernel, FoldKernel, SpreadPicksKernel,
               PoolKernel, PoolBackwardKernel, DepthwiseKernel, DepthwiseInputGradientKernel,
               DepthwiseWeightGradientKernel, RoundKernel>;

}  // namespace trainshed::trainer::gpu
