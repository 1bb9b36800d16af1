// The patches of a convolution, as the left side of a matrix product. A patch is what one output
// pixel reads. It is a row of the matrix, whose columns go through the taps and each tap's
// channels.
#pragma once

#include <cstdint>

#include "worker/trainer/cpu/blocked_product.h"

namespace trainshed::trainer::cpu {

// A BlockedProduct::Reader. The window's padding may be negative.
struct Patches {
  // Whether the images are that matrix as they lie, so that no block is ever copied.
  static bool AreInPlace(const Window& window);

  Rows<const float> operator()(const Block& block, float* buffer) const;

  const float* images;
  Window window;
  int64_t groups;
};

}  // namespace trainshed::trainer::cpu
