// Trials of the operations in training_ops.h.
#include <array>
#include <vector>

#include "worker/trainer/gpu/check/recipes.h"

namespace trainshed::trainer::gpu {
namespace {

Update ChooseUpdate(Trial& t, OptimizerKind kind, int64_t count) {
  Update op{.rule = {.kind = kind, .mean_rate = 0.1f, .square_rate = 0.01f, .epsilon = 1e-7f}};
  OptimizerRule& rule = op.rule;
  const bool adam = kind == OptimizerKind::kAdam, sgd = kind == OptimizerKind::kSgd;
  const bool rmsprop = kind == OptimizerKind::kRmsprop;
  rule.momentum = (sgd || rmsprop) && t.Coin() ? 0.9f : 0;
  rule.nesterov = sgd && t.Coin();
  rule.amsgrad = adam && t.Coin();
  rule.centered = rmsprop && t.Coin();
  rule.weight_decay = t.Coin() ? 0.1f : 0;
  rule.clip_value = rule.centered || t.Coin() ? 0.2f : 0;
  op.weights = t.Floats(count);
  if (!sgd || rule.momentum > 0) op.slots[0] = t.Floats(count, 0.5f, 1);
  const bool paired = kind >= OptimizerKind::kNadam && kind != OptimizerKind::kLion;
  if (adam || paired || (rmsprop && rule.momentum > 0)) op.slots[1] = t.Floats(count, 0.1f, 1);
  if (rule.amsgrad || rule.centered) op.slots[2] = t.Floats(count, 0.1f, 0.5f);
  op.totals = t.Holding(LossTotals{.gradient_scale = 0.5f}, Trial::Match::kExact);
  return op;
}

void Updates(Trial& t) {
  const auto kind = static_cast<OptimizerKind>(t.Variant(8));
  const int64_t count = t.Length(2000);
  Update op = ChooseUpdate(t, kind, count);
  op.columns = count;
  op.gradients = t.Floats(count);
  if (t.Coin()) {
    op.rule.clip_norm = 2;
    op.sum_squares = t.Floats(1, 1, 50);
  }
  t.Add(op);
}

void Embeddings(Trial& t) {
  const int64_t count = t.Variant(2) == 0 ? t.Length(60) : 256 + t.Length(1200);
  const int table_rows = t.Length(200);
  const int64_t columns = t.Length(6), weights = table_rows * columns;
  const Offset indices = t.Indices(count, table_rows), dy = t.Floats(count * columns, -0.1f, 0.1f);
  t.Add(Gather{t.Floats(weights), indices, t.Output(count * columns), count, columns});
  t.Add(Scatter{dy, indices, t.Floats(weights), kNone, count, columns});

  // Each backend may order the distinct rows as it likes, so they are judged by their effect.
  Update op = ChooseUpdate(t, OptimizerKind::kAdagrad, weights);
  op.rows = count;
  op.columns = columns;
  op.indices = t.Output(count, Trial::Match::kAnything);
  op.gradients = t.Output(count * columns, Trial::Match::kAnything);
  t.Add(Scatter{dy, indices, op.gradients, op.indices, count, columns});
  t.Add(SumSquares{op.gradients, t.Output(1), count * columns});
  t.Add(op);
}

void AddScore(Trial& t, ScoreKind kind, bool from_logits) {
  const bool wide = t.Coin();
  const bool ranks = kind >= ScoreKind::kAccuracy;
  Score op{.rule = {.kind = kind,
                    .labels = kind >= ScoreKind::kCrossentropy && t.Coin(),
                    .from_logits = from_logits,
                    .clipped = t.Coin(),
                    .parameter = kind == ScoreKind::kHuber ? 0.5f : 2,
                    .positive_weight = 0.25f},
           .rows_per_weight = t.Between(1, 2),
           .factor = 0.5f,
           .counts_weights = t.Coin()};
  op.rows = op.rows_per_weight * t.Length(wide ? 3 : 300);
  op.columns = t.Length(wide ? 700 : 5);
  const int64_t count = op.rows * op.columns;
  op.prediction = ranks         ? t.Levels(count, 3)
                  : from_logits ? t.Floats(count, -4, 4)
                                : t.Floats(count, 0.05f, 0.95f);
  if (kind == ScoreKind::kBinaryAccuracy) op.rule.parameter = 0.5f;
  if (op.rule.labels) {
    op.target = t.Indices(op.rows, static_cast<int>(op.columns));
    op.rule.clips_first = t.Coin();
    op.ignores = t.Coin();
    op.accuracy = t.Maybe(t.Holding(Tally{3, 4}, Trial::Match::kCloseDoubles));
  } else {
    op.target = t.Levels(count, kind == ScoreKind::kNotBinary ? 3 : 2);
    op.rule.smoothing = t.Coin() ? 0.1f : 0;
  }
  op.mask = t.MaybeMask(op.rows, op.rows);
  op.weights = t.Maybe(t.Floats(op.rows / op.rows_per_weight, 0.5f, 2));
  if (!ranks) op.gradient = t.Maybe(t.Coin() ? op.prediction : t.Output(count));
  op.divisor = t.Maybe(t.Holding(Tally{0, 2}, Trial::Match::kExact));
  op.survey = t.Maybe(t.Holding(Tally{}, Trial::Match::kExact));
  op.tally = t.Holding(Tally{1, 2}, Trial::Match::kCloseDoubles);
  t.Add(op);
}

void Scores(Trial& t) {
  for (int kind = t.Variant(4); kind <= static_cast<int>(ScoreKind::kTopK); kind += 4) {
    AddScore(t, static_cast<ScoreKind>(kind), /*from_logits=*/false);
  }
  constexpr ScoreKind kOfLogits[] = {ScoreKind::kCrossentropy, ScoreKind::kBinaryCrossentropy,
                                     ScoreKind::kBinaryFocal};
  for (const ScoreKind kind : kOfLogits) AddScore(t, kind, /*from_logits=*/true);
  const auto exact = [&](const auto& value) { return t.Holding(value, Trial::Match::kExact); };
  t.Add(EndBatch{.totals = exact(LossTotals{.mean = {1, 2}, .batch = {0.5, 0}}),
                 .batch = exact(Tally{t.Coin() ? 3 : 0x1p200, 4}),
                 .mean = exact(Tally{1, 2}),
                 .weight = 0.5f,
                 .sums = t.Coin(),
                 .last = t.Coin(),
                 .scales = t.Coin()});
}

void Outcomes(Trial& t) {
  CountOutcomes op{.columns = t.Between(1, 3),
                   .rows_per_weight = t.Between(1, 2),
                   .top_k = t.Between(0, 2),
                   .threshold = 0.4f,
                   .even = t.Variant(2) == 0,
                   .by_column = t.Coin(),
                   .from_logits = t.Coin()};
  op.rows = op.rows_per_weight * (t.Coin() ? t.Length(300) : 4100);
  op.buckets = op.even ? 7 : 2;
  // Few levels, so that the backends' sigmoids cannot round into different buckets.
  const int64_t count = op.rows * op.columns;
  op.prediction = op.from_logits ? t.Levels(count, 4) : t.Floats(count, -0.1f, 1.1f);
  op.target = t.Levels(count, 2);
  op.weights = t.Maybe(t.Floats(op.rows / op.rows_per_weight, 0.5f, 2));
  op.tallies = t.Holding(std::array<Tally, size_t{3} * 7>{}, Trial::Match::kCloseDoubles);
  t.Add(op);
}

void Penalties(Trial& t) {
  const int64_t count = t.Variant(2) == 0 ? t.Length(300) : 5000 + t.Length(5000);
  t.Add(Penalize{.x = t.Floats(count),
                 .tally = t.Holding(Tally{1, 0}, Trial::Match::kCloseDoubles),
                 .gradient = t.Maybe(t.Floats(count)),
                 .multiplier = t.Maybe(t.Holding(Tally{0, 3}, Trial::Match::kExact)),
                 .count = count,
                 .l1 = 0.1f,
                 .l2 = 0.2f,
                 .factor = 0.5f,
                 .accumulate = t.Coin()});
}

}  // namespace

std::vector<Recipe> TrainingRecipes() {
  return {
      {"optimizers", Updates},        {"embeddings", Embeddings},  {"losses and metrics", Scores},
      {"confusion counts", Outcomes}, {"regularizers", Penalties},
  };
}

}  // namespace trainshed::trainer::gpu
