// Trials of the operations in training_ops.h.
#include <vector>

#include "worker/trainer/backend/score_math.h"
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
  if (adam || (rmsprop && rule.momentum > 0)) op.slots[1] = t.Floats(count, 0.1f, 1);
  if (rule.amsgrad || rule.centered) op.slots[2] = t.Floats(count, 0.1f, 0.5f);
  op.totals = t.Holding(Totals{.gradient_scale = 0.5f}, Trial::Match::kExact);
  return op;
}

void Updates(Trial& t) {
  const auto kind = static_cast<OptimizerKind>(t.Variant(4));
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

void Scores(Trial& t) {
  const auto kind = static_cast<ScoreKind>(t.Variant(8));
  const bool wide = t.Coin(), loss = kind < ScoreKind::kBinaryAccuracy;
  const bool entropy = loss && kind >= ScoreKind::kBinaryCrossentropy;
  const int64_t rows = t.Length(wide ? 6 : 600);
  const int columns = t.Length(wide ? 700 : 5);
  const int64_t count = rows * columns;
  for (const bool from_logits : {false, true}) {
    if (from_logits && !entropy) break;
    Score op{.kind = kind, .rows = rows, .columns = columns, .from_logits = from_logits};
    op.prediction = !loss         ? t.Levels(count, 3)
                    : from_logits ? t.Floats(count, -9, 9)
                                  : t.Floats(count, 0.05f, 0.95f);
    op.target = IsSparse(kind) ? t.Indices(rows, columns) : t.Levels(count, 2);
    op.mask = t.MaybeMask(rows, rows);
    if (loss) op.gradient = t.Maybe(t.Output(count));
    if (entropy && !IsSparse(kind) && t.Coin()) op.smoothing = 0.1f;
    op.tally = t.Holding(Tally{1, 2}, Trial::Match::kCloseDoubles);
    t.Add(op);
  }
  const double sum = t.Coin() ? 3 : 0x1p200;
  t.Add(EndBatch{t.Holding(Totals{.batch_loss = {sum, 4}, .loss = {1, 2}}, Trial::Match::kExact)});
}

}  // namespace

std::vector<Recipe> TrainingRecipes() {
  return {
      {"optimizers", Updates},
      {"embeddings", Embeddings},
      {"losses and metrics", Scores},
  };
}

}  // namespace trainshed::trainer::gpu
