// The kernels of losses and metrics.

#include <algorithm>
#include <array>

#include "worker/trainer/backend/score_math.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

constexpr int64_t kMostPartialScores = 32;

// The Team of score_math.h, as loops that vectorize. Its rows always have a gradient.
struct LoopTeam {
  int64_t columns;

  template <typename Body>
  void ForEach(const Body& body) const {
#pragma omp simd
    for (int64_t c = 0; c < columns; ++c) body(c);
  }
  template <typename Term>
  float Sum(const Term& term) const {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t c = 0; c < columns; ++c) sum += term(c);
    return static_cast<float>(sum);
  }
  float Greatest(const float* row) const {
    float greatest = row[0];
#pragma omp simd reduction(max : greatest)
    for (int64_t c = 0; c < columns; ++c) greatest = row[c] > greatest ? row[c] : greatest;
    return greatest;
  }
  int64_t FirstGreatest(const float* row) const {
    return std::find(row, row + columns - 1, Greatest(row)) - row;
  }
  static void Put(float* row, int64_t column, float value) { row[column] = value; }
};

struct ScoreTallies {
  Tally score, accuracy;
};

bool IsFirstGreatest(const ScoredRow& row, float greatest) {
  if (row.label < 0 || row.label >= row.columns || row.prediction[row.label] != greatest) {
    return false;
  }
  int32_t earlier = 0;
#pragma omp simd reduction(+ : earlier)
  for (int32_t c = 0; c < row.label; ++c) earlier += row.prediction[c] == greatest ? 1 : 0;
  return earlier == 0;
}

// CrossentropyOfLogits with labels, and one exponential for each class. Only its first loop waits
// for memory, and its second fetches the next row meanwhile. `odds` is room for a row.
float CrossentropyOfLabel(const ScoreRule& rule, const ScoredRow& row, float greatest,
                          float* odds) {
  constexpr int64_t kRun = 8 * kLineFloats;
  const float* logits = row.prediction;
  const float shortfall = greatest - logits[row.label];
  float sums[kLineFloats] = {};
  int64_t done = 0;
  for (; done + kRun <= row.columns; done += kRun) {
    for (int64_t line = done; line < done + kRun; line += kLineFloats) {
      __builtin_prefetch(logits + row.columns + line, 0, 2);
#pragma omp simd
      for (int64_t c = 0; c < kLineFloats; ++c) {
        sums[c] += odds[line + c] = Exp(logits[line + c] - greatest);
      }
    }
  }
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t c = done; c < row.columns; ++c) total += odds[c] = Exp(logits[c] - greatest);
  for (const float sum : sums) total += sum;

  const float surprise = shortfall + logf(total);
  const bool free = !rule.clipped || !(surprise > -kLowestLogit);
  const float least = kProbabilityMargin * total;
  float sum = total, clipped_odds = 0;
  if (rule.clipped && rule.clips_first) {
    float clipped = 0;
#pragma omp simd reduction(+ : clipped, clipped_odds)
    for (int64_t c = 0; c < row.columns; ++c) {
      clipped += odds[c] < least ? 1.0f : 0.0f;
      clipped_odds += odds[c] < least ? odds[c] : 0;
    }
    sum += clipped * least - clipped_odds;
  }
  if (row.gradient != odds) {
    const float of_free = row.scale * ((free ? 1.0f : 0.0f) + clipped_odds / sum) / total;
    const float of_clipped = rule.clipped && rule.clips_first ? of_free - row.scale / sum : of_free;
#pragma omp simd
    for (int64_t c = 0; c < row.columns; ++c) {
      row.gradient[c] = odds[c] * (odds[c] < least ? of_clipped : of_free);
    }
    if (free) row.gradient[row.label] -= row.scale;
  }
  return (free ? surprise : -kLowestLogit) + (sum == total ? 0 : logf(sum / total));
}

