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
  float step_size = 0;  // The learning rate, with Adam's bias correction.
};

// The two halves of a weighted mean.
struct Tally {
  double sum = 0;
  double weight = 0;
};

// What runs add up in the arena, for the host to read now and then.
constexpr int kMaxMetrics = 8;
struct Totals {
  Tally batch_loss;
  Tally loss;
  Tally metrics[kMaxMetrics];
  int64_t first_bad_step = 0;  // One more than the iteration of the first loss that was not finite.
  // Gradients are those of the loss's sum. This turns them into those of its mean, whose divisor
  // under a mask is not known until the last micro-batch.
  float gradient_scale = 0;
};

enum class ScoreKind : int32_t {
  kSquaredError,
  kAbsoluteError,
  kBinaryCrossentropy,
  kCategoricalCrossentropy,
  kSparseCrossentropy,
  kBinaryAccuracy,
  kCategoricalAccuracy,
  kSparseAccuracy,
};

// A loss or a metric. Adds the sum of ScoreRow(...), of score_math.h, over the rows that are not
// masked to the Tally's sum, and their number to its weight.
struct Score {
  ScoreKind kind = ScoreKind::kSquaredError;
  Offset prediction = kNone;  // [rows, columns]
  Offset target = kNone;      // The same, or int32 [rows] for the sparse kinds.
  Offset mask = kNone;        // Optional: [rows].
  Offset gradient = kNone;    // Optional: that of the sum, which is zero in masked rows.
  Offset tally = kNone;
  int64_t rows = 0, columns = 0;
  bool from_logits = false;
  float smoothing = 0;
  float threshold = 0.5f;  // For kBinaryAccuracy.
};

// Calls CloseBatch(...), of score_math.h, once.
struct EndBatch {
  Offset totals = kNone;
};

// out[0] = (or +=) the sum of the squares of x.
struct SumSquares {
  Offset x = kNone, out = kNone;
  int64_t count = 0;
  bool accumulate = false;
};

enum class OptimizerKind : int32_t { kSgd, kAdam, kRmsprop, kAdagrad };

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
  Offset totals = kNone;
  Offset sum_squares = kNone;  // With clip_norm: a SumSquares of gradients.
  int64_t rows = 1, columns = 0;
};

// clang-format off
#define TRAINSHED_TRAINING_OPS(X) \
  X(Score) X(EndBatch) X(SumSquares) X(Update)
// clang-format on

}  // namespace trainshed::trainer
