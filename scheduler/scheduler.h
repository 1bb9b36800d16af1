#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "scheduler/config.h"
#include "scheduler/events.h"
#include "scheduler/job.h"
#include "scheduler/pool.h"
#include "scheduler/profiles.h"
#include "scheduler/views.h"

namespace trainshed::scheduler {

// Decides which jobs run, with how much memory, and what follows their failures. It does no I/O and
// reads no clock: the same events and times always give the same actions. Not thread-safe.
class Scheduler {
 public:
  // `jobs` are those that an earlier scheduler held: first the running ones, oldest attempt first.
  Scheduler(Config config, const PoolMaker& make_pool, std::vector<Job> jobs,
            std::vector<Profile> profiles, absl::Time now);
  ~Scheduler();

  // FAILED_PRECONDITION, with the numbers, for a request that could never start.
  // RESOURCE_EXHAUSTED if its owner may not have `count` more jobs waiting.
  absl::Status CheckFits(const Request& request, int64_t count = 1) const;

  // Takes in all the events, then decides. `now` comes from a clock that never goes back.
  std::vector<Action> Apply(std::vector<Event> events, absl::Time now);
  // Takes in one report without deciding anything, at a cost that does not depend on how many jobs
  // there are. Returns whether Apply should be called at once, and not just at the next reading.
  bool Note(const UsageReported& report, absl::Time now);
  // When Apply must next be called, even with no events.
  absl::Time NextDeadline() const;

  // Why the job is not making progress. Never empty for a queued job.
  std::string WaitReason(JobId job) const;
  // As in trainshed.v1.Attempt.
  std::string ParkObstacle(JobId job) const;

  // For each GPU of the job's live attempt.
  std::vector<GpuView> GpusOf(JobId job) const;
  // False if the limits in those views never go beyond an attempt's first budgets.
  bool LimitsChange() const;
  // Host memory, then the GPUs.
  std::vector<DeviceView> Devices() const;
  // The most host memory that one job could ever be given.
  Bytes HostCapacity() const;

  int64_t queued_count() const;
  int64_t running_count() const;
  // Whether any job waits for room, in the queue or paused, or a drain waits for the running ones.
  bool IsCrowded() const;
  bool draining() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace trainshed::scheduler
