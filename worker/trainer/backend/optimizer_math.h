// The update of one weight, as Keras's optimizers and regularizers make it.
#pragma once

#include <cmath>

#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/backend/ops.h"

namespace trainshed::trainer {

// Lets a NaN through.
TRAINSHED_HOST_DEVICE inline float SignOf(float x) { return x > 0 ? 1.0f : (x < 0 ? -1.0f : x); }

// A regularizer's penalty for one element, and its slope.
TRAINSHED_HOST_DEVICE inline float PenaltyOf(const Penalize& op, float x) {
  return op.l1 * fabsf(x) + op.l2 * x * x;
}
TRAINSHED_HOST_DEVICE inline float PenaltySlope(const Penalize& op, float x) {
  return op.l1 * SignOf(x) + 2 * op.l2 * x;
}

// The factor for every slope of a Penalize. `multiplier` may be null.
TRAINSHED_HOST_DEVICE inline float PenaltyFactor(const Penalize& op, const Tally* multiplier) {
  if (multiplier == nullptr || multiplier->weight == 0) return op.factor;
  return op.factor * static_cast<float>(multiplier->weight);
}

// The factor for every gradient of an Update. `sum_squares` is null without clip_norm.
TRAINSHED_HOST_DEVICE inline float GradientFactor(const OptimizerRule& rule,
                                                  const LossTotals& totals,
                                                  const float* sum_squares) {
  if (sum_squares == nullptr) return totals.gradient_scale;
  const float norm = sqrtf(*sum_squares) * totals.gradient_scale;
  return totals.gradient_scale * (norm <= rule.clip_norm ? 1 : rule.clip_norm / norm);
}

// `gradient` has been multiplied by GradientFactor. A slot that the rule does not use is not
// touched. They are, in order:
//   SGD      momentum (if any)
//   Adam     momentum, velocity, greatest velocity (with amsgrad)
//   RMSprop  velocity, momentum (if any), average gradient (if centered)
//   Adagrad  accumulator
//   Nadam    momentum, velocity
//   Adamax   momentum, norm
//   Adadelta accumulated gradient, accumulated change
//   Lion     momentum
TRAINSHED_HOST_DEVICE inline void UpdateWeight(const OptimizerRule& rule, const StepInputs& step,
                                               float gradient, float* weight, float* slot0,
                                               float* slot1, float* slot2) {
  const float g =
      rule.clip_value > 0 ? Clamp(gradient, -rule.clip_value, rule.clip_value) : gradient;
  float change = step.step_size * g;
  switch (rule.kind) {
    case OptimizerKind::kSgd:
      if (rule.momentum == 0) break;
      *slot0 = *slot0 * rule.momentum - change;
      change = rule.nesterov ? change - *slot0 * rule.momentum : -*slot0;
      break;
    case OptimizerKind::kAdam:
      *slot0 += (g - *slot0) * rule.mean_rate;
      *slot1 += (g * g - *slot1) * rule.square_rate;
      if (rule.amsgrad && *slot1 > *slot2) *slot2 = *slot1;
      change = *slot0 * step.step_size / (sqrtf(rule.amsgrad ? *slot2 : *slot1) + rule.epsilon);
      break;
    case OptimizerKind::kRmsprop:
      *slot0 += (g * g - *slot0) * rule.square_rate;
      if (rule.centered) *slot2 += (g - *slot2) * rule.mean_rate;
      change /= sqrtf((rule.centered ? *slot0 - *slot2 * *slot2 : *slot0) + rule.epsilon);
      if (rule.momentum > 0) change = *slot1 = rule.momentum * *slot1 + change;
      break;
    case OptimizerKind::kAdagrad:
      *slot0 += g * g;
      change /= sqrtf(*slot0 + rule.epsilon);
      break;
    case OptimizerKind::kNadam:
      *slot0 += (g - *slot0) * rule.mean_rate;
      *slot1 += (g * g - *slot1) * rule.square_rate;
      change = (*slot0 * step.step_size + g * step.gradient_step) /
               (sqrtf(*slot1 * step.square_scale) + rule.epsilon);
      break;
    case OptimizerKind::kAdamax:
      *slot0 += (g - *slot0) * rule.mean_rate;
      *slot1 -= *slot1 * rule.square_rate;
      *slot1 = *slot1 > fabsf(g) ? *slot1 : fabsf(g);
      change = *slot0 * step.step_size / (*slot1 + rule.epsilon);
      break;
    case OptimizerKind::kAdadelta:
      *slot0 += (g * g - *slot0) * rule.square_rate;
      change = g * sqrtf((*slot1 + rule.epsilon) / (*slot0 + rule.epsilon));
      *slot1 += (change * change - *slot1) * rule.square_rate;
      change *= step.step_size;
      break;
    case OptimizerKind::kLion:
      change = step.step_size * SignOf(*slot0 + (g - *slot0) * rule.mean_rate);
      *slot0 += (g - *slot0) * rule.square_rate;
      break;
  }
  *weight = *weight - *weight * rule.weight_decay * step.learning_rate - change;
}

}  // namespace trainshed::trainer
