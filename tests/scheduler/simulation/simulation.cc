#include "tests/scheduler/simulation/simulation.h"

#include <algorithm>
#include <utility>

#include "absl/functional/overload.h"
#include "absl/strings/str_cat.h"
#include "scheduler/host/host_pool.h"

namespace trainshed::scheduler::simulation {
namespace {

constexpr size_t kMostLiveJobs = 40;
constexpr int kEventsOfTurmoil = 2000;
// Longer than any wait that has a bound.
constexpr absl::Duration kLongRest = absl::Hours(10 * 24);
constexpr std::array kOwners = {"ann", "ben", "cy"};

}  // namespace

Simulation::Simulation(Setting setting, uint64_t seed, absl::Duration pause_limit)
    : random_(seed), pause_limit_(pause_limit), world_{.setting = setting} {
  if (setting != Setting::kCluster) world_.devices[kHost] = {kHostLimits};
  if (setting == Setting::kHostWithGpus) {
    world_.devices["large"] = {{GiB(16) + kGpuHeadroom, kGpuHeadroom}, 0, /*can_park=*/true};
    world_.devices["small"] = {
        {GiB(8) + kGpuHeadroom, kGpuHeadroom}, 0, /*can_park=*/seed % 2 == 1};
  }
  world_.quotas = {{"ann", {}}, {"ben", {.gpus = 2, .host = GiB(6)}}, {"cy", {.running_jobs = 3}}};
  Restart();
}

void Simulation::Run(int events) {
  while (events_ < events && !broken()) {
    for (const int end = events_ + kEventsOfTurmoil; events_ < end && !broken();) Disturb();
    Rest();
    // Owners give up on some of the jobs that are left, or they would pile up.
    for (const auto& [id, job] : std::map(world_.jobs)) {
      if (Chance(60)) Cancel(id);
    }
  }
  Finish();
}

int64_t Simulation::Between(int64_t least, int64_t most) {
  return least + static_cast<int64_t>(random_() % (most - least + 1));
}

JobId Simulation::AnyJob() {
  return JobId{Between(std::max<int64_t>(1, last_id_ - 60), std::max<int64_t>(1, last_id_))};
}

std::vector<JobId> Simulation::Running() const {
  std::vector<JobId> ids;
  for (const auto& [id, job] : world_.jobs) {
    if (job.running()) ids.push_back(id);
  }
  return ids;
}

void Simulation::Disturb() {
  const std::vector<JobId> running = Running();
  const int64_t dice = Between(0, 999);
  if (dice < 120 && world_.jobs.size() < kMostLiveJobs) return Submit(RandomJob());
  if (dice >= 885 && dice < 900) return Update(AnyJob());
  if (dice < 120 || dice >= 900 || (dice >= 220 && running.empty())) {
    world_.now += absl::Seconds(Chance(3) ? 700 : Between(0, 15));
    return Step({});
  }
  if (dice < 145) return Cancel(AnyJob());
  if (dice < 150) return Restart();
  if (dice < 165) return Step({FollowingChanged{AnyJob(), Chance(50)}});
  if (dice < 185) return Wake(AnyJob());
  if (dice < 200) return ReportLate();
  if (dice < 220) return ChangeSurroundings();
  const JobId id = running[Between(0, std::ssize(running) - 1)];
  if (dice < 250) return Fail(id);
  Work(id, /*may_finish=*/Chance(30));
}

// Time passes ever faster while nothing changes.
void Simulation::Rest() {
  world_.draining = false;
  Step({DrainChanged{false}});
  for (int probes = 0; probes <= std::ssize(kOwners) && !broken(); ++probes) {
    absl::Duration still;
    for (int round = 0; still < 4 * kLongRest && !broken(); ++round) {
      const int64_t before = changes_;
      world_.now += still + absl::Seconds(1);
      Step({});
      for (const JobId id : Running()) Work(id, /*may_finish=*/true);
      still = changes_ == before ? still * 4 + absl::Seconds(1) : absl::ZeroDuration();
      checker_.Expect(round < 20'000, 10, {}, "jobs go round in circles");
    }
    if (!broken()) checker_.CheckRest(*scheduler_);
    if (probes == std::ssize(kOwners) || !Chance(40)) break;
    // Enough small jobs to pass every job that waits, until room is gathered for it.
    for (int count = 0; count < 10; ++count) {
      Submit({.stored = {.request = {.memory = Cap{MiB(16), MiB(16)}, .owner = kOwners.at(probes)}},
              .host_need = MiB(8)});
    }
  }
  ++tally_["rest"];
}

void Simulation::Finish() {
  for (auto& [id, device] : world_.devices) device.others = 0;
  for (auto& [owner, quota] : world_.quotas) Step({QuotaChanged{owner, quota = {}}});
  for (int round = 0; round < 3 && !broken(); ++round) {
    for (const auto& [id, job] : std::map(world_.jobs)) {
      if (job.endless || job.stored.suspended || (job.running() && !job.run.placed)) Cancel(id);
    }
    Rest();
  }
  for (const auto& [id, job] : world_.jobs) {
    const bool waits_for_node = job.running() || scheduler_->running_count() > 0;
    checker_.Expect(broken() || (world_.setting == Setting::kCluster && waits_for_node), 10, id,
                    "it never ended: " + scheduler_->WaitReason(id));
  }
}

SimulatedJob Simulation::RandomJob() {
  // Similar jobs have the same needs, which follow from their key.
  const int64_t key = Chance(40) ? Between(0, 5) + last_id_ / 50 * 1000 : Between(0, 100'000);
  std::mt19937_64 sizes(key);
  const auto size = [&](uint64_t small, uint64_t large) {
    const uint64_t most = sizes() % 5 == 0 ? large : small;
    return MiB(static_cast<int64_t>(50 + sizes() % most));
  };
  SimulatedJob job{.host_need = size(4000, 20'000), .gpu_need = size(5000, 20'000)};
  job.cpu_demand = sizes() % 4 == 0 ? kCpus / 2 : 0;
  Request& request = job.stored.request;
  request.profile_key = absl::StrCat(key);
  request.owner = kOwners.at(Between(0, std::ssize(kOwners) - 1));
  if (Chance(40)) {
    const Bytes cap = std::min(GiB(16), job.host_need * Between(8, 20) / 10);
    request.memory = {Chance(80) ? cap : cap / 2, cap};
  }
  if (Chance(50)) RequestGpus(job);
  if (Chance(6)) {
    (request.gpu.kinds.empty() || Chance(50) ? job.host_need : job.gpu_need) = kBoundless;
    request.profile_key += "-leaks";
  } else if (Chance(12)) {
    job.endless = true;
    request.on_demand = Chance(50);
    job.idle = request.on_demand || Chance(50);
  }
  request.cpus = Chance(20) ? static_cast<int>(Between(1, kCpus)) : 0;
  request.priority = Chance(20) ? static_cast<int>(Between(-2, 2)) : 0;
  request.retries = static_cast<int>(Between(0, 4));
  request.preemptible = !request.on_demand && Chance(25);
  if (Chance(10)) {
    request.group = 1 + last_id_ / 100;
    request.max_parallel = 2;
  }
  request.max_attempts = Chance(10) ? 3 : 100;
  if (Chance(3)) request.lease = absl::Minutes(20);
  if (Chance(15)) job.stored.history.microbatch = 8;
  for (int count = 0; count < 2; ++count) {
    if (const JobId other = AnyJob(); Chance(10) && world_.jobs.contains(other)) {
      request.after.push_back(other);
    }
  }
  return job;
}

void Simulation::RequestGpus(SimulatedJob& job) {
  GpuRequest& gpu = job.stored.request.gpu;
  std::optional<Cap>& cap = gpu.kinds[DeviceKind::kCuda];
  if (Chance(30)) cap = {job.gpu_need * 11 / 10, job.gpu_need * 11 / 10};
  gpu.count = Chance(15) ? 2 : 1;
  gpu.exclusive = Chance(10);
  gpu.insists = cap || gpu.count > 1 || gpu.exclusive;
}

void Simulation::Submit(SimulatedJob job) {
  if (!scheduler_->CheckFits(job.stored.request).ok()) return;
  job.stored.id = JobId{++last_id_};
  world_.jobs[job.stored.id] = job;
  Step({Submitted{job.stored}});
}

void Simulation::Cancel(JobId id) {
  if (world_.jobs.contains(id)) world_.jobs.at(id).cancel_requested = true;
  Step({CancelRequested{id, Chance(30)}});
}

void Simulation::Wake(JobId id) {
  if (world_.jobs.contains(id)) world_.jobs.at(id).wanted = true;
  Step({WakeRequested{id}});
}

void Simulation::Update(JobId id) {
  UpdateRequested update{.job = id};
  if (Chance(25)) {
    update.priority = static_cast<int>(Between(-2, 2));
  } else if (world_.jobs.contains(id) && world_.jobs.at(id).stored.request.on_demand) {
    update.idle = true;
  } else {
    update.suspended = true;
  }
  Step({update});
  // Most suspensions are brief.
  for (const auto& [other, job] : std::map(world_.jobs)) {
    if (other != id && job.stored.suspended && Chance(60)) {
      Step({UpdateRequested{.job = other, .suspended = false}});
    }
  }
}

void Simulation::ChangeSurroundings() {
  if (world_.draining || Chance(5)) {
    world_.draining = !world_.draining;
    return Step({DrainChanged{world_.draining}});
  }
  if (Chance(10)) {
    Quota& quota = world_.quotas.at("ben");
    quota.host = GiB(Between(3, 10));
    return Step({QuotaChanged{"ben", quota}});
  }
  for (auto& [id, device] : world_.devices) {
    if (Chance(50)) continue;
    const Bytes left = device.limits.total - world_.InUse(id) + device.others;
    device.others = std::min(left, Chance(75) ? MiB(Between(0, 500)) : MiB(Between(0, 15'000)));
  }
  Step({});
}

// From an attempt that has ended, or never was.
void Simulation::ReportLate() {
  const JobId id = AnyJob();
  const auto job = world_.jobs.find(id);
  const int attempt =
      job == world_.jobs.end() ? 1 : job->second.stored.history.attempts + (Chance(50) ? 1 : -1);
  Step({UsageReported{id, attempt, GiB(30), GiB(30)}, Placed{id, attempt},
        AttemptGone{id, attempt, {}}});
}

void Simulation::Fail(JobId id) {
  auto cause = static_cast<Cause>(
      Between(static_cast<int>(Cause::kHostOom), static_cast<int>(Cause::kWorkerLost)));
  // A job rightly waits for a sound GPU after a fault, which Checker::Fits does not know of.
  if (Chance(60) || cause == Cause::kDeviceFault) cause = Cause::kNativeCrash;
  EndAttemptOf(
      id, {.cause = cause, .signature = absl::StrCat(Between(0, 2)), .made_progress = Chance(30)});
}

void Simulation::Restart() {
  std::vector<Job> stored;
  std::vector<Event> events;
  for (auto& [id, job] : world_.jobs) {
    job.run.told = {};
    stored.push_back(job.stored);
    if (job.running() && job.run.placed)
      events.emplace_back(Placed{id, job.stored.history.attempts});
    // Its client has to ask again.
    if (job.stored.request.on_demand && !job.running() && job.stored.history.attempts > 0) {
      job.wanted = false;
    }
  }
  std::ranges::stable_sort(stored, {}, [&](const Job& job) {
    return std::pair(!job.attempt, world_.jobs.at(job.id).run.start_number);
  });
  std::vector<Profile> profiles;
  profiles.reserve(world_.profiles.size());
  for (const auto& [key, profile] : world_.profiles) profiles.push_back(profile);
  scheduler_ = std::make_unique<Scheduler>(
      Config{kCpus, kMaxRunning, pause_limit_, world_.quotas},
      world_.setting == Setting::kCluster ? ClusterPoolOf(kCluster) : HostPoolOf(kHostLimits),
      std::move(stored), std::move(profiles), world_.now);
  world_.draining = false;
  ++tally_["restart"];
  Step(std::move(events));
}

void Simulation::Step(std::vector<Event> events) {
  if (broken()) return;
  events_ += std::max(1, static_cast<int>(events.size()));
  AddReadings(events);
  // One step ends one pause on each device, so the next may be due at once.
  for (int steps = 0;
       steps == 0 || (steps <= kMaxRunning && scheduler_->NextDeadline() <= world_.now); ++steps) {
    for (const Action& action : scheduler_->Apply(std::exchange(events, {}), world_.now)) {
      ++changes_;
      Take(action);
    }
  }
  for (auto& [id, job] : world_.jobs) {
    if (job.running() && job.stored.IsFrozen()) job.ForgetPauses();
    const bool fits = job.stored.request.memory && checker_.Fits(job);
    job.fits_since = fits ? job.fits_since.value_or(world_.now) : std::optional<absl::Time>();
  }
  checker_.CheckStep(*scheduler_);
}

void Simulation::AddReadings(std::vector<Event>& events) const {
  for (const auto& [name, device] : world_.devices) {
    const Bytes used = world_.InUse(name);
    if (name == kHost) {
      events.emplace_back(HostMeasured{{device.limits.total - used, "browser"}});
      continue;
    }
    GpuReading reading{
        .id = name, .limits = device.limits, .taken = world_.now, .used = used, .itemized = true};
    if (device.can_park) reading.park_obstacle.clear();
    for (const auto& [id, job] : world_.jobs) {
      if (job.running() && !job.run.parked &&
          std::ranges::count(job.attempt().gpus(), name, &Share::device) > 0) {
        reading.jobs[id] = job.run.gpu_used;
      }
    }
    events.emplace_back(GpuMeasured{std::move(reading)});
  }
}

void Simulation::Take(const Action& action) {
  const absl::Overload take{
      [&](const StartAttempt& start) {
        checker_.Before(start);
        SimulatedJob& job = world_.jobs.at(start.job);
        job.stored.attempt = {.shares = start.shares};
        job.stored.history.attempts = start.attempt;
        job.run = {.start_number = ++starts_,
                   .placed = world_.setting != Setting::kCluster,
                   .quiet_steps = Chance(30) ? Between(1, 5) : 0,
                   .last_step = world_.now};
        ++tally_[start.shares.size() > 1 ? "start on a GPU" : "start"];
      },
      [&](const UpdateJob& update) {
        Job& job = world_.jobs.at(update.job).stored;
        job.request.priority = update.priority;
        job.suspended = update.suspended;
      },
      [&](const SetParking& change) {
        checker_.Before(change);
        Attempt& attempt = world_.jobs.at(change.job).stored.attempt.value();
        attempt.parking = change.parking;
        attempt.idle = change.idle;
      },
      [&](const SetBudget& change) {
        checker_.Before(change);
        Bytes& budget = world_.jobs.at(change.job).stored.attempt->shares.at(change.share).budget;
        const bool grew = change.budget > std::exchange(budget, change.budget);
        ++tally_[absl::StrCat(grew ? "grow" : "shrink", change.share > 0 ? " on a GPU" : "")];
      },
      [&](const StopAttempt& request) {
        checker_.Before(request);
        world_.jobs.at(request.job).stored.attempt->stop = request.stop;
        ++tally_[absl::StrCat("stop ", static_cast<int>(request.stop.kind))];
        const bool after_failure = !world_.jobs.at(request.job).run.park_obstacle.empty();
        if (request.stop.kind == StopKind::kPreempt && after_failure) ++tally_["requeue unparked"];
      },
      [&](const EndAttempt& end) {
        checker_.Before(end, std::exchange(gone_, std::nullopt));
        SimulatedJob& job = world_.jobs.at(end.job);
        const Attempt& attempt = job.attempt();
        if (attempt.stop ? attempt.stop->kind == StopKind::kPreempt
                         : attempt.parking && attempt.parking->reason == ParkReason::kPreempted) {
          ++job.times_preempted;
        }
        job.stored.history = end.history;
        job.stored.attempt.reset();
        job.wanted = !job.stored.request.on_demand;
      },
      [&](const EndJob& end) {
        checker_.Before(end);
        world_.ended[end.job] = end.ending;
        world_.jobs.erase(end.job);
        ++tally_[absl::StrCat("ending ", static_cast<int>(end.ending))];
      },
      [&](const SaveProfile& save) { world_.profiles[save.profile.key] = save.profile; },
      [&](const ForgetProfile& forget) { world_.profiles.erase(forget.key); }};
  std::visit(take, action);
}

}  // namespace trainshed::scheduler::simulation
