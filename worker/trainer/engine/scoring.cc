// Losses, metrics and activity penalties.
//
// Gradients are usually those of a sum, which the update divides: see Model::shares_divisor. The
// last loss's divisor is the one that counts, and the other terms are scaled to it.
#include <algorithm>
#include <cstddef>
#include <variant>
#include <vector>

#include "worker/trainer/engine/lowering.h"
#include "worker/trainer/engine/objective.h"
#include "worker/trainer/engine/totals.h"

namespace trainshed::trainer {
namespace {

Offset StagedFeed(const Tape& tape, int feed) {
  return feed == kAbsent ? kNone : kStaged + tape.layout().inputs[feed];
}

// Fills in what `op` reads, and emits it.
void EmitScore(Tape& tape, const Measure& measure, Score op, Ref gradient = {}) {
  ProgramBuilder& b = tape.builder();
  op.target = StagedFeed(tape, measure.target);
  op.rows = tape.examples() * measure.rows;
  op.columns = measure.columns;
  if (measure.surveys_targets()) {
    constexpr int64_t kTallyFloats = sizeof(Tally) / sizeof(float);
    const Ref survey = b.NewBuffer(kTallyFloats);
    b.Emit(Blend{.out = b.UseFlat(survey), .extents = {1, 1, kTallyFloats}, .scale = 0});
    b.Emit(Score{.rule = {.kind = ScoreKind::kNotBinary},
                 .prediction = op.target,
                 .target = op.target,
                 .tally = b.Use(survey),
                 .rows = op.rows,
                 .columns = op.columns});
    op.survey = b.Use(survey);
  }
  op.rule = measure.rule;
  op.prediction = b.Use(tape.Value(measure.prediction));
  if (measure.masked_in_training || !tape.training()) op.mask = b.Use(tape.Value(measure.mask));
  op.weights = StagedFeed(tape, measure.weights);
  op.rows_per_weight = measure.rows_per_weight;
  op.gradient = b.Use(gradient);
  op.counts_weights = measure.counts_weights;
  op.ignores = measure.ignored_label.has_value();
  op.ignored_label = measure.ignored_label.value_or(0);
  b.Emit(op);
}

void EmitCounts(Tape& tape, const Measure& metric, const Confusion& confusion, int64_t tally) {
  ProgramBuilder& b = tape.builder();
  const bool even = confusion.even_thresholds > 0, by_column = !confusion.column_weights.empty();
  for (const float threshold : even ? std::vector{0.0f} : confusion.thresholds) {
    b.Emit(CountOutcomes{.prediction = b.Use(tape.Value(metric.prediction)),
                         .target = StagedFeed(tape, metric.target),
                         .weights = StagedFeed(tape, metric.weights),
                         .tallies = tape.layout().TallyAt(tally),
                         .rows = tape.examples() * metric.rows,
                         .columns = metric.columns,
                         .rows_per_weight = metric.rows_per_weight,
                         .buckets = even ? confusion.even_thresholds : 2,
                         .top_k = confusion.top_k,
                         .threshold = threshold,
                         .even = even,
                         .by_column = by_column,
                         .from_logits = confusion.from_logits});
    tally += 2 * (by_column ? metric.columns : 1);
  }
}

// Whether the loss's pass over its logits can also give the metric.
bool RidesOn(const Measure& metric, const Measure& loss) {
  return metric.rule.kind == ScoreKind::kAccuracy && metric.weights == kAbsent &&
         metric.masked_in_training && metric.mask == loss.mask && loss.rule.labels &&
         metric.prediction == loss.prediction && metric.target == loss.target;
}

// Whether the gradient of a model's only loss may overwrite its prediction, which for a large
// vocabulary saves both memory and a pass over it. A product's backward pass never reads its
// output.
bool IsLastUse(const Model& model, TensorId tensor) {
  if (model.losses.size() > 1) return false;
  for (int64_t readers = 0;; readers = 1) {
    const auto producer = std::ranges::find(model.nodes, tensor, &Node::output);
    const auto reads = [&](const Node& node) {
      return std::ranges::count(node.inputs, tensor) > 0;
    };
    if (producer == model.nodes.end() || std::ranges::count_if(model.nodes, reads) != readers) {
      return false;
    }
    if (!std::holds_alternative<layer::Reshape>(producer->layer)) {
      return std::holds_alternative<layer::Dense>(producer->layer);
    }
    tensor = producer->inputs[0];
  }
}

void EmitActivityPenalty(Tape& tape, const ActivityPenalty& penalty) {
  const Model& model = tape.model();
  ProgramBuilder& b = tape.builder();
  const auto frames = static_cast<float>(model.tensors[penalty.tensor].frames);
  const Ref so_far = tape.GradientSoFar(penalty.tensor);
  const Ref gradient = so_far ? so_far : tape.NewGradient(penalty.tensor);
  b.Emit(Penalize{.x = b.Use(tape.Value(penalty.tensor)),
                  .tally = tape.layout().totals + Offset{offsetof(LossTotals, activity)},
                  .gradient = b.Use(gradient),
                  .count = tape.Count(penalty.tensor),
                  .l1 = penalty.l1 / frames,
                  .l2 = penalty.l2 / frames,
                  .factor = model.shares_divisor() ? static_cast<float>(model.losses.back().rows)
                                                   : 1 / static_cast<float>(tape.examples()),
                  .accumulate = static_cast<bool>(so_far)});
  if (!so_far) tape.AddGradient(penalty.tensor, gradient);
}

void EmitLoss(Tape& tape, const Measure& loss, Score op) {
  const Model& model = tape.model();
  Ref gradient;
  if (tape.WantsGradient(loss.prediction)) {
    gradient = IsLastUse(model, loss.prediction) ? tape.Value(loss.prediction)
                                                 : tape.NewGradient(loss.prediction);
  }
  op.factor = loss.weight;
  if (!loss.sums && !loss.counts_divisor()) {
    const auto rows = static_cast<float>(loss.rows);
    op.factor *= model.shares_divisor() ? static_cast<float>(model.losses.back().rows) / rows
                                        : 1 / (rows * static_cast<float>(tape.examples()));
  } else if (gradient && loss.counts_divisor() && !model.shares_divisor()) {
    // The batch is whole, so one pass can count the divisor for the next.
    EmitScore(tape, loss, op);
    op = {.divisor = op.tally, .factor = op.factor};
  }
  EmitScore(tape, loss, op, gradient);
  tape.AddGradient(loss.prediction, gradient);
}

}  // namespace

void LowerNode(Tape& tape, const Node& node) {
  std::visit([&](const auto& layer) { Lower(tape, node, layer); }, node.layer);
}

void EmitScores(Tape& tape) {
  const Model& model = tape.model();
  const Layout& layout = tape.layout();
  std::vector<Score> losses(model.losses.size());
  int64_t tally = 0;
  for (const Measure& metric : model.metrics) {
    const auto carrier = std::ranges::find_if(
        model.losses, [&](const Measure& loss) { return RidesOn(metric, loss); });
    const size_t index = carrier - model.losses.begin();
    if (metric.confusion) {
      EmitCounts(tape, metric, *metric.confusion, tally);
    } else if (index < losses.size() && losses[index].accuracy == kNone) {
      losses[index].accuracy = layout.TallyAt(tally);
    } else {
      EmitScore(tape, metric, {.tally = layout.TallyAt(tally)});
    }
    tally += metric.tallies();
  }
  for (const ActivityPenalty& penalty : model.activity_penalties) {
    EmitActivityPenalty(tape, penalty);
  }
  for (int64_t i = 0; i < std::ssize(losses); ++i) {
    losses[i].tally = layout.TallyAt(FirstTallyOfLoss(model, i));
    EmitLoss(tape, model.losses[i], losses[i]);
  }
}

}  // namespace trainshed::trainer
