// Replays a trace through the real scheduler, on simulated GPUs, a second at a time.
#pragma once

#include "absl/status/statusor.h"
#include "benchmarks/trace/trace.h"

namespace trainshed::trace {

inline constexpr int kGpus = 4;
inline constexpr Bytes kGpuSize = GiB(40);
// What the server keeps back on a GPU of that size.
inline constexpr Bytes kGpuHeadroom = MiB(640);
// A job takes this much longer for each job that computes beside it.
inline constexpr double kSlowdown = 0.1;

enum class Knowledge {
  // No job declares anything, and the scheduler starts with no profiles.
  kNone,
  kTruePeaks,
  kOneJobPerGpu,
};

struct Result {
  double makespan_seconds = 0;
  // Jobs that had more than one attempt. They keep no checkpoint, so each starts over.
  int requeued = 0;
  int failed = 0;
};

// FAILED_PRECONDITION if a job could never fit. INTERNAL if the scheduler stalls, or overfills a
// GPU.
absl::StatusOr<Result> Replay(const Trace& trace, Knowledge knowledge);

// No schedule is shorter: every byte available in use all the time, with no slowdown.
double LowerBoundSeconds(const Trace& trace);

}  // namespace trainshed::trace
