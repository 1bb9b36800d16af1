#include "worker/trainer/gpu/launch/lower.h"

namespace trainshed::trainer::gpu {
namespace {

Normalized InputOf(const Normalize& op, const Steps& steps) {
  const bool by_row = op.kind == NormKind::kLayer;
  float* means = steps.At(op.statistics);
  return {steps.At(op.x), means, means + (by_row ? op.rows : op.columns), op.columns, by_row};
}

Divisor CountRows(const Normalize& op, Steps& steps) {
  if (op.mask == kNone) return {.rows = static_cast<float>(op.rows)};
  float* sum = steps.Scratch(1);
  steps.Sum(PlainTerm{.x = steps.At(op.mask), .row_stride = 1}, op.rows, 1, {.out = sum});
  return {.mask_sum = sum};
}

void MeasureBatch(const Normalize& op, const Normalized& input, Steps& steps) {
  const Divisor divisor = CountRows(op, steps);
  const PlainTerm values{.x = input.x, .row_stride = op.columns, .mask = steps.At(op.mask)};
  steps.Sum(values, op.rows, op.columns, {.out = input.means});
  steps.Launch(
      ColumnMeansKernel{op.columns, input.means, steps.At(op.moving_mean), divisor, op.momentum});
  // In a second pass: the mean of the squares less the square of the mean would lose digits.
  float* variances = input.inverse_deviations;
  steps.Sum(SquareTerm{.plain = values, .centres = input.means}, op.rows, op.columns,
            {.out = variances});
  steps.Launch(
      ColumnMeansKernel{op.columns, variances, steps.At(op.moving_variance), divisor, op.momentum});
  steps.Launch(ColumnStatisticsKernel{op.columns, input.means, variances, input, op.epsilon});
}

}  // namespace

void Lower(const Normalize& op, Steps& steps) {
  const Normalized input = InputOf(op, steps);
  if (op.kind == NormKind::kLayer) {
    const Teams teams = RowTeams(op.columns);
    steps.Launch(
        RowStatisticsKernel{PiecesOf(op.rows, teams.count()), op.rows, teams, input, op.epsilon});
  } else if (op.kind == NormKind::kBatch) {
    MeasureBatch(op, input, steps);
  } else {
    steps.Launch(ColumnStatisticsKernel{op.columns, steps.At(op.moving_mean),
                                        steps.At(op.moving_variance), input, op.epsilon});
  }
  steps.Launch(NormalizeKernel{.count = op.rows * op.columns,
                               .rescaled = {input, steps.At(op.gamma), steps.At(op.beta)},
                               .residual = steps.At(op.residual),
                               .activation = op.activation,
                               .y = steps.At(op.y)});
}

void Lower(const NormalizeBackward& op, Steps& steps) {
  const Normalize& forward = op.normalize;
  const int64_t rows = forward.rows, columns = forward.columns;
  const Normalized input = InputOf(forward, steps);
  const float* dy = steps.At(op.dy);
  RescaledGradient sloped{
      {input, steps.At(forward.gamma), steps.At(forward.beta)}, forward.activation, dy};
  if (forward.y != kNone && forward.activation.kind != ActivationKind::kLinear) {
    Lower(ActivateBackward{.value = forward.y,
                           .dy = op.dy,
                           .dx = op.dy,
                           .count = rows * columns,
                           .activation = forward.activation},
          steps);
    sloped.activation = {};
  }

  // A batch's dx needs the sums that the weights get, but without what has been accumulated.
  const bool dx_needs_sums = forward.kind == NormKind::kBatch && op.dx != kNone;
  const auto sum = [&](const ScaleTerm& term, Offset gradient) -> const float* {
    const Sums to_weights{.out = steps.At(gradient), .accumulate = op.accumulate};
    if (!dx_needs_sums) {
      if (gradient != kNone) steps.Sum(term, rows, columns, to_weights);
      return nullptr;
    }
    float* sums = steps.Scratch(columns);
    steps.Sum(term, rows, columns, {.out = sums});
    if (gradient != kNone) steps.Sum(PlainTerm{.x = sums}, 1, columns, to_weights);
    return sums;
  };
  const float* dy_sums = sum({.gradient = sloped, .of_gamma = false}, op.dbeta);
  const float* gamma_sums = sum({.gradient = sloped, .of_gamma = true}, op.dgamma);
  if (op.dx == kNone) return;

  if (forward.kind == NormKind::kLayer) {
    const Teams teams = RowTeams(columns);
    steps.Launch(RowNormalizeBackwardKernel{PiecesOf(rows, teams.count()), rows, teams, input,
                                            steps.At(forward.gamma), dy, steps.At(op.dx)});
    return;
  }
  steps.Launch(ColumnNormalizeBackwardKernel{
      .count = rows * columns,
      .gradient = sloped,
      .mask = steps.At(forward.mask),
      .dy_sums = dy_sums,
      .gamma_sums = gamma_sums,
      .divisor = dx_needs_sums ? CountRows(forward, steps) : Divisor{},
      .dx = steps.At(op.dx)});
}

}  // namespace trainshed::trainer::gpu
