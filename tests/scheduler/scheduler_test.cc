#include "gmock/gmock.h"
#include "scheduler/queue.h"
#include "scheduler/recovery.h"
#include "tests/scheduler/scheduler_fixture.h"

namespace trainshed::scheduler {
namespace {

using testing::HasSubstr;

using AdmissionTest = SchedulerTest;

TEST_F(AdmissionTest, ChargesABudgetBeforeItIsUsed) {
  const JobId first = Submit(Declared(GiB(6)));
  OthersHold(0);
  const JobId second = Submit(Declared(GiB(6)));
  EXPECT_EQ(Why(second),
            "waiting for 6 GiB of host memory: jobs can have 8 GiB and job 1 holds 6 GiB");
  End(first);
  EXPECT_TRUE(Of(second).running);
  EXPECT_EQ(Why(second), "");
}

TEST_F(AdmissionTest, ChargesUseBeyondTheBudget) {
  Use(Submit(Declared(GiB(2))), GiB(5));
  EXPECT_FALSE(Of(Submit(Declared(GiB(4)))).running);
}

TEST_F(AdmissionTest, OffersOnlyWhatOtherProgramsLeaveAndNamesThem) {
  OthersHold(GiB(5));
  const JobId job = Submit(Declared(GiB(4)));
  EXPECT_THAT(Why(job), HasSubstr("other programs hold 5 GiB, most of all browser"));
  OthersHold(GiB(4));
  EXPECT_TRUE(Of(job).running);
}

TEST_F(AdmissionTest, RefusesWhatCanNeverFit) {
  EXPECT_TRUE(scheduler_.CheckFits(Declared(GiB(8))).ok());
  EXPECT_THAT(scheduler_.CheckFits(Declared(GiB(10))).message(),
              HasSubstr("asks for 10 GiB of host memory, and jobs can have at most 8 GiB"));
  EXPECT_THAT(scheduler_.CheckFits({.cpus = 5}).message(),
              HasSubstr("5 CPUs, and the server has 4"));
}

TEST_F(AdmissionTest, StartsByPriorityThenBySubmission) {
  const JobId blocker = Submit(Declared(GiB(8)));
  const JobId low = Submit(Declared(GiB(8)));
  const JobId high = Submit({.memory = Cap{GiB(8), GiB(8)}, .priority = 1});
  const JobId later = Submit({.memory = Cap{GiB(8), GiB(8)}, .priority = 1});
  JobId running = blocker;
  for (const JobId next : {high, later, low}) {
    End(std::exchange(running, next));
    EXPECT_TRUE(Of(next).running);
  }
}

TEST_F(AdmissionTest, ReservesCpus) {
  const JobId first = Submit({.cpus = 3});
  const JobId second = Submit({.cpus = 2});
  EXPECT_EQ(Why(second), "waiting for 2 CPUs: running jobs have reserved 3 of 4");
  EXPECT_TRUE(Of(Submit()).running);
  End(first);
  EXPECT_TRUE(Of(second).running);
}

TEST_F(AdmissionTest, APlannedJobGetsWhatIsFreeWithinItsRange) {
  Submit(Declared(GiB(5)));
  const JobId job = Submit({.memory = Cap{GiB(2), GiB(4)}});
  EXPECT_EQ(Of(job).budget, GiB(3));
  EXPECT_EQ(Of(job).source, BudgetSource::kPlanned);
}

TEST_F(AdmissionTest, SmallJobsPassALargeOneButCannotStarveIt) {
  JobId small = Submit(Declared(GiB(2)));
  const JobId large = Submit(Declared(GiB(7)));
  // Each small job starts before the last has ended, so there is never room by chance.
  for (int i = 0; i < kMaxPasses; ++i) {
    const JobId next = Submit(Declared(GiB(2)));
    ASSERT_TRUE(Of(next).running);
    End(std::exchange(small, next));
  }
  EXPECT_EQ(Why(Submit(Declared(GiB(2)))), "waiting behind job 2, which has been passed too often");
  End(small);
  EXPECT_TRUE(Of(large).running);
}

TEST_F(AdmissionTest, JobsStillPassWithRoomThatTheStarvedOneWillNotNeed) {
  Submit(Declared(GiB(4)));
  Submit(Declared(GiB(7)));
  for (int i = 0; i < kMaxPasses; ++i) End(Submit(Declared(GiB(2))));
  EXPECT_TRUE(Of(Submit(Declared(GiB(1)))).running);
  EXPECT_FALSE(Of(Submit(Declared(GiB(1)))).running);
}

TEST_F(AdmissionTest, AJobKeptOutByOtherProgramsHoldsNobodyBack) {
  OthersHold(GiB(4));
  Submit(Declared(GiB(7)));
  for (int i = 0; i < 2 * kMaxPasses; ++i) End(Submit(Declared(GiB(2))));
  EXPECT_TRUE(Of(Submit(Declared(GiB(2)))).running);
}

TEST_F(AdmissionTest, ADependentWaitsForEverySuccess) {
  const JobId first = Submit();
  const JobId second = Submit();
  const JobId dependent = Submit({.after = {first, second}});
  EXPECT_EQ(Why(dependent), "waiting for job 1 and 1 more to succeed");
  End(second);
  EXPECT_FALSE(Of(dependent).running);
  End(first);
  EXPECT_TRUE(Of(dependent).running);
}

TEST_F(AdmissionTest, AFailureCancelsAWholeChain) {
  const JobId first = Submit();
  JobId last = first;
  for (int i = 0; i < 20'000; ++i) last = Submit({.after = {last}});
  End(first, {.cause = Cause::kUserError});
  EXPECT_EQ(Of(last).ending, Ending::kCancelled);
  EXPECT_THAT(Of(JobId{2}).summary, HasSubstr("job 1, which it was to run after, did not succeed"));
}

TEST_F(AdmissionTest, DrainingStartsNothing) {
  Apply(DrainChanged{});
  EXPECT_THAT(Why(Submit()), HasSubstr("draining"));
}

using CancelTest = SchedulerTest;

TEST_F(CancelTest, ACancelledJobHoldsItsMemoryUntilItIsGone) {
  const JobId first = Submit(Declared(GiB(6)));
  const JobId second = Submit(Declared(GiB(6)));
  Apply(CancelRequested{first});
  EXPECT_TRUE(Of(first).stop->graceful);
  Apply(CancelRequested{first, /*force=*/true});
  EXPECT_FALSE(Of(first).stop->graceful);
  EXPECT_FALSE(Of(second).running);
  End(first, {.cause = Cause::kNativeCrash, .obeyed_stop = true});
  EXPECT_EQ(Of(first).cause, Cause::kCancelled);
  EXPECT_EQ(Of(first).ending, Ending::kCancelled);
  EXPECT_TRUE(Of(second).running);
}

TEST_F(CancelTest, ASuccessThatBeatsTheCancelStands) {
  const JobId job = Submit();
  Apply(CancelRequested{job});
  End(job);
  EXPECT_EQ(Of(job).ending, Ending::kSucceeded);
}

TEST_F(CancelTest, ALeaseRunsOnlyWhileNobodyFollows) {
  const JobId job = Submit({.lease = absl::Seconds(10)});
  Apply(FollowingChanged{job, true});
  Pass(absl::Hours(1));
  Apply(FollowingChanged{job, false});
  EXPECT_EQ(scheduler_.NextDeadline(), now_ + absl::Seconds(10));
  EXPECT_FALSE(Of(job).stop);
  Pass(absl::Seconds(10));
  EXPECT_THAT(Of(job).stop->summary, HasSubstr("no client followed it for 10s"));
}

TEST_F(CancelTest, ALeaseWaitsForTheAttemptOfAJobThatRunsOnDemand) {
  const JobId job = Submit({.on_demand = true, .lease = absl::Seconds(10)});
  Pass(absl::Hours(1));
  EXPECT_FALSE(Of(job).stop);
  EXPECT_EQ(scheduler_.NextDeadline(), now_ + absl::Seconds(10));
}

using BudgetTest = SchedulerTest;

TEST_F(BudgetTest, AFirstRunIsGenerousAndShrinksOnceItHasSettled) {
  const JobId job = Submit();
  EXPECT_EQ(Of(job).budget, GiB(2));
  Use(job, MiB(200));
  Pass(absl::Seconds(15));
  Use(job, MiB(500));
  Pass(absl::Seconds(15));
  Use(job, MiB(500));
  EXPECT_EQ(Of(job).budget, GiB(2));
  Pass(absl::Seconds(5));
  Use(job, MiB(100));
  EXPECT_EQ(Of(job).budget, MiB(632));
}

TEST_F(BudgetTest, SimilarJobsLearnFromSuccessesAlone) {
  End(Submit({.profile_key = "a"}), {.cause = Cause::kUserError, .peak = MiB(10)});
  const JobId second = Submit({.profile_key = "a"});
  EXPECT_EQ(Of(second).source, BudgetSource::kFirstRun);
  End(second, {.peak = MiB(1000)});
  const JobId third = Submit({.profile_key = "a"});
  EXPECT_EQ(Of(third).source, BudgetSource::kLearned);
  Use(third, MiB(1000));
  EXPECT_EQ(Of(third).budget, MiB(1232));
  EXPECT_EQ(Of(Submit({.profile_key = "b"})).source, BudgetSource::kFirstRun);
}

TEST_F(BudgetTest, ALearnedBudgetNeverWaitsForMoreThanIsOffered) {
  End(Submit({.profile_key = "a"}), {.peak = GiB(7)});
  OthersHold(GiB(3));
  EXPECT_EQ(Of(Submit({.profile_key = "a"})).budget, GiB(5));
}

TEST_F(BudgetTest, OnlyAnUndeclaredBudgetGrows) {
  const JobId declared = Submit(Declared(GiB(2)));
  const JobId undeclared = Submit();
  Use(declared, MiB(2000));
  Use(undeclared, MiB(2000));
  EXPECT_EQ(Of(declared).budget, GiB(2));
  EXPECT_EQ(Of(undeclared).budget, GiB(3));
}

TEST_F(BudgetTest, TheJobThatGrewPausesAndGetsFreedMemoryFirst) {
  const JobId grower = Submit();
  const JobId neighbour = Submit(Declared(GiB(6)));
  const JobId queued = Submit(Declared(GiB(6)));
  Pause(grower);
  Pass(absl::Minutes(9));
  EXPECT_THAT(Why(grower), HasSubstr("paused until it can have more than 2 GiB"));
  EXPECT_FALSE(Of(grower).stop || Of(neighbour).stop);
  End(neighbour);
  EXPECT_GE(Of(grower).budget, GiB(3));
  EXPECT_FALSE(Of(queued).running);
}

TEST_F(BudgetTest, ALongPauseWithACheckpointGoesBackToTheQueue) {
  const JobId grower = Submit();
  Submit(Declared(GiB(6)));
  Pause(grower, /*has_checkpoint=*/true);
  EXPECT_EQ(scheduler_.NextDeadline(), now_ + absl::Minutes(10));
  Pass(absl::Minutes(10));
  EXPECT_EQ(Of(grower).stop->kind, StopKind::kYield);
}

TEST_F(BudgetTest, TheYoungestYieldsInADeadlockAndComesBackLarger) {
  OthersHold(GiB(4));
  const JobId older = Submit();
  const JobId younger = Submit({.retries = 1});
  Pause(younger);
  Pause(older);
  EXPECT_FALSE(Of(older).stop);
  Obey(younger);
  EXPECT_EQ(Of(younger).cause, Cause::kHostOom);
  End(older);
  ASSERT_EQ(Of(younger).attempts, 2);
  Use(younger, MiB(1));
  Pass(absl::Hours(1));
  Use(younger, MiB(1));
  EXPECT_EQ(Of(younger).budget, GiB(3));
  End(younger, {.cause = Cause::kNativeCrash});
  EXPECT_EQ(Of(younger).recovery, "Retrying now (retry 1 of 1).");
}

TEST_F(BudgetTest, AJobThatCannotRerunIsTheLastToYield) {
  OthersHold(GiB(4));
  const JobId older = Submit();
  const JobId younger = Submit({.retries = 0});
  Pause(younger);
  Pause(older);
  EXPECT_TRUE(Of(older).stop);
  EXPECT_FALSE(Of(younger).stop);
}

TEST_F(BudgetTest, AJobThatOutgrowsTheMachineHalvesItsMicrobatchThenFails) {
  const JobId job = Submit({}, /*microbatch=*/2);
  for (const int microbatch : {2, 1}) {
    EXPECT_EQ(Of(job).microbatch, microbatch);
    while (!Of(job).stop) Pause(job);
    EXPECT_EQ(Of(job).budget, GiB(8));
    Obey(job);
  }
  EXPECT_EQ(Of(job).ending, Ending::kFailed);
  EXPECT_THAT(Of(job).summary, HasSubstr("it reached 8 GiB, and jobs can have 8 GiB"));
}

TEST_F(BudgetTest, UnderPressureThoseOverBudgetGoFirstThenTheYoungest) {
  const JobId over = Submit();
  const JobId older = Submit(Declared(GiB(3)));
  const JobId younger = Submit(Declared(GiB(3)));
  Use(older, GiB(1));
  Use(younger, GiB(1));
  Pause(over);
  OthersHold(MiB(4300));
  EXPECT_FALSE(Of(over).stop);
  OthersHold(MiB(4900));
  EXPECT_THAT(Of(over).stop->summary, HasSubstr("most of all browser"));
  EXPECT_FALSE(Of(younger).stop);
  Obey(over);
  EXPECT_TRUE(Of(younger).stop);
  EXPECT_FALSE(Of(older).stop);
}

TEST(ProfilesTest, RemembersTheLatestPeaksOfTheLatestJobs) {
  Profiles profiles({});
  profiles.Learn("oldest", 1);
  profiles.Learn("spiked", 100);
  for (size_t i = 0; i < Profiles::kMaxPeaks; ++i) {
    EXPECT_EQ(profiles.PeakOf("spiked"), 100);
    profiles.Learn("spiked", 10);
  }
  EXPECT_EQ(profiles.PeakOf("spiked"), 10);
  for (size_t i = 1; i < Profiles::kMaxProfiles; ++i) {
    EXPECT_EQ(profiles.Trim(), std::nullopt);
    profiles.Learn(std::to_string(i), 1);
  }
  EXPECT_EQ(profiles.Trim(), "oldest");
}

using RecoveryTest = SchedulerTest;

TEST_F(RecoveryTest, RetriesOnlyWhatARetryCouldHelp) {
  const std::set<Cause> retried = {Cause::kNativeCrash,       Cause::kHang,
                                   Cause::kCollectiveFailure, Cause::kKilled,
                                   Cause::kDeviceFault,       Cause::kWorkerLost};
  for (int number = static_cast<int>(Cause::kHostOom); number < static_cast<int>(Cause::kCancelled);
       ++number) {
    const auto cause = static_cast<Cause>(number);
    SCOPED_TRACE(CauseName(cause));
    const JobId job = Submit(Declared(MiB(64)));
    End(job, {.cause = cause});
    EXPECT_EQ(Of(job).running, retried.contains(cause));
    const JobId once = Submit({.memory = Cap{MiB(64), MiB(64)}, .retries = 0}, /*microbatch=*/8);
    End(once, {.cause = cause});
    EXPECT_EQ(Of(once).ending, Ending::kFailed);
  }
}

TEST_F(RecoveryTest, TheSameCrashTwiceEndsTheJobAndClearsMemory) {
  const JobId job = Submit();
  const Outcome crash{.cause = Cause::kNativeCrash, .signature = "check", .peak = MiB(300)};
  End(job, crash);
  End(job, crash);
  EXPECT_EQ(Of(job).ending, Ending::kFailed);
  EXPECT_THAT(Of(job).recovery,
              HasSubstr("memory is not the reason, as it peaked at 300 MiB of its 2 GiB"));
}

TEST_F(RecoveryTest, BacksOffAfterTheFirstRetryAndRunsOut) {
  const JobId job = Submit();
  for (const int seconds : {0, 1, 2}) {
    End(job, {.cause = Cause::kKilled, .signature = std::to_string(seconds)});
    EXPECT_EQ(Of(job).running, seconds == 0);
    Pass(absl::Seconds(seconds));
    ASSERT_TRUE(Of(job).running);
  }
  End(job, {.cause = Cause::kKilled});
  EXPECT_THAT(Of(job).recovery, HasSubstr("no retries left"));
}

TEST_F(RecoveryTest, ProgressRestoresTheRetriesUpToTheLimitOnAttempts) {
  const JobId job = Submit();
  while (Of(job).running)
    End(job, {.cause = Cause::kNativeCrash, .signature = "x", .made_progress = true});
  EXPECT_EQ(Of(job).attempts, 100);
  EXPECT_EQ(Of(job).ending, Ending::kFailed);
}

TEST_F(RecoveryTest, LostWorkersAreFreeButBounded) {
  const JobId job = Submit({.retries = 1});
  while (!Of(job).ending) {
    End(job, {.cause = Cause::kWorkerLost});
    Pass(absl::Minutes(1));
  }
  EXPECT_EQ(Of(job).attempts, kMaxLostWorkers + 1);
}

TEST_F(RecoveryTest, ADeclaredCapIsNeverRaised) {
  const JobId job = Submit(Declared(GiB(1)), /*microbatch=*/3);
  const Outcome oom{.cause = Cause::kHostOom, .peak = GiB(1), .hit_budget = true};
  End(job, oom);
  EXPECT_EQ(Of(job).budget, GiB(1));
  EXPECT_EQ(Of(job).microbatch, 1);
  End(job, oom);
  EXPECT_EQ(Of(job).recovery, "Not retried: its declared budget of 1 GiB is a hard cap.");
}

TEST_F(RecoveryTest, TheTimeoutCoversAllAttempts) {
  const JobId job = Submit({.timeout = absl::Minutes(3)});
  const Outcome crash{.cause = Cause::kKilled, .run_time = absl::Minutes(2), .made_progress = true};
  End(job, crash);
  End(job, crash);
  EXPECT_EQ(Of(job).recovery, "Not retried: it has used up its timeout.");
}

TEST_F(RecoveryTest, AJobOnDemandRestsAfterAnyEndingUntilItIsWoken) {
  const JobId job = Submit({.retries = 0, .max_attempts = 4, .on_demand = true});
  for (const Cause cause : {Cause::kNone, Cause::kUserError, Cause::kNativeCrash}) {
    Apply(WakeRequested{job});  // Too early to count.
    End(job, {.cause = cause});
    Pass(absl::Hours(1));
    EXPECT_EQ(Why(job), "waiting for a client to connect");
    EXPECT_EQ(scheduler_.Devices().front().charged, 0);
    Apply(WakeRequested{job});
    ASSERT_TRUE(Of(job).running);
  }
  End(job, {.cause = Cause::kNativeCrash});
  EXPECT_EQ(Of(job).ending, Ending::kFailed);
}

TEST_F(RecoveryTest, AnOldAttemptsReportsAreIgnored) {
  const JobId job = Submit();
  End(job, {.cause = Cause::kKilled});
  Apply(UsageReported{job, /*attempt=*/1, GiB(7)});
  Apply(AttemptGone{job, /*attempt=*/1, {}});
  EXPECT_TRUE(Of(job).running);
  EXPECT_EQ(scheduler_.Devices().front().used, 0);
}

}  // namespace
}  // namespace trainshed::scheduler
