// A run's checkpoint: a .keras file like the result, with the RunState as its note. It holds
// nothing of the backend or the plan, so any may resume it.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "worker/trainer/engine/engine.h"
#include "worker/trainer/program/run_state.h"
#include "worker/trainer/program/task.h"

namespace trainshed::trainer {

// Empty if the run keeps none.
Path CheckpointPath(const Settings& settings);

struct Start {
  RunState state;
  OptimizerCounters counters;
  // Has every variable. Nothing if the run starts from the model's own file.
  std::optional<KerasFile> checkpoint;
};

// Refuses another run's checkpoint, rather than replace it.
absl::StatusOr<Start> FindStart(const Task& task, const Settings& settings);

// Gives a new engine the variables, the counters and the seed that the run starts with.
absl::Status Restore(const Task& task, const Settings& settings, const Start& start,
                     Engine& engine);

// What a file keeps of the engine's optimizer, beside its variables.
OptimizerCounters CountersOf(const Engine& engine);

// Spaces checkpoints so that a crash loses a small part of the work, and saving takes a smaller.
class CheckpointPace {
 public:
  // `size` is roughly a checkpoint's.
  CheckpointPace(absl::Time now, Bytes size);

  bool IsDue(absl::Time now) const { return now >= due_; }
  void NoteSave(absl::Time began, absl::Time ended);

 private:
  absl::Time start_;
  absl::Time due_;
};

}  // namespace trainshed::trainer
