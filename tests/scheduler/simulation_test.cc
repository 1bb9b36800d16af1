// Throws random events at the scheduler, and holds every step against the promises. The simulation
// keeps its own account of the jobs, from the actions alone, and restarts the scheduler from that.
//
// TRAINSHED_SEED replays one seed.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <random>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "scheduler/scheduler.h"

namespace trainshed::scheduler {
namespace {

const Config kConfig{.host = {.total = GiB(18), .headroom = GiB(2)}, .cpus = 8, .max_running = 12};
constexpr Bytes kCapacity = GiB(16);
constexpr size_t kMostLiveJobs = 40;

// What the store would hold of a job, and how its processes behave.
struct SimulatedJob {
  Job stored;
  // What it will use by its end.
  Bytes demand = 0;
  bool cancel_requested = false;
  // A yield promised at least this, if so much is available.
  Bytes promised = 0;

  int64_t started = 0;
  Bytes used = 0;
  bool has_checkpoint = false;
  // As the scheduler has last been told.
  Bytes reported = 0;
  Bytes reported_pause = 0;

  Attempt& attempt() { return *stored.attempt; }
  Share& host() { return attempt().shares.front(); }
  bool Paused() const {
    return MayGrow(stored.attempt->host().source) && used > stored.attempt->host().budget;
  }
  bool KnownPaused() const { return reported_pause == stored.attempt->host().budget; }
};

class Simulation {
 public:
  explicit Simulation(uint64_t seed) : random_(seed) { Restart(); }

  void Run(int events) {
    while (events_ < events && !testing::Test::HasFailure()) Disturb();
  }

  // With no more faults or submissions, every job must come to an end.
  void Drain() {
    others_ = 0;
    Step({});
    for (int round = 0; round < 10'000 && !jobs_.empty() && !testing::Test::HasFailure(); ++round) {
      for (const JobId id : Running()) Work(id, /*may_finish=*/true);
      now_ += absl::Seconds(5);
      Step({});
    }
    for (const auto& [id, job] : jobs_) {
      ADD_FAILURE() << "job " << static_cast<int64_t>(id)
                    << " never ended: " << scheduler_->WaitReason(id);
    }
    EXPECT_EQ(std::ssize(ended_), last_id_);
    EXPECT_EQ(scheduler_->host().charged(), 0);
  }

  const std::map<std::string, int>& tally() const { return tally_; }

 private:
  int64_t Between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }
  bool Chance(int percent) { return Between(0, 99) < percent; }
  JobId AnyJob() {
    return JobId{Between(std::max<int64_t>(1, last_id_ - 60), std::max<int64_t>(1, last_id_))};
  }

  std::vector<JobId> Running() const {
    std::vector<JobId> ids;
    for (const auto& [id, job] : jobs_) {
      if (job.stored.attempt) ids.push_back(id);
    }
    return ids;
  }

