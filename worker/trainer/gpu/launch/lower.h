// Turns each operation into steps. The code that does so also measures its workspace, so the two
// cannot disagree.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/gpu/launch/steps.h"

namespace trainshed::trainer::gpu {

// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a type.
#define TRAINSHED_DECLARE_LOWER(Name) void Lower(const Name& op, Steps& steps);
TRAINSHED_FOR_EACH_OP(TRAINSHED_DECLARE_LOWER)
#undef TRAINSHED_DECLARE_LOWER

// For a convolution with a group for each channel.
void LowerDepthwise(const Convolution& op, Steps& steps);
void LowerDepthwise(const ConvolutionBackward& op, Steps& steps);

// y = activation(y + bias), on rows that are `stride` apart. The bias may be null.
void FinishRows(float* y, int64_t rows, int64_t columns, int64_t stride, const float* bias,
                Activation activation, Steps& steps);

}  // namespace trainshed::trainer::gpu
