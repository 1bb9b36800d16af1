// The first phase of an attempt: all that must be ready before its command starts.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/attempt.h"
#include "worker/cache/cache_entry.h"
#include "worker/gpu/gpu_keeper.h"
#include "worker/memory/meter.h"
#include "worker/process/environment.h"

namespace trainshed::worker {

struct Prepared {
  Invocation invocation;
  GpuKeeper gpus;
  std::unique_ptr<Meter> meter;
  // What the command uses of the owner's cache.
  std::vector<CacheEntry> held;
  // See AwaitTurnToPrepare.
  Fd rank_lock;
  // Set if the command is not to run: this worker was only to prepare, or uv has failed.
  std::optional<v1::AttemptResult> ending;
};

// Unpacks the job's files, makes its environment, and works out how to start its command. CANCELLED
// after a stop.
absl::StatusOr<Prepared> Prepare(const AttemptContext& context);

// The result of an attempt whose command never started, because of `error`.
v1::AttemptResult NeverStarted(const absl::Status& error);

}  // namespace trainshed::worker
