// The kernels of the optimizers and the regularizers.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/optimizer_math.h"
#include "worker/trainer/gpu/kernels/block.h"
#include "worker/trainer/gpu/kernels/scores.h"

namespace trainshed::trainer::gpu {

struct PenalizeKernel {
  static constexpr int64_t kTaskElements = int64_t{16} * kBlockThreads;

  int64_t tasks;
  Penalize op;
  const float* x;
  const Tally* multiplier;
  float* gradient;
  Tally* tallies;  // As for AddTaskTally.

  TRAINSHED_DEVICE void operator()(const Block& block, int64_t task) const {
    const float factor = PenaltyFactor(op, multiplier);
    const int64_t end = Least(op.count, (task + 1) * kTaskElements);
    float sum = 0;
    for (int64_t i = task * kTaskElements + block.thread(); i < end; i += kBlockThreads) {
      sum += PenaltyOf(op, x[i]);
      if (gradient != nullptr) Store(gradient + i, factor * PenaltySlope(op, x[i]), op.accumulate);
    }
    AddTaskTally(block, task, tasks, {sum, 0}, tallies);
  }
};

struct UpdateKernel {
  int64_t count, columns;
  OptimizerRule rule;
  const StepInputs* step;
  const LossTotals* totals;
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
