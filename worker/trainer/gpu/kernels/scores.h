// Losses and metrics, with a team on each row.
#pragma once

#include <cmath>
#include <cstdint>

#include "worker/trainer/backend/ops.h"
#include "worker/trainer/backend/score_math.h"
#include "worker/trainer/gpu/kernels/block.h"

namespace trainshed::trainer::gpu {

struct TallySum : Tally {
  TRAINSHED_DEVICE TallySum operator+(const Tally& other) const {
    return {{sum + other.sum, weight + other.weight}};
  }
};

// Sums the threads' tallies. A lone task adds that to `tallies`. Otherwise `tallies` has one for
// each task, for an AddTalliesKernel.
TRAINSHED_DEVICE inline void AddTaskTally(const Block& block, int64_t task, int64_t tasks,
                                          Tally mine, Tally* tallies) {
  const TallySum total = block.Sum(Teams{.size = kBlockThreads}, TallySum{mine});
  if (block.thread() == 0) tallies[task] = tasks == 1 ? total + *tallies : total;
}

// The Team of score_math.h. That of a masked row has no columns, but still meets the barriers.
struct RowTeam {
  const Block& block;
  Teams teams;
  RowShare share;

  template <class Body>
  TRAINSHED_DEVICE void ForEach(const Body& body) const {
    for (int64_t c = share.first; c < share.end; c += share.step) body(c);
  }
  template <class Term>
  TRAINSHED_DEVICE float Sum(const Term& term) const {
    float sum = 0;
    for (int64_t c = share.first; c < share.end; c += share.step) sum += term(c);
    return block.Sum(teams, sum);
  }
  TRAINSHED_DEVICE Winner Best(const float* values) const {
    return RowWinner(block, teams, share, values - share.start);
  }
  TRAINSHED_DEVICE float Greatest(const float* values) const { return Best(values).value; }
  TRAINSHED_DEVICE int64_t FirstGreatest(const float* values) const {
    return Best(values).position;
  }
  TRAINSHED_DEVICE void Put(float* row, int64_t column, float value) const {
    if (row != nullptr) row[column] = value;
  }
};

struct ScoreKernel {
  int64_t tasks;
  Teams teams;
  Score op;
  ScoreOperands operands;
  Tally* tallies;  // These two are optional, and as for AddTaskTally.
  Tally* accuracies;

  TRAINSHED_DEVICE void operator()(const Block& block, int64_t task) const {
    RowTeam team{block, teams, RowShare(block, teams, task, op.rows, op.columns)};
    const ScoredRow row = RowOf(op, operands, Least(team.share.row, op.rows - 1));
    ScoreRule rule = RuleOf(op, operands);
    // First, because the gradient may overwrite the predictions.
    if (accuracies != nullptr) {
      RowTeam unmasked = team;
      if (row.masked) unmasked.share.end = 0;
      const float hit = Accuracy(rule, row, unmasked);
      AddTaskTally(block, task, tasks, unmasked.share.leads() ? Tally{hit, 1} : Tally{},
                   accuracies);
    }
    if (row.masked || row.ignored) {
      team.ForEach([&](int64_t c) { team.Put(row.gradient, c, 0); });
      team.share.end = 0;
    }
    const float value = ScoreRow(rule, row, team);
    if (tallies == nullptr) return;
    AddTaskTally(block, task, tasks, team.share.leads() ? TallyOf(op, row, value) : Tally{},
                 tallies);
  }
};

// There are no atomics, so each of the op's tallies has tasks of its own: one for each run of the
// elements that may fall in its bucket.
struct CountOutcomesKernel {
  int64_t tasks, runs;
  CountOutcomes op;
  const float *prediction, *target, *weights;
  Tally* tallies;  // [tasks / runs, runs], each row as for AddTaskTally.

  TRAINSHED_DEVICE void operator()(const Block& block, int64_t task) const {
    const auto [tally, run] = Split(task, runs);
    const auto [own_column, bucket] = Split(tally, op.buckets);
    const int64_t columns = op.by_column ? 1 : op.columns, count = op.rows * columns;
    const int64_t length = PiecesOf(count, runs), end = Least(count, (run + 1) * length);
    TallySum total;
    for (int64_t i = run * length + block.thread(); i < end; i += kBlockThreads) {
      const auto [row, column] = Split(i, columns);
      if (BucketOf(op, prediction + row * op.columns, own_column + column) != bucket) continue;
      const double weight = weights == nullptr ? 1 : weights[row / op.rows_per_weight];
      total =
          total + Tally{target[row * op.columns + own_column + column] != 0 ? weight : 0, weight};
    }
    AddTaskTally(block, run, runs, total, tallies + tally * runs);
  }
};

// Adds each row of `parts`, which is [tasks, part_count], to its tally.
struct AddTalliesKernel {
  int64_t tasks, part_count;
  const Tally* parts;
  Tally* tallies;

  TRAINSHED_DEVICE void operator()(const Block& block, int64_t task) const {
    TallySum total;
    for (int64_t part = block.thread(); part < part_count; part += kBlockThreads) {
      total = total + parts[task * part_count + part];
    }
    AddTaskTally(block, 0, 1, total, tallies + task);
  }
};

struct EndBatchKernel {
  int64_t count;  // Always 1.
  EndBatch op;
  const StepInputs* step;
  LossTotals* totals;
  Tally *batch, *mean;

  TRAINSHED_DEVICE void operator()(int64_t /*index*/) const {
    CloseLoss(op, *step, batch, mean, totals);
  }
};

}  // namespace trainshed::trainer::gpu
