// What happens when a job wants more of its GPU than it has, or fails there.
#include "gmock/gmock.h"
#include "scheduler/budget.h"
#include "tests/scheduler/gpu_fixture.h"

namespace trainshed::scheduler {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

// Two jobs that have settled at 6 GiB each, on a GPU of 16.
class NeighboursTest : public GpuTest {
 protected:
  void Start() {
    AddGpu("a", GiB(16));
    older_ = Submit(Undeclared("older"));
    Settle(older_, GiB(6));
    younger_ = Submit(Undeclared("younger"));
    Settle(younger_, GiB(6));
  }

  JobId older_{};
  JobId younger_{};
};

TEST_F(NeighboursTest, GrowthIsGrantedWhileThereIsRoomAndDoesNotShrinkBack) {
  Start();
  EXPECT_EQ(GpuLimitsOf(older_).room, GiB(16) - BudgetOf(younger_));
  EXPECT_EQ(GpuLimitsOf(older_).ceiling, GiB(16));
  Ask(older_, GiB(8));
  Pass(absl::Seconds(1));
  EXPECT_GE(BudgetOf(older_), GiB(8));
  EXPECT_EQ(Why(older_), "");
}

TEST_F(GpuTest, AJobThatIsPausedForHostMemoryKeepsWhatItWasGrantedOnItsGpu) {
  AddGpu("a", GiB(16));
  Submit(Declared(GiB(6)));
  Request request = Undeclared();
  request.memory.reset();
  const JobId job = Submit(request);
  Settle(job, GiB(2));
  Submit(Declared(GiB(2) - Of(job).budget));
  Ask(job, GiB(8));
  ASSERT_GE(BudgetOf(job), GiB(8));

  const Bytes edge = Of(job).budget;
  for (int second = 0; second < 60; ++second) {
    Apply(UsageReported{job, 1, edge + 1, edge + 1, edge, false, {{GiB(2), GiB(2)}}});
    ReadFor(absl::Seconds(1));
  }
  ASSERT_THAT(Why(job), HasSubstr("paused"));
  EXPECT_GE(BudgetOf(job), GiB(8));
}

TEST_F(NeighboursTest, TheOneThatGrewWaitsAndIsFirstToGetWhatComesFree) {
  Start();
  Ask(older_, GiB(12));
  EXPECT_THAT(Why(older_), HasSubstr("paused until it can have 12 GiB of memory on a"));
  Pass(absl::Hours(1));
  EXPECT_FALSE(Of(older_).stop || Of(younger_).stop);

  End(younger_);
  EXPECT_LT(BudgetOf(older_), GiB(12));
  EXPECT_EQ(GpuLimitsOf(older_).ceiling, GiB(16)) << "the guard would refuse it now";
  cards_["a"].jobs.erase(younger_);
  Read();
  EXPECT_GE(BudgetOf(older_), GiB(12));
}

TEST_F(NeighboursTest, WhatANeighbourIsGivingBackIsNotTakenForAnotherPrograms) {
  Start();
  Ask(older_, GiB(12));
  // The driver has struck it off the job's figure, and has yet to free it.
  Card& card = cards_["a"];
  card.reading.itemized = false;
  card.reading.jobs = {{older_, GiB(6)}, {younger_, GiB(1)}};
  // The worker's word comes after the driver's.
  Read();
  Tell(younger_, {GiB(1), GiB(6)});
  ReadFor(absl::Seconds(2));
  EXPECT_EQ(GpuLimitsOf(older_).ceiling, GiB(16));

  card.jobs[younger_] = GiB(1);
  Read();
  card.others = GiB(5);
  Read();
  EXPECT_EQ(FirstGpu().others, GiB(5)) << "it was seen free, so this is a newcomer's";
}

TEST_F(GpuTest, WhatOnlyTheWorkerSawAJobHoldMayBeSlowToComeBackToo) {
  Card& card = AddGpu("a", GiB(16));
  const JobId job = Submit(Capped(GiB(6)));
  Hold(job, GiB(1));
  Tell(job, {GiB(5), GiB(5)});
  card.others = GiB(4);
  Hold(job, GiB(1));
  EXPECT_EQ(FirstGpu().others, 0);
}

TEST_F(GpuTest, AnEndedProcessIsPutDownToJobsOnlyAsFarAsTheirBudgetsGo) {
  Card& card = AddGpu("a", GiB(16));
  Hold(Submit(Capped(GiB(6))), GiB(1));
  card.others = card.reading.ended = GiB(5);
  Read();
  EXPECT_EQ(FirstGpu().others, 0);
  card.others = card.reading.ended = GiB(8);
  Read();
  EXPECT_EQ(FirstGpu().others, GiB(3));
}

TEST_F(NeighboursTest, WhatAJobTookAfterTheLastReadingIsWaitedForToo) {
  Start();
  const JobId brief = Submit(Capped(GiB(3)));
  Hold(brief, GiB(1));
  cards_["a"].others = GiB(3);
  Finish(brief);
  EXPECT_EQ(GpuLimitsOf(older_).ceiling, GiB(16));
}

TEST_F(NeighboursTest, InADeadlockTheYoungestYieldsAndComesBackLarger) {
  Start();
  Ask(younger_, GiB(11));
  Ask(older_, GiB(12));
  EXPECT_FALSE(Of(older_).stop);
  ASSERT_TRUE(Of(younger_).stop);
  ObeyStop(younger_);
  EXPECT_EQ(Of(younger_).cause, Cause::kDeviceOom);
  EXPECT_THAT(Of(younger_).recovery, HasSubstr("at no cost in retries"));
  Finish(older_);
  EXPECT_GE(BudgetOf(younger_), GiB(11));
}

TEST_F(GpuTest, InADeadlockOfJobsThatCannotRerunAnAllocationIsRefusedInstead) {
  AddGpu("a", GiB(16));
  std::vector<JobId> jobs;
  for (const char* like : {"older", "younger"}) {
    Request request = Undeclared(like);
    request.retries = 0;
    Settle(jobs.emplace_back(Submit(request)), GiB(6));
  }
  for (const JobId job : jobs) Ask(job, GiB(12));
  Pass(absl::Seconds(1));
  EXPECT_FALSE(Of(jobs[0]).stop || Of(jobs[1]).stop);
  EXPECT_EQ(GpuLimitsOf(jobs[0]).ceiling, GiB(16));
  EXPECT_EQ(GpuLimitsOf(jobs[1]).ceiling, BudgetOf(jobs[1]));
  Hold(jobs[1], GiB(6));
  EXPECT_EQ(GpuLimitsOf(jobs[1]).ceiling, GiB(16));
}

TEST_F(GpuTest, APausedJobGetsWhatANeighbourHasLongLeftUntouched) {
  AddGpu("a", GiB(16));
  const JobId script = Submit(Undeclared("script"));
  const JobId training = Submit(Undeclared("training"));
  Ask(training, GiB(10));
  ReadFor(absl::Seconds(19));
  EXPECT_EQ(BudgetOf(script), GiB(12));
  ReadFor(absl::Seconds(1));
  EXPECT_EQ(BudgetOf(training), GiB(10));
  EXPECT_EQ(BudgetOf(script), GiB(6));
}

TEST_F(GpuTest, PausesThatFollowEachOtherKeepADeclaredJobOutForAMinuteAtMost) {
  AddGpu("a", GiB(16));
  std::vector<JobId> growers;
  for (const char* like : {"one", "other"}) {
    Settle(growers.emplace_back(Submit(Undeclared(like))), GiB(2));
  }
  const JobId brief = Submit(Capped(GiB(1)));
  // It never settles, so its spare memory always seems about to come free.
  Hold(Submit(Undeclared("starting")), GiB(1));
  Ask(growers[0], GiB(8));
  Finish(brief);

  const JobId job = Submit(Capped(GiB(1)));
  for (int turn = 1; turn <= 6; ++turn) {
    ASSERT_THAT(Why(job), HasSubstr("which is paused"));
    Ask(growers[turn % 2], GiB(8));
    Tell(growers[(turn + 1) % 2], {GiB(2), GiB(2)});
    Pass(absl::Seconds(10));
  }
  EXPECT_TRUE(Of(job).running);
}

TEST_F(NeighboursTest, AJobWithACheckpointDoesNotWaitForEver) {
  Start();
  Ask(older_, GiB(12), /*has_checkpoint=*/true);
  EXPECT_EQ(scheduler_.NextDeadline(), now_ + absl::Minutes(10));
  Pass(absl::Minutes(10));
  EXPECT_TRUE(Of(older_).stop);
}

TEST_F(NeighboursTest, AJobWithCollectivesIsRequeuedBeforeTheyTimeOut) {
  Start();
  Apply(UsageReported{older_, 1, MiB(1), MiB(1), 0, false, {{GiB(6), GiB(6), GiB(12)}}, true});
  Pass(kLongestCollectivePause - absl::Seconds(1));
  EXPECT_FALSE(Of(older_).stop);
  Pass(absl::Seconds(1));
  ASSERT_TRUE(Of(older_).stop);
  EXPECT_THAT(Of(older_).stop.value().summary, HasSubstr("after a pause of 5m"));
}

TEST_F(GpuTest, OnSeveralGpusAJobThatCannotRerunIsRefusedBeforeItsCollectivesTimeOut) {
  AddGpu("a", GiB(16));
  AddGpu("b", GiB(16));
  Submit(Capped(GiB(8), /*count=*/2));
  Request request = Undeclared();
  request.gpu.count = 2;
  request.retries = 0;
  const JobId job = Submit(request);
  Settle(job, GiB(4));
  Ask(job, GiB(12));
  Pass(kLongestCollectivePause);
  EXPECT_FALSE(Of(job).stop);
  EXPECT_EQ(GpuLimitsOf(job).ceiling, BudgetOf(job));
  EXPECT_LT(GpuWaitLimit(absl::InfiniteDuration(), /*on_demand=*/false, /*gpus=*/2),
            absl::Minutes(10));
}

TEST_F(GpuTest, ANewJobWaitsForANeighboursSpareMemoryButNotForItsEnd) {
  AddGpu("a", GiB(16));
  const JobId neighbour = Submit(Undeclared("neighbour"));
  Hold(neighbour, GiB(4));
  const JobId job = Submit(Undeclared("new"));
  Hold(job, GiB(1));
  EXPECT_EQ(GpuLimitsOf(job).room, GiB(4));
  EXPECT_EQ(GpuLimitsOf(job).trial_limit, GiB(16) - WithMargin(GiB(4), DeviceKind::kCuda));

  // However long it waits, it has done no work.
  for (int second = 0; second < 30; ++second) {
    Ask(job, GiB(10));
    Pass(absl::Seconds(1));
  }
  Hold(neighbour, GiB(12));
  EXPECT_EQ(GpuLimitsOf(job).trial_limit, GiB(4));
  Settle(job, GiB(1));
  Hold(job, GiB(3));
  EXPECT_EQ(GpuLimitsOf(job).trial_limit, std::nullopt);
}

TEST_F(GpuTest, ATrialIsNeitherLearnedNorKeptInALearnedBudget) {
  AddGpu("a", GiB(16));
  Teach("search", GiB(2));
  const JobId job = Submit(Undeclared("search"));
  const Bytes learned = BudgetOf(job);
  Ask(job, GiB(14));
  Hold(job, GiB(14));
  Settle(job, GiB(1));
  EXPECT_EQ(BudgetOf(job), learned);
  Finish(job, {.gpu_peak = GiB(1)});
  EXPECT_EQ(BudgetOf(Submit(Undeclared("search"))), learned);
}

TEST_F(GpuTest, OneRunOfASweepThatFindsTooLittleRoomTeachesTheRest) {
  AddGpu("a", GiB(16));
  const JobId neighbour = Submit(Capped(GiB(11)));
  const JobId first = Submit(Undeclared("sweep"));
  const JobId second = Submit(Undeclared("sweep"));
  Finish(first, {.cause = Cause::kDeviceOom, .gpu_needed = GiB(7)});
  EXPECT_EQ(Of(second).attempts, 0);
  Finish(neighbour);
  EXPECT_GE(BudgetOf(first), GiB(7));
  EXPECT_EQ(GpuLimitsOf(first).trial_limit, std::nullopt) << "a refusal would only kill it again";
}

TEST_F(GpuTest, WhatWasGuessedAfterAShortfallIsGivenBackOnceTheJobSettles) {
  AddGpu("a", GiB(16));
  const JobId neighbour = Submit(Capped(GiB(10)));
  const JobId job = Submit(Undeclared("new"));
  Finish(job, {.cause = Cause::kDeviceOom, .gpu_needed = GiB(7)});
  Finish(neighbour);
  EXPECT_GE(BudgetOf(job), GiB(9));
  Hold(job, GiB(2));
  Pass(absl::Minutes(1));
  Hold(job, GiB(2));
  EXPECT_EQ(BudgetOf(job), WithMargin(GiB(7), DeviceKind::kCuda));
}

TEST_F(GpuTest, OnACrowdedGpuANewJobWaitsForALargerGapButNotForEver) {
  AddGpu("a", GiB(16));
  Submit(Capped(GiB(11)));
  const JobId brief = Submit(Capped(GiB(5)));
  Hold(brief, GiB(5));
  const JobId job = Submit(Undeclared("new"));
  for (int more = 0; more < 8; ++more) Submit(Capped(GiB(16)));
  Finish(brief);
  EXPECT_THAT(Why(job), HasSubstr("waiting for 6.4 GiB"));
  Pass(absl::Minutes(10));
  Read();
  EXPECT_EQ(BudgetOf(job), GiB(5));
}

TEST_F(NeighboursTest, WhatBypassesTheGuardIsCoveredIfItFitsAndStoppedIfNot) {
  Start();
  Hold(older_, GiB(8));
  EXPECT_GE(BudgetOf(older_), GiB(8));
  cards_["a"].jobs[older_] = GiB(10);
  Tell(older_, {.used = GiB(10), .peak = GiB(10), .escaped = true});
  ASSERT_TRUE(Of(older_).stop);
  EXPECT_THAT(Of(older_).stop.value().summary, HasSubstr("the guard did not see"));
  EXPECT_FALSE(Of(younger_).stop);
}

TEST_F(NeighboursTest, IfAnotherProgramEatsTheHeadroomOnlyTheYoungestGoes) {
  Start();
  cards_["a"].others = GiB(4) + MiB(200);
  Read();
  EXPECT_FALSE(Of(younger_).stop) << "one reading is no proof";
  ReadFor(absl::Seconds(2));
  ASSERT_TRUE(Of(younger_).stop);
  EXPECT_THAT(Of(younger_).stop.value().summary, HasSubstr("blender"));
  End(younger_, {.cause = Cause::kCancelled, .obeyed_stop = true});
  ReadFor(absl::Seconds(2));
  EXPECT_FALSE(Of(older_).stop) << "the memory is about to come back";
}

TEST_F(NeighboursTest, AJobThatDiesOfARefusalGetsWhatItNeededNextTime) {
  Start();
  Finish(younger_, {.cause = Cause::kDeviceOom, .gpu_needed = GiB(14)});
  EXPECT_FALSE(Of(younger_).running);
  Finish(older_);
  EXPECT_GE(BudgetOf(younger_), GiB(14));
}

TEST_F(GpuTest, WhatNoGpuCouldGiveHalvesTheMicrobatchAndThenFails) {
  AddGpu("a", GiB(12));
  const JobId job = Submit(Undeclared(), /*microbatch=*/2);
  Finish(job, {.cause = Cause::kDeviceOom, .gpu_needed = GiB(20)});
  EXPECT_EQ(Of(job).microbatch, 1);
  Finish(job, {.cause = Cause::kDeviceOom, .gpu_needed = GiB(14)});
  EXPECT_EQ(Of(job).recovery, "Not retried: it needs 14 GiB, and can be given 12 GiB at most.");
}

TEST_F(GpuTest, ARefusalOnTheSmallerOfTwoGpusAsksForNoMoreThanWasRefused) {
  AddGpu("large", GiB(16));
  Card& small = AddGpu("small", GiB(8));
  small.others = MiB(300);
  Read();
  Request request = Undeclared();
  request.gpu.count = 2;
  const JobId job = Submit(request);
  Finish(job, {.cause = Cause::kDeviceOom, .gpu_needed = GiB(7)});
  EXPECT_EQ(Of(job).attempts, 2);
}

TEST_F(GpuTest, ADeclaredCapNeverGrows) {
  AddGpu("a", GiB(12));
  const JobId job = Submit(Capped(GiB(2)));
  EXPECT_EQ(GpuLimitsOf(job).ceiling, GiB(2));
  Finish(job, {.cause = Cause::kDeviceOom, .gpu_needed = GiB(3)});
  EXPECT_THAT(Of(job).recovery, HasSubstr("2 GiB is a hard cap"));
}

TEST_F(GpuTest, AJobWhoseMemoryAnotherProgramTookWaitsForIt) {
  Card& card = AddGpu("a", GiB(12));
  const JobId job = Submit(Capped(GiB(8)));
  card.others = GiB(7);
  Read();
  Finish(job, {.cause = Cause::kDeviceOom});
  EXPECT_THAT(Why(job), HasSubstr("blender"));
}

TEST_F(GpuTest, AFaultIsRetriedOnAnotherGpuEvenIfThatMeansWaiting) {
  AddGpu("a", GiB(8));
  AddGpu("b", GiB(8));
  const JobId job = Submit(Capped(GiB(8)));
  const JobId other = Submit(Capped(GiB(8)));
  Finish(job, {.cause = Cause::kDeviceFault});
  EXPECT_FALSE(Of(job).running);
  Finish(other);
  EXPECT_EQ(GpuOf(job), GpuOf(other));
}

TEST_F(GpuTest, OnlyUnlikeJobsFaultingInARowTakeAGpuOutOfServiceAndOnlyForAWhile) {
  AddGpu("a", GiB(8));
  const auto fault = [&](const char* like) {
    Request request = Capped(GiB(1));
    request.profile_key = like;
    request.retries = 0;
    Finish(Submit(request), {.cause = Cause::kDeviceFault});
  };
  for (const char* like : {"buggy", "buggy", "buggy", "second"}) fault(like);
  Teach("sound", GiB(1));
  for (const char* like : {"third", "fourth", "fifth"}) fault(like);
  const JobId job = Submit(Capped(GiB(1)));
  EXPECT_THAT(Why(job), HasSubstr("3 different jobs in a row faulted on it"));
  Pass(absl::Minutes(15));
  Read();
  EXPECT_TRUE(Of(job).running);
}

TEST_F(GpuTest, CausesThatOnlyAGpuHasFallBackToTheCpuIfAllowed) {
  AddGpu("a", GiB(8));
  for (const Cause cause :
       {Cause::kKernelUnavailable, Cause::kDevicePlacement, Cause::kDriverMismatch}) {
    Request request = Capped(GiB(1));
    const JobId strict = Submit(request);
    Finish(strict, {.cause = cause});
    EXPECT_EQ(Of(strict).ending, Ending::kFailed);

    request.gpu.fallback_cpu = true;
    const JobId job = Submit(request);
    Finish(job, {.cause = cause});
    EXPECT_TRUE(Of(job).running);
    EXPECT_THAT(Of(job).gpus, IsEmpty());
    Finish(job, {.cause = cause});
    EXPECT_EQ(Of(job).ending, Ending::kFailed);
  }
}

TEST_F(GpuTest, ARepeatedCrashIsSaidNotToBeMemory) {
  AddGpu("a", GiB(8));
  const JobId job = Submit(Undeclared());
  for (int attempt = 0; attempt < 2; ++attempt) {
    Hold(job, GiB(1));
    Finish(job, {.cause = Cause::kNativeCrash, .signature = "check"});
  }
  EXPECT_THAT(Of(job).recovery, HasSubstr("; memory is not the reason"));
  EXPECT_THAT(Of(job).recovery, HasSubstr("1 GiB on its GPU"));
}

TEST_F(GpuTest, AJobWhoseGpuIsGoneAfterARestartIsStillAccountedFor) {
  const Job job{.id = JobId{1},
                .request = Capped(GiB(1)),
                .history = {.attempts = 1},
                .attempt = Attempt{{{.budget = MiB(64)}, {"gone", DeviceKind::kCuda, GiB(1)}}}};
  Scheduler restarted({}, HostPoolOf({.total = GiB(9)}), {job}, {}, now_);
  EXPECT_THAT(restarted.Apply({}, now_), IsEmpty());
  restarted.Apply({AttemptGone{job.id, 1, {.cause = Cause::kDeviceFault}}}, now_);
  EXPECT_THAT(restarted.WaitReason(job.id), HasSubstr("gone is out of service"));
}

}  // namespace
}  // namespace trainshed::scheduler
