// How an operation names its operands.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define TRAINSHED_HOST_DEVICE __host__ __device__
#else
#define TRAINSHED_HOST_DEVICE
#endif

namespace trainshed::trainer {

// A place in the backend's memory, in bytes: in the arena or, from kStaged up, in the staging slot
// that the program is run with. Operations never write to a slot.
using Offset = int64_t;
constexpr Offset kNone = -1;  // An optional operand that is absent.
constexpr Offset kStaged = int64_t{1} << 60;
constexpr int64_t kAlignment = 256;

// Element [i, j, k] is the float at `at` + 4 * (i * strides[0] + j * strides[1] + k * strides[2]).
// A stride of an input may be 0.
struct View {
  Offset at = kNone;
  int64_t strides[3] = {0, 0, 0};
};

}  // namespace trainshed::trainer
