#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "scheduler/config.h"
#include "scheduler/events.h"
#include "scheduler/host/device.h"
#include "scheduler/host/ledger.h"
#include "scheduler/job.h"
#include "scheduler/profiles.h"

namespace trainshed::scheduler {

// What an attempt may allocate on one of its GPUs, as in trainshed.v1.GpuOrders.
struct GpuLimits {
  Bytes room = 0;
  Bytes ceiling = 0;
  std::optional<Bytes> measured;
  bool busy = false;
  std::optional<Bytes> trial_limit;
  int processes = 0;

  bool operator==(const GpuLimits&) const = default;
};

// Decides which jobs run, with how much memory, and what follows their failures. It does no I/O and
// reads no clock: the same events and times always give the same actions. Not thread-safe.
class Scheduler {
 public:
  // `jobs` are those that an earlier scheduler held: first the running ones, oldest attempt first.
  Scheduler(Config config, std::vector<Job> jobs, std::vector<Profile> profiles, absl::Time now);
  ~Scheduler();

  // FAILED_PRECONDITION, with the numbers, for a request that could never start.
  // RESOURCE_EXHAUSTED if its owner may have no more jobs waiting.
  absl::Status CheckFits(const Request& request) const;

  // Takes in all the events, then decides. `now` comes from a clock that never goes back.
  std::vector<Action> Apply(std::vector<Event> events, absl::Time now);
  // When Apply must next be called, even with no events.
  absl::Time NextDeadline() const;

  // Why the job is not making progress. Never empty for a queued job.
  std::string WaitReason(JobId job) const;

  // For each GPU of the job's live attempt.
  std::vector<GpuLimits> GpuLimitsOf(JobId job) const;

  const std::optional<ClusterLimits>& cluster() const;
  // Host memory, then the GPUs.
  const std::deque<Device>& devices() const;
  const Ledger& host() const { return devices().front().ledger(); }
  int64_t queued_count() const;
  int64_t running_count() const;
  bool draining() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace trainshed::scheduler
