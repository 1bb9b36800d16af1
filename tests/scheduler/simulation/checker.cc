#include "tests/scheduler/simulation/checker.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace trainshed::scheduler::simulation {
namespace {

bool IsPaused(const SimulatedJob& job) {
  for (size_t share = 0; share < job.attempt().shares.size(); ++share) {
    if (job.KnownPausedOn(share)) return true;
  }
  return false;
}

// The most host memory that the job could rightly wait for: a pause shows a need only roughly, and
// a job that cannot run again holds out for a first guess.
Bytes MostToWaitFor(const SimulatedJob& job) {
  if (const std::optional<Cap>& cap = job.stored.request.memory) return cap->preferred;
  return std::max(job.host_need * 3 / 2 + MiB(128), job.stored.HasOneChance() ? GiB(1) : 0);
}

}  // namespace

void Checker::Expect(bool holds, int promise, JobId job, std::string_view otherwise) {
  if (holds) return;
  breaches_.push_back(
      absl::StrCat("promise ", promise, ", job ", static_cast<int64_t>(job), ": ", otherwise));
}

Bytes Checker::Charged(const std::string& device) const {
  return world_.SumOn(device, [](const SimulatedJob& job, size_t share) {
    const Bytes budget = job.attempt().shares[share].budget;
    if (share > 0) return std::max(budget, job.HeldOn(share));
    return std::max(budget + job.attempt().parked_size(), job.KnownHostUse());
  });
}

Bytes Checker::Offered(const std::string& device) const {
  const SimulatedDevice& truth = world_.devices.at(device);
  // A new scheduler cannot tell a job's memory from another program's until the job has reported.
  const Bytes untold = world_.SumOn(device, [](const SimulatedJob& job, size_t share) {
    return share == 0 ? job.run.used - job.run.told.used : 0;
  });
  return std::max<Bytes>(0, truth.limits.total - truth.limits.headroom - truth.others - untold);
}

Holding Checker::HoldingOf(std::optional<std::string_view> owner) const {
  Holding holding;
  for (const auto& [id, job] : world_.jobs) {
    if (!job.running() || (owner && job.stored.request.owner != *owner)) continue;
    ++holding.jobs;
    holding.cpus += job.stored.request.cpus;
    holding.host += job.attempt().host().budget;
    holding.gpus += static_cast<int>(job.attempt().held().size()) - 1;
  }
  return holding;
}

void Checker::Before(const StartAttempt& start) {
  const SimulatedJob& job = world_.jobs.at(start.job);
  const Request& request = job.stored.request;
  const auto expect = [&](bool holds, int promise, std::string_view otherwise) {
    Expect(holds, promise, start.job, otherwise);
  };
  expect(!job.running(), 1, "two attempts are alive at once");
  expect(start.attempt == job.stored.history.attempts + 1, 1, "an attempt's number is wrong");
  const bool runs_once = request.retries == 0 && !request.on_demand;
  expect(start.attempt - job.times_preempted <= (runs_once ? 1 : request.max_attempts), 1,
         "it ran too often");
  expect(!job.cancel_requested && job.wanted && !world_.draining && !job.stored.suspended, 1,
         "it was not to start");
  expect(request.max_parallel == 0 || CountRunningOfSweep(request) < request.max_parallel, 1,
         "too many runs of its sweep are under way");
  for (const JobId earlier : request.after) {
    const auto ending = world_.ended.find(earlier);
    expect(ending != world_.ended.end() && ending->second == Ending::kSucceeded, 1,
           "it started before the job that it was to follow had succeeded");
  }
  const Share& host = start.shares.at(0);
  expect(MayGrow(host.source) == !request.memory, 3, "its cap was not taken for one");
  expect(!request.memory ||
             (host.budget >= request.memory->minimum && host.budget <= request.memory->preferred),
         3, "its budget is outside its cap");

  const Holding own = HoldingOf(request.owner);
  const Quota& quota = world_.quotas.at(request.owner);
  const int gpus = static_cast<int>(start.shares.size()) - 1;
  expect(quota.running_jobs == 0 || own.jobs < quota.running_jobs, 10, "over the quota of jobs");
  expect(quota.gpus == 0 || gpus == 0 || own.gpus + gpus <= quota.gpus, 10,
         "over the quota of GPUs");
  expect(
      quota.host == 0 || own.host + host.budget <= quota.host || (request.memory && own.jobs == 0),
      10, "over the quota of memory");
  const Holding all = HoldingOf(std::nullopt);
  expect(all.jobs < kMaxRunning, 3, "too many jobs run");
  if (world_.setting == Setting::kCluster) return;
  expect(all.cpus + request.cpus <= kCpus, 3, "CPUs that are not there were promised");
  for (const Share& share : start.shares) {
    expect(share.budget <= Free(share.device), 6, "memory that is not free was promised");
  }
}

