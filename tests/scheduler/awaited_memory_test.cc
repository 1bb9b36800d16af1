// Jobs that can start in little memory, but should wait for more where waiting brings it.
#include "tests/scheduler/gpu_fixture.h"

namespace trainshed::scheduler {
namespace {

class AwaitedMemoryTest : public GpuTest {
 protected:
  static Cap Awaiting(Bytes size) {
    return {.minimum = GiB(1), .preferred = size, .planned = true, .awaited = size};
  }
};

TEST_F(AwaitedMemoryTest, AJobWaitsForOneThatIsAtWork) {
  const JobId holder = Submit(Declared(GiB(5)));
  const JobId job = Submit({.memory = Awaiting(GiB(6))});
  EXPECT_FALSE(Of(job).running);
  End(holder);
  EXPECT_EQ(Of(job).budget, GiB(6));
}

TEST_F(AwaitedMemoryTest, ItStopsWaitingForOneThatSitsIdle) {
  Submit(Declared(GiB(5)));
  const JobId job = Submit({.memory = Awaiting(GiB(6))});
  ASSERT_FALSE(Of(job).running);
  Pass(absl::Minutes(11));
  EXPECT_EQ(Of(job).budget, GiB(3));
}

TEST_F(AwaitedMemoryTest, ItTakesWhatThereIsOnAHostThatIsTooSmall) {
  EXPECT_EQ(Of(Submit({.memory = Awaiting(GiB(20))})).budget, GiB(8));
}

TEST_F(AwaitedMemoryTest, TheSameHoldsOnAGpu) {
  AddGpu("a", GiB(16));
  const auto submit = [&](Cap cap) {
    Request request = Declared(GiB(1));
    request.gpu.kinds[DeviceKind::kCuda] = cap;
    return Submit(request);
  };
  const JobId holder = submit({GiB(10), GiB(10)});
  const JobId job = submit(Awaiting(GiB(12)));
  EXPECT_FALSE(Of(job).running);
  Finish(holder);
  EXPECT_EQ(BudgetOf(job), GiB(12));
  Finish(job);
  EXPECT_EQ(BudgetOf(submit(Awaiting(GiB(40)))), GiB(16));
}

}  // namespace
}  // namespace trainshed::scheduler