// Calls `score` for each row that counts. `spare` is room for one row.
template <typename Scorer>
ScoreTallies TallyRows(const Score& op, const ScoreOperands& operands, Range rows, float* spare,
                       const Scorer& score) {
  const LoopTeam team{op.columns};
  ScoreTallies tallies;
  for (int64_t index = rows.begin; index < rows.end; ++index) {
    ScoredRow row = RowOf(op, operands, index);
    if (row.gradient == nullptr) row.gradient = spare;
    float greatest = 0;
    const bool ranks = op.accuracy != kNone && !row.masked;
    if (ranks || (op.rule.labels && op.rule.from_logits)) greatest = team.Greatest(row.prediction);
    if (ranks) {
      tallies.accuracy.sum += IsFirstGreatest(row, greatest) ? 1 : 0;
      tallies.accuracy.weight += 1;
    }
    if (row.masked || row.ignored) {
      std::fill_n(row.gradient, op.columns, 0);
      continue;
    }
    const Tally tally = TallyOf(op, row, score(row, greatest));
    tallies.score.sum += tally.sum;
    tallies.score.weight += tally.weight;
  }
  return tallies;
}

// The usual kinds get a loop of their own, in which the rule is constant.
void ScoreRows(const Score& op, const ScoreOperands& operands, Range rows, float* spare,
               ScoreTallies* result) {
  using enum ScoreKind;
  const ScoreRule given = RuleOf(op, operands);
  const LoopTeam team{op.columns};
  if (given.kind == kCrossentropy && given.labels && given.from_logits) {
    return Vectorized([=] {
      *result = TallyRows(op, operands, rows, spare, [&](const ScoredRow& row, float greatest) {
        return CrossentropyOfLabel(given, row, greatest, spare);
      });
    });
  }
  const auto quickly = [&](auto kind) {
    Vectorized([=] {
      ScoreRule rule = given;
      rule.kind = kind;
      rule.labels = rule.clips_first = false;
      rule.from_logits = true;
      *result = TallyRows(op, operands, rows, spare,
                          [&](const ScoredRow& row, float) { return ScoreRow(rule, row, team); });
    });
  };
  const bool done =
      op.columns >= kLineFloats && !given.labels &&
      (Specialize<kSquaredError, kAbsoluteError, kBinaryAccuracy, kAccuracy>(given.kind, quickly) ||
       (given.from_logits && Specialize<kBinaryCrossentropy, kCrossentropy>(given.kind, quickly)));
  if (done) return;
  *result = TallyRows(op, operands, rows, spare,
                      [&](const ScoredRow& row, float) { return ScoreRow(given, row, team); });
}

void AddTally(const Tally& part, Tally* total) {
  if (total != nullptr) *total = {total->sum + part.sum, total->weight + part.weight};
}

}  // namespace

Kernel Build(const Score& op, Builder& builder) {
  const Split rows = Split::Tasks(op.rows, 8 * op.columns, kMostPartialScores);
  const Scratch spare = builder.PerThread(op.columns);
  return [=](const Frame& frame) {
    std::array<ScoreTallies, kMostPartialScores> parts;
    frame.pool->Run(rows.count(), [&](int64_t piece, int thread) {
      ScoreRows(op, OperandsOf(op, frame), rows[piece], frame.At(spare, thread), &parts[piece]);
    });
    for (int64_t piece = 0; piece < rows.count(); ++piece) {
      AddTally(parts[piece].score, frame.At<Tally>(op.tally));
      AddTally(parts[piece].accuracy, frame.At<Tally>(op.accuracy));
    }
  };
}

Kernel Build(const CountOutcomes& op, Builder&) {
  return [op](const Frame& frame) {
    const float* weights = frame.At(op.weights);
    auto* tallies = frame.At<Tally>(op.tallies);
    for (int64_t row = 0; row < op.rows; ++row) {
      const float* prediction = frame.At(op.prediction) + row * op.columns;
      const float* target = frame.At(op.target) + row * op.columns;
      const double weight = weights == nullptr ? 1 : weights[row / op.rows_per_weight];
      for (int64_t c = 0; c < op.columns; ++c) {
        AddTally({target[c] != 0 ? weight : 0, weight},
                 tallies + (op.by_column ? c * op.buckets : 0) + BucketOf(op, prediction, c));
      }
    }
  };
}

Kernel Build(const EndBatch& op, Builder&) {
  return [op](const Frame& frame) {
    CloseLoss(op, frame.step(), frame.At<Tally>(op.batch), frame.At<Tally>(op.mean),
              frame.At<LossTotals>(op.totals));
  };
}

}  // namespace trainshed::trainer::cpu
