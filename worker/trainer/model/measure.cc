// What follows from a model's losses and metrics.
#include "worker/trainer/model/measure.h"

#include <algorithm>

#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

int64_t Measure::tallies() const {
  if (!confusion) return 1;
  return (confusion->even_thresholds + 2 * std::ssize(confusion->thresholds)) *
         std::max<int64_t>(std::ssize(confusion->column_weights), 1);
}

std::vector<const Feed*> Model::feeds() const {
  std::vector<const Feed*> all;
  for (const auto* some : {&inputs, &targets, &sample_weights}) {
    for (const Feed& feed : *some) all.push_back(&feed);
  }
  return all;
}

std::vector<TensorId> Model::ScoredTensors() const {
  std::vector<TensorId> scored;
  for (const auto* measures : {&losses, &metrics}) {
    for (const Measure& measure : *measures) {
      scored.push_back(measure.prediction);
      if (measure.mask != kAbsent) scored.push_back(measure.mask);
    }
  }
  for (const ActivityPenalty& penalty : activity_penalties) scored.push_back(penalty.tensor);
  return scored;
}

bool Model::shares_divisor() const {
  const Measure& last = losses.back();
  if (!activity_penalties.empty() && (last.sums || last.counts_divisor())) return false;
  const auto only_masked = [&](const Measure& term) {
    return term.mask == last.mask && !term.ignored_label && !term.counts_weights;
  };
  return losses.size() == 1 || std::ranges::all_of(losses, [&](const Measure& term) {
           return term.sums == last.sums &&
                  (last.counts_divisor() ? only_masked(term) : !term.counts_divisor());
         });
}

bool Model::splits() const {
  return shares_divisor() && std::ranges::none_of(losses, &Measure::surveys_targets) &&
         std::ranges::none_of(metrics, &Measure::surveys_targets);
}

}  // namespace trainshed::trainer
