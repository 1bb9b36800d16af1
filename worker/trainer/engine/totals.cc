#include "worker/trainer/engine/totals.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace trainshed::trainer {
namespace {

double Ratio(double part, double whole) { return whole == 0 ? 0 : part / whole; }
double Mean(const Tally& tally) { return Ratio(tally.sum, tally.weight); }

// At one threshold.
struct Outcomes {
  double true_positives = 0, false_positives = 0, true_negatives = 0, false_negatives = 0;

  double predicted() const { return true_positives + false_positives; }
  double precision() const { return Ratio(true_positives, predicted()); }
  double recall() const { return Ratio(true_positives, true_positives + false_negatives); }
  double fallout() const { return Ratio(false_positives, false_positives + true_negatives); }
};

// Adds one column's counts, times `weight`, to the outcomes at each threshold.
void AddColumn(const Confusion& confusion, std::span<const Tally> tallies, int64_t column,
               double weight, std::vector<Outcomes>& outcomes) {
  const int64_t columns = std::max<int64_t>(std::ssize(confusion.column_weights), 1);
  const int64_t count = std::ssize(outcomes);
  const auto add = [&](int64_t threshold, const Tally& below, const Tally& above) {
    outcomes[threshold].true_positives += weight * above.sum;
    outcomes[threshold].false_positives += weight * (above.weight - above.sum);
    outcomes[threshold].false_negatives += weight * below.sum;
    outcomes[threshold].true_negatives += weight * (below.weight - below.sum);
  };
  if (confusion.even_thresholds == 0) {
    for (int64_t i = 0; i < count; ++i) {
      add(i, tallies[2 * (i * columns + column)], tallies[2 * (i * columns + column) + 1]);
    }
    return;
  }
  Tally below, above;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t mirrored = count - 1 - i;
    const Tally &low = tallies[column * count + i], &high = tallies[column * count + mirrored];
    above = {above.sum + high.sum, above.weight + high.weight};
    add(i, below, {});
    add(mirrored, {}, above);
    below = {below.sum + low.sum, below.weight + low.weight};
  }
}

// The area between two neighbouring thresholds.
double Strip(const Confusion& confusion, const Outcomes& low, const Outcomes& high) {
  const bool roc = confusion.result == Confusion::Result::kRoc;
  if (!roc && confusion.summation == Confusion::Summation::kInterpolation) {
    // Keras takes true positives to be linear in the predicted ones, and integrates exactly.
    const double gained = low.true_positives - high.true_positives;
    const double slope = Ratio(gained, std::max(low.predicted() - high.predicted(), 0.0));
    const double intercept = high.true_positives - slope * high.predicted();
    const double growth =
        low.predicted() > 0 && high.predicted() > 0 ? low.predicted() / high.predicted() : 1;
    return Ratio(slope * (gained + intercept * std::log(growth)),
                 high.true_positives + high.false_negatives);
  }
  const double width = roc ? low.fallout() - high.fallout() : low.recall() - high.recall();
  const double left = roc ? low.recall() : low.precision();
  const double right = roc ? high.recall() : high.precision();
  if (confusion.summation == Confusion::Summation::kInterpolation)
    return width * (left + right) / 2;
  return width * (confusion.summation == Confusion::Summation::kMinoring ? std::min(left, right)
                                                                         : std::max(left, right));
}

double ResultOf(const Confusion& confusion, const std::vector<Outcomes>& outcomes) {
  const Outcomes& first = outcomes[0];
  switch (confusion.result) {
    case Confusion::Result::kTruePositives:
      return first.true_positives;
    case Confusion::Result::kFalsePositives:
      return first.false_positives;
    case Confusion::Result::kTrueNegatives:
      return first.true_negatives;
    case Confusion::Result::kFalseNegatives:
      return first.false_negatives;
    case Confusion::Result::kPrecision:
      return first.precision();
    case Confusion::Result::kRecall:
      return first.recall();
    case Confusion::Result::kRoc:
    case Confusion::Result::kPrecisionRecall:
      break;
  }
  double area = 0;
  for (size_t i = 1; i < outcomes.size(); ++i) {
    area += Strip(confusion, outcomes[i - 1], outcomes[i]);
  }
  return area;
}

double ConfusionScore(const Confusion& confusion, std::span<const Tally> tallies) {
  const std::vector<double> weights =
      confusion.column_weights.empty() ? std::vector{1.0} : confusion.column_weights;
  std::vector<Outcomes> outcomes(confusion.even_thresholds + confusion.thresholds.size());
  Tally average;
  for (int64_t column = 0; column < std::ssize(weights); ++column) {
    const double weight = weights[column];
    AddColumn(confusion, tallies, column, confusion.averages_columns ? 1 : weight, outcomes);
    if (!confusion.averages_columns) continue;
    average = {average.sum + weight * ResultOf(confusion, outcomes), average.weight + weight};
    std::ranges::fill(outcomes, Outcomes{});
  }
  return confusion.averages_columns ? Mean(average) : ResultOf(confusion, outcomes);
}

}  // namespace

int64_t FirstTallyOfMetric(const Model& model, int64_t metric) {
  int64_t first = 0;
  for (int64_t i = 0; i < metric; ++i) first += model.metrics[i].tallies();
  return first;
}

int64_t FirstTallyOfLoss(const Model& model, int64_t loss) {
  return FirstTallyOfMetric(model, std::ssize(model.metrics)) + 2 * loss;
}

Scores ScoresOf(const Model& model, Totals totals) {
  totals.tallies.resize(TallyCount(model));
  Scores scores{.logs = {{"loss", Mean(totals.loss.mean)}}};
  std::span<const Tally> next = totals.tallies;
  for (const Measure& metric : model.metrics) {
    const double value = metric.confusion ? ConfusionScore(*metric.confusion, next) : Mean(next[0]);
    scores.logs[metric.name] = metric.root ? std::sqrt(value) : value;
    next = next.subspan(metric.tallies());
  }
  for (const Measure& loss : model.losses) {
    if (!loss.name.empty()) scores.logs[loss.name] = Mean(next[1]);
    next = next.subspan(2);
  }
  if (totals.loss.first_bad_step != 0) scores.first_bad_step = totals.loss.first_bad_step;
  return scores;
}

}  // namespace trainshed::trainer
