// The kernels of the operations in product_ops.h.
#pragma once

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
               PoolKernel, PoolBackwardKernel>;

}  // namespace trainshed::trainer::gpu
