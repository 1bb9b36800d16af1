// What each owner's running jobs hold, against the other owners' and against their own quota.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "scheduler/config.h"
#include "scheduler/job.h"

namespace trainshed::scheduler {

// An amount of each resource that owners share.
struct Holding {
  int jobs = 0;
  int cpus = 0;
  int gpus = 0;
  Bytes host = 0;
  Bytes gpu_memory = 0;

  // Adds the job's live attempt, or with a `sign` of -1 takes it away.
  void Add(const Job& running, int sign = 1);
};

// The largest part that `holding` is of any one resource. The owner with the least goes next.
double DominantShare(const Holding& holding, const Holding& whole);

// Why the quota keeps back one more attempt, which would hold `need`. Else empty.
std::string QuotaObstacle(const Quota& quota, const Holding& holding, const Holding& need);

// FAILED_PRECONDITION if the quota would keep the request back even with nothing running.
absl::Status CheckQuota(const Quota& quota, const Request& request);

}  // namespace trainshed::scheduler
