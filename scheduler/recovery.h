// The recovery table: what follows each way that an attempt can end.
#pragma once

#include <optional>
#include <string>

#include "scheduler/events.h"
#include "scheduler/job.h"

namespace trainshed::scheduler {

inline constexpr int kMaxLostWorkers = 5;

struct Recovery {
  // Unset: the job goes back to the queue, and may start after `delay`.
  std::optional<Ending> ending;
  absl::Duration delay;
  // What happens next and why, in one sentence.
  std::string sentence;
  History history;
};

// The stop that ended the attempt, if it did not end by itself first.
std::optional<Stop> EffectiveStop(const Attempt& attempt, const Outcome& outcome);

// The most that each of a job's GPUs could give it.
struct GpuCeiling {
  // If no other program held anything.
  Bytes capacity = 0;
  Bytes offered = 0;
};

// How things stood when the attempt ended.
struct Circumstances {
  // The most host memory that the job could have.
  Bytes host_offered = 0;
  GpuCeiling gpu;
  // One of its GPUs had less than was promised, so the driver may have refused what it was due.
  bool squeezed = false;
  // Who else had the memory of the GPU on which it was refused some, as a clause. Else empty.
  std::string gpu_holders;
};

// `job` must still hold the attempt that ended.
Recovery Recover(const Job& job, const Outcome& outcome, const Circumstances& circumstances);

}  // namespace trainshed::scheduler
