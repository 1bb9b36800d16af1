// Scores and updates.
#include "worker/trainer/gpu/launch/lower.h"

namespace trainshed::trainer::gpu {

void Lower(const Score& op, Steps& steps) {
  const Teams teams = RowTeams(op.columns);
  const int64_t tasks = PiecesOf(op.rows, teams.count());
  auto* tally = steps.At<Tally>(op.tally);
  Tally* parts = tasks > 1 ? steps.Scratch<Tally>(tasks) : tally;
  steps.Launch(ScoreKernel{tasks, teams, op, steps.At(op.prediction), steps.At(op.target),
                           steps.At(op.mask), steps.At(op.gradient), parts});
  if (tasks > 1) steps.Launch(AddTalliesKernel{1, tasks, parts, tally});
}

void Lower(const EndBatch& op, Steps& steps) {
  steps.Launch(EndBatchKernel{1, steps.step_inputs(), steps.At<Totals>(op.totals)});
}

void Lower(const Update& op, Steps& steps) {
  steps.Launch(
      UpdateKernel{.count = op.rows * op.columns,
                   .columns = op.columns,
                   .rule = op.rule,
                   .step = steps.step_inputs(),
                   .totals = steps.At<Totals>(op.totals),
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
