// Layer and batch normalization.
#pragma once

#include <cmath>
#include <cstdint>

#include "worker/trainer/backend/activation_math.h"
#include "worker/trainer/gpu/kernels/block.h"

namespace trainshed::trainer::gpu {

// An input with its statistics, which belong to its rows or to its columns.
struct Normalized {
  const float* x;
  float* means;
  float* inverse_deviations;
  int64_t columns;
  bool by_row;

  TRAINSHED_DEVICE int64_t Group(int64_t row, int64_t column) const {
    return by_row ? row : column;
  }
  TRAINSHED_DEVICE float operator()(int64_t row, int64_t column) const {
    const int64_t group = Group(row, column);
    return (x[row * columns + column] - means[group]) * inverse_deviations[group];
  }
};

// How many rows a column's statistics are of.
struct Divisor {
  float rows;
  const float* mask_sum;

  TRAINSHED_DEVICE float operator()() const {
    return mask_sum != nullptr ? *mask_sum + 1e-7f : rows;
  }
};

struct RowStatisticsKernel {
  int64_t tasks, rows;
  Teams teams;
  Normalized input;
  float epsilon;

  TRAINSHED_DEVICE void operator()(const Block& block, int64_t task) const {
    const RowShare share(block, teams, task, rows, input.columns);
    const auto columns = static_cast<float>(input.columns);
    float sum = 0;
    for (int64_t c = share.first; c < share.end; c += share.step) sum += input.x[share.start + c];
    const float mean = block.Sum(teams, sum) / columns;
    float squares = 0;
    for (int64_t c = share.first; c < share.end; c += share.step) {
      const float distance = input.x[share.start + c] - mean;
      squares += distance * distance;
    }
    const float variance = block.Sum(teams, squares) / columns;
    if (!share.leads()) return;
    input.means[share.row] = mean;
    input.inverse_deviations[share.row] = 1 / sqrtf(variance + epsilon);
  }
};

// Turns sums into means in place, and moves the moving means towards them.
struct ColumnMeansKernel {
  int64_t count;
  float* sums;
  float* moving;
  Divisor divisor;
  float momentum;

  TRAINSHED_DEVICE void operator()(int64_t column) const {
    const float mean = sums[column] / divisor();
    sums[column] = mean;
    if (moving != nullptr) moving[column] = moving[column] * momentum + mean * (1 - momentum);
  }
};

// Either source may be the statistics that it becomes.
struct ColumnStatisticsKernel {
  int64_t count;
  const float* means;
  const float* variances;
  Normalized input;
  float epsilon;

  TRAINSHED_DEVICE void operator()(int64_t column) const {
    input.means[column] = means[column];
    input.inverse_deviations[column] = 1 / sqrtf(variances[column] + epsilon);
  }
};

// The normalized input times gamma, plus beta.
struct Rescaled {
  Normalized input;
  const float* gamma;
  const float* beta;

  // By fmaf, so that no compiler rounds it one way forward and another way backward.
  TRAINSHED_DEVICE float operator()(int64_t row, int64_t column) const {
    return fmaf(input(row, column), gamma != nullptr ? gamma[column] : 1,
                beta != nullptr ? beta[column] : 0);
  }
};

struct NormalizeKernel {
  int64_t count;
  Rescaled rescaled;
  const float* residual;
  Activation activation;
  float* y;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const auto [row, column] = Split(index, rescaled.input.columns);
    const float value = rescaled(row, column);
    y[index] = Apply(activation, residual != nullptr ? value + residual[index] : value);
  }
};

// dy times the slope of the activation, whose input is worked out again. Slope() accepts the input
// of every activation that Normalize has.
struct RescaledGradient {
  Rescaled rescaled;
  Activation activation;
  const float* dy;

  TRAINSHED_DEVICE float operator()(int64_t row, int64_t column) const {
    const float value = dy[row * rescaled.input.columns + column];
    if (activation.kind == ActivationKind::kLinear) return value;
    return value * Slope(activation, rescaled(row, column));
  }
};

// For a SumKernel: the gradient of beta, or of gamma.
struct ScaleTerm {
  RescaledGradient gradient;
  bool of_gamma;
  int64_t column = 0;

  TRAINSHED_DEVICE ScaleTerm Column(int64_t which) const { return {gradient, of_gamma, which}; }
  TRAINSHED_DEVICE float operator()(int64_t row) const {
    return gradient(row, column) * (of_gamma ? gradient.rescaled.input(row, column) : 1);
  }
};

struct RowNormalizeBackwardKernel {
  int64_t tasks, rows;
  Teams teams;
  Normalized input;
  const float* gamma;
  const float* dy;
  float* dx;

  TRAINSHED_DEVICE void operator()(const Block& block, int64_t task) const {
    const RowShare share(block, teams, task, rows, input.columns);
    Pair sums;
    for (int64_t c = share.first; c < share.end; c += share.step) {
      const float g = dy[share.start + c] * (gamma != nullptr ? gamma[c] : 1);
      sums = sums + Pair{g, g * input(share.row, c)};
    }
    sums = block.Sum(teams, sums);
    for (int64_t c = share.first; c < share.end; c += share.step) {
      const float g = dy[share.start + c] * (gamma != nullptr ? gamma[c] : 1);
      const float through_statistics =
          (sums.first + input(share.row, c) * sums.second) / static_cast<float>(input.columns);
      dx[share.start + c] = (g - through_statistics) * input.inverse_deviations[share.row];
    }
  }
};

struct ColumnNormalizeBackwardKernel {
  int64_t count;
  RescaledGradient gradient;
  const float* mask;
  // The column sums of each ScaleTerm. Absent if the statistics are frozen.
  const float* dy_sums;
  const float* gamma_sums;
  Divisor divisor;
  float* dx;

  TRAINSHED_DEVICE void operator()(int64_t index) const {
    const Normalized& input = gradient.rescaled.input;
    const float* gamma = gradient.rescaled.gamma;
    const auto [row, column] = Split(index, input.columns);
    float slope = gradient(row, column);
    if (dy_sums != nullptr && (mask == nullptr || mask[row] != 0)) {
      slope -= (dy_sums[column] + input(row, column) * gamma_sums[column]) / divisor();
    }
    dx[index] = slope * (gamma != nullptr ? gamma[column] : 1) * input.inverse_deviations[column];
  }
};

}  // namespace trainshed::trainer::gpu
