#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "scheduler/host/ledger.h"

namespace trainshed::scheduler {

// As in trainshed.v1.Quota: 0 is no limit.
struct Quota {
  int running_jobs = 0;
  int gpus = 0;
  Bytes host = 0;
  int queued_jobs = 0;
};

// A pool in which placing attempts is someone else's job.
struct ClusterLimits {
  // The host budget of a job of unknown size, and the most that any may have.
  Bytes first_memory = 0;
  Bytes max_memory = 0;
  // Unset: it has no GPUs.
  std::optional<DeviceKind> gpu_kind;
  // Of the largest.
  Bytes gpu_memory = 0;
  // An attempt can ask for part of a GPU.
  bool shares_gpus = false;
  // An owner's attempts that may wait for a node: so many with GPUs, and so many without.
  int max_pending = 1;
};

struct Config {
  DeviceLimits host;
  int cpus = 1;
  int max_running = 32;
  // How long an attempt with a checkpoint stays paused before it goes back to the queue.
  absl::Duration pause_limit = absl::Minutes(10);
  // By owner.
  std::map<std::string, Quota> quotas;
  // If set, attempts run there, and the host's figures above limit nothing.
  std::optional<ClusterLimits> cluster;
};

// NCCL ends a job whose collective has waited for 10 minutes, so a job that has collectives is
// requeued well before that.
inline constexpr absl::Duration kLongestCollectivePause = absl::Minutes(5);

// How long one GPU allocation may wait before it is refused. A job that dies of that loses all that
// it has not saved, so it waits longer than one with a checkpoint; but not while a person waits
// too, or its other GPUs do. The guard keeps to this even while the server is down.
inline absl::Duration GpuWaitLimit(absl::Duration pause_limit, bool on_demand, int gpus) {
  if (on_demand) return std::min(pause_limit, absl::Seconds(30));
  return gpus > 1 ? std::min(3 * pause_limit, kLongestCollectivePause + absl::Minutes(1))
                  : 3 * pause_limit;
}

}  // namespace trainshed::scheduler