  void Disturb() {
    const std::vector<JobId> running = Running();
    const int64_t dice = Between(0, 999);
    if (dice < 120 && jobs_.size() < kMostLiveJobs) return Submit();
    if (dice < 120 || dice >= 900 || (dice >= 200 && running.empty())) {
      now_ += absl::Seconds(Chance(3) ? 700 : Between(0, 15));
      return Step({});
    }
    if (dice < 135) return Cancel();
    if (dice < 140) return Restart();
    if (dice < 160) return Step({FollowingChanged{AnyJob(), Chance(50)}});
    if (dice < 180) return ReportLate();
    if (dice < 200) {
      others_ = Chance(75) ? MiB(Between(0, 500)) : MiB(Between(0, 15'000));
      return Step({});
    }
    const JobId id = running[Between(0, std::ssize(running) - 1)];
    if (dice < 260) return Fail(id);
    Work(id, /*may_finish=*/Chance(30));
  }

  void Submit() {
    SimulatedJob job{.stored = {.id = JobId{++last_id_}},
                     .demand = MiB(Chance(80) ? Between(50, 4000) : Between(4000, 20'000))};
    Request& request = job.stored.request;
    request.profile_key = absl::StrCat(Between(0, 300));
    if (Chance(40)) {
      const Bytes size = std::min(kCapacity, job.demand * Between(8, 20) / 10);
      request.memory = {Chance(80) ? size : size / 2, size};
    }
    request.cpus = Chance(20) ? static_cast<int>(Between(1, kConfig.cpus)) : 0;
    request.priority = Chance(20) ? static_cast<int>(Between(-2, 2)) : 0;
    request.retries = static_cast<int>(Between(0, 4));
    request.max_attempts = Chance(10) ? 3 : 100;
    if (Chance(3)) request.lease = absl::Minutes(20);
    if (Chance(15)) job.stored.history.microbatch = 8;
    for (int i = 0; i < 2; ++i) {
      if (const JobId other = AnyJob(); Chance(10) && jobs_.contains(other))
        request.after.push_back(other);
    }
    ASSERT_TRUE(scheduler_->CheckFits(request).ok());
    jobs_[job.stored.id] = job;
    Step({Submitted{job.stored}});
  }

  void Cancel() {
    const JobId id = AnyJob();
    if (jobs_.contains(id)) jobs_.at(id).cancel_requested = true;
    Step({CancelRequested{id, Chance(30)}});
  }

  // From an attempt that has ended, or never was.
  void ReportLate() {
    const JobId id = AnyJob();
    const int attempt =
        jobs_.contains(id) ? jobs_.at(id).stored.history.attempts + (Chance(50) ? 1 : -1) : 1;
    Step({UsageReported{id, attempt, GiB(30), GiB(30)}, AttemptGone{id, attempt, {}}});
  }

  void Fail(JobId id) {
    const auto cause = static_cast<Cause>(
        Between(static_cast<int>(Cause::kHostOom), static_cast<int>(Cause::kWorkerLost)));
    EndAttemptOf(id, {.cause = Chance(60) ? Cause::kNativeCrash : cause,
                      .signature = absl::StrCat(Between(0, 2)),
                      .made_progress = Chance(30)});
  }

  void Work(JobId id, bool may_finish) {
    SimulatedJob& job = jobs_.at(id);
    if (job.attempt().stop)
      return EndAttemptOf(id, {.cause = Cause::kCancelled, .obeyed_stop = true});
    if (job.used == job.demand && !job.Paused() && may_finish) return EndAttemptOf(id, {});
    const Bytes budget = job.host().budget;
    if (!job.Paused()) {
      job.used = std::min(
          {job.demand, job.used + job.demand / Between(1, 4), budget + MiB(Between(1, 60))});
      job.has_checkpoint = job.has_checkpoint || Chance(20);
    }
    if (!MayGrow(job.host().source) && job.used > budget) {
      return EndAttemptOf(id, {.cause = Cause::kHostOom, .hit_budget = true});
    }
    job.reported = job.used;
    job.reported_pause = job.Paused() ? budget : 0;
    Step({UsageReported{id, job.stored.history.attempts, job.used, job.used, job.reported_pause,
                        job.has_checkpoint}});
  }

  void EndAttemptOf(JobId id, Outcome outcome) {
    SimulatedJob& job = jobs_.at(id);
    outcome.peak = job.used;
    job.used = job.reported = job.reported_pause = 0;
    gone_ = id;
    Step({AttemptGone{id, job.stored.history.attempts, std::move(outcome)}});
    EXPECT_EQ(gone_, std::nullopt) << "an attempt's end was ignored";
  }

  void Restart() {
    std::vector<Job> stored;
    for (auto& [id, job] : jobs_) {
      job.reported = job.reported_pause = 0;
      stored.push_back(job.stored);
    }
    std::ranges::stable_sort(stored, {}, [&](const Job& job) {
      return std::pair(!job.attempt, jobs_.at(job.id).started);
    });
    std::vector<Profile> profiles;
    profiles.reserve(profiles_.size());
    for (const auto& [key, profile] : profiles_) profiles.push_back(profile);
    scheduler_ = std::make_unique<Scheduler>(kConfig, std::move(stored), std::move(profiles), now_);
    ++tally_["restart"];
    Step({});
  }

  void Step(std::vector<Event> events) {
    events_ += std::max(1, static_cast<int>(events.size()));
    Bytes in_use = others_;
    Bytes reported = 0;
    for (const auto& [id, job] : jobs_) {
      in_use += job.used;
      reported += job.reported;
    }
    available_ = std::max<Bytes>(0, kConfig.host.total - in_use);
    offered_ = std::clamp<Bytes>(available_ + reported - kConfig.host.headroom, 0, kCapacity);
    events.emplace_back(HostMeasured{{available_, "browser"}});
    for (const Action& action : scheduler_->Apply(std::move(events), now_)) {
      std::visit([this](const auto& kind) { Check(kind); }, action);
    }
    CheckState();
  }

  Bytes Charged() const {
    Bytes sum = 0;
    for (const auto& [id, job] : jobs_)
      sum += job.stored.attempt ? std::max(job.stored.attempt->host().budget, job.reported) : 0;
    return sum;
  }

  void Check(const StartAttempt& start) {
    SimulatedJob& job = jobs_.at(start.job);
    const Request& request = job.stored.request;
    ASSERT_FALSE(job.stored.attempt) << "two attempts are alive at once";
    EXPECT_EQ(start.attempt, ++job.stored.history.attempts);
    EXPECT_LE(start.attempt, request.retries == 0 ? 1 : request.max_attempts);
    EXPECT_FALSE(job.cancel_requested);
    for (const JobId earlier : request.after) EXPECT_EQ(ended_.at(earlier), Ending::kSucceeded);
    EXPECT_EQ(MayGrow(start.shares.at(0).source), !request.memory);
    if (request.memory) {
      EXPECT_EQ(start.shares.at(0).budget,
                std::clamp(start.shares.at(0).budget, request.memory->minimum,
                           request.memory->preferred));
    }
    EXPECT_GE(start.shares.at(0).budget, std::min(job.promised, offered_));
    job.stored.attempt = {.shares = start.shares};
    job.started = ++starts_;
    EXPECT_LE(Charged(), offered_) << "memory that is not there was promised";
  }

  void Check(const SetBudget& change) {
    SimulatedJob& job = jobs_.at(change.job);
    EXPECT_TRUE(MayGrow(job.host().source));
    const bool grew = change.budget > std::exchange(job.host().budget, change.budget);
    job.reported_pause = 0;
    ++tally_[grew ? "grow" : "shrink"];
    EXPECT_GT(change.budget, job.reported);
    EXPECT_TRUE(grew ? Charged() <= offered_ : job.promised == 0);
  }

  void Check(const StopAttempt& order) {
    SimulatedJob& job = jobs_.at(order.job);
    EXPECT_FALSE(order.stop.summary.empty());
    ++tally_[absl::StrCat("stop ", static_cast<int>(order.stop.kind))];
    if (order.stop.kind == StopKind::kCancel) {
      EXPECT_TRUE(job.cancel_requested || job.stored.request.lease != absl::InfiniteDuration());
    } else if (order.stop.kind == StopKind::kPressure) {
      EXPECT_LT(available_, kConfig.host.headroom);
      EXPECT_GT(others_, 0) << "stopped for another job's sake";
    } else {
      EXPECT_TRUE(job.KnownPaused()) << "stopped inside its budget";
      const std::vector<JobId> running = Running();
      const bool deadlock =
          std::ranges::all_of(running, [&](JobId id) { return jobs_.at(id).KnownPaused(); });
      EXPECT_TRUE(deadlock || job.has_checkpoint)
          << "work was thrown away while waiting could help";
    }
    job.attempt().stop = order.stop;
  }

  void Check(const EndAttempt& end) {
    ASSERT_EQ(std::exchange(gone_, std::nullopt), end.job)
        << "a budget was released before its memory was";
    SimulatedJob& job = jobs_.at(end.job);
    const bool cancelled = job.attempt().stop && job.attempt().stop->kind == StopKind::kCancel;
    EXPECT_TRUE(end.cause == Cause::kNone || cancelled || !end.recovery.empty());
    if (end.stop && end.stop->kind == StopKind::kYield) {
      job.promised = job.host().budget * 3 / 2;
      EXPECT_LE(end.history.crashes, job.stored.history.crashes) << "a yield cost a retry";
    }
    if (end.history.microbatch < job.stored.history.microbatch) job.demand = job.demand * 2 / 3;
    job.stored.history = end.history;
    job.stored.attempt.reset();
  }

  void Check(const EndJob& end) {
    ASSERT_TRUE(ended_.emplace(end.job, end.ending).second) << "a job ended twice";
    EXPECT_FALSE(jobs_.at(end.job).stored.attempt);
    ++tally_[absl::StrCat("ending ", static_cast<int>(end.ending))];
    jobs_.erase(end.job);
  }

  void Check(const SaveProfile& save) { profiles_[save.profile.key] = save.profile; }
  void Check(const ForgetProfile& forget) { profiles_.erase(forget.key); }

  void CheckState() {
    int running = 0;
    int cpus = 0;
    for (const auto& [id, job] : jobs_) {
      const bool waits = !job.stored.attempt || job.stored.attempt->stop || job.KnownPaused();
      EXPECT_EQ(waits, !scheduler_->WaitReason(id).empty()) << "job " << static_cast<int64_t>(id);
      running += job.stored.attempt ? 1 : 0;
      cpus += job.stored.attempt ? job.stored.request.cpus : 0;
    }
    EXPECT_LE(running, kConfig.max_running);
    EXPECT_LE(cpus, kConfig.cpus);
    EXPECT_EQ(scheduler_->running_count(), running);
    EXPECT_EQ(scheduler_->queued_count(), std::ssize(jobs_) - running) << "a job was lost";
    EXPECT_EQ(scheduler_->host().charged(), Charged());
    EXPECT_GT(scheduler_->NextDeadline(), now_) << "the server would spin";
  }

  std::mt19937_64 random_;
  absl::Time now_ = absl::UnixEpoch();
  std::unique_ptr<Scheduler> scheduler_;
  std::map<JobId, SimulatedJob> jobs_;
  std::map<JobId, Ending> ended_;
  std::map<std::string, Profile> profiles_;
  std::optional<JobId> gone_;
  Bytes others_ = 0;
  Bytes available_ = 0;
  Bytes offered_ = 0;
  int64_t last_id_ = 0;
  int64_t starts_ = 0;
  int events_ = 0;
  std::map<std::string, int> tally_;
};

TEST(SimulationTest, KeepsThePromisesOverRandomEvents) {
  std::vector<uint64_t> seeds = {1, 2, 3};
  if (const char* chosen = std::getenv("TRAINSHED_SEED")) seeds = {std::stoull(chosen)};
  for (const uint64_t seed : seeds) {
    SCOPED_TRACE(absl::StrCat("to replay: TRAINSHED_SEED=", seed));
    Simulation simulation(seed);
    EXPECT_NO_THROW(simulation.Run(100'000));
    EXPECT_NO_THROW(simulation.Drain());
    // Growing, shrinking, restarting, four kinds of stop and three endings have each been tried.
    EXPECT_EQ(simulation.tally().size(), 10);
    for (const auto& [what, count] : simulation.tally()) EXPECT_GE(count, 10) << what;
    if (HasFailure()) return;
  }
}

}  // namespace
}  // namespace trainshed::scheduler
