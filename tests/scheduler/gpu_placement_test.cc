// Which GPU a job gets, when, and with what budget.
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/scheduler/gpu_fixture.h"

namespace trainshed::scheduler {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

TEST_F(GpuTest, WithNoGpuAJobThatDoesNotInsistJustRuns) {
  const JobId job = Submit(Undeclared());
  EXPECT_TRUE(Of(job).running);
  EXPECT_THAT(Of(job).gpus, IsEmpty());
  EXPECT_EQ(Of(job).placement, "");
}

TEST_F(GpuTest, ARequestThatCanNeverFitIsRefusedWithTheNumbers) {
  const auto why = [&](const Request& request) {
    return std::string(scheduler_.CheckFits(request).message());
  };
  EXPECT_THAT(why(Capped(GiB(1))), HasSubstr("asks for 1 GPU, and the server has none"));
  AddGpu("a", GiB(16));
  AddGpu("b", GiB(8));
  AddGpu("c", GiB(12), DeviceKind::kHip);
  EXPECT_EQ(why(Capped(GiB(16))), "");
  EXPECT_THAT(why(Capped(GiB(17))), HasSubstr("17 GiB on a GPU, and jobs can have at most 16 GiB"));
  EXPECT_THAT(why(Capped(GiB(9), 2)), HasSubstr("each of 2 GPUs, and jobs can have at most 8 GiB"));
  EXPECT_THAT(why(Capped(GiB(1), 3)), HasSubstr("3 GPUs, and the server has 2 of one kind"));
}

TEST_F(GpuTest, FallbackTakesAJobThatNoGpuCould) {
  AddGpu("a", GiB(8));
  Request request = Capped(GiB(9));
  request.gpu.fallback_cpu = true;
  ASSERT_TRUE(scheduler_.CheckFits(request).ok());
  const JobId job = Submit(request);
  EXPECT_THAT(Of(job).gpus, IsEmpty());
  EXPECT_THAT(Of(job).placement, HasSubstr("It runs on the CPU: it asks for 9 GiB"));
}

TEST_F(GpuTest, AnEnvironmentIsMadeWithoutAGpuAndCostsNoAttempt) {
  AddGpu("a", GiB(8));
  const JobId holder = Submit(Capped(GiB(8)));
  Request request = Capped(GiB(8));
  request.has_environment = true;
  const JobId job = Submit(request);
  ASSERT_TRUE(Of(job).running);
  EXPECT_THAT(Of(job).gpus, IsEmpty());
  End(job);
  EXPECT_FALSE(Of(job).running);
  EXPECT_EQ(Of(job).ending, std::nullopt);
  Finish(holder);
  EXPECT_EQ(GpuOf(job), "a");
  EXPECT_EQ(Of(job).attempts, 1);
}

TEST_F(GpuTest, AJobThatEndsWhileItsEnvironmentIsMadeNeverGetsAGpu) {
  AddGpu("a", GiB(8));
  Request request = Capped(GiB(8));
  request.has_environment = true;
  const JobId failing = Submit(request);
  End(failing, {.cause = Cause::kMissingDependency});
  EXPECT_EQ(Of(failing).ending, Ending::kFailed);
  const JobId cancelled = Submit(request);
  Apply(CancelRequested{cancelled});
  End(cancelled);
  EXPECT_EQ(Of(cancelled).ending, Ending::kCancelled);
}

TEST_F(GpuTest, AnIdleGpuComesFirstAndThenTheTightestFit) {
  AddGpu("a", GiB(16));
  AddGpu("b", GiB(16));
  const JobId small = Submit(Capped(GiB(2)));
  const JobId large = Submit(Capped(GiB(10)));
  EXPECT_NE(GpuOf(small), GpuOf(large));
  EXPECT_EQ(GpuOf(Submit(Capped(GiB(5)))), GpuOf(large));
}

TEST_F(GpuTest, SeveralGpusComeAllAtOnceAndOfOneKind) {
  AddGpu("a", GiB(8));
  AddGpu("b", GiB(8));
  AddGpu("c", GiB(9), DeviceKind::kHip);
  const JobId first = Submit(Capped(GiB(6)));
  const JobId pair = Submit(Capped(GiB(6), 2));
  EXPECT_FALSE(Of(pair).running);
  EXPECT_THAT(Why(pair), HasSubstr("it needs 2 GPUs at once, and 1 could take it now"));
  EXPECT_EQ(scheduler_.Devices().at(2).charged, 0);
  Finish(first);
  EXPECT_THAT(Of(pair).gpus, SizeIs(2));
}

TEST_F(GpuTest, AnExclusiveJobNeitherJoinsNorIsJoined) {
  AddGpu("a", GiB(16));
  Request request = Undeclared();
  request.gpu.exclusive = true;
  const JobId first = Submit(Capped(GiB(1)));
  const JobId exclusive = Submit(request);
  EXPECT_THAT(Why(exclusive), HasSubstr("a GPU to itself"));
  Finish(first);
  Settle(exclusive, GiB(1));
  EXPECT_EQ(BudgetOf(exclusive), GiB(16));
  EXPECT_THAT(Why(Submit(Capped(GiB(1)))), HasSubstr("job 2 has a to itself"));
}

TEST_F(GpuTest, ASaturatedGpuTakesNoMoreWork) {
  Card& card = AddGpu("a", GiB(16));
  const JobId first = Submit(Capped(GiB(1)));
  card.reading.utilization_percent = 100;
  ReadFor(absl::Seconds(10));
  const JobId second = Submit(Capped(GiB(1)));
  EXPECT_THAT(Why(second), HasSubstr("% busy"));
  Finish(first);
  EXPECT_TRUE(Of(second).running);
}

TEST_F(GpuTest, ADisplayGpuRunsOneJobThatComputesAndIsChosenLast) {
  Card& card = AddGpu("a", GiB(16));
  Teach("script", 0);
  card.reading.display = true;
  card.reading.max_jobs = 1;
  AddGpu("b", GiB(16));
  EXPECT_EQ(GpuOf(Submit(Capped(GiB(16)))), "b");
  EXPECT_EQ(GpuOf(Submit(Capped(GiB(1)))), "a");
  EXPECT_THAT(Why(Submit(Capped(GiB(1)))), HasSubstr("drives a display"));
  EXPECT_TRUE(Of(Submit(Undeclared("script"))).running);
}

TEST_F(GpuTest, OpenNotebooksKeepNeitherEachOtherNorATrainingRunOffADesktopsGpu) {
  AddGpu("a", GiB(8)).reading.max_jobs = 1;
  Read();
  Request kernel = Undeclared("kernel");
  kernel.on_demand = true;
  Submit(kernel);
  Submit(kernel);
  const JobId training = Submit(Undeclared());
  EXPECT_EQ(BudgetOf(training), GiB(6));
  Settle(training, GiB(4));
  EXPECT_TRUE(Of(Submit(kernel)).running);
}

TEST_F(GpuTest, AJobThatHasNotTouchedItsGpuHasNotSettled) {
  AddGpu("a", GiB(16));
  const JobId job = Submit(Undeclared());
  const Bytes generous = BudgetOf(job);
  Settle(job, 0);
  EXPECT_EQ(BudgetOf(job), generous);
  Settle(job, GiB(3));
  EXPECT_GT(BudgetOf(job), GiB(3));
  EXPECT_LT(BudgetOf(job), GiB(3) + MiB(256));
}

TEST_F(GpuTest, AJobSettlesOnlyOnceTheDriverHasShownItsContext) {
  Card& card = AddGpu("a", GiB(16));
  const JobId job = Submit(Undeclared("sweep"));
  const Bytes generous = BudgetOf(job);
  Pass(absl::Seconds(1));
  Tell(job, {GiB(3), GiB(3)});
  Pass(absl::Seconds(20));
  Tell(job, {GiB(3), GiB(3)});
  EXPECT_EQ(BudgetOf(job), generous);

  const Bytes with_context = GiB(3) + MiB(520);
  card.jobs[job] = with_context;
  Read();
  Tell(job, {GiB(3), GiB(3)});
  EXPECT_LT(BudgetOf(job), generous);
  EXPECT_GT(BudgetOf(job), with_context);
  EXPECT_GT(BudgetOf(Submit(Undeclared("sweep"))), with_context);
}

TEST_F(GpuTest, ASweepLearnsFromItsFirstRunBeforeThatEnds) {
  AddGpu("a", GiB(16));
  std::vector<JobId> sweep(12);
  for (JobId& job : sweep) job = Submit(Undeclared("sweep"));
  ASSERT_EQ(scheduler_.running_count(), 2);
  Settle(sweep[0], GiB(3));
  Settle(sweep[1], GiB(3));
  EXPECT_EQ(scheduler_.running_count(), 5);
  EXPECT_EQ(Of(sweep[4]).gpus.at(0).source, BudgetSource::kLearned);
}

TEST_F(GpuTest, WhatWasLearnedOnOneVendorSaysNothingOfTheOther) {
  AddGpu("a", GiB(16));
  Teach("train", GiB(3));
  AddGpu("b", GiB(16), DeviceKind::kHip);
  Request request = Undeclared("train");
  request.gpu.kinds.erase(DeviceKind::kCuda);
  EXPECT_EQ(Of(Submit(request)).gpus.at(0).source, BudgetSource::kFirstRun);
}

TEST_F(GpuTest, AKnownPeakKeepsAJobOffASmallerGpu) {
  AddGpu("large", GiB(40));
  Teach("train", GiB(20));
  AddGpu("small", GiB(16));
  Submit(Capped(GiB(30)));
  EXPECT_THAT(Why(Submit(Undeclared("train"))), HasSubstr("of memory on large"));
}

TEST_F(GpuTest, AJobWaitsForAnotherProgramAndNamesIt) {
  Card& card = AddGpu("a", GiB(8) - kHeadroom);
  card.others = GiB(7) + MiB(512);
  Read();
  const JobId job = Submit(Undeclared());
  EXPECT_THAT(Why(job), HasSubstr("other programs hold 7.5 GiB, most of all blender (pid 9)"));
  card.others = 0;
  Read();
  EXPECT_TRUE(Of(job).running);
}

TEST_F(GpuTest, MemoryIsHandedOutOnlyOnceALaterReadingShowsItFree) {
  Card& card = AddGpu("a", GiB(8));
  const GpuReading from_before = ReadingOf(card);
  const JobId first = Submit(Capped(GiB(6)));
  const JobId second = Submit(Capped(GiB(6)));
  Hold(first, GiB(6));
  Pass(absl::Seconds(1));
  End(first);
  Apply(GpuMeasured{from_before});
  card.jobs.clear();
  card.others = GiB(6);
  ReadFor(absl::Seconds(5));
  EXPECT_THAT(Why(second), HasSubstr("6 GiB of an ended job is not free yet"));
  card.others = 0;
  Read();
  EXPECT_TRUE(Of(second).running);
}

TEST_F(GpuTest, WithoutFiguresForProcessesAJobIsNotChargedTwice) {
  Card& card = AddGpu("a", GiB(16));
  card.reading.itemized = false;
  card.others = GiB(2);
  Read();
  const JobId job = Submit(Capped(GiB(8)));
  // The driver's figure comes before the worker's, and includes a context.
  card.jobs[job] = GiB(5) + MiB(400);
  Read();
  EXPECT_EQ(FirstGpu().others, GiB(2));
  Tell(job, {GiB(7), GiB(7)});
  Read();
  EXPECT_EQ(FirstGpu().others, GiB(2));
  card.jobs[job] = GiB(7) + MiB(400);
  ReadFor(absl::Seconds(2));
  EXPECT_EQ(FirstGpu().offered - FirstGpu().charged, GiB(6));
  card.others = GiB(6);
  Read();
  EXPECT_GT(FirstGpu().others, GiB(5));
}

TEST_F(GpuTest, AGpuOutOfServiceKeepsOnlyJobsThatNeedOneWaiting) {
  Card& card = AddGpu("a", GiB(16));
  Teach("train", GiB(3));
  card.reading.trouble = "its driver hangs";
  Read();
  const JobId known = Submit(Undeclared("train"));
  EXPECT_EQ(Why(known), "waiting for a GPU: a is out of service: its driver hangs");
  EXPECT_THAT(Of(Submit(Undeclared("new"))).placement, HasSubstr("out of service"));
  card.reading.trouble.clear();
  Read();
  EXPECT_EQ(GpuOf(known), "a");
}

TEST_F(GpuTest, ALongLineForTheGpuHidesNoCpuJob) {
  AddGpu("a", GiB(8));
  for (int i = 0; i < 300; ++i) Submit(Capped(GiB(8)));
  EXPECT_TRUE(Of(Submit(Declared(MiB(64)))).running);
}

TEST_F(GpuTest, SmallJobsDoNotStarveOneThatNeedsEveryGpu) {
  AddGpu("a", GiB(8));
  AddGpu("b", GiB(8));
  std::deque<JobId> small = {Submit(Capped(GiB(2))), Submit(Capped(GiB(2)))};
  const JobId large = Submit(Capped(GiB(7), 2));
  for (int round = 0; round < 12 && !Of(large).running; ++round) {
    small.push_back(Submit(Capped(GiB(2))));
    Finish(small.front());
    small.pop_front();
  }
  EXPECT_TRUE(Of(large).running);
}

TEST_F(GpuTest, ANumberThatCouldBeAPlaceInTheJobsListIsAtThatPlace) {
  for (int number = 0; number < 5; ++number) {
    AddGpu(absl::StrCat(number), GiB(8)).reading.number = number;
  }
  Read();
  const JobId first = Submit(Capped(GiB(8)));
  ASSERT_EQ(GpuOf(first), "0");
  EXPECT_THAT(
      Of(Submit(Capped(GiB(8), /*count=*/3))).gpus,
      testing::ElementsAre(testing::Field(&Share::device, "3"), testing::Field(&Share::device, "1"),
                           testing::Field(&Share::device, "2")));
}

TEST_F(GpuTest, JobsWaitForADriverThatIsStartingAndThenOnlyIfTheyCanFit) {
  Apply(GpusSearched{{.pending = true}});
  const JobId any = Submit(Undeclared());
  const JobId two = Submit(Capped(GiB(1), /*count=*/2));
  EXPECT_THAT(Why(any), HasSubstr("its driver is still starting"));
  EXPECT_TRUE(scheduler_.CheckFits(Capped(GiB(1))).ok());
  EXPECT_TRUE(Of(Submit(Declared(GiB(1)))).running);
  AddGpu("a", GiB(8));
  Apply(GpusSearched{});
  EXPECT_EQ(GpuOf(any), "a");
  EXPECT_EQ(Of(two).ending, Ending::kFailed);
  EXPECT_THAT(Of(two).summary, HasSubstr("it asks for 2 GPUs, and the server has 1"));
}

TEST_F(GpuTest, ManagedMemoryIsNotCountedAgainAsAnotherProgramsMemory) {
  Card& card = AddGpu("a", GiB(16));
  const JobId job = Submit(Undeclared());
  card.jobs[job] = GiB(10);
  Tell(job, {GiB(10), GiB(10)});
  GpuReading reading = ReadingOf(card);
  reading.itemized = false;
  reading.jobs[job] = MiB(500);
  Apply(GpuMeasured{reading});
  EXPECT_EQ(FirstGpu().others, 0);
  EXPECT_EQ(FirstGpu().used, GiB(10));
}

}  // namespace
}  // namespace trainshed::scheduler
