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

// The functions of map_math.h. Those from kEqual on have no slope.
// clang-format off
enum class MapFunction : int32_t {
  kCopy, kAdd, kSubtract, kMultiply, kSelect,
  kDivide, kPower, kMaximum, kMinimum, kPrelu, kSqrt, kLog, kLog1p, kAbs, kSin, kCos,
  kEqual, kNotEqual, kLess, kLessEqual, kSign, kFloor, kTruncate,
};
// clang-format on
enum class MapGradient : int32_t { kNo, kAlongA, kAlongB };

constexpr int kMapAxes = 10;

// Like a View, with any strides, also negative ones.
struct Grid {
  Offset at = kNone;
  int32_t strides[kMapAxes] = {};
};

// out = (or +=) scale * Mapped(function, a, b, c), or MappedGradient with c as dy, where an absent
// input counts as 0. Along an axis where the stride of `out` is 0, the values are folded into one.
// It broadcasts, reduces, transposes, slices and tiles. `out` may be the same grid as an input.
struct Map {
  MapFunction function = MapFunction::kCopy;
  MapGradient gradient = MapGradient::kNo;
  MapFunction fold = MapFunction::kAdd;  // Or kMaximum or kMinimum.
  float scale = 1;
  bool accumulate = false;
  int32_t rank = 2;  // At least 2.
  int64_t extents[kMapAxes] = {};
  Grid out, a, b, c;
};

// Stretches [outer, size, inner] to [outer, new_size, inner], by the taps of map_math.h.
struct Resample {
  Offset from = kNone, to = kNone;
  int64_t outer = 0, inner = 0;
  int32_t size = 0, new_size = 0;
  bool linear = false;    // Otherwise it takes the nearest.
  bool backward = false;  // From the gradient of the result to that of the original.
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
  // Optional: factors in the shape of `out`, which it may be. Dropout then stores nothing.
  Offset x = kNone;
};

enum class FillMode : int32_t { kConstant, kNearest, kReflect };

enum class Motion : int32_t { kRotate, kZoom, kShift };

// Flips or moves images at random: y = Warped(...), of warp_math.h.
struct Warp {
  Offset x = kNone, y = kNone;
  Offset draws = kNone;  // [images]: an angle in radians, or a number that flips if at most 0.5.
  int64_t images = 0;
  int32_t height = 0, width = 0, channels = 0;
  bool flip_rows = false, flip_columns = false;  // With neither, it makes its `motion`.
  bool bilinear = false;
  FillMode fill_mode = FillMode::kConstant;
  float fill_value = 0;
  // With kZoom and kShift, `draws` is [images, 2] in [0, 1), and picks a factor or a number of
  // pixels from each range: first down, then across.
  Motion motion = Motion::kRotate;
  float lows[2] = {0, 0}, highs[2] = {0, 0};
  bool keep_aspect = false;  // The first pick serves for both.
};

// out[i, :] = table[indices[i], :]. Indices are int32, and were checked before they were staged.
struct Gather {
  Offset table = kNone, indices = kNone, out = kNone;
  int64_t count = 0, columns = 0;
};

// Makes int32 indices of computed ones. `faults` is 0 beside each that names one of a table's
// `rows`. Beside any other it is NaN, and the index is 0.
struct ToIndices {
  Offset x = kNone, indices = kNone, faults = kNone;
  int64_t count = 0;
  int32_t rows = 0;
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
  X(Warp) X(Gather) X(Scatter) X(Collect) X(Map) X(Resample) X(ToIndices)
// clang-format on

}  // namespace trainshed::trainer
