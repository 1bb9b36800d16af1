// The kernels of the optimizers and the regularizers.

#include <array>
#include <numeric>

#include "absl/log/check.h"
#include "worker/trainer/backend/optimizer_math.h"
#include "worker/trainer/cpu/kernel.h"
#include "worker/trainer/cpu/prefetch.h"
#include "worker/trainer/cpu/vectorized.h"

namespace trainshed::trainer::cpu {
namespace {

constexpr int64_t kMostPartialSums = 64;

// Bit i is set if the rule keeps slot i.
int SlotsOf(const Update& op) {
  return (op.slots[0] != kNone) | (op.slots[1] != kNone) << 1 | (op.slots[2] != kNone) << 2;
}

// Working on copies of the slots leaves no store that depends on an option, so the loop vectorizes.
template <OptimizerKind kKind, int kSlots>
void UpdateRows(const Frame& frame, const Update& op, Range rows, Range columns) {
  const float factor =
      GradientFactor(op.rule, *frame.At<LossTotals>(op.totals), frame.At(op.sum_squares));
  const std::array slots = {frame.At(op.slots[0]), frame.At(op.slots[1]), frame.At(op.slots[2])};
  Vectorized([=, options = op.rule, width = op.columns, step = frame.step(),
              weights = frame.At(op.weights), gradients = frame.At(op.gradients),
              indices = frame.At<int32_t>(op.indices)] {
    OptimizerRule rule = options;
    rule.kind = kKind;
    if ((kSlots & 4) == 0) rule.amsgrad = rule.centered = false;
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      if (r + kRowsAhead < rows.end && indices[r + kRowsAhead] >= 0) {
        for (const float* table : {weights, slots[0], slots[1], slots[2]}) {
          if (table != nullptr) PrefetchRow(table + indices[r + kRowsAhead] * width, width);
        }
      }
      if (indices != nullptr && indices[r] < 0) continue;
      const int64_t start = indices != nullptr ? indices[r] * width : 0;
      const float* gradient = gradients + r * width;
#pragma GCC ivdep
      for (int64_t c = columns.begin; c < columns.end; ++c) {
        const int64_t i = start + c;
        float first = kSlots & 1 ? slots[0][i] : 0;
        float second = kSlots & 2 ? slots[1][i] : 0;
        float third = kSlots & 4 ? slots[2][i] : 0;
        UpdateWeight(rule, step, gradient[c] * factor, weights + i, &first, &second, &third);
        if (kSlots & 1) slots[0][i] = first;
        if (kSlots & 2) slots[1][i] = second;
        if (kSlots & 4) slots[2][i] = third;
      }
    }
  });
}

using RowUpdater = void (*)(const Frame&, const Update&, Range, Range);

template <OptimizerKind kKind, int... kSlotChoices>
RowUpdater UpdaterAmong(int slots) {
  RowUpdater updater = nullptr;
  Specialize<kSlotChoices...>(
      slots, [&](auto choice) { updater = UpdateRows<kKind, decltype(choice)::value>; });
  return updater;
}

RowUpdater UpdaterFor(const Update& op) {
  using enum OptimizerKind;
  switch (op.rule.kind) {
    case kSgd:
      return UpdaterAmong<kSgd, 0, 1>(SlotsOf(op));
    case kAdam:
      return UpdaterAmong<kAdam, 3, 7>(SlotsOf(op));
    case kRmsprop:
      return UpdaterAmong<kRmsprop, 1, 3, 5, 7>(SlotsOf(op));
    case kAdagrad:
      return UpdaterAmong<kAdagrad, 1>(SlotsOf(op));
    case kNadam:
      return UpdaterAmong<kNadam, 3>(SlotsOf(op));
    case kAdamax:
      return UpdaterAmong<kAdamax, 3>(SlotsOf(op));
    case kAdadelta:
      return UpdaterAmong<kAdadelta, 3>(SlotsOf(op));
    case kLion:
      return UpdaterAmong<kLion, 1>(SlotsOf(op));
  }
  return nullptr;
}

}  // namespace

Kernel Build(const Update& op, Builder&) {
  const RowUpdater update = UpdaterFor(op);
  CHECK(update != nullptr) << "an Update has slots that its rule does not use";
  const Split columns = Split::Tasks(op.columns, 2);
  const Split rows = Split::Tasks(op.rows, 2 * columns.size);
  return [=](const Frame& frame) {
    frame.pool->Run(rows.count() * columns.count(), [&](int64_t task, int) {
      update(frame, op, rows[task / columns.count()], columns[task % columns.count()]);
    });
  };
}

Kernel Build(const Penalize& op, Builder&) {
  return [op, split = Split::Tasks(op.count, 1, kMostPartialSums)](const Frame& frame) {
    std::array<double, kMostPartialSums> sums = {};
    const float factor = PenaltyFactor(op, frame.At<Tally>(op.multiplier));
    frame.pool->Run(split.count(), [&](int64_t piece, int) {
      Vectorized([op, factor, range = split[piece], x = frame.At(op.x),
                  gradient = frame.At(op.gradient), result = &sums[piece]] {
        const auto run = [&](auto store) {
          double sum = 0;
#pragma omp simd reduction(+ : sum)
          for (int64_t i = range.begin; i < range.end; ++i) {
            sum += PenaltyOf(op, x[i]);
            store(i, factor * PenaltySlope(op, x[i]));
          }
          *result = sum;
        };
        if (gradient == nullptr) {
          run([](int64_t, float) {});
        } else if (op.accumulate) {
          run([&](int64_t i, float slope) { gradient[i] += slope; });
        } else {
          run([&](int64_t i, float slope) { gradient[i] = slope; });
        }
      });
    });
    frame.At<Tally>(op.tally)->sum += std::accumulate(sums.begin(), sums.end(), 0.0);
  };
}

Kernel Build(const SumSquares& op, Builder&) {
  return [op, split = Split::Tasks(op.count, 1, kMostPartialSums)](const Frame& frame) {
    std::array<double, kMostPartialSums> sums = {};
    frame.pool->Run(split.count(), [&](int64_t piece, int) {
      Vectorized([range = split[piece], x = frame.At(op.x), result = &sums[piece]] {
        double sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = range.begin; i < range.end; ++i) sum += x[i] * x[i];
        *result = sum;
      });
    });
    float* out = frame.At(op.out);
    const double before = op.accumulate ? *out : 0;
    *out = static_cast<float>(std::accumulate(sums.begin(), sums.end(), before));
  };
}

}  // namespace trainshed::trainer::cpu
