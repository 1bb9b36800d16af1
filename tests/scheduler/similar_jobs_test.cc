// What similar jobs learn from each other, while they run and afterwards.
#include <algorithm>
#include <array>
#include <map>
#include <vector>

#include "gmock/gmock.h"
#include "tests/scheduler/gpu_fixture.h"

namespace trainshed::scheduler {
namespace {

using MarginTest = GpuTest;

TEST_F(MarginTest, AJobDoesNotWaitForMemoryThatItRanWithout) {
  Submit(Declared(MiB(32)));
  End(Submit({.profile_key = "a"}), {.peak = GiB(7)});
  EXPECT_EQ(Of(Submit({.profile_key = "a"})).budget, GiB(8) - MiB(32));
}

TEST_F(MarginTest, NorDoesItOnAGpu) {
  AddGpu("a", GiB(8));
  Teach("a", GiB(7));
  Submit(Capped(GiB(1)));
  EXPECT_EQ(BudgetOf(Submit(Undeclared("a"))), GiB(7));
}

TEST_F(MarginTest, AGpuWithRoomForTheMarginComesBeforeATighterOne) {
  AddGpu("tight", GiB(16));
  Teach("a", GiB(7));
  Submit(Capped(GiB(9)));
  AddGpu("roomy", GiB(16));
  ASSERT_EQ(GpuOf(Submit(Capped(GiB(4)))), "roomy");
  EXPECT_EQ(GpuOf(Submit(Undeclared("a"))), "roomy");
}

TEST_F(MarginTest, SimilarJobsShareTheirMarginsAndOthersGetNone) {
  End(Submit({.profile_key = "a"}), {.peak = MiB(1600)});
  std::vector<JobId> jobs;
  jobs.reserve(4);
  for (int count = 0; count < 4; ++count) jobs.push_back(Submit({.profile_key = "a"}));
  EXPECT_EQ(Of(jobs[0]).budget, MiB(1952));
  EXPECT_FALSE(Of(Submit(Declared(MiB(1600)))).running);
  EXPECT_TRUE(Of(Submit({.profile_key = "a"})).running);
  for (const JobId job : jobs) EXPECT_EQ(Of(job).budget, MiB(1648));
  EXPECT_FALSE(Of(Submit({.profile_key = "a"})).running);
}

TEST_F(MarginTest, AJobThatCannotFinishYetLeavesTheMarginOfOneThatCan) {
  const JobId first = Submit({.profile_key = "a"});
  const JobId second = Submit({.profile_key = "a"});
  End(Submit({.profile_key = "a"}), {.peak = GiB(5)});
  GrowTo(first, GiB(5));
  GrowTo(second, GiB(5));
  GrowTo(first, MiB(5500));
  EXPECT_EQ(Why(first), "");
  EXPECT_FALSE(Of(second).stop);
}

TEST_F(MarginTest, JobsThatGrowSideBySideDoNotTakeTurnsAtLeading) {
  const std::array jobs = {Submit({.profile_key = "a"}), Submit({.profile_key = "a"})};
  Bytes used = GiB(1);
  // Each one's report is ahead of the other's last.
  for (int turn = 0; used < GiB(5); ++turn, used += MiB(50)) {
    const JobId job = jobs.at(turn % 2);
    used > Of(job).budget ? Pause(job) : Use(job, used);
  }
  EXPECT_EQ(std::min(Of(jobs[0]).budget, Of(jobs[1]).budget), GiB(2));
  EXPECT_GT(std::max(Of(jobs[0]).budget, Of(jobs[1]).budget), GiB(5));
}

struct Sweep {
  const char* name;
  int jobs;
  Bytes size;
  absl::Duration quiet;
  int retries;
  // Whether the jobs have one profile key.
  bool similar;
  // Of the time that they would take if their size were declared. 0: any.
  double most_time;
};

// Jobs that sit at 10 MiB, then grow by 1 GiB a second, and hold their peak for 5 s.
class QuietStartTest : public SchedulerTest, public testing::WithParamInterface<Sweep> {
 protected:
  static constexpr absl::Duration kTick = absl::Milliseconds(100);
  static constexpr absl::Duration kHold = absl::Seconds(5);

  struct Progress {
    absl::Duration run_time;
    absl::Duration at_peak;
    Bytes used = MiB(10);
  };

  void Advance(JobId job, Progress& progress) {
    if (progress.used > Of(job).budget) {
      const Bytes budget = Of(job).budget;
      return Apply(UsageReported{job, 1, progress.used, progress.used, budget});
    }
    progress.run_time += kTick;
    if (progress.run_time > GetParam().quiet) {
      progress.used =
          std::min({GetParam().size, progress.used + MiB(100), Of(job).budget + MiB(1)});
    }
    if (progress.used == GetParam().size) progress.at_peak += kTick;
    if (progress.at_peak > kHold) return End(job, {.peak = progress.used});
    Use(job, progress.used);
  }
};

TEST_P(QuietStartTest, NoJobIsStoppedAndTheHostIsKeptFull) {
  const Sweep& sweep = GetParam();
  std::map<JobId, Progress> jobs;
  for (int count = 0; count < sweep.jobs; ++count) {
    jobs[Submit(
        {.profile_key = sweep.similar ? "a" : std::to_string(count), .retries = sweep.retries})];
  }
  const absl::Time start = now_;
  for (; !jobs.empty() && now_ < start + absl::Hours(3); Pass(kTick)) {
    for (auto& [job, progress] : jobs) {
      ASSERT_FALSE(Of(job).stop) << Of(job).stop->summary;
      if (Of(job).running) Advance(job, progress);
    }
    std::erase_if(jobs,
                  [&](const auto& pair) { return Of(pair.first).ending == Ending::kSucceeded; });
  }
  EXPECT_THAT(jobs, testing::IsEmpty());
  const int64_t at_once = GiB(8) / sweep.size;
  const absl::Duration each = sweep.quiet + kHold + absl::Seconds(sweep.size / MiB(1)) / 1000;
  if (sweep.most_time > 0) {
    EXPECT_LE(now_ - start, sweep.most_time * each * ((sweep.jobs + at_once - 1) / at_once));
  }
}

INSTANTIATE_TEST_SUITE_P(
    Sweeps, QuietStartTest,
    testing::Values(Sweep{"Forty", 40, MiB(1600), absl::Seconds(25), 3, true, 1.2},
                    Sweep{"LongQuiet", 40, MiB(1600), absl::Minutes(5), 3, true, 1.2},
                    Sweep{"Large", 6, GiB(5), absl::Seconds(25), 3, true, 1.2},
                    Sweep{"NoRetries", 40, MiB(1600), absl::Seconds(25), 0, true, 1.5},
                    Sweep{"NoRetriesLongQuiet", 40, GiB(3), absl::Minutes(5), 0, true, 0},
                    Sweep{"NoRetriesAtOnce", 6, GiB(5), absl::ZeroDuration(), 0, true, 0},
                    Sweep{"NoRetriesAndDifferent", 6, GiB(5), absl::Seconds(25), 0, false, 0}),
    [](const testing::TestParamInfo<Sweep>& sweep) { return sweep.param.name; });

}  // namespace
}  // namespace trainshed::scheduler
