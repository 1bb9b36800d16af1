// The queue always moves: every pause ends, and no job that waits holds back one that fits.
#include "gmock/gmock.h"
#include "scheduler/queue.h"
#include "tests/scheduler/gpu_fixture.h"

namespace trainshed::scheduler {
namespace {

using testing::HasSubstr;

using PauseTest = SchedulerTest;

TEST_F(PauseTest, ALeakBesideAnIdleJobFailsAndNamesTheHolder) {
  const JobId idle = Submit(Declared(MiB(32)));
  const JobId leak = Submit();
  GrowTo(leak, GiB(100));
  const JobId hello = Submit(Declared(MiB(16)));
  EXPECT_EQ(scheduler_.NextDeadline(), now_ + absl::Minutes(10));
  Pass(absl::Minutes(10));
  Obey(leak);
  EXPECT_EQ(Of(leak).ending, Ending::kFailed);
  EXPECT_THAT(Of(leak).summary, HasSubstr("while job 1 holds 32 MiB"));
  EXPECT_TRUE(Of(hello).running && !Of(idle).stop);
}

TEST_F(PauseTest, BesideAJobAtWorkItIsRequeuedAndDoesNotWaitForTheWholeHost) {
  Submit(Declared(MiB(32)));
  const JobId worker = Submit(Declared(GiB(1)));
  const JobId grower = Submit();
  GrowTo(grower, GiB(100));
  Pass(absl::Minutes(9));
  KeepBusy(worker);
  Pass(absl::Minutes(1));
  EXPECT_TRUE(Of(grower).stop->graceful);
  EXPECT_THAT(Of(grower).stop->summary, HasSubstr("most of all job 2"));
  // It has saved, and exited with 0.
  End(grower, {.peak = Of(grower).budget, .obeyed_stop = true});
  EXPECT_EQ(Of(grower).ending, std::nullopt);
  End(worker);
  Pass(absl::Minutes(1));
  EXPECT_EQ(Of(grower).attempts, 2);
  EXPECT_EQ(Of(grower).budget, GiB(8) - MiB(32));
}

TEST_F(PauseTest, UnsavedWorkIsWaitedOnForAsLongAsItTookUnlessOthersWait) {
  const JobId grower = Submit();
  Submit(Declared(GiB(6)));
  PauseAfter(grower, absl::Hours(5));
  EXPECT_EQ(scheduler_.NextDeadline(), now_ + absl::Hours(5));
  Submit(Declared(GiB(1)));
  EXPECT_EQ(scheduler_.NextDeadline(), now_ + absl::Minutes(30));
}

TEST_F(PauseTest, GraceIsCutShortOnceTheMachineRunsLow) {
  const JobId grower = Submit();
  Submit(Declared(GiB(6)));
  Pause(grower);
  Pass(absl::Minutes(10));
  EXPECT_TRUE(Of(grower).stop->graceful);
  EXPECT_EQ(Why(grower), "stopping: host memory ran short");
  OthersHold(GiB(7) - MiB(100));
  EXPECT_FALSE(Of(grower).stop->graceful);
}

TEST_F(PauseTest, AKernelThatGaveUpComesBackAtOnceInWhatIsFree) {
  Submit(Declared(GiB(6)));
  const JobId kernel = Submit({.on_demand = true});
  PauseAfter(kernel, absl::Hours(100));
  Pass(absl::Minutes(10));
  Obey(kernel);
  Apply(WakeRequested{kernel});
  EXPECT_EQ(Of(kernel).attempts, 2);
  EXPECT_EQ(Of(kernel).budget, GiB(2));
}

TEST_F(PauseTest, NoOwnerGrowsPastTheirQuota) {
  Apply(QuotaChanged{"ann", {.host = GiB(4)}});
  const JobId other = Submit({.memory = Cap{GiB(1), GiB(1)}, .owner = "ann"});
  const JobId grower = Submit({.owner = "ann"});
  GrowTo(grower, GiB(100));
  EXPECT_EQ(Of(grower).budget, GiB(3));
  EXPECT_THAT(Why(grower), HasSubstr("its owner's quota is 4 GiB"));
  EXPECT_TRUE(Of(Submit({.memory = Cap{MiB(4000), MiB(4000)}, .owner = "ben"})).running);
  End(other);
  GrowTo(grower, GiB(100));
  Obey(grower);
  EXPECT_THAT(Of(grower).summary, HasSubstr("it reached 4 GiB, and its owner's quota is 4 GiB"));
}

TEST_F(PauseTest, UnpackingIsNotTakenForASmallJob) {
  const JobId job = Submit();
  for (int minute = 0; minute < 3; ++minute) {
    Apply(UsageReported{.job = job, .attempt = 1, .phase = Phase::kPreparing});
    Pass(absl::Minutes(1));
  }
  EXPECT_EQ(Of(job).budget, GiB(2));
}

TEST_F(PauseTest, OnlyAReportWithNewsCallsForADecision) {
  const JobId job = Submit();
  EXPECT_FALSE(scheduler_.Note({job, 1, GiB(1), GiB(1)}, now_));
  EXPECT_EQ(scheduler_.Devices().front().used, GiB(1));
  EXPECT_TRUE(scheduler_.Note({job, 1, MiB(2000), MiB(2000)}, now_));
  EXPECT_FALSE(scheduler_.Note({job, 1, MiB(2000), MiB(2000)}, now_));
  EXPECT_TRUE(scheduler_.Note({job, 1, MiB(2000), MiB(2000), /*paused_at=*/GiB(2)}, now_));
}

class PassingTest : public GpuTest {
 protected:
  // Runs many short jobs, one after another, and returns whether each started at once.
  bool AllPass(const Request& request) {
    for (int count = 0; count < 3 * kMaxPasses; ++count) {
      const JobId job = Submit(request);
      if (!Of(job).running) return false;
      Pass(absl::Seconds(1));
      Finish(job);
    }
    return true;
  }
};

TEST_F(PassingTest, AJobThatALongLivedOneKeepsOutHoldsNobodyBack) {
  const JobId holder = Submit(Declared(MiB(32)));
  const JobId whole = Submit(Declared(GiB(8)));
  EXPECT_TRUE(AllPass(Declared(MiB(16))));
  End(holder);
  EXPECT_TRUE(Of(whole).running);
}

TEST_F(PassingTest, NorDoesOneThatItKeepsOverItsOwnersQuota) {
  Apply(QuotaChanged{"", {.host = GiB(4)}});
  Submit(Declared(MiB(32)));
  Submit(Declared(GiB(4)));
  EXPECT_TRUE(AllPass(Declared(MiB(16))));
}

TEST_F(PassingTest, NorDoesOneThatWantsTheGpuOfAKernelToItself) {
  AddGpu("a", GiB(8));
  Request kernel = Undeclared();
  kernel.on_demand = true;
  Submit(kernel);
  Request exclusive = Capped(GiB(1));
  exclusive.gpu.exclusive = true;
  Submit(exclusive);
  EXPECT_TRUE(AllPass(Capped(GiB(1))));
}

TEST_F(PassingTest, NorDoesOneThatIsPausedUntilANeighbourEnds) {
  AddGpu("a", GiB(8));
  Submit(Capped(GiB(4)));
  const JobId grower = Submit(Undeclared());
  Settle(grower, GiB(1));
  Ask(grower, GiB(6));
  EXPECT_TRUE(AllPass(Capped(GiB(1))));
  EXPECT_THAT(Why(grower), HasSubstr("paused"));
}

TEST_F(PassingTest, LongJobsThatKeepComingCannotStarveALargeOne) {
  JobId running = Submit(Declared(GiB(2)));
  const JobId large = Submit(Declared(GiB(7)));
  for (int count = 0; count <= kMaxPasses && !Of(large).running; ++count) {
    Pass(absl::Hours(3));
    KeepBusy(running);
    End(std::exchange(running, Submit(Declared(GiB(2)))));
  }
  EXPECT_TRUE(Of(large).running);
}

TEST_F(PassingTest, AJobThatFitsIsFoundBehindAnyNumberThatDoNot) {
  Submit(Declared(MiB(32)));
  for (size_t count = 0; count < 5 * kLookAhead; ++count) Submit(Declared(GiB(8)));
  const JobId first = Submit(Declared(GiB(5)));
  const JobId second = Submit(Declared(GiB(5)));
  for (int count = 0; count < 5; ++count) Pass(absl::Milliseconds(250));
  EXPECT_TRUE(Of(first).running);
  End(first);
  for (int count = 0; count < 5; ++count) Pass(absl::Milliseconds(250));
  EXPECT_TRUE(Of(second).running);
}

TEST_F(PassingTest, AFirstGuessGivesWayOnTheHostAndOnAGpu) {
  AddGpu("a", GiB(16));
  Submit(Capped(GiB(14)));
  const JobId on_gpu = Submit(Undeclared());
  Submit(Declared(GiB(8) - MiB(300)));
  const JobId on_host = Submit();
  EXPECT_FALSE(Of(on_gpu).running || Of(on_host).running);
  Pass(absl::Minutes(1));
  EXPECT_EQ(Of(on_host).budget, MiB(236));
  End(on_host);
  Pass(absl::Minutes(9));
  EXPECT_EQ(BudgetOf(on_gpu), GiB(2));
}

TEST_F(PassingTest, NoJobMayWaitForAKernelToSucceed) {
  const JobId kernel = Submit({.on_demand = true});
  EXPECT_THAT(scheduler_.CheckFits({.after = {kernel}}).message(), HasSubstr("never succeeds"));
}

TEST_F(PassingTest, AJobThatFailsForGpuMemoryNamesWhoHadIt) {
  AddGpu("a", GiB(8));
  Submit(Capped(GiB(4)));
  Request request = Undeclared();
  request.retries = 0;
  const JobId job = Submit(request);
  Finish(job, {.cause = Cause::kDeviceOom, .gpu_needed = GiB(6)});
  EXPECT_THAT(Of(job).recovery, HasSubstr("job 1 holds 4 GiB"));
}

}  // namespace
}  // namespace trainshed::scheduler
