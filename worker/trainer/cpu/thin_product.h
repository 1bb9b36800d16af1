// A product that uses each element of b about once, so that packing b would double its time.
#pragma once

#include "worker/trainer/cpu/kernel.h"

namespace trainshed::trainer::cpu {

bool IsThin(const Gemm& op);
Kernel BuildThin(const Gemm& op);

}  // namespace trainshed::trainer::cpu
