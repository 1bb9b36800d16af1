#pragma once

#include <cstdint>

#include "base/units.h"

namespace trainshed::trainer::gpu {

// They change how work is cut up and rounded, but nothing else.
struct Limits {
  // The most of an unfolded image that exists at once, and of each operand that is rounded to
  // bfloat16. It fits the cache of a large GPU.
  int64_t tile_floats = MiB(32) / 4;
  // Enough to fill any GPU many times over, and far below what any refuses.
  int64_t blocks = 1 << 15;
  // Whether products may use bfloat16. Without it, no operation needs more workspace.
  bool bfloat16 = true;
  // A product with fewer rows or columns uses each operand too few times to repay rounding it.
  int64_t narrowest_rounded = 64;
};

}  // namespace trainshed::trainer::gpu
