// The kernels of the optimizers.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/optimizer_math.h"
#include "worker/trainer/gpu/kernels/block.h"

namespace trainshed::trainer::gpu {

struct UpdateKernel {
  int64_t count, columns;
  OptimizerRule rule;
  const StepInputs* step;
  const Totals* totals;
  const float* sum_squares;
  const int32_t* indices;
  const float* gradients;
  float* weights;
  float* slots[3];

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    int64_t at = index;
    if (indices != nullptr) {
      const auto [row, column] = Split(index, columns);
      if (indices[row] < 0) return;
      at = indices[row] * columns + column;
    }
    // In registers, since the compiler must assume that a store to one of these changes the others.
    float weight = weights[at];
    float state[3] = {0, 0, 0};
    for (int slot = 0; slot < 3; ++slot) {
      if (slots[slot] != nullptr) state[slot] = slots[slot][at];
    }
    UpdateWeight(rule, *step, gradients[index] * GradientFactor(rule, *totals, sum_squares),
                 &weight, &state[0], &state[1], &state[2]);
    weights[at] = weight;
    for (int slot = 0; slot < 3; ++slot) {
      if (slots[slot] != nullptr) slots[slot][at] = state[slot];
    }
  }
};

}  // namespace trainshed::trainer::gpu
