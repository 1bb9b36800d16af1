// The operations that score a prediction and update the weights.
#pragma once

#include <cstdint>

#include "worker/trainer/backend/operands.h"

namespace trainshed::trainer {

// All that changes from one run to the next. It lies at kStaged, the start of every slot.
struct StepInputs {
  uint64_t seed = 0;
  int64_t iteration = 0;       // Updates made before this one.
  int32_t first_example = 0;   // Where this micro-batch starts in its batch.
  int32_t batch_examples = 0;  // In the whole batch.
  float learning_rate = 0;
  float step_size = 0;  // The learning rate, with the rule's bias correction.
  // For Nadam: the step along the gradient itself, the bias correction of the velocity, and the
  // product of all its momentums so far.
  float gradient_step = 0, square_scale = 1, momentum_product = 1;
};

// The two halves of a weighted mean.
struct Tally {
  double sum = 0;
  double weight = 0;
};

// What runs add up about the whole loss. It lies in the arena, for the host to read now and then.
struct LossTotals {
  Tally mean;  // Over the batches that have ended.
  // Only their sums are used: the terms of this batch's loss so far, and its activity penalties,
  // which have yet to be divided by its examples.
  Tally batch, activity;
  int64_t first_bad_step = 0;  // One more than the iteration of the first loss that was not finite.
  // Gradients are those of a sum over rows. This turns them into those of its mean, whose divisor
  // under a mask is not known until the last micro-batch.
  float gradient_scale = 0;
  float padding = 0;
};

enum class ScoreKind : int32_t {
  // These are a mean over a row's columns.
  kSquaredError,
  kAbsoluteError,
  kPercentageError,
  kSquaredLogError,
  kHuber,
  kLogCosh,
  kPoisson,
  kHinge,
  kSquaredHinge,
  kBinaryCrossentropy,
  kBinaryFocal,
  kBinaryAccuracy,
  kNotBinary,  // 1 where a target is neither 0 nor 1.
  // This is a sum over them.
  kDivergence,
  // These take a row as a whole.
  kCosine,
  kCrossentropy,
  kAccuracy,
  kTopK,
};

// How one row is scored.
struct ScoreRule {
  ScoreKind kind = ScoreKind::kSquaredError;
  bool labels = false;  // A row's target is one int32, and not a float for each column.
  // For the cross-entropies. With `clipped`, logits give what their probabilities would, which
  // Keras keeps away from 0 and 1. With `clips_first`, that comes before a row is scaled to a sum
  // of 1, and not after.
  bool from_logits = false, clipped = false, clips_first = false;
  bool zero_is_negative = false;  // For the hinges: targets of 0 and 1 stand for -1 and 1.
  float smoothing = 0;
  // kBinaryAccuracy's threshold, kHuber's delta, kBinaryFocal's gamma, kCosine's sign or kTopK's k.
  float parameter = 0;
  float positive_weight = 1, negative_weight = 1;  // For kBinaryFocal.
};

// A loss or a metric. For each row that is not masked, adds ScoreRow(...), of score_math.h, times
// the row's weight to the Tally's sum, and adds 1 to the Tally's weight.
struct Score {
  ScoreRule rule;
  Offset prediction = kNone;  // [rows, columns]
  Offset target = kNone;
  Offset mask = kNone;     // Optional: [rows].
  Offset weights = kNone;  // Optional: [rows / rows_per_weight].
  // Optional: that of the sum, times `factor`. It is zero in masked rows, and may be `prediction`.
  Offset gradient = kNone;
  Offset tally = kNone;     // Optional.
  Offset accuracy = kNone;  // Optional: a Tally for what kAccuracy would add, without weights.
  Offset divisor = kNone;   // Optional: a Tally whose weight divides the gradient.
  Offset survey = kNone;    // Optional: a Tally of kNotBinary. A sum of 0 sets zero_is_negative.
  int64_t rows = 0, columns = 0, rows_per_weight = 1;
  float factor = 1;
  bool counts_weights = false;  // A row adds its weight to the Tally's, and not 1.
  bool ignores = false;         // Rows with `ignored_label` count as masked.
  int32_t ignored_label = 0;
};

// Sorts predictions into buckets, by BucketOf(...) of score_math.h. Each adds its row's weight to
// the weight of its bucket's Tally, and also to the sum unless its target is 0.
struct CountOutcomes {
  Offset prediction = kNone, target = kNone;  // [rows, columns]
  Offset weights = kNone;                     // As for Score.
  Offset tallies = kNone;                     // [buckets], or `by_column` [columns, buckets].
  int64_t rows = 0, columns = 0, rows_per_weight = 1;
  int32_t buckets = 2;
  int32_t top_k = 0;  // If positive, a row's other predictions count as the lowest possible.
  float threshold = 0;
  bool even = false;  // The buckets divide [0, 1]. Otherwise `threshold` lies between the two.
  bool by_column = false, from_logits = false;
};

// A regularizer. Adds l1 * sum(|x|) + l2 * sum(x^2) to the Tally's sum.
struct Penalize {
  Offset x = kNone, tally = kNone;
  Offset gradient = kNone;    // Optional: = (or +=) that of the penalty, times `factor`.
  Offset multiplier = kNone;  // Optional: a Tally whose weight, unless 0, is a second factor.
  int64_t count = 0;
  float l1 = 0, l2 = 0, factor = 1;
  bool accumulate = false;
};

// Calls CloseLoss(...), of score_math.h, once. A batch ends with one for each of its losses.
struct EndBatch {
  Offset totals = kNone;  // LossTotals
  Offset batch = kNone;   // The Tally of this loss's Scores, which is cleared.
  Offset mean = kNone;    // The Tally of its values over the batches.
  float weight = 1;       // In the whole loss.
  bool sums = false;      // Its value is the sum of its rows, and not their mean.
  bool last = true;       // No other loss follows.
  bool scales = true;     // If `last`: the gradients have yet to be divided by this loss's divisor.
};

// out[0] = (or +=) the sum of the squares of x.
struct SumSquares {
  Offset x = kNone, out = kNone;
  int64_t count = 0;
  bool accumulate = false;
};

enum class OptimizerKind : int32_t {
  kSgd,
  kAdam,
  kRmsprop,
  kAdagrad,
  kNadam,
  kAdamax,
  kAdadelta,
  kLion,
};

struct OptimizerRule {
  OptimizerKind kind = OptimizerKind::kSgd;
  float momentum = 0;  // SGD and RMSprop.
  // 1 - beta_1 and 1 - beta_2, or 1 - rho for both: subtracting in float would lose digits.
  float mean_rate = 0, square_rate = 0;
  float epsilon = 0;
  float weight_decay = 0;
  float clip_value = 0, clip_norm = 0;  // 0 is none.
  bool nesterov = false, amsgrad = false, centered = false;
};

// UpdateWeight(...), of optimizer_math.h, on each of [rows, columns] weights.
struct Update {
  OptimizerRule rule;
  Offset weights = kNone, gradients = kNone;
  Offset slots[3] = {kNone, kNone, kNone};  // Those that the rule uses, shaped like the weights.
  // Optional: a Scatter's `distinct`. Row r of the gradients then belongs to row indices[r] of the
  // weights and slots, or is skipped if that is -1. Without it, `rows` is 1.
  Offset indices = kNone;
  Offset totals = kNone;       // LossTotals
  Offset sum_squares = kNone;  // With clip_norm: a SumSquares of gradients.
  int64_t rows = 1, columns = 0;
};

// clang-format off
#define TRAINSHED_TRAINING_OPS(X) \
  X(Score) X(CountOutcomes) X(Penalize) X(EndBatch) X(SumSquares) X(Update)
// clang-format on

}  // namespace trainshed::trainer
