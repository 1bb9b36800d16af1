// What goes into the scheduler, and what comes out.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/cause.h"
#include "scheduler/config.h"
#include "scheduler/job.h"
#include "scheduler/profiles.h"
#include "scheduler/readings.h"

namespace trainshed::scheduler {

// Events about a job or an attempt that is not alive are ignored.

struct Submitted {
  Job job;
};

struct CancelRequested {
  JobId job;
  bool force = false;
  std::string summary = "Cancelled on request.";
};

// As in trainshed.v1.UpdateJobRequest.
struct UpdateRequested {
  JobId job;
  std::optional<int> priority;
  std::optional<absl::Duration> timeout;
  std::optional<bool> suspended;
  std::optional<bool> idle;
};

struct GpuUsage {
  Bytes used = 0;
  Bytes peak = 0;
  // An allocation waits for a budget of this size, or 0.
  Bytes wanted = 0;
  // It is over its budget, through allocations that could not be refused.
  bool escaped = false;
};

// The present state of one of an attempt's workers, which repeats it about once a second.
struct UsageReported {
  JobId job;
  int attempt = 0;
  Bytes used = 0;
  Bytes peak = 0;
  // The job is paused at the edge of this budget, or 0.
  Bytes paused_at = 0;
  bool has_checkpoint = false;
  // Its use of each of the attempt's GPUs, in their order.
  std::vector<GpuUsage> gpus;
  // Its processes wait for each other, with a timeout.
  bool has_collectives = false;
  Phase phase = Phase::kRunning;
  // How long its command has run, not counting pauses.
  absl::Duration run_time;
  // It has lately used a CPU or a GPU.
  bool busy = false;
  // Its worker will soon end some of its processes, which may end its pause.
  bool has_helpers = false;
  // These three are as in trainshed.v1.AttendRequest.
  bool parked = false;
  std::optional<std::string> park_obstacle;
  std::optional<CpuUse> cpu;
};

// How an attempt ended, as its worker saw it.
struct Outcome {
  Cause cause = Cause::kNone;
  std::string summary;
  std::string signature;
  Bytes peak = 0;
  absl::Duration run_time;
  // Its budget ended it.
  bool hit_budget = false;
  // The kernel killed it because the whole machine was out of memory.
  bool machine_ran_out = false;
  // A StopAttempt ended it.
  bool obeyed_stop = false;
  bool made_progress = false;
  // Why another attempt would do harm or be no use, as a clause. Empty: the cause decides.
  std::string no_retry;
  // The half-written checkpoint that it failed on, which the next attempt will not find.
  std::string set_aside;
  // The highest on any of its GPUs.
  Bytes gpu_peak = 0;
  // The budget that a GPU allocation which failed just before the end needed, or 0.
  Bytes gpu_needed = 0;
  CpuUse cpu;
};

// One of an attempt's several workers has failed, or all have hung.
struct WorkerFailed {
  JobId job;
  int attempt = 0;
  bool hung = false;
  // That worker's processes have time to save, which they may need the others for.
  bool graceful = false;
};

// Every process of the attempt is known to be gone.
struct AttemptGone {
  JobId job;
  int attempt = 0;
  Outcome outcome;
  // If it has made the job's plan: what the job asks for from now on.
  std::optional<Request> planned;
};

// Put it after the usage reports of the same moment: what they leave unexplained counts as held by
// other programs.
struct HostMeasured {
  Reading reading;
};

// The first reading of a GPU makes it known.
struct GpuMeasured {
  GpuReading reading;
};

// Put it after the readings of the same moment.
struct GpusSearched {
  GpuSearch search;
};

// The job's first follower came, or its last one left.
struct FollowingChanged {
  JobId job;
  bool followed = false;
};

// A client wants the job to be running.
struct WakeRequested {
  JobId job;
};

// A cluster has given each of the attempt's workers a node. A new scheduler must be told again.
struct Placed {
  JobId job;
  int attempt = 0;
};

// How many of an attempt's several workers have a node, and how many of those have claimed.
struct GangCounted {
  JobId job;
  int attempt = 0;
  int placed = 0;
  int claimed = 0;
};

// No attempt starts while the server drains.
struct DrainChanged {
  bool draining = true;
};

// A lower quota stops nothing that is running.
struct QuotaChanged {
  std::string owner;
  Quota quota;
};

// What a pool learns of its surroundings.
using Observation = std::variant<HostMeasured, GpuMeasured, GpusSearched, Placed, GangCounted>;

using Event = std::variant<Submitted, CancelRequested, UpdateRequested, UsageReported, WorkerFailed,
                           AttemptGone, Observation, FollowingChanged, WakeRequested, DrainChanged,
                           QuotaChanged>;

// Actions come in the order in which they must be recorded.

struct StartAttempt {
  JobId job;
  int attempt = 0;
  // These two are as in Attempt.
  std::vector<Share> shares;
  int workers = 1;
  int microbatch = 0;
  // Why it runs on the CPU, if the job would have had a GPU.
  std::string placement;
  // These two are as in Attempt.
  bool prepare_only = false;
  int threads = 0;
};

// What the job has after an UpdateRequested.
struct UpdateJob {
  JobId job;
  int priority = 0;
  absl::Duration timeout;
  bool suspended = false;
};

// Both are as in Attempt.
struct SetParking {
  JobId job;
  std::optional<Parking> parking;
  bool idle = false;
};

struct SetBudget {
  JobId job;
  // An index in Attempt::shares.
  size_t share = 0;
  Bytes budget = 0;
};

struct StopAttempt {
  JobId job;
  Stop stop;
};

struct EndAttempt {
  JobId job;
  // If set, this stop is why it ended, whatever its worker reported.
  std::optional<Stop> stop;
  Cause cause = Cause::kNone;
  // What happens next, in one sentence. Empty after a success or a cancel.
  std::string recovery;
  History history;
  // It has only prepared, or has given its nodes back. It is taken off the record until it starts
  // again.
  bool never_ran = false;
};

enum class Ending { kSucceeded, kFailed, kCancelled };

// The scheduler has forgotten the job.
struct EndJob {
  JobId job;
  Ending ending = Ending::kSucceeded;
  std::string summary;
};

struct SaveProfile {
  Profile profile;
};

struct ForgetProfile {
  std::string key;
};

using Action = std::variant<StartAttempt, UpdateJob, SetParking, SetBudget, StopAttempt, EndAttempt,
                            EndJob, SaveProfile, ForgetProfile>;

}  // namespace trainshed::scheduler
