#include "server/jobs/gang_verdict.h"

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"

namespace trainshed::server {
namespace {

class GangVerdictTest : public testing::Test {
 protected:
  GangVerdictTest() { gang_.mutable_stop()->set_kind(store::v1::STOP_KIND_WORKER_FAILED); }

  // Adds the next rank.
  v1::AttemptResult& Add(v1::Cause cause, int second, const std::string& summary = "It failed.") {
    store::v1::LiveWorker& worker = *gang_.add_workers();
    worker.set_node(absl::StrCat("n", gang_.workers_size() - 1));
    v1::AttemptResult& result = *worker.mutable_result();
    result.set_cause(cause);
    result.set_summary(summary);
    result.set_obeyed_stop(cause == v1::CAUSE_CANCELLED);
    result.mutable_failure_time()->set_seconds(second);
    return result;
  }

  void AddStanding(v1::Cause cause, const std::string& location, int suspicion) {
    v1::Standstill& standstill = *Add(cause, 9, "Hung at " + location).mutable_standstill();
    standstill.set_location(location);
    standstill.set_suspicion(suspicion);
  }

  v1::AttemptResult Result(int gpus = 0) const { return ResultOfAttempt(gang_, gpus); }

  store::v1::LiveAttempt gang_;
};

TEST_F(GangVerdictTest, TheFirstRealFailureBeatsAnEarlierLossOfContact) {
  Add(v1::CAUSE_COLLECTIVE_FAILURE, 1);
  Add(v1::CAUSE_USER_ERROR, 3);
  Add(v1::CAUSE_NATIVE_CRASH, 2, "It crashed.");
  EXPECT_EQ(Result().cause(), v1::CAUSE_NATIVE_CRASH);
  EXPECT_EQ(Result().summary(), "Rank 2 on node n2: It crashed.");
}

TEST_F(GangVerdictTest, AProcessIsToldFromItsNode) {
  Add(v1::CAUSE_CANCELLED, 2);
  v1::AttemptResult& failed = Add(v1::CAUSE_DEVICE_FAULT, 1);
  EXPECT_EQ(Result(/*gpus=*/8).summary(), "Node rank 1 on node n1: It failed.");
  failed.set_process_rank(11);
  EXPECT_EQ(Result(/*gpus=*/8).summary(), "Rank 11 on node n1 (node rank 1): It failed.");
}

TEST_F(GangVerdictTest, OfRanksThatAllWaitOnAGpuTheOneOnAnotherLineIsStuck) {
  for (const char* location : {"a.py:7", "a.py:7", "a.py:3"})
    AddStanding(v1::CAUSE_HANG, location, 3);
  EXPECT_EQ(Result().summary(), "Rank 2 on node n2: Hung at a.py:3");
}

TEST_F(GangVerdictTest, NoRankIsNamedWhereAllStandAlike) {
  for (int rank = 0; rank < 2; ++rank) AddStanding(v1::CAUSE_HANG, "a.py:7", 1);
  EXPECT_EQ(Result().summary(), "Hung at a.py:7");
  EXPECT_EQ(JudgeGang(gang_).rank, std::nullopt);
}

TEST_F(GangVerdictTest, ACollectivesTimeoutIsPutOnTheRankThatNeverCame) {
  Add(v1::CAUSE_COLLECTIVE_FAILURE, 1, "A collective operation timed out.");
  AddStanding(v1::CAUSE_CANCELLED, "a.py:3", 3);
  AddStanding(v1::CAUSE_CANCELLED, "a.py:7", 1);
  EXPECT_EQ(Result().cause(), v1::CAUSE_HANG);
  EXPECT_EQ(Result().summary(),
            "Rank 1 on node n1: The job hung until the other ranks gave up waiting, at a.py:3.");
}

TEST_F(GangVerdictTest, ARankThatLeftEarlyIsNamed) {
  Add(v1::CAUSE_COLLECTIVE_FAILURE, 2);
  Add(v1::CAUSE_NONE, 1);
  EXPECT_EQ(Result().cause(), v1::CAUSE_COLLECTIVE_FAILURE);
  EXPECT_EQ(JudgeGang(gang_).rank, 1);
}

TEST_F(GangVerdictTest, LosingContactDuringAPreemptionIsNoFailure) {
  gang_.mutable_stop()->set_kind(store::v1::STOP_KIND_PREEMPT);
  Add(v1::CAUSE_COLLECTIVE_FAILURE, 1);
  Add(v1::CAUSE_CANCELLED, 2);
  EXPECT_TRUE(Result().obeyed_stop());
}

TEST_F(GangVerdictTest, AStopForAnEvictedRankThatThenSucceededIsNoCancel) {
  Add(v1::CAUSE_CANCELLED, 2);
  Add(v1::CAUSE_NONE, 1);
  EXPECT_EQ(Result().cause(), v1::CAUSE_WORKER_LOST);
}

TEST_F(GangVerdictTest, ThePeaksAreThoseOfTheFullestRank) {
  v1::AttemptResult& first = Add(v1::CAUSE_NONE, 1);
  first.set_peak_host_bytes(9);
  first.add_peak_gpu_bytes(1);
  Add(v1::CAUSE_NONE, 1).add_peak_gpu_bytes(5);
  EXPECT_EQ(Result().cause(), v1::CAUSE_NONE);
  EXPECT_EQ(Result().peak_host_bytes(), 9);
  EXPECT_EQ(Result().peak_gpu_bytes(0), 5);
}

}  // namespace
}  // namespace trainshed::server
