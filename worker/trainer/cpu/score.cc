// The kernels of losses and metrics.

#include <array>

#include "worker/trainer/backend/score_math.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

constexpr int64_t kMostPartialScores = 32;

// The next two give what ScoreRow does, with their sums in an order that vectorizes.

float MeanOfElements(const Score& op, const float* prediction, const float* target,
                     float* gradient) {
  const float share = 1 / static_cast<float>(op.columns);
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t c = 0; c < op.columns; ++c) {
    sum += ScoreElement(op, prediction[c], target[c], &gradient[c]);
    gradient[c] *= share;
  }
  return static_cast<float>(sum) * share;
}

float CrossentropyOfManyLogits(const Score& op, const float* logits, const float* target,
                               float* gradient) {
  float greatest = logits[0];
#pragma omp simd reduction(max : greatest)
  for (int64_t c = 0; c < op.columns; ++c) greatest = logits[c] > greatest ? logits[c] : greatest;
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t c = 0; c < op.columns; ++c) total += gradient[c] = Exp(logits[c] - greatest);
  if (IsSparse(op.kind)) {
    const int32_t label = *reinterpret_cast<const int32_t*>(target);
#pragma omp simd
    for (int64_t c = 0; c < op.columns; ++c) gradient[c] *= 1 / total;
    gradient[label] -= 1;
    return greatest - logits[label] + logf(total);
  }
  float mass = 0, loss = 0;
#pragma omp simd reduction(+ : mass, loss)
  for (int64_t c = 0; c < op.columns; ++c) {
    mass += ClassTarget(op, target, c);
    loss += ClassTarget(op, target, c) * (greatest - logits[c]);
  }
#pragma omp simd
  for (int64_t c = 0; c < op.columns; ++c) {
    gradient[c] = gradient[c] * (mass / total) - ClassTarget(op, target, c);
  }
  return loss + mass * logf(total);
}

// `spare` is room for one row's gradient.
void ScoreRows(const Frame& frame, const Score& score, Range rows, float* spare, Tally* result) {
  Vectorized([=, predictions = frame.At(score.prediction), targets = frame.At(score.target),
              mask = frame.At(score.mask), gradients = frame.At(score.gradient)] {
    using enum ScoreKind;
    Tally tally;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const bool counts = mask == nullptr || mask[row] != 0;
      const float* prediction = predictions + row * score.columns;
      const float* target = targets + row * (IsSparse(score.kind) ? 1 : score.columns);
      float* gradient = gradients != nullptr ? gradients + row * score.columns : spare;
      const auto score_quickly = [&](auto kind) {
        Score op = score;
        op.kind = kind;
        op.from_logits = true;
        if constexpr (kind == kCategoricalCrossentropy || kind == kSparseCrossentropy) {
          tally.sum += CrossentropyOfManyLogits(op, prediction, target, gradient);
        } else {
          tally.sum += MeanOfElements(op, prediction, target, gradient);
        }
      };
      const bool done =
          counts && score.columns >= kLineFloats &&
          (Specialize<kSquaredError, kAbsoluteError, kBinaryAccuracy>(score.kind, score_quickly) ||
           (score.from_logits &&
            Specialize<kBinaryCrossentropy, kCategoricalCrossentropy, kSparseCrossentropy>(
                score.kind, score_quickly)));
      if (!done) tally.sum += ScoreRow(score, row, predictions, targets, mask, gradients);
      tally.weight += counts;
    }
    *result = tally;
  });
}

}  // namespace

Kernel Build(const Score& op, Builder& builder) {
  const Split rows = Split::Tasks(op.rows, 8 * op.columns, kMostPartialScores);
  const Scratch spare = builder.PerThread(op.gradient == kNone ? op.columns : 0);
  return [=](const Frame& frame) {
    std::array<Tally, kMostPartialScores> tallies;
    frame.pool->Run(rows.count(), [&](int64_t piece, int thread) {
      ScoreRows(frame, op, rows[piece], frame.At(spare, thread), &tallies[piece]);
    });
    auto* total = frame.At<Tally>(op.tally);
    for (int64_t piece = 0; piece < rows.count(); ++piece) {
      total->sum += tallies[piece].sum;
      total->weight += tallies[piece].weight;
    }
  };
}

Kernel Build(const EndBatch& op, Builder&) {
  return [op](const Frame& frame) { CloseBatch(frame.step(), frame.At<Totals>(op.totals)); };
}

}  // namespace trainshed::trainer::cpu
