// The losses and metrics of one row of predictions, and the end of a batch.
//
// A row is scored by a Team, which is one thread's loop on the CPU and some threads of a block on
// a GPU. It has these methods, which every member must call in the same order:
//   ForEach(body)            calls body(column) for each column
//   Sum(term)                the sum of term(column)
//   Greatest(row)            the greatest of a row's values
//   FirstGreatest(row)       its first column
//   Put(row, column, value)  stores a slope in the row's gradient, which may be absent
#pragma once

#include <cmath>
#include <cstdint>

#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/backend/elementary_math.h"
#include "worker/trainer/backend/ops.h"
#include "worker/trainer/backend/optimizer_math.h"

#if defined(__CUDACC__) || defined(__HIPCC__)
#define TRAINSHED_TEAM_FUNCTION __device__
#else
#define TRAINSHED_TEAM_FUNCTION
#endif

namespace trainshed::trainer {

// Keras keeps probabilities this far from 0 and 1. The logits are those of the two bounds.
constexpr float kProbabilityMargin = 1e-7f;
constexpr float kLowestLogit = -16.118095f, kHighestLogit = 15.942385f;

TRAINSHED_HOST_DEVICE inline float ClipProbability(float p) {
  return Clamp(p, kProbabilityMargin, 1 - kProbabilityMargin);
}

// A Score's operands as addresses, which are null for absent ones.
struct ScoreOperands {
  const float *prediction, *target, *mask, *weights;
  float* gradient;
  const Tally *divisor, *survey;
};

template <class Memory>
ScoreOperands OperandsOf(const Score& op, const Memory& memory) {
  return {memory.At(op.prediction),
          memory.At(op.target),
          memory.At(op.mask),
          memory.At(op.weights),
          memory.At(op.gradient),
          memory.template At<Tally>(op.divisor),
          memory.template At<Tally>(op.survey)};
}

TRAINSHED_HOST_DEVICE inline ScoreRule RuleOf(const Score& op, const ScoreOperands& operands) {
  ScoreRule rule = op.rule;
  if (operands.survey != nullptr) rule.zero_is_negative = operands.survey->sum == 0;
  return rule;
}

struct ScoredRow {
  const float* prediction;
  const float* target;  // Null with labels.
  float* gradient;
  int64_t columns;
  int32_t label;
  float weight;
  float scale;  // For every slope.
  bool masked, ignored;
};

TRAINSHED_HOST_DEVICE inline ScoredRow RowOf(const Score& op, const ScoreOperands& operands,
                                             int64_t row) {
  const int64_t start = row * op.columns;
  const int32_t label = op.rule.labels ? reinterpret_cast<const int32_t*>(operands.target)[row] : 0;
  const float weight = operands.weights == nullptr ? 1 : operands.weights[row / op.rows_per_weight];
  float scale = weight * op.factor;
  if (const Tally* divisor = operands.divisor; divisor != nullptr) {
    scale = divisor->weight == 0 ? 0 : scale / static_cast<float>(divisor->weight);
  }
  return {operands.prediction + start,
          op.rule.labels ? nullptr : operands.target + start,
          operands.gradient == nullptr ? nullptr : operands.gradient + start,
          op.columns,
          label,
          weight,
          scale,
          operands.mask != nullptr && operands.mask[row] == 0,
          op.ignores && label == op.ignored_label};
}

// What a row that counts adds to its Score's Tally.
TRAINSHED_HOST_DEVICE inline Tally TallyOf(const Score& op, const ScoredRow& row, float value) {
  return {value * row.weight, op.counts_weights ? row.weight : 1.0f};
}

// One column's share of a score, and its slope for the prediction.
struct Scored {
  float value = 0, slope = 0;
};

TRAINSHED_HOST_DEVICE inline Scored BinaryCrossentropy(const ScoreRule& rule, float prediction,
                                                       float target) {
  if (rule.from_logits) {
    const float x = rule.clipped ? Clamp(prediction, kLowestLogit, kHighestLogit) : prediction;
    return {Softplus(x) - x * target, x == prediction ? Sigmoid(x) - target : 0};
  }
  const float p = ClipProbability(prediction);
  return {-target * logf(p) - (1 - target) * logf(1 - p),
          p == prediction ? (1 - target) / (1 - p) - target / p : 0};
}

TRAINSHED_HOST_DEVICE inline Scored BinaryFocal(const ScoreRule& rule, float prediction,
                                                float target) {
  const Scored entropy = BinaryCrossentropy(rule, prediction, target);
  const float p = rule.from_logits ? Sigmoid(prediction) : prediction;
  const float doubt = 1 - (target * p + (1 - target) * (1 - p));
  const float doubt_slope = (1 - 2 * target) * (rule.from_logits ? p * (1 - p) : 1);
  const float focus = (target * rule.positive_weight + (1 - target) * rule.negative_weight) *
                      powf(doubt, rule.parameter);
  const float focus_slope = doubt == 0 ? 0 : rule.parameter * focus / doubt * doubt_slope;
  return {focus * entropy.value, focus * entropy.slope + focus_slope * entropy.value};
}

// For the kinds up to kDivergence.
TRAINSHED_HOST_DEVICE inline Scored ScoreElement(const ScoreRule& rule, float prediction,
                                                 float target) {
  constexpr float kTiny = kProbabilityMargin;
  const float error = prediction - target;
  const float smooth = target * (1 - rule.smoothing) + 0.5f * rule.smoothing;
  switch (rule.kind) {
    case ScoreKind::kSquaredError:
      return {error * error, 2 * error};
    case ScoreKind::kAbsoluteError:
      return {fabsf(error), SignOf(error)};
    case ScoreKind::kPercentageError: {
      const float scale = 100 / (fabsf(target) < kTiny ? kTiny : fabsf(target));
      return {scale * fabsf(error), scale * SignOf(error)};
    }
    case ScoreKind::kSquaredLogError: {
      const float above = (prediction < kTiny ? kTiny : prediction) + 1;
      const float gap = logf(above) - logf((target < kTiny ? kTiny : target) + 1);
      return {gap * gap, prediction < kTiny ? 0 : 2 * gap / above};
    }
    case ScoreKind::kHuber: {
      const float near = Clamp(error, -rule.parameter, rule.parameter);
      return {near * (error - 0.5f * near), near};
    }
    case ScoreKind::kLogCosh:
      return {error + Softplus(-2 * error) - 0.69314718f, Tanh(error)};
    case ScoreKind::kPoisson:
      return {prediction - target * logf(prediction + kTiny), 1 - target / (prediction + kTiny)};
    case ScoreKind::kHinge:
    case ScoreKind::kSquaredHinge: {
      const float side = rule.zero_is_negative ? 2 * target - 1 : target;
      const float lack = 1 - side * prediction;
      if (lack < 0) return {};
      if (rule.kind == ScoreKind::kHinge) return {lack, -side};
      return {lack * lack, -2 * lack * side};
    }
    case ScoreKind::kBinaryCrossentropy:
      return BinaryCrossentropy(rule, prediction, smooth);
    case ScoreKind::kBinaryFocal:
      return BinaryFocal(rule, prediction, smooth);
    case ScoreKind::kBinaryAccuracy:
      return {(prediction > rule.parameter ? 1.0f : 0.0f) == target ? 1.0f : 0.0f, 0};
    case ScoreKind::kNotBinary:
      return {target == 0 || target == 1 ? 0.0f : 1.0f, 0};
    default: {
      const float wanted = Clamp(target, kTiny, 1), p = Clamp(prediction, kTiny, 1);
      return {wanted * logf(wanted / p), p == prediction ? -wanted / p : 0};
    }
  }
}

template <class Team>
TRAINSHED_TEAM_FUNCTION float ScoreElements(const ScoreRule& rule, const ScoredRow& row,
                                            const Team& team) {
  const float share = rule.kind == ScoreKind::kDivergence ? 1 : 1 / static_cast<float>(row.columns);
  return share * team.Sum([&](int64_t c) {
    const float target = rule.labels ? static_cast<float>(row.label) : row.target[c];
    const Scored scored = ScoreElement(rule, row.prediction[c], target);
    team.Put(row.gradient, c, scored.slope * (share * row.scale));
    return scored.value;
  });
}

template <class Team>
TRAINSHED_TEAM_FUNCTION float Cosine(const ScoreRule& rule, const ScoredRow& row,
                                     const Team& team) {
  const float *p = row.prediction, *t = row.target;
  const float length = sqrtf(team.Sum([&](int64_t c) { return p[c] * p[c]; }));
  const float target_length = sqrtf(team.Sum([&](int64_t c) { return t[c] * t[c]; }));
  const float dot = team.Sum([&](int64_t c) { return p[c] * t[c]; });
  const bool tiny = length < kProbabilityMargin;
  const float scale = rule.parameter / (tiny ? kProbabilityMargin : length) /
                      (target_length < kProbabilityMargin ? kProbabilityMargin : target_length);
  const float along = tiny ? 0 : dot / (length * length);
  team.ForEach(
      [&](int64_t c) { team.Put(row.gradient, c, row.scale * scale * (t[c] - along * p[c])); });
  return scale * dot;
}

// The probability that a row's target gives to one class.
TRAINSHED_HOST_DEVICE inline float ClassTarget(const ScoreRule& rule, const ScoredRow& row,
                                               int64_t column) {
  if (rule.labels) return row.label == column ? 1.0f : 0.0f;
  return row.target[column] * (1 - rule.smoothing) +
         rule.smoothing / static_cast<float>(row.columns);
}

template <class Team>
TRAINSHED_TEAM_FUNCTION float CrossentropyOfLogits(const ScoreRule& rule, const ScoredRow& row,
                                                   const Team& team) {
  const float* logits = row.prediction;
  const float greatest = team.Greatest(logits);
  const float total = team.Sum([&](int64_t c) { return Exp(logits[c] - greatest); });
  const float inverse = 1 / total, log_total = logf(total);
  const auto probability = [&](int64_t c) { return Exp(logits[c] - greatest) * inverse; };
  const auto surprise = [&](int64_t c) { return (greatest - logits[c]) + log_total; };
  // A clipped class has no slope. The upper bound matters too little to heed.
  const auto free = [&](int64_t c) { return !rule.clipped || surprise(c) <= -kLowestLogit; };
  const auto wanted = [&](int64_t c) { return free(c) ? ClassTarget(rule, row, c) : 0; };

  float loss = team.Sum([&](int64_t c) {
    const float share = ClassTarget(rule, row, c), most = -kLowestLogit;
    if (rule.labels && share == 0) return 0.0f;
    return share * (rule.clipped && surprise(c) > most ? most : surprise(c));
  });
  const float mass = team.Sum(wanted);
  float sum = 1, free_sum = 1;
  const bool rescaled = rule.clipped && rule.clips_first;
  if (rescaled) {
    sum = team.Sum([&](int64_t c) { return free(c) ? probability(c) : kProbabilityMargin; });
    free_sum = team.Sum([&](int64_t c) { return free(c) ? probability(c) : 0; });
    loss += logf(sum);
  }
  team.ForEach([&](int64_t c) {
    const float through_sum = rescaled ? ((free(c) ? 1.0f : 0.0f) - free_sum) / sum : 0;
    team.Put(row.gradient, c, row.scale * (probability(c) * (mass + through_sum) - wanted(c)));
  });
  return loss;
}

template <class Team>
TRAINSHED_TEAM_FUNCTION float CrossentropyOfProbabilities(const ScoreRule& rule,
                                                          const ScoredRow& row, const Team& team) {
  const float* given = row.prediction;
  const bool first = rule.clips_first;
  const float total =
      team.Sum([&](int64_t c) { return first ? ClipProbability(given[c]) : given[c]; });
  const auto unclipped = [&](int64_t c) { return first ? given[c] : given[c] / total; };
  const auto free = [&](int64_t c) { return ClipProbability(unclipped(c)) == unclipped(c); };
  const float loss = team.Sum([&](int64_t c) {
    const float share = ClassTarget(rule, row, c);
    return share == 0 ? 0 : -share * logf(ClipProbability(unclipped(c)) / (first ? total : 1));
  });
  const float mass =
      team.Sum([&](int64_t c) { return first || free(c) ? ClassTarget(rule, row, c) : 0; });
  team.ForEach([&](int64_t c) {
    const float own = free(c) ? -ClassTarget(rule, row, c) / given[c] : 0;
    team.Put(row.gradient, c, row.scale * (own + (free(c) || !first ? mass / total : 0)));
  });
  return loss;
}

template <class Team>
TRAINSHED_TEAM_FUNCTION float Accuracy(const ScoreRule& rule, const ScoredRow& row,
                                       const Team& team) {
  const int64_t label = rule.labels ? row.label : team.FirstGreatest(row.target);
  return team.FirstGreatest(row.prediction) == label ? 1.0f : 0.0f;
}

// Classes that tie for the last place are all in.
template <class Team>
TRAINSHED_TEAM_FUNCTION float TopK(const ScoreRule& rule, const ScoredRow& row, const Team& team) {
  const int64_t label = rule.labels ? row.label : team.FirstGreatest(row.target);
  const bool known = label >= 0 && label < row.columns;
  const float own = row.prediction[known ? label : 0];
  const float ahead = team.Sum([&](int64_t c) { return row.prediction[c] > own ? 1.0f : 0.0f; });
  return known && ahead < rule.parameter ? 1.0f : 0.0f;
}

// The value of a row, whose gradient it also writes unless the kind only ranks. Each slope is
// written after the last reading of its column's prediction.
template <class Team>
TRAINSHED_TEAM_FUNCTION float ScoreRow(const ScoreRule& rule, const ScoredRow& row,
                                       const Team& team) {
  switch (rule.kind) {
    case ScoreKind::kCosine:
      return Cosine(rule, row, team);
    case ScoreKind::kCrossentropy:
      return rule.from_logits ? CrossentropyOfLogits(rule, row, team)
                              : CrossentropyOfProbabilities(rule, row, team);
    case ScoreKind::kAccuracy:
      return Accuracy(rule, row, team);
    case ScoreKind::kTopK:
      return TopK(rule, row, team);
    default:
      return ScoreElements(rule, row, team);
  }
}

// With `even` buckets, the prediction is above the thresholds i / (buckets - 1) up to the result.
TRAINSHED_HOST_DEVICE inline int32_t BucketOf(const CountOutcomes& op, const float* row,
                                              int64_t column) {
  int32_t ahead = 0;
  for (int64_t c = 0; c < op.columns && ahead < op.top_k; ++c) {
    ahead += row[c] > row[column] || (row[c] == row[column] && c < column) ? 1 : 0;
  }
  if (op.top_k > 0 && ahead == op.top_k) return 0;
  const float p = op.from_logits ? Sigmoid(row[column]) : row[column];
  if (!op.even) return p > op.threshold ? 1 : 0;
  if (!(p > 0)) return 0;
  return static_cast<int32_t>(ceilf((p < 1 ? p : 1) * static_cast<float>(op.buckets - 1))) - 1;
}

// Keras reports the mean of the batches' losses, weighted by their examples.
TRAINSHED_HOST_DEVICE inline void CloseLoss(const EndBatch& op, const StepInputs& step,
                                            Tally* batch, Tally* mean, LossTotals* totals) {
  const double divisor = op.sums ? 1 : batch->weight;
  const double value = divisor == 0 ? 0 : batch->sum / divisor;
  *batch = {};
  *mean = {mean->sum + value * step.batch_examples, mean->weight + step.batch_examples};
  totals->batch.sum += op.weight * value;
  if (!op.last) return;

  const double loss = totals->batch.sum + totals->activity.sum / step.batch_examples;
  const bool finite = loss >= -3.4e38 && loss <= 3.4e38;
  if (!finite && totals->first_bad_step == 0) totals->first_bad_step = step.iteration + 1;
  totals->gradient_scale = op.scales && divisor != 0 ? static_cast<float>(1 / divisor) : 1;
  totals->mean.sum += loss * step.batch_examples;
  totals->mean.weight += step.batch_examples;
  totals->batch = totals->activity = {};
}

}  // namespace trainshed::trainer
