// Works out, before anything is allocated, how much memory training takes.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/trainer/backend/backend.h"
#include "worker/trainer/model/model.h"

namespace trainshed::trainer {

struct Workload {
  // Every size of batch that will be used: the full one, and an epoch's short last one.
  std::vector<int64_t> training_batches;
  std::vector<int64_t> evaluation_batches;
};

// The batches of `examples` and `validation_examples`, of which either may be 0.
Workload WorkloadOf(int64_t batch_size, int64_t examples, int64_t validation_examples);

// Nodes of the forward pass that are run again, each just before a step of the pass (see
// pass_graph.h), so that what they made need not be kept until then.
struct Repetition {
  int step = 0, node = 0;
};
using Recomputation = std::vector<Repetition>;

struct Plan {
  Workload workload;
  int64_t micro_batch = 0;  // The most examples that are staged and run at once.
  Bytes arena = 0;          // Weights, optimizer state, gradients, activations and workspaces.
  Bytes slot = 0;           // Each staging slot.
  Footprint footprint;      // The backend's in all. The rest of the process is the caller's to add.
  // What the user should be told: how this plan's result differs from that of whole batches.
  std::vector<std::string> caveats;
  Recomputation recomputation;
  double repeated_work = 0;  // What that costs, as a multiple of the forward pass.
};

// Whether a training example's result depends on the rest of its batch, through BatchNormalization
// or the objective (Model::splits). Such a model is not split to save memory: it recomputes, which
// changes no bit of the result.
bool NeedsWholeBatches(const Model& model);

inline bool Fits(const Plan& plan, Footprint budget) {
  return plan.footprint.host <= budget.host && plan.footprint.device <= budget.device;
}

// The quickest plan for this size of micro-batch. kWholeBatch gives the preferred amount of memory.
// Where the objective cannot be split, batches stay whole whatever this or the functions below ask.
constexpr int64_t kWholeBatch = std::numeric_limits<int64_t>::max();
absl::StatusOr<Plan> PlanMicroBatch(const Model& model, const Workload& workload,
                                    const BackendCosts& costs, int64_t micro_batch);

// In both of these, `micro_batch_limit` is the most examples that may run at once. It is all that
// can split the batches of a model with BatchNormalization.

// The plan that takes the least memory: one example at a time, or the most recomputation.
absl::StatusOr<Plan> PlanLeast(const Model& model, const Workload& workload,
                               const BackendCosts& costs, int64_t micro_batch_limit = kWholeBatch);

// The plan with the fewest micro-batches, or the least recomputation, whose footprint is within
// `budget` on both sides. If PlanLeast's is not, fails with ResourceExhausted and says what it is.
constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max();
absl::StatusOr<Plan> PlanWithin(const Model& model, const Workload& workload,
                                const BackendCosts& costs, Footprint budget,
                                int64_t micro_batch_limit = kWholeBatch);

}  // namespace trainshed::trainer
