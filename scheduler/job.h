// What the scheduler knows of a job that has not ended.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/cause.h"
#include "base/units.h"

namespace trainshed::scheduler {

// Rises in the order of submission.
enum class JobId : int64_t {};

// The numbers are those of trainshed.v1.DeviceKind.
enum class DeviceKind { kHost = 1, kCuda, kHip };

// The ID of host memory. A GPU's is its UUID.
inline constexpr char kHost[] = "host";

// The numbers are those of trainshed.v1.BudgetSource.
enum class BudgetSource { kDeclared = 1, kPlanned, kLearned, kFirstRun };

constexpr bool MayGrow(BudgetSource source) {
  return source == BudgetSource::kLearned || source == BudgetSource::kFirstRun;
}

// A budget that never grows: as much as is free, from `minimum` to `preferred`.
struct Cap {
  Bytes minimum = 0;
  Bytes preferred = 0;
  // The sizes were worked out for the job, not chosen by its owner.
  bool planned = false;
  // It starts in less than this only where waiting would not bring as much.
  Bytes awaited = 0;

  bool operator==(const Cap&) const = default;
};

struct GpuRequest {
  // The kinds that will do, each with its cap if it has one. Empty for a CPU job.
  std::map<DeviceKind, std::optional<Cap>> kinds;
  int count = 1;
  bool exclusive = false;
  // It asked for GPUs in so many words, so the CPU will not do unless `fallback_cpu` says so.
  bool insists = false;
  bool fallback_cpu = false;

  bool operator==(const GpuRequest&) const = default;
};

// As in trainshed.v1.CpuUse.
struct CpuUse {
  double demand = 0;
  double least_demand = 0;
  absl::Duration time;
};

// What the job's spec asks for. Only its priority and its timeout ever change, and once its sizes
// if it is unplanned.
struct Request {
  // Equal for similar jobs, which share a learned budget.
  std::string profile_key;
  // The cap on host memory. Without one the budget may grow.
  std::optional<Cap> memory;
  // An attempt that has a GPU is not held to `memory`.
  bool memory_is_for_cpu = false;
  GpuRequest gpu;
  int cpus = 0;
  int priority = 0;
  // Those that the scheduler does not hold count as having succeeded.
  std::vector<JobId> after;
  int retries = 3;
  int max_attempts = 100;
  // After any attempt it waits to be woken, instead of ending or being retried.
  bool on_demand = false;
  absl::Duration settle_time = absl::Seconds(20);
  absl::Duration timeout = absl::InfiniteDuration();
  absl::Duration lease = absl::InfiniteDuration();
  std::string owner;
  // It has Python packages to install, which must not keep a GPU waiting.
  bool has_environment = false;
  bool preemptible = false;
  // A person is at its terminal.
  bool interactive = false;
  // The number of the sweep that it is a run of, or 0; and how many of those runs may be under way
  // at once, where 0 is no limit.
  int64_t group = 0;
  int max_parallel = 0;
  // How many workers run it together. Each has all of the above.
  int nodes = 1;
  // Its sizes are not known until a worker has planned them.
  bool unplanned = false;
  // Without a cap: the range that the host budget of an attempt on the CPU starts in.
  std::optional<Cap> expected_memory;

