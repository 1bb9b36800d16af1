// The gradients of a convolution that was max-pooled. Only the pixels that the pool picked have a
// gradient, and after a ReLU only some of those, so most of the dense products would be of zeros.
#pragma once

#include "worker/trainer/cpu/kernel.h"

namespace trainshed::trainer::cpu {

// Whether BuildSparse is quicker than the dense form.
bool SparseIsQuicker(const ConvolutionBackward& op);

// For an operation with `positions`.
Kernel BuildSparse(const ConvolutionBackward& op, Builder& builder);

}  // namespace trainshed::trainer::cpu