void Checker::Before(const SetBudget& change) {
  const SimulatedJob& job = world_.jobs.at(change.job);
  const Share& share = job.attempt().shares.at(change.share);
  const Bytes used = change.share == 0 ? job.run.told.used : job.run.gpu_used;
  Expect(world_.setting != Setting::kCluster, 3, change.job, "a pod was resized");
  Expect(MayGrow(share.source), 3, change.job, "a cap was changed");
  Expect(change.budget >= used, 3, change.job, "its budget was set under its use");
  if (change.budget <= share.budget || change.share >= job.attempt().held().size()) return;
  Expect(change.budget - std::max(share.budget, used) <= Free(share.device), 6, change.job,
         "it grew into memory that is not free");
  const std::string& owner = job.stored.request.owner;
  const Bytes quota = change.share == 0 ? world_.quotas.at(owner).host : 0;
  Expect(quota == 0 || HoldingOf(owner).host - share.budget + change.budget <= quota, 10,
         change.job, "it grew past its owner's quota");
}

int Checker::CountRunningOfSweep(const Request& request) const {
  return static_cast<int>(std::ranges::count_if(world_.jobs, [&](const auto& pair) {
    return pair.second.running() && pair.second.stored.request.group == request.group;
  }));
}

bool Checker::MayHaveToYield(const SimulatedJob& job) const {
  const Request& own = job.stored.request;
  return own.preemptible && !job.stored.suspended &&
         std::ranges::any_of(world_.jobs, [&](const auto& pair) {
           const SimulatedJob& other = pair.second;
           const Request& request = other.stored.request;
           return (!other.running() || !other.run.placed) && !other.stored.suspended &&
                  (request.owner != own.owner || request.priority > own.priority);
         });
}

void Checker::Before(const SetParking& change) {
  const SimulatedJob& job = world_.jobs.at(change.job);
  const std::optional<Parking>& before = job.attempt().parking;
  const auto expect = [&](bool holds, int promise, std::string_view otherwise) {
    Expect(holds, promise, change.job, otherwise);
  };
  if (!change.parking) return expect(!job.run.parked, 6, "its parked memory is not charged");
  if (before && before->step == change.parking->step) return;
  const Share& gpu = job.attempt().shares.at(1);
  switch (change.parking->step) {
    case ParkStep::kLeaving:
      expect(job.attempt().gpus().size() == 1 && job.run.told.park_obstacle == "" &&
                 world_.devices.at(gpu.device).can_park,
             3, "it was parked although it cannot be");
      expect(change.parking->size >= job.run.gpu_used && change.parking->size <= Free(kHost), 6,
             "it was parked without host memory to hold it");
      expect(change.parking->reason != ParkReason::kPreempted || MayHaveToYield(job), 3,
             "it was parked for a job that it need not yield to");
      expect(change.parking->reason != ParkReason::kSuspended || job.stored.suspended, 3,
             "it was parked unasked");
      break;
    case ParkStep::kParked:
      expect(job.run.parked, 6, "its GPU was released before its memory had left");
      break;
    case ParkStep::kReturning:
      expect(gpu.budget >= job.run.gpu_used && gpu.budget <= Free(gpu.device), 6,
             "it came back without GPU memory to hold it");
      expect(!job.stored.suspended || job.attempt().stop, 3, "it came back while suspended");
      break;
  }
}

