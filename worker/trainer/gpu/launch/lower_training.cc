// Scores and updates.
#include "worker/trainer/gpu/launch/lower.h"

namespace trainshed::trainer::gpu {
namespace {

// Where a kernel's tasks leave what they have for `tally`.
Tally* PartsFor(Offset tally, int64_t tasks, Steps& steps) {
  return tally != kNone && tasks > 1 ? steps.Scratch<Tally>(tasks) : steps.At<Tally>(tally);
}

void AddParts(const Tally* parts, Offset tally, int64_t tasks, Steps& steps) {
  if (tally != kNone && tasks > 1) {
    steps.Launch(AddTalliesKernel{1, tasks, parts, steps.At<Tally>(tally)});
  }
}

}  // namespace

void Lower(const Score& op, Steps& steps) {
  const Teams teams = RowTeams(op.columns);
  const int64_t tasks = PiecesOf(op.rows, teams.count());
  Tally* parts = PartsFor(op.tally, tasks, steps);
  Tally* accuracies = PartsFor(op.accuracy, tasks, steps);
  steps.Launch(ScoreKernel{tasks, teams, op, OperandsOf(op, steps), parts, accuracies});
  AddParts(parts, op.tally, tasks, steps);
  AddParts(accuracies, op.accuracy, tasks, steps);
}

void Lower(const CountOutcomes& op, Steps& steps) {
  constexpr int64_t kShortestRun = 4096;
  const int64_t count = op.buckets * (op.by_column ? op.columns : 1);
  const int64_t runs = Least(PiecesOf(op.rows * (op.by_column ? 1 : op.columns), kShortestRun),
                             PiecesOf(4 * kBusyBlocks, count));
  auto* tallies = steps.At<Tally>(op.tallies);
  Tally* parts = runs > 1 ? steps.Scratch<Tally>(count * runs) : tallies;
  steps.Launch(CountOutcomesKernel{count * runs, runs, op, steps.At(op.prediction),
                                   steps.At(op.target), steps.At(op.weights), parts});
  if (runs > 1) steps.Launch(AddTalliesKernel{count, runs, parts, tallies});
}

void Lower(const Penalize& op, Steps& steps) {
  const int64_t tasks = PiecesOf(op.count, PenalizeKernel::kTaskElements);
  Tally* parts = PartsFor(op.tally, tasks, steps);
  steps.Launch(PenalizeKernel{tasks, op, steps.At(op.x), steps.At<Tally>(op.multiplier),
                              steps.At(op.gradient), parts});
  AddParts(parts, op.tally, tasks, steps);
}

void Lower(const EndBatch& op, Steps& steps) {
  steps.Launch(EndBatchKernel{1, op, steps.step_inputs(), steps.At<LossTotals>(op.totals),
                              steps.At<Tally>(op.batch), steps.At<Tally>(op.mean)});
}

void Lower(const Update& op, Steps& steps) {
  steps.Launch(
      UpdateKernel{.count = op.rows * op.columns,
                   .columns = op.columns,
                   .rule = op.rule,
                   .step = steps.step_inputs(),
                   .totals = steps.At<LossTotals>(op.totals),
                   .sum_squares = steps.At(op.sum_squares),
                   .indices = steps.At<int32_t>(op.indices),
                   .gradients = steps.At(op.gradients),
                   .weights = steps.At(op.weights),
                   .slots = {steps.At(op.slots[0]), steps.At(op.slots[1]), steps.At(op.slots[2])}});
}

void Lower(const SumSquares& op, Steps& steps) {
  steps.Sum(SquareTerm{.plain = {.x = steps.At(op.x), .row_stride = 1}}, op.count, 1,
            {.out = steps.At(op.out), .accumulate = op.accumulate});
}

}  // namespace trainshed::trainer::gpu
