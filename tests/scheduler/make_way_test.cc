// Changes to a live job, and preemptible jobs that go back to the queue.
#include "gmock/gmock.h"
#include "tests/scheduler/scheduler_fixture.h"

namespace trainshed::scheduler {
namespace {

using testing::HasSubstr;

class MakeWayTest : public SchedulerTest {
 protected:
  JobId SubmitAs(std::string owner, Bytes size, int priority, bool preemptible) {
    Request request = Declared(size);
    request.owner = std::move(owner);
    request.priority = priority;
    request.preemptible = preemptible;
    request.retries = 0;
    return Submit(request);
  }
};

TEST_F(MakeWayTest, AHigherPriorityStopsOnlyAsManyAsItNeedsAtNoCostInRetries) {
  const JobId old = SubmitAs("ann", GiB(4), 0, true);
  const JobId young = SubmitAs("ann", GiB(4), 0, true);
  for (int round = 1; round <= 5; ++round) {
    const JobId urgent = SubmitAs("ann", GiB(3), 1, false);
    EXPECT_FALSE(Of(old).stop);
    ASSERT_TRUE(Of(young).stop && Of(young).stop->graceful);
    EXPECT_THAT(Why(urgent), HasSubstr("to make way"));
    Obey(young);
    EXPECT_EQ(Of(young).cause, Cause::kPreempted);
    EXPECT_TRUE(Of(urgent).running);
    End(urgent);
    EXPECT_TRUE(Of(young).running);
    EXPECT_EQ(Of(young).attempts, round + 1);
  }
}

TEST_F(MakeWayTest, NobodyStopsWhereThatWouldNotMakeRoom) {
  SubmitAs("ann", GiB(6), 0, false);
  const JobId small = SubmitAs("ann", GiB(2), 0, true);
  SubmitAs("ann", GiB(3), 1, false);
  EXPECT_FALSE(Of(small).stop);
}

TEST_F(MakeWayTest, AnEqualPriorityWaitsUntilItIsRaised) {
  const JobId running = SubmitAs("ann", GiB(8), 0, true);
  const JobId waiting = SubmitAs("ann", GiB(1), 0, false);
  EXPECT_FALSE(Of(running).stop);
  Apply(UpdateRequested{.job = waiting, .priority = 1});
  EXPECT_TRUE(Of(running).stop);
}

TEST_F(MakeWayTest, TheRoomGoesToTheJobThatItWasMadeFor) {
  const JobId first = SubmitAs("ann", GiB(4), 0, true);
  const JobId second = SubmitAs("ann", GiB(4), 0, true);
  const JobId small = SubmitAs("ann", GiB(2), 0, true);
  const JobId urgent = SubmitAs("ann", GiB(8), 1, false);
  Obey(second);
  EXPECT_FALSE(Of(small).running || Of(second).running);
  Obey(first);
  EXPECT_TRUE(Of(urgent).running);
}

TEST_F(MakeWayTest, AnotherOwnerGetsUpToTheirFairShareWhateverThePriority) {
  std::vector<JobId> anns;
  while (anns.size() < 4) anns.push_back(SubmitAs("ann", GiB(2), 9, true));
  for (const JobId yielding : {anns[3], anns[2]}) {
    const JobId bens = SubmitAs("ben", GiB(2), 0, true);
    ASSERT_TRUE(Of(yielding).stop);
    EXPECT_THAT(Of(yielding).stop->summary, HasSubstr("fair share"));
    Obey(yielding);
    EXPECT_TRUE(Of(bens).running);
  }
  EXPECT_FALSE(Of(SubmitAs("ben", GiB(2), 99, false)).running);
  EXPECT_FALSE(Of(anns[0]).stop || Of(anns[1]).stop);
}

TEST_F(MakeWayTest, TwoOwnersDoNotTakeTheOnlyPlaceFromEachOther) {
  const JobId anns = SubmitAs("ann", GiB(8), 0, true);
  SubmitAs("ben", GiB(8), 0, true);
  Pass(absl::Hours(1));
  EXPECT_FALSE(Of(anns).stop);
}

TEST_F(MakeWayTest, ASuspendedJobNeitherStartsNorIsRequeued) {
  const JobId running = SubmitAs("ann", GiB(8), 0, true);
  const JobId queued = SubmitAs("ann", GiB(1), 0, false);
  for (const JobId job : {running, queued}) Apply(UpdateRequested{.job = job, .suspended = true});
  Apply(UpdateRequested{.job = queued, .priority = 5});
  const JobId urgent = SubmitAs("ann", GiB(1), 1, false);
  EXPECT_FALSE(Of(running).stop);
  EXPECT_EQ(Why(running), "suspended");
  End(running);
  EXPECT_TRUE(Of(urgent).running);
  EXPECT_EQ(Why(queued), "suspended");
  Apply(UpdateRequested{.job = queued, .suspended = false});
  EXPECT_TRUE(Of(queued).running);
}

}  // namespace
}  // namespace trainshed::scheduler
