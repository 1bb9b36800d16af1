#pragma once

#include <algorithm>
#include <map>
#include <string>

#include "absl/time/time.h"
#include "base/units.h"

namespace trainshed::scheduler {

// As in trainshed.v1.Quota: 0 is no limit.
struct Quota {
  int running_jobs = 0;
  int gpus = 0;
  Bytes host = 0;
  int queued_jobs = 0;
};

struct Config {
  int cpus = 1;
  int max_running = 32;
  // How long an attempt that has little to lose stays paused before it gives its memory up.
  absl::Duration pause_limit = absl::Minutes(10);
  // The quota of each owner who has one.
  std::map<std::string, Quota> quotas;
  // How long one of an attempt's several workers may be silent before it counts as lost.
  absl::Duration silence_limit = absl::Seconds(30);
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
