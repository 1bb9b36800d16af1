// The memory of the whole process: the engine's plan, and all that is around it.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "worker/trainer/engine/plan.h"
#include "worker/trainer/program/task.h"

namespace trainshed::trainer {

// The quickest plan, with micro-batches of at most `micro_batch_limit` examples, that keeps the
// process within the settings' budget. Its footprint is the whole process's. A model that needs
// whole batches heeds only the settings' own limit.
absl::StatusOr<Plan> FitToBudget(const Task& task, const Settings& settings,
                                 const BackendCosts& costs, int64_t micro_batch_limit);

// A JSON object with these sizes in bytes for each installed device, in its own memory:
//   "least"      one example at a time, or with the most recomputation
//   "minimum"    the least that is worth starting in, where more can be had by waiting
//   "preferred"  whole batches, with none
// Beside them are "least_host", which is what goes with "least" on the host, and "whole_batches",
// which is true if the model saves memory by recomputation and not by micro-batches.
absl::StatusOr<std::string> DescribeNeeds(const Task& task, const Settings& settings);

}  // namespace trainshed::trainer
