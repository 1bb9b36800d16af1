// Chooses which values of the forward pass to drop, and when to make them again.
#pragma once

#include <optional>

#include "base/units.h"
#include "worker/trainer/engine/pass_graph.h"
#include "worker/trainer/engine/plan.h"

namespace trainshed::trainer {

struct RecomputingPass {
  Recomputation recomputation;
  double repeated_work = 0;  // As a multiple of the forward pass's.
  Bytes peak = 0;            // The most that is alive at once. Packing adds a little.
};

// Tries to repeat as little work as it can while at most `limit` is alive. Unset if it finds no
// way, or only one that takes many forward passes.
std::optional<RecomputingPass> RecomputeWithin(const PassGraph& graph, Bytes limit);

// The pass for about the lowest limit that can be met.
RecomputingPass RecomputeMost(const PassGraph& graph);

}  // namespace trainshed::trainer
