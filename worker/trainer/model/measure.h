// A loss or a metric of one of a model's outputs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/model/tensor.h"

namespace trainshed::trainer {

// A metric that is worked out from counts of true and false positives and negatives.
struct Confusion {
  enum class Result {
    kTruePositives,
    kFalsePositives,
    kTrueNegatives,
    kFalseNegatives,
    kPrecision,
    kRecall,
    // Areas under a curve.
    kRoc,
    kPrecisionRecall,
  };
  enum class Summation { kInterpolation, kMinoring, kMajoring };

  Result result = Result::kPrecision;
  Summation summation = Summation::kInterpolation;
  // Ascending, and each counted by itself. If there are none, `even_thresholds` span [0, 1].
  std::vector<float> thresholds;
  int32_t even_thresholds = 0;
  int32_t top_k = 0;
  bool from_logits = false;
  // If there are any, each column is counted apart. The weights then apply to the counts or, with
  // `averages_columns`, to the columns' results.
  std::vector<double> column_weights;
  bool averages_columns = false;
};

struct Measure {
  std::string name;  // Its key in Keras's history. Empty for a model's only loss.
  ScoreRule rule;
  std::optional<Confusion> confusion;  // Takes the place of `rule`.

  // The output, or the logits behind it, as [rows, columns] for each example.
  TensorId prediction = kAbsent;
  TensorId mask = kAbsent;
  bool masked_in_training = true;  // On JAX, an output's mask does not reach training's metrics.
  int64_t rows = 1, columns = 1;
  int target = kAbsent;   // An index into Model::feeds().
  int weights = kAbsent;  // The same, if it has sample weights.
  int64_t rows_per_weight = 1;
  bool counts_weights = false;  // Its mean is over the sum of the weights, and not over the rows.
  std::optional<int32_t> ignored_label;

  float weight = 1;   // A loss's factor in the whole loss.
  bool sums = false;  // A loss that is the sum of its rows.
  bool root = false;  // A metric that is the square root of its mean.

  // Whether the divisor of a loss's mean depends on the batch's values.
  bool counts_divisor() const {
    return !sums && (mask != kAbsent || ignored_label || (counts_weights && weights != kAbsent));
  }
  // Keras reads a hinge's targets of 0 as -1 only if the whole batch holds nothing but 0 and 1.
  bool surveys_targets() const {
    return rule.kind == ScoreKind::kHinge || rule.kind == ScoreKind::kSquaredHinge;
  }
  // How many Tally a metric adds up.
  int64_t tallies() const;
};

}  // namespace trainshed::trainer