  bool operator==(const Request&) const = default;
  std::optional<Cap> HostCap(bool has_gpu) const {
    return has_gpu && memory_is_for_cpu ? std::nullopt : memory;
  }
};

// What a job's earlier attempts say of its next budget. That is never under `needed`, which was
// measured. It is `wanted`, which is a guess, unless the job has waited long for so much.
struct BudgetFloor {
  Bytes wanted = 0;
  Bytes needed = 0;
};

// What the job's ended attempts mean for its next one.
struct History {
  int attempts = 0;
  // Since the job last made progress.
  int crashes = 0;
  int lost_workers = 0;
  std::string last_signature;
  BudgetFloor host;
  BudgetFloor gpu;
  // It keeps off these while there are others.
  std::set<std::string> faulted_gpus;
  // It runs on the CPU from now on.
  bool fell_back = false;
  int microbatch = 0;
  absl::Duration run_time;
  // Its environment has been made.
  bool prepared = false;
  // How many of its attempts made way for another job. They count against no limit.
  int preemptions = 0;
};

// The numbers are those of trainshed.v1.Phase.
enum class Phase { kPreparing = 1, kRunning, kSuspended, kDelivering };

// The numbers are stored.
enum class StopKind {
  kCancel = 1,
  // It wants more than its budget, and gives its memory to others.
  kYield,
  // It wants more than its budget, and has all the memory that there is.
  kOutgrown,
  // Other programs have left the device short.
  kPressure,
  // One of its workers has failed, and the others cannot go on without it.
  kWorkerFailed,
  // It is preemptible, and makes way for another job.
  kPreempt,
  // It has waited too long for the rest of its nodes. Its command has not run.
  kGiveBack,
};

struct Stop {
  StopKind kind = StopKind::kCancel;
  bool graceful = false;
  // Why the attempt ended, in one sentence.
  std::string summary;
  // The device whose memory ran short, if that is the reason.
  std::string device = kHost;
  // What the attempt's record names as its cause.
  Cause cause = Cause::kCancelled;
  // The reason as a short clause, for as long as the attempt is stopping.
  std::string reason = "it was cancelled";
  // What would help, if anything.
  std::string advice;
};

// An attempt's part of one device.
struct Share {
  std::string device = kHost;
  DeviceKind kind = DeviceKind::kHost;
  Bytes budget = 0;
  BudgetSource source = BudgetSource::kFirstRun;
};

// The numbers of these two are stored.
enum class ParkReason { kSuspended = 1, kPreempted, kMemory, kIdle };
enum class ParkStep { kLeaving = 1, kParked, kReturning };

// The GPU memory of an attempt is on the host, or on its way there or back. While it is on its way,
// the attempt is charged on both sides.
struct Parking {
  ParkReason reason = ParkReason::kSuspended;
  ParkStep step = ParkStep::kLeaving;
  // The host memory that is set aside for it.
  Bytes size = 0;
  // The GPU budget that it comes back with.
  Bytes needed = 0;
};

// A live attempt. Its number is History::attempts.
struct Attempt {
  // What each of its workers has: host memory, then each GPU.
  std::vector<Share> shares;
  // Its workers have the ranks from 0 up to this.
  int workers = 1;
  std::optional<Stop> stop;
  // It only makes its environment or its plan for now, and has no GPU. If that goes well it returns
  // to the queue, and starts again under the same number.
  bool prepare_only = false;
  // The size of its thread pools, if it was given a share of the CPUs. Else 0.
  int threads = 0;
  std::optional<Parking> parking;
  // Its client has no use for its GPU for now.
  bool idle = false;
  // These two are as in GangCounted.
  int placed = 0;
  int claimed = 0;

  const Share& host() const { return shares.front(); }
  std::span<const Share> gpus() const { return std::span(shares).subspan(1); }
  bool IsAt(ParkStep step) const { return parking && parking->step == step; }
  // The shares that it is charged for.
  std::span<const Share> held() const {
    return std::span(shares).first(IsAt(ParkStep::kParked) ? 1 : shares.size());
  }
  Bytes parked_size() const { return parking ? parking->size : 0; }
};

// All that must be stored for a new scheduler to go on with the job.
struct Job {
  JobId id{};
  Request request;
  History history;
  std::optional<Attempt> attempt;
  bool suspended = false;

  // Whether the processes of its attempt are to stand still.
  bool IsFrozen() const {
    const std::optional<Parking>& parking = attempt.value().parking;
    return suspended || (parking && parking->reason != ParkReason::kIdle &&
                         parking->step != ParkStep::kReturning);
  }
  bool MayUseGpu() const { return !request.gpu.kinds.empty() && !history.fell_back; }
  bool PreparesBeforeGpus() const { return request.has_environment && !history.prepared; }
  // Whether a stop costs it only time. A job that runs on demand would start again, but what its
  // client was doing would not.
  bool MayRerun() const {
    return !request.on_demand && request.retries > 0 &&
           history.attempts - history.preemptions < request.max_attempts;
  }
  // Whether a stop would be its end.
  bool HasOneChance() const { return !request.on_demand && !MayRerun(); }
};

}  // namespace trainshed::scheduler
