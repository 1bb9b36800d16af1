// What the simulation's running jobs, their workers and their drivers do.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/scheduler/simulation/simulation.h"

namespace trainshed::scheduler::simulation {

void Simulation::Work(JobId id, bool may_finish) {
  const auto found = world_.jobs.find(id);
  if (found == world_.jobs.end() || !found->second.running()) return;
  SimulatedJob& job = found->second;
  SimulatedJob::Run& run = job.run;
  const Attempt& attempt = job.attempt();
  // A job may answer SIGTERM with any status, 0 among them.
  if (attempt.stop && (!run.parked || Chance(50))) {
    return EndAttemptOf(id,
                        {.cause = Chance(50) ? Cause::kNone : Cause::kKilled, .obeyed_stop = true});
  }
  if (!run.placed) return TryToPlace(id);
  if (std::optional<Outcome> end = MoveMemory(job)) return EndAttemptOf(id, *std::move(end));
  if (job.stored.IsFrozen() || run.parked || run.hang_end) {
    // Its clocks stand still.
    run.gpu_wait_start += world_.now - std::exchange(run.last_step, world_.now);
    return Report(job, /*busy=*/false);
  }
  const bool paused = run.used > attempt.host().budget;
  const absl::Duration elapsed = world_.now - std::exchange(run.last_step, world_.now);
  const std::pair before(run.used, run.gpu_used);
  if (!paused && run.gpu_wanted == 0) {
    run.run_time += std::min(elapsed, absl::Hours(1));
    run.has_checkpoint = run.has_checkpoint || Chance(15);
    const bool whole =
        run.used == job.host_need && (attempt.gpus().empty() || run.gpu_used == job.gpu_need);
    if (whole && !job.endless && may_finish) return EndAttemptOf(id, {});
  }
  if (run.quiet_steps > 0) {
    --run.quiet_steps;
    run.used = MiB(10);
    ++changes_;
  } else if (!paused) {
    std::optional<Outcome> end = run.gpu_wanted == 0 ? UseHost(job) : std::nullopt;
    if (!end && !attempt.gpus().empty()) end = UseGpus(job);
    if (end) return EndAttemptOf(id, *std::move(end));
  }
  if (before != std::pair(run.used, run.gpu_used)) ++changes_;
  Report(job, !job.idle && !paused);
}

void Simulation::Report(SimulatedJob& job, bool busy) {
  SimulatedJob::Run& run = job.run;
  const Attempt& attempt = job.attempt();
  const Bytes budget = attempt.host().budget;
  run.told = {.job = job.stored.id,
              .attempt = job.stored.history.attempts,
              .used = run.used,
              .peak = run.used,
              .paused_at = run.used > budget ? budget : 0,
              .has_checkpoint = run.has_checkpoint,
              .gpus = std::vector<GpuUsage>(attempt.gpus().size(),
                                            {job.HeldOn(1), run.gpu_used, run.gpu_wanted}),
              .run_time = run.run_time,
              .busy = busy,
              .parked = run.parked,
              .park_obstacle = run.park_obstacle,
              .cpu = CpuUse{job.cpu_demand, job.cpu_demand, run.run_time * job.cpu_demand}};
  const UsageReported report = run.told;
  if (job.stored.IsFrozen()) job.ForgetPauses();
  Step({report});
}

std::optional<Outcome> Simulation::UseHost(SimulatedJob& job) {
  const Share& share = job.attempt().host();
  const Bytes step = std::min(job.host_need, GiB(8)) / Between(1, 4);
  Bytes used = std::min({job.host_need, job.run.used + step, share.budget + MiB(Between(1, 60))});
  if (world_.setting != Setting::kCluster) {
    // A machine that other programs have filled has no more to give.
    const Bytes left = std::max<Bytes>(0, kHostLimits.total - world_.InUse(kHost));
    used = std::min(used, job.run.used + left);
  }
  job.run.used = used;
  const bool is_cap = !MayGrow(share.source) || world_.setting == Setting::kCluster;
  if (!is_cap || used <= share.budget) return std::nullopt;
  return Outcome{.cause = Cause::kHostOom, .hit_budget = true};
}

// As the guard does: an allocation past the budget waits, unless it could never be had or has
// waited too long.
std::optional<Outcome> Simulation::UseGpus(SimulatedJob& job) {
  SimulatedJob::Run& run = job.run;
  const Bytes size = run.gpu_wanted > 0
                         ? run.gpu_wanted
                         : std::min(job.gpu_need, run.gpu_used + MiB(Between(1000, 6000)));
  const std::vector<GpuView> views = scheduler_->GpusOf(job.stored.id);
  Outcome refused{.cause = Cause::kDeviceOom, .gpu_needed = size};
  bool waits = false;
  for (size_t index = 0; index < views.size(); ++index) {
    const Share& share = job.attempt().gpus()[index];
    if (size <= share.budget) {
      const auto gpu = world_.devices.find(share.device);
      const bool is_full =
          gpu != world_.devices.end() &&
          world_.InUse(share.device) - run.gpu_used + size > gpu->second.limits.total;
      if (is_full) return refused;
    } else if (size > views[index].limits.trial_limit.value_or(views[index].limits.ceiling)) {
      return refused;
    } else {
      waits = true;
    }
  }
  if (!waits) {
    run.gpu_used = size;
    run.gpu_wanted = 0;
    return std::nullopt;
  }
  if (std::exchange(run.gpu_wanted, size) == 0) run.gpu_wait_start = world_.now;
  const absl::Duration limit =
      GpuWaitLimit(pause_limit_, job.stored.request.on_demand, static_cast<int>(views.size()));
  return world_.now - run.gpu_wait_start > limit ? std::optional(refused) : std::nullopt;
}

// As the worker and the driver do. The driver may refuse, hang, or leave the process unusable.
std::optional<Outcome> Simulation::MoveMemory(SimulatedJob& job) {
  SimulatedJob::Run& run = job.run;
  const Attempt& attempt = job.attempt();
  const bool to_park = attempt.parking && !attempt.IsAt(ParkStep::kReturning);
  if (to_park == run.parked || !run.park_obstacle.empty()) return std::nullopt;
  if (run.hang_end > world_.now) return std::nullopt;
  ++changes_;
  const std::string& target = to_park ? kHost : attempt.gpus().front().device;
  const Bytes size = to_park ? attempt.parked_size() : run.gpu_used;
  const bool has_room = world_.InUse(target) + size <= world_.devices.at(target).limits.total;
  if (Chance(3) || (!to_park && !has_room)) {
    ++tally_["process lost to the driver"];
    return Outcome{.cause = Cause::kWorkerLost};
  }
  if (to_park && (run.hang_end || !has_room || Chance(10))) {
    ++tally_[run.hang_end ? "hung park" : "failed park"];
    run.hang_end.reset();
    run.park_obstacle = "parking it failed";
  } else if (to_park && Chance(10)) {
    run.hang_end = world_.now + absl::Minutes(2);
  } else {
    ++tally_[to_park ? absl::StrCat("park ", static_cast<int>(attempt.parking->reason))
                     : "restore"];
    run.parked = to_park;
  }
  return std::nullopt;
}

void Simulation::TryToPlace(JobId id) {
  SimulatedJob& job = world_.jobs.at(id);
  const Bytes taken = world_.SumOn(kHost, [](const SimulatedJob& other, size_t /*share*/) {
    return other.run.placed ? other.attempt().host().budget : 0;
  });
  if (job.attempt().host().budget > std::min(kLargestNode, kAllNodes - taken)) return Step({});
  job.run.placed = true;
  ++changes_;
  Step({Placed{id, job.stored.history.attempts}});
}

void Simulation::EndAttemptOf(JobId id, Outcome outcome) {
  SimulatedJob& job = world_.jobs.at(id);
  outcome.peak = job.run.used;
  outcome.gpu_peak = job.run.gpu_used;
  job.run.used = job.run.gpu_used = 0;
  job.run.parked = false;
  gone_ = id;
  Step({AttemptGone{id, job.stored.history.attempts, std::move(outcome)}});
  checker_.Expect(!gone_, 6, id, "the end of its attempt was ignored");
}

}  // namespace trainshed::scheduler::simulation
