#include "gmock/gmock.h"
#include "scheduler/queue.h"
#include "tests/scheduler/scheduler_fixture.h"

namespace trainshed::scheduler {
namespace {

using testing::HasSubstr;

class FairShareTest : public SchedulerTest {
 protected:
  static Request From(std::string owner, Bytes size) {
    return {.memory = Cap{size, size}, .owner = std::move(owner)};
  }
};

TEST_F(FairShareTest, RoomGoesToTheOwnerWhoHoldsLeast) {
  Submit(From("ann", GiB(4)));
  const JobId ending = Submit(From("ben", GiB(3)));
  Submit(From("ben", GiB(1)));
  const JobId anns = Submit(From("ann", GiB(3)));
  const JobId bens = Submit(From("ben", GiB(3)));
  End(ending);
  EXPECT_TRUE(Of(bens).running);
  EXPECT_FALSE(Of(anns).running);
}

TEST_F(FairShareTest, ALongQueueHidesNoOtherOwner) {
  const JobId first = Submit(From("ann", GiB(8)));
  for (size_t i = 0; i < 2 * kLookAhead; ++i) Submit(From("ann", GiB(8)));
  const JobId bens = Submit(From("ben", GiB(8)));
  End(first);
  EXPECT_TRUE(Of(bens).running);
}

TEST_F(FairShareTest, OthersSmallJobsCannotStarveALargeOne) {
  JobId running = Submit(From("ann", GiB(2)));
  const JobId large = Submit(From("ben", GiB(7)));
  for (int i = 0; i <= kMaxPasses && !Of(large).running; ++i) {
    End(std::exchange(running, Submit(From("ann", GiB(2)))));
  }
  EXPECT_TRUE(Of(large).running);
}

TEST_F(FairShareTest, AJobOverQuotaHoldsUpNoOtherOwner) {
  Apply(QuotaChanged{"ann", {.host = GiB(7)}});
  Submit(From("ann", GiB(2)));
  const JobId over = Submit(From("ann", GiB(6)));
  EXPECT_THAT(Why(over), HasSubstr("its owner has 2 GiB of the 7 GiB that they may have"));
  for (int i = 0; i < 2 * kMaxPasses; ++i) {
    const JobId bens = Submit(From("ben", GiB(5)));
    ASSERT_TRUE(Of(bens).running);
    End(bens);
  }
  Apply(QuotaChanged{"ann", {}});
  EXPECT_TRUE(Of(over).running);
}

TEST_F(FairShareTest, AnOwnersSmallJobsCannotKeepTheirQuotaFullForEver) {
  Apply(QuotaChanged{"ann", {.host = GiB(4)}});
  JobId running = Submit(From("ann", GiB(1)));
  const JobId large = Submit(From("ann", GiB(4)));
  for (int i = 0; i <= kMaxPasses && !Of(large).running; ++i) {
    End(std::exchange(running, Submit(From("ann", GiB(1)))));
  }
  EXPECT_TRUE(Of(large).running);
}

TEST_F(FairShareTest, AFirstRunGetsNoMoreThanTheQuota) {
  Apply(QuotaChanged{"ann", {.host = GiB(1)}});
  EXPECT_EQ(Of(Submit({.owner = "ann"})).budget, GiB(1));
}

TEST_F(FairShareTest, ALowerQuotaStopsNothing) {
  const JobId first = Submit(From("ann", GiB(1)));
  const JobId second = Submit(From("ann", GiB(1)));
  Apply(QuotaChanged{"ann", {.running_jobs = 1}});
  const JobId third = Submit(From("ann", GiB(1)));
  End(first);
  EXPECT_FALSE(Of(second).stop.has_value());
  EXPECT_FALSE(Of(third).running);
  End(second);
  EXPECT_TRUE(Of(third).running);
}

TEST_F(FairShareTest, OnlyWaitingJobsCountAsQueued) {
  Apply(QuotaChanged{"ann", {.queued_jobs = 1}});
  const JobId first = Submit(From("ann", GiB(8)));
  EXPECT_TRUE(scheduler_.CheckFits(From("ann", GiB(8))).ok());
  Submit(From("ann", GiB(8)));
  EXPECT_TRUE(absl::IsResourceExhausted(scheduler_.CheckFits(From("ann", GiB(8)))));
  EXPECT_TRUE(scheduler_.CheckFits(From("ben", GiB(8))).ok());
  End(first);
  EXPECT_TRUE(scheduler_.CheckFits(From("ann", GiB(8))).ok());
}

}  // namespace
}  // namespace trainshed::scheduler
