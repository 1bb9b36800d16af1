// GPU memory that moves to the host and back.
#include "gmock/gmock.h"
#include "tests/scheduler/gpu_fixture.h"

namespace trainshed::scheduler {
namespace {

using testing::HasSubstr;

class ParkingTest : public GpuTest {
 protected:
  ParkingTest() {
    AddGpu("a", GiB(4)).reading.park_obstacle.clear();
    Read();
  }

  void Say(JobId job, bool parked, std::string obstacle = "", Bytes size = GiB(3)) {
    const Bytes held = parked ? 0 : size;
    parked ? void(cards_.at("a").jobs.erase(job)) : void(cards_.at("a").jobs[job] = held);
    Apply(UsageReported{.job = job,
                        .attempt = Of(job).attempts,
                        .used = MiB(1),
                        .gpus = {{held, GiB(3)}},
                        .parked = parked,
                        .park_obstacle = std::move(obstacle)});
    ReadFor(absl::Seconds(1));
  }

  JobId StartPreemptible(Bytes size = GiB(3)) {
    Request request = Capped(GiB(3));
    request.preemptible = true;
    const JobId job = Submit(request);
    Say(job, /*parked=*/false, "", size);
    return job;
  }

  JobId SubmitUrgent() {
    Request request = Capped(GiB(3));
    request.priority = 1;
    return Submit(request);
  }

  std::optional<ParkStep> StepOf(JobId job) {
    return Of(job).parking ? std::optional(Of(job).parking->step) : std::nullopt;
  }
  Bytes HostCharge() const { return scheduler_.Devices().front().charged; }
};

TEST_F(ParkingTest, EachSideIsReservedBeforeTheMemoryMovesAndReleasedAfter) {
  const JobId low = StartPreemptible();
  const JobId urgent = SubmitUrgent();
  EXPECT_EQ(StepOf(low), ParkStep::kLeaving);
  EXPECT_GE(HostCharge(), GiB(3));
  EXPECT_FALSE(Of(urgent).running);

  Say(low, /*parked=*/true);
  EXPECT_TRUE(Of(urgent).running);
  EXPECT_THAT(Why(low), HasSubstr("parked to make way"));

  Finish(urgent);
  EXPECT_EQ(StepOf(low), ParkStep::kReturning);
  EXPECT_EQ(FirstGpu().charged, GiB(3));
  EXPECT_GE(HostCharge(), GiB(3));
  Say(low, /*parked=*/false);
  EXPECT_EQ(HostCharge(), MiB(64));
  EXPECT_EQ(Of(low).attempts, 1);
  EXPECT_FALSE(Of(low).stop);
}

TEST_F(ParkingTest, ItComesBackBeforeOtherJobsOfItsPriorityButAfterUrgentOnes) {
  const JobId low = StartPreemptible();
  const JobId peer = Submit(Capped(GiB(3)));
  const JobId first = SubmitUrgent();
  const JobId second = SubmitUrgent();
  Say(low, /*parked=*/true);
  Finish(first);
  EXPECT_TRUE(Of(second).running);
  Finish(second);
  EXPECT_EQ(StepOf(low), ParkStep::kReturning);
  EXPECT_FALSE(Of(peer).running);
}

TEST_F(ParkingTest, AParkThatFailsBecomesARequeueThatSaysWhy) {
  const JobId low = StartPreemptible();
  const JobId urgent = SubmitUrgent();
  Say(low, /*parked=*/false, "parking it failed (busy)");
  ASSERT_TRUE(Of(low).stop);
  EXPECT_THAT(Of(low).stop->summary, HasSubstr("not parked, as parking it failed (busy)"));
  EXPECT_EQ(HostCharge(), MiB(64));
  ObeyStop(low);
  EXPECT_TRUE(Of(urgent).running);
  EXPECT_THAT(Of(low).recovery, HasSubstr("at no cost in retries"));
}

TEST_F(ParkingTest, WithoutHostMemoryToHoldItItIsRequeued) {
  Submit(Declared(GiB(6)));
  const JobId low = StartPreemptible();
  SubmitUrgent();
  EXPECT_EQ(StepOf(low), std::nullopt);
  ASSERT_TRUE(Of(low).stop);
  EXPECT_THAT(Of(low).stop->summary, HasSubstr("of host memory"));
}

TEST_F(ParkingTest, TheRoomOnTheHostGrowsWithAJobThatHasNotLeftYet) {
  const JobId low = StartPreemptible(GiB(1));
  const JobId urgent = SubmitUrgent();
  ASSERT_EQ(StepOf(low), ParkStep::kLeaving);
  EXPECT_LT(HostCharge(), GiB(2));
  Say(low, /*parked=*/false);
  EXPECT_EQ(StepOf(low), ParkStep::kLeaving);
  EXPECT_GE(HostCharge(), GiB(3));
  Say(low, /*parked=*/true);
  EXPECT_TRUE(Of(urgent).running);
}

TEST_F(ParkingTest, AJobThatOutgrowsTheHostsFreeMemoryBeforeItLeavesIsRequeued) {
  Submit(Declared(GiB(6)));
  const JobId low = StartPreemptible(GiB(1));
  SubmitUrgent();
  ASSERT_EQ(StepOf(low), ParkStep::kLeaving);
  Say(low, /*parked=*/false);
  EXPECT_EQ(StepOf(low), std::nullopt);
  ASSERT_TRUE(Of(low).stop);
  EXPECT_THAT(Of(low).stop->summary, HasSubstr("of host memory"));
}

TEST_F(ParkingTest, ASuspendedJobThatCannotBeParkedKeepsItsMemoryAndSaysWhy) {
  const JobId job = StartPreemptible();
  cards_.at("a").reading.park_obstacle = "its driver cannot";
  Read();
  Apply(UpdateRequested{.job = job, .suspended = true});
  SubmitUrgent();
  EXPECT_FALSE(Of(job).stop || Of(job).parking);
  EXPECT_EQ(Why(job), "suspended; it keeps its GPU memory, as its driver cannot");
}

TEST_F(ParkingTest, AContinuedJobWaitsUntilItsGpuHasRoom) {
  const JobId job = StartPreemptible();
  Apply(UpdateRequested{.job = job, .suspended = true});
  Say(job, /*parked=*/true);
  const JobId other = Submit(Capped(GiB(2)));
  ASSERT_TRUE(Of(other).running);
  Apply(UpdateRequested{.job = job, .suspended = false});
  EXPECT_EQ(StepOf(job), ParkStep::kParked);
  Finish(other);
  EXPECT_EQ(StepOf(job), ParkStep::kReturning);
}

TEST_F(ParkingTest, WhenAnotherProgramFillsTheGpuAJobIsParkedAndNotKilled) {
  const JobId job = Submit(Capped(GiB(3)));
  Say(job, /*parked=*/false);
  cards_.at("a").others = GiB(1) + kHeadroom;
  ReadFor(absl::Seconds(30));
  EXPECT_FALSE(Of(job).stop);
  ASSERT_EQ(StepOf(job), ParkStep::kLeaving);
  Say(job, /*parked=*/true);
  EXPECT_EQ(StepOf(job), ParkStep::kParked);
  cards_.at("a").others = 0;
  ReadFor(absl::Minutes(1));
  EXPECT_EQ(StepOf(job), ParkStep::kReturning);
}

}  // namespace
}  // namespace trainshed::scheduler
