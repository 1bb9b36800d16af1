// The operations that move elements, or work on each element or row by itself.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/activation.h"
#include "worker/trainer/backend/operands.h"

namespace trainshed::trainer {

// out = (or +=) scale * a * b + shift, element by element, where an absent a or b counts as 1. It
// fills, copies, slices, adds, and applies masks and dropout. `out` may be the same view as `a`.
// The last stride is 1, or 0 for an input, and as much as possible is in the last extent.
struct Blend {
  View out, a, b;
  int64_t extents[3] = {1, 1, 1};
  float scale = 1, shift = 0;
  bool accumulate = false;
};

// y = Apply(activation, x). y may be x.
struct Activate {
  Offset x = kNone, y = kNone;
  int64_t count = 0;
  Activation activation;
};

// dx = dy * Slope(activation, value), where `value` is the input if SlopeNeedsInput, and otherwise
// the output. dx may be dy.
struct ActivateBackward {
  Offset value = kNone, dy = kNone, dx = kNone;
  int64_t count = 0;
  Activation activation;
};

// Along each row.
struct Softmax {
  Offset x = kNone, y = kNone;
  int64_t rows = 0, columns = 0;
};

// dx = y * (dy - the row's sum of y * dy).
struct SoftmaxBackward {
  Offset y = kNone, dy = kNone, dx = kNone;
  int64_t rows = 0, columns = 0;
};

// mask[r] = whether any of x[r, :] differs from `value`.
struct MakeMask {
  Offset x = kNone, mask = kNone;
  int64_t rows = 0, columns = 0;
  float value = 0;
  bool indices = false;  // x is int32.
};

// out[examples, count] = Drawn(...), of random_math.h.
struct Draw {
  Offset out = kNone;
  int64_t examples = 0, count = 0;
  uint32_t stream = 0;
  // Dropout's factors if rate > 0, and otherwise uniform in [low, high).
  float rate = 0, low = 0, high = 1;
};

enum class FillMode : int32_t { kConstant, kNearest, kReflect };

// Flips or rotates images by one draw each: y = Warped(...), of warp_math.h.
struct Warp {
  Offset x = kNone, y = kNone;
  Offset draws = kNone;  // [images]: an angle in radians, or a number that flips if at most 0.5.
  int64_t images = 0;
  int32_t height = 0, width = 0, channels = 0;
  bool flip_rows = false, flip_columns = false;  // With neither, it rotates.
  bool bilinear = false;
  FillMode fill_mode = FillMode::kConstant;
  float fill_value = 0;
};

// out[i, :] = table[indices[i], :]. Indices are int32, and were checked before they were staged.
struct Gather {
  Offset table = kNone, indices = kNone, out = kNone;
  int64_t count = 0, columns = 0;
};

// Sums the rows of dy[count, columns] that share an index.
struct Scatter {
  Offset dy = kNone, indices = kNone, out = kNone;
  // If absent, each sum is added to out[index, :], the table's gradient. Otherwise this is
  // int32 [count] and `out` is [count, columns]: each index appears in it once, anywhere, with its
  // sum in the same row of `out`. The rows left over hold -1 here, and zeros in `out`.
  Offset distinct = kNone;
  int64_t count = 0, columns = 0;
};

// Copies a micro-batch into its place in a whole batch, in words of 4 bytes of any type:
// to[(StepInputs::first_example + e) * to_stride + w] = from[e, w].
struct Collect {
  Offset from = kNone, to = kNone;
  int64_t examples = 0, words = 0, to_stride = 0;
};

// clang-format off
#define TRAINSHED_ARRAY_OPS(X) \
  X(Blend) X(Activate) X(ActivateBackward) X(Softmax) X(SoftmaxBackward) X(MakeMask) X(Draw) \
  X(Warp) X(Gather) X(Scatter) X(Collect)
// clang-format on

}  // namespace trainshed::trainer
