// Batch normalization, training or frozen, with the activation and the residual that follow it.
#pragma once

#include "worker/trainer/cpu/kernel.h"

namespace trainshed::trainer::cpu {

Kernel BuildByColumns(const Normalize& op, Builder& builder);
Kernel BuildByColumns(const NormalizeBackward& op, Builder& builder);

}  // namespace trainshed::trainer::cpu
