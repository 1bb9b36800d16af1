// Kernels in which each element is on its own. A null pointer is an absent operand.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/backend/ops.h"
#include "worker/trainer/backend/random_math.h"
#include "worker/trainer/backend/warp_math.h"
#include "worker/trainer/gpu/kernels/block.h"

namespace trainshed::trainer::gpu {

// A View, placed in memory.
struct Strided {
  float* first;
  int64_t strides[3];

  TRAINSHED_DEVICE float& operator()(int64_t i, int64_t j, int64_t k) const {
    return first[i * strides[0] + j * strides[1] + k * strides[2]];
  }
};

struct BlendKernel {
  int64_t count, middle, last;
  Strided out, a, b;
  float scale, shift;
  bool accumulate;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [line, k] = Split(index, last);
    const auto [i, j] = Split(line, middle);
    float value = scale;
    if (a.first != nullptr) value *= a(i, j, k);
    if (b.first != nullptr) value *= b(i, j, k);
    Store(&out(i, j, k), value + shift, accumulate);
  }
};

// y = activation(x + bias), on rows that are `stride` apart.
struct ActivateKernel {
  int64_t count, columns, stride;
  const float* x;
  const float* bias;
  float* y;
  Activation activation;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [row, column] = Split(index, columns);
    const int64_t at = row * stride + column;
    y[at] = Apply(activation, bias != nullptr ? x[at] + bias[column] : x[at]);
  }
};

struct ActivateBackwardKernel {
  int64_t count;
  const float* value;
  const float* dy;
  float* dx;
  Activation activation;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    dx[index] = dy[index] * Slope(activation, value[index]);
  }
};

struct DrawKernel {
  int64_t count;
  Draw op;
  const StepInputs* step;
  float* out;
  const float* x;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [example, element] = Split(index, op.count);
    const float drawn = Drawn(op, DrawKey(op, *step, example), static_cast<uint32_t>(element));
    out[index] = x != nullptr ? x[index] * drawn : drawn;
  }
};

struct WarpKernel {
  int64_t count;
  Warp op;
  const float* x;
  const float* draws;
  float* y;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [pixel, channel] = Split(index, op.channels);
    const auto [line, column] = Split(pixel, op.width);
    const auto [image, row] = Split(line, op.height);
    y[index] = Warped(op, x + image * op.height * op.width * op.channels, TurnOf(op, draws, image),
                      static_cast<int>(row), static_cast<int>(column), static_cast<int>(channel));
  }
};

struct CollectKernel {
  int64_t count, words, stride;
  const StepInputs* step;
  const int32_t* from;
  int32_t* to;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [example, word] = Split(index, words);
    to[(step->first_example + example) * stride + word] = from[index];
  }
};

}  // namespace trainshed::trainer::gpu
