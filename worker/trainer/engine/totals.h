// What steps add up, and the losses and metrics that follow from it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

// Plain data, fit for a checkpoint. Tallies that are missing at the end count as zero.
struct Totals {
  LossTotals loss;
  // Those of each metric, and then two for each loss: its batch's, and its mean over the batches.
  std::vector<Tally> tallies;
};

// Where a metric's or a loss's tallies start in Totals::tallies. One past the last is allowed.
int64_t FirstTallyOfMetric(const Model& model, int64_t metric);
int64_t FirstTallyOfLoss(const Model& model, int64_t loss);
inline int64_t TallyCount(const Model& model) {
  return FirstTallyOfLoss(model, std::ssize(model.losses));
}

// Over all batches since the totals were last reset, as Keras reports them.
struct Scores {
  std::map<std::string, double> logs;  // By their keys in Keras's history, such as "loss".
  // The first update, counted from 1 like iteration() after it, whose loss was NaN or infinite.
  // The weights are spoilt from then on. An evaluation counts as the update that would follow it.
  std::optional<int64_t> first_bad_step;
};
Scores ScoresOf(const Model& model, Totals totals);

}  // namespace trainshed::trainer