void Checker::Before(const StopAttempt& request) {
  const SimulatedJob& job = world_.jobs.at(request.job);
  const Stop& stop = request.stop;
  Expect(!stop.summary.empty() && !stop.reason.empty(), 5, request.job, "a stop gave no reason");
  if (stop.kind == StopKind::kCancel) {
    Expect(job.cancel_requested || job.stored.request.lease != absl::InfiniteDuration(), 3,
           request.job, "it was cancelled unasked");
    return;
  }
  if (stop.kind == StopKind::kPreempt && !job.attempt().stop) {
    Expect(MayHaveToYield(job) && stop.graceful, 3, request.job, "it need not have made way");
    return;
  }
  Expect(!stop.advice.empty() || stop.kind == StopKind::kPreempt, 5, request.job,
         "a stop for memory gave no advice");
  Expect(world_.setting != Setting::kCluster, 3, request.job, "a pod was stopped for memory");
  if (world_.setting == Setting::kCluster) return;
  const auto is_short = [&](const std::string& device) {
    const DeviceLimits& limits = world_.devices.at(device).limits;
    return limits.total - world_.InUse(device) < limits.headroom / 2;
  };
  if (job.attempt().stop) {
    Expect(!stop.graceful && std::ranges::any_of(job.attempt().shares, is_short, &Share::device), 3,
           request.job, "its grace was cut short although there was room");
    return;
  }
  Expect(stop.graceful == (!is_short(stop.device) && !job.stored.request.on_demand), 3, request.job,
         "it had its grace where there was no room, or none where there was");
  if (stop.kind == StopKind::kPressure) {
    Expect(is_short(stop.device) && world_.devices.at(stop.device).others > 0, 3, request.job,
           "stopped for another job's sake");
  } else {
    Expect(IsPaused(job), 3, request.job, "stopped inside its budget");
  }
}

void Checker::Before(const EndAttempt& end, std::optional<JobId> gone) {
  const SimulatedJob& job = world_.jobs.at(end.job);
  Expect(gone == end.job, 6, end.job, "its budget was released before its memory was");
  const bool cancelled = job.attempt().stop && job.attempt().stop->kind == StopKind::kCancel;
  Expect(end.cause == Cause::kNone || cancelled || !end.recovery.empty(), 5, end.job,
         "a dead attempt does not say what follows");
  if (!end.stop) return;
  Expect(end.cause != Cause::kNone, 5, end.job, "a stop was taken for a success");
  Expect(end.history.crashes <= job.stored.history.crashes, 3, end.job, "a stop cost a retry");
}

void Checker::Before(const EndJob& end) {
  Expect(!world_.ended.contains(end.job), 1, end.job, "it ended twice");
  Expect(!world_.jobs.at(end.job).running(), 6, end.job, "it ended with its attempt alive");
}

bool Checker::IsExcluded(const GpuRequest& request, const std::string& gpu) const {
  return world_.SumOn(gpu, [&](const SimulatedJob& other, size_t /*share*/) {
    return request.exclusive || other.stored.request.gpu.exclusive ? 1 : 0;
  }) > 0;
}

bool Checker::FitsGpus(const SimulatedJob& job) const {
  const GpuRequest& request = job.stored.request.gpu;
  if (request.kinds.empty() || (world_.setting == Setting::kHost && !request.insists)) return true;
  const std::optional<Cap>& cap = request.kinds.begin()->second;
  int open = 0;
  for (const auto& [id, gpu] : world_.devices) {
    if (id == kHost) continue;
    // A job that cannot run again holds out for a guess.
    const Bytes guess = std::max(gpu.limits.total * 2 / 5, job.gpu_need * 3 / 2 + MiB(128));
    const Bytes least = job.stored.HasOneChance() ? guess : kSmallestGpuGuess;
    const Bytes need = cap ? cap->preferred : std::max(job.gpu_need + MiB(1), least);
    if (!IsExcluded(request, id) && need <= Free(id)) ++open;
  }
  return open >= request.count;
}

// Its owner's pods that wait for a node may keep it back only if they are no larger.
bool Checker::FitsCluster(const SimulatedJob& job) const {
  const Request& request = job.stored.request;
  return std::ranges::none_of(world_.jobs, [&](const auto& pair) {
    const SimulatedJob& other = pair.second;
    return other.running() && !other.run.placed && other.stored.request.owner == request.owner &&
           other.attempt().host().budget <=
               std::max(MostToWaitFor(job) * 3 / 2, kCluster.first_memory);
  });
}

bool Checker::WaitsForItsKind(const SimulatedJob& job) const {
  const Request& request = job.stored.request;
  // A queued run that does not fit has a slot too.
  const auto runs = std::ranges::count_if(world_.jobs, [&](const auto& pair) {
    return pair.second.stored.request.group == request.group;
  });
  if (request.max_parallel > 0 && runs > request.max_parallel) return true;
  return job.cpu_demand > 0 && std::ranges::any_of(world_.jobs, [&](const auto& pair) {
           return pair.second.running() &&
                  pair.second.stored.request.profile_key == request.profile_key;
         });
}

