// The scheduler, where a cluster does the placing.
#include "scheduler/cluster/cluster_pool.h"

#include <map>
#include <optional>

#include "absl/functional/overload.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "scheduler/scheduler.h"

namespace trainshed::scheduler {
namespace {

using testing::HasSubstr;

class ClusterPoolTest : public testing::Test {
 protected:
  ClusterPoolTest() { Configure(); }

  void Configure() {
    scheduler_.emplace(Config{.max_running = 100}, ClusterPoolOf(cluster_), std::vector<Job>(),
                       std::vector<Profile>(), now_);
  }

  void AddGpus(bool shared) {
    cluster_.gpu_kind = DeviceKind::kCuda;
    cluster_.gpu_memory = GiB(80);
    cluster_.shares_gpus = shared;
    Configure();
  }

  static Request OnGpu(int count = 1, std::optional<Cap> cap = {}) {
    return {.gpu = {.kinds = {{DeviceKind::kCuda, cap}}, .count = count, .insists = true}};
  }

  JobId Submit(Request request = {}) {
    const JobId id{++last_id_};
    Apply(Submitted{{.id = id, .request = std::move(request)}});
    return id;
  }

  void End(JobId job, Outcome outcome) {
    Apply(AttemptGone{job, running_.at(job).attempt, std::move(outcome)});
  }

  void Apply(Event event) {
    now_ += absl::Minutes(1);
    for (const Action& action : scheduler_->Apply({std::move(event)}, now_)) {
      std::visit(absl::Overload{[&](const StartAttempt& start) { running_[start.job] = start; },
                                [&](const EndAttempt& end) {
                                  running_.erase(end.job);
                                  recovery_ = end.recovery;
                                },
                                [](const SetBudget&) { ADD_FAILURE() << "a pod was resized"; },
                                [&](const StopAttempt& stop) {
                                  EXPECT_EQ(stop.stop.kind, StopKind::kPreempt);
                                  preempted_.push_back(stop.job);
                                },
                                [](const auto&) {}},
                 action);
    }
  }

  Bytes Budget(JobId job, size_t share = 0) const {
    return running_.at(job).shares.at(share).budget;
  }

