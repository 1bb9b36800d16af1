// Where the things that outlive a program lie: in the arena, and in a staging slot.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "base/units.h"
#include "worker/trainer/backend/ops.h"
#include "worker/trainer/engine/plan.h"
#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

enum class Phase {
  kClear,     // Before the micro-batches of a split batch: zeroes the gradients.
  kTrain,     // One micro-batch, forward and backward.
  kUpdate,    // After the last one.
  kEvaluate,  // One micro-batch, forward.
  kClose,     // After the last one.
};

struct ProgramKey {
  Phase phase = Phase::kTrain;
  int64_t examples = 0;  // Of the micro-batch; for kUpdate, of the batch; otherwise 0.

  auto operator<=>(const ProgramKey&) const = default;
};

// The gradient of an embedding table, kept as the rows that a batch looked up.
struct SparseGradient {
  int64_t per_example = 0;  // Lookups. Zero if the variable's gradient is dense.
  Offset indices = kNone;   // int32 [batch, per_example]
  Offset rows = kNone;      // [batch, per_example, columns]
};

struct Layout {
  int64_t micro_batch = 0;
  bool split = false;  // Training batches take several micro-batches.

  // By variable.
  std::vector<Offset> values;
  std::vector<Offset> gradients;  // kNone unless it is trainable and dense.
  std::vector<SparseGradient> sparse;

  // The weights with dense gradients lie together, and so do their gradients and each of their
  // slots, so that one pass updates them all.
  int64_t dense_count = 0;
  Offset dense_values = kNone, dense_gradients = kNone;
  Offset dense_slots[3] = {kNone, kNone, kNone};

  Offset constants = kNone;  // Model::constants
  Offset totals = kNone;     // LossTotals, and then Totals::tallies.
  Bytes lasting_bytes = 0;   // Each program has the arena from here on to itself.

  // From the start of a slot.
  std::vector<Offset> inputs;  // For each of Model::feeds().
  Bytes slot_bytes = 0;

  Offset TallyAt(int64_t index) const {
    return totals + Offset{sizeof(LossTotals)} + index * Offset{sizeof(Tally)};
  }
};

Layout LayOut(const Model& model, const Workload& workload, int64_t micro_batch);

// Every program that the workload runs.
std::vector<ProgramKey> ProgramsOf(const Workload& workload, const Layout& layout);

constexpr Bytes Aligned(Bytes size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

// The size of `count` floats or indices.
constexpr Bytes Words(int64_t count) { return 4 * count; }

}  // namespace trainshed::trainer
