// The ways to work out a convolution and its gradients. Each kernel's scratch memory is free once
// it has run.
#pragma once

#include "worker/trainer/cpu/kernel.h"

namespace trainshed::trainer::cpu {

// As products of patches, for any shape. `pool` may be null, and is for `only_pooled`.
Kernel BuildPatchForward(const Convolution& op, const Pool* pool, Builder& builder);
bool PatchForwardPools(const Convolution& op);  // Otherwise it ignores `pool`.
Kernel BuildPatchInputGradient(const ConvolutionBackward& op, Builder& builder);
Kernel BuildPatchKernelGradient(const ConvolutionBackward& op, Builder& builder);

// For a group for each channel. These hold the padding in memory, so there must not be much.
bool PadsLittle(const Window& window);
Kernel BuildDepthwiseForward(const Convolution& op, Builder& builder);
Kernel BuildDepthwiseInputGradient(const ConvolutionBackward& op, Builder& builder);
Kernel BuildDepthwiseKernelGradient(const ConvolutionBackward& op, Builder& builder);

// Winograd's algorithm, for a window of 3 by 3 with no stride and one group.
bool WinogradIsQuicker(const Window& window, int64_t images, int64_t filters, bool bfloat16);
Kernel BuildWinogradForward(const Convolution& op, Builder& builder);
Kernel BuildWinogradInputGradient(const ConvolutionBackward& op, Builder& builder);
Kernel BuildWinogradKernelGradient(const ConvolutionBackward& op, Builder& builder);

}  // namespace trainshed::trainer::cpu