  ClusterLimits cluster_{.first_memory = GiB(4), .max_memory = GiB(8), .max_pending = 2};
  absl::Time now_ = absl::UnixEpoch();
  std::optional<Scheduler> scheduler_;
  std::map<JobId, StartAttempt> running_;
  std::string recovery_;
  std::vector<JobId> preempted_;
  int64_t last_id_ = 0;
};

TEST_F(ClusterPoolTest, TheServersOwnMachineLimitsNothingAndBudgetsStayPut) {
  Apply(HostMeasured{{.available = 0}});
  for (int count = 0; count < 5; ++count) {
    const JobId job = Submit({.cpus = 64});
    EXPECT_EQ(Budget(job), GiB(4));
    Apply(Placed{job, 1});
    for (const Bytes used : {MiB(10), MiB(10), GiB(4)}) {
      Apply(UsageReported{job, 1, used, used, /*paused_at=*/GiB(4)});
    }
  }
  EXPECT_EQ(scheduler_->NextDeadline(), absl::InfiniteFuture());
}

TEST_F(ClusterPoolTest, AnOomRaisesTheNextRequestUpToTheLargest) {
  const JobId job = Submit();
  const Outcome oom{.cause = Cause::kHostOom, .hit_budget = true};
  End(job, oom);
  EXPECT_EQ(Budget(job), GiB(6));
  End(job, oom);
  EXPECT_EQ(Budget(job), GiB(8));
  End(job, oom);
  EXPECT_FALSE(running_.contains(job));
  EXPECT_THAT(recovery_, HasSubstr("it needs more than 8 GiB"));
}

TEST_F(ClusterPoolTest, ThePodThatMakesAnEnvironmentAsksForNoGpu) {
  AddGpus(/*shared=*/false);
  Request request = OnGpu();
  request.has_environment = true;
  const JobId job = Submit(request);
  EXPECT_EQ(running_.at(job).shares.size(), 1);
  End(job, {.peak = MiB(10)});
  EXPECT_EQ(running_.at(job).shares.size(), 2);
  EXPECT_EQ(running_.at(job).attempt, 1);
  EXPECT_EQ(Budget(job), GiB(4));
}

TEST_F(ClusterPoolTest, SimilarJobsAskForWhatWasMeasured) {
  End(Submit({.profile_key = "a"}), {.peak = MiB(1000)});
  EXPECT_EQ(Budget(Submit({.profile_key = "a"})), MiB(1232));
  EXPECT_EQ(Budget(Submit({.profile_key = "b"})), GiB(4));
}

TEST_F(ClusterPoolTest, PodsThatWaitForANodeHoldBackOnlyTheirOwnersSimilarJobs) {
  AddGpus(/*shared=*/false);
  const JobId first = Submit(OnGpu());
  Submit(OnGpu());
  const JobId third = Submit(OnGpu());
  EXPECT_THAT(scheduler_->WaitReason(third), HasSubstr("2 pods waiting for a node"));
  Request others = OnGpu();
  others.owner = "other";
  EXPECT_TRUE(running_.contains(Submit(others)));
  for (int count = 0; count < 20; ++count) End(Submit(), {});
  EXPECT_FALSE(running_.contains(third));
  Apply(Placed{first, 1});
  EXPECT_TRUE(running_.contains(third));
}

TEST_F(ClusterPoolTest, PodsThatNoNodeTakesHoldBackNoSmallerJob) {
  const Request large{.memory = Cap{GiB(8), GiB(8)}};
  Submit(large);
  Submit(large);
  EXPECT_FALSE(running_.contains(Submit(large)));
  EXPECT_TRUE(running_.contains(Submit({.memory = Cap{GiB(1), GiB(1)}})));
}

TEST_F(ClusterPoolTest, ARetryAsksForNoMoreThanTheQuota) {
  Apply(QuotaChanged{"", {.host = GiB(5)}});
  const JobId job = Submit();
  const Outcome oom{.cause = Cause::kHostOom, .hit_budget = true};
  End(job, oom);
  EXPECT_EQ(Budget(job), GiB(5));
  End(job, oom);
  EXPECT_FALSE(running_.contains(job));
}

TEST_F(ClusterPoolTest, QuotasHold) {
  Apply(QuotaChanged{"", {.running_jobs = 1}});
  Submit();
  EXPECT_THAT(scheduler_->WaitReason(Submit()), HasSubstr("within a quota"));
}

TEST_F(ClusterPoolTest, GpusAreWholeUnlessTheyCanBeShared) {
  AddGpus(/*shared=*/false);
  End(Submit(OnGpu(2)), {.gpu_peak = GiB(3)});
  const JobId whole = Submit(OnGpu(2));
  EXPECT_EQ(Budget(whole, 1), GiB(80));
  EXPECT_EQ(Budget(whole, 2), GiB(80));

  AddGpus(/*shared=*/true);
  End(Submit(OnGpu()), {.gpu_peak = GiB(3)});
  const JobId part = Submit(OnGpu());
  EXPECT_EQ(Budget(part, 1), GiB(3) + MiB(112));
  EXPECT_EQ(scheduler_->GpusOf(part).at(0).limits.ceiling, Budget(part, 1));
  End(part, {.cause = Cause::kDeviceOom, .gpu_needed = GiB(10)});
  EXPECT_GT(Budget(part, 1), GiB(10));
  EXPECT_LT(Budget(part, 1), GiB(11));
}

TEST_F(ClusterPoolTest, AsManyPreemptibleJobsLeaveAsAGangLacksNodes) {
  for (int count = 0; count < 3; ++count) Apply(Placed{Submit({.preemptible = true}), 1});
  const JobId gang = Submit({.priority = 1, .nodes = 5});
  Apply(GangCounted{gang, 1, /*placed=*/1});
  EXPECT_THAT(preempted_, testing::IsEmpty());
  Apply(GangCounted{gang, 1, /*placed=*/3});
  EXPECT_THAT(preempted_, testing::SizeIs(2));
}

TEST_F(ClusterPoolTest, AQuotaCountsEveryPodOfAGang) {
  Apply(QuotaChanged{"", {.host = GiB(6)}});
  EXPECT_FALSE(scheduler_->CheckFits({.memory = Cap{GiB(4), GiB(4)}, .nodes = 2}).ok());
  EXPECT_EQ(Budget(Submit({.nodes = 3})), GiB(2));
  EXPECT_THAT(scheduler_->WaitReason(Submit()), HasSubstr("its owner has 6 GiB of the 6 GiB"));
}

TEST_F(ClusterPoolTest, WhatCanNeverFitIsRefusedWithTheNumbers) {
  const auto refusal = [&](const Request& request) {
    return std::string(scheduler_->CheckFits(request).message());
  };
  EXPECT_THAT(refusal({.memory = Cap{GiB(9), GiB(9)}}), HasSubstr("at most 8 GiB"));
  EXPECT_THAT(refusal(OnGpu()), HasSubstr("--kube-gpus is none"));
  AddGpus(/*shared=*/false);
  EXPECT_EQ(refusal(OnGpu(8)), "");
  Request large = OnGpu(1, Cap{GiB(90), GiB(90)});
  EXPECT_THAT(refusal(large), HasSubstr("largest has 80 GiB"));
  large.gpu.fallback_cpu = true;
  EXPECT_EQ(refusal(large), "");
  EXPECT_THAT(running_.at(Submit(large)).placement, HasSubstr("It runs on the CPU"));
}

}  // namespace
}  // namespace trainshed::scheduler
