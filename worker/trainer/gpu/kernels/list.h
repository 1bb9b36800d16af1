// Every kernel. A plug-in compiles each one here, and the trainer names one by its place.
#pragma once

#include "worker/trainer/gpu/kernels/array_list.h"
#include "worker/trainer/gpu/kernels/block.h"
#include "worker/trainer/gpu/kernels/product_list.h"
#include "worker/trainer/gpu/kernels/sequence_list.h"
#include "worker/trainer/gpu/kernels/training_list.h"

namespace trainshed::trainer::gpu {

using AllKernels =
    decltype(ProductKernels() + ArrayKernels() + SequenceKernels() + TrainingKernels());

}  // namespace trainshed::trainer::gpu