bool Checker::Fits(const SimulatedJob& job) const {
  const Request& request = job.stored.request;
  const bool awaits =
      std::ranges::any_of(request.after, [&](JobId id) { return world_.jobs.contains(id); });
  const bool last_chance = job.stored.HasOneChance() && job.stored.history.attempts > 0;
  if (job.running() || job.leaks() || !job.wanted || awaits || last_chance || world_.draining ||
      job.stored.suspended || WaitsForItsKind(job)) {
    return false;
  }
  const bool in_cluster = world_.setting == Setting::kCluster;
  const Bytes host =
      in_cluster ? std::max(MostToWaitFor(job) * 3 / 2, kCluster.first_memory) : MostToWaitFor(job);
  const Holding own = HoldingOf(request.owner);
  const Holding all = HoldingOf(std::nullopt);
  const Quota& quota = world_.quotas.at(request.owner);
  const int gpus = request.gpu.kinds.empty() ? 0 : request.gpu.count;
  if (all.jobs >= kMaxRunning || (quota.running_jobs > 0 && own.jobs >= quota.running_jobs) ||
      (quota.gpus > 0 && own.gpus + gpus > quota.gpus) ||
      (quota.host > 0 && own.host + host > quota.host)) {
    return false;
  }
  if (in_cluster) return FitsCluster(job);
  return all.cpus + request.cpus <= kCpus && host <= Free(kHost) && FitsGpus(job);
}

void Checker::CheckStep(const Scheduler& scheduler) {
  int64_t running = 0;
  for (const auto& [id, job] : world_.jobs) {
    running += job.running() ? 1 : 0;
    const std::string reason = scheduler.WaitReason(id);
    if (!job.running() || job.attempt().stop || job.KnownPausedOn(0) || job.stored.IsFrozen() ||
        job.attempt().IsAt(ParkStep::kParked)) {
      Expect(!reason.empty(), 5, id, "it does not say what it waits for");
    } else if (!IsPaused(job) && !job.attempt().parking && !job.attempt().idle) {
      Expect(reason.empty(), 5, id, "it is said to wait, and does not");
    }
    // It may wait while room is gathered for a job that was passed too often; see CheckRest.
    const bool gives_way = absl::StrContains(reason, "passed too often") ||
                           absl::StrContains(reason, "waiting for its turn");
    const bool too_long = job.fits_since && world_.now - *job.fits_since > absl::Minutes(1);
    Expect(!too_long || gives_way || !absl::StrContains(reason, "paused"), 10, id,
           "it fits, and is " + reason);
  }
  Expect(scheduler.running_count() == running &&
             scheduler.queued_count() == std::ssize(world_.jobs) - running,
         1, {}, "a job was lost");
  Expect(scheduler.NextDeadline() > world_.now, 10, {}, "the server would spin");
  for (const DeviceView& device : scheduler.Devices()) {
    Expect(!world_.devices.contains(device.id) || device.charged == Charged(device.id), 6, {},
           "the charges are not those of the live attempts");
  }
}

void Checker::CheckRest(const Scheduler& scheduler) {
  for (const auto& [id, job] : world_.jobs) {
    const std::string reason = scheduler.WaitReason(id);
    if (job.stored.suspended) continue;
    if (job.running() && job.attempt().IsAt(ParkStep::kParked)) {
      const std::string& gpu = job.attempt().gpus().front().device;
      const Quota& quota = world_.quotas.at(job.stored.request.owner);
      const bool has_room =
          job.attempt().parking.value().needed <= Free(gpu) &&
          !IsExcluded(job.stored.request.gpu, gpu) &&
          (quota.gpus == 0 || HoldingOf(job.stored.request.owner).gpus < quota.gpus);
      Expect(job.attempt().idle || !has_room, 10, id, "it never comes back: " + reason);
    } else if (job.running()) {
      Expect(!job.attempt().parking, 10, id, "its memory is for ever on the move: " + reason);
      Expect(!IsPaused(job), 10, id, "its pause never ends: " + reason);
      Expect(job.endless || !job.run.placed || IsPaused(job), 10, id, "it never ends");
    } else {
      Expect(!Fits(job), 10, id, "it fits, and never starts: " + reason);
    }
  }
}

}  // namespace trainshed::scheduler::simulation
