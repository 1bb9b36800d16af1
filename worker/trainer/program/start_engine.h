// Plans a task within its budget, and makes the engine for that plan.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "worker/trainer/engine/engine.h"
#include "worker/trainer/program/task.h"

namespace trainshed::trainer {

// `micro_batch_limit` is as in FitToBudget. With `announce` it tells the user what the plan is. The
// engine's variables are yet to be written.
absl::StatusOr<std::unique_ptr<Engine>> StartEngine(const Task& task, const Settings& settings,
                                                    int64_t micro_batch_limit, bool announce);

}  // namespace trainshed::trainer
