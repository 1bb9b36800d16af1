// Jobs that are bound by the CPU, on a host with 4 of them.
#include <algorithm>

#include "gmock/gmock.h"
#include "tests/scheduler/scheduler_fixture.h"

namespace trainshed::scheduler {
namespace {

using testing::HasSubstr;

class CpuShareTest : public SchedulerTest {
 protected:
  static Request Like(std::string key) {
    return {.profile_key = std::move(key), .memory = Cap{MiB(64), MiB(64)}};
  }

  void Teach(const std::string& key, double demand, absl::Duration time) {
    End(Submit(Like(key)), {.peak = MiB(1), .cpu = {demand, std::min(demand, 1.0), time}});
  }

  // All in one step, as a sweep's runs come.
  std::vector<JobId> SubmitMany(const Request& request, int count) {
    Apply(DrainChanged{true});
    std::vector<JobId> jobs;
    while (std::ssize(jobs) < count) jobs.push_back(Submit(request));
    Apply(DrainChanged{false});
    return jobs;
  }

  void Compute(JobId job, double demand) {
    Apply(UsageReported{.job = job,
                        .attempt = Of(job).attempts,
                        .used = MiB(1),
                        .busy = true,
                        .cpu = CpuUse{demand, 1, absl::Minutes(1)}});
  }

  int64_t CountRunning(const std::vector<JobId>& jobs) {
    return std::ranges::count_if(jobs, [&](JobId job) { return Of(job).running; });
  }
};

TEST_F(CpuShareTest, NoMoreStartThanThereAreCpusAndEachGetsOneThread) {
  Teach("train", 4, absl::Minutes(5));
  const std::vector<JobId> jobs = SubmitMany(Like("train"), 12);
  EXPECT_EQ(CountRunning(jobs), 4);
  EXPECT_EQ(Of(jobs[3]).threads, 1);
  EXPECT_THAT(Why(jobs[4]), HasSubstr("waiting for a CPU"));
  End(jobs[0], {.cpu = {1, 1, absl::Minutes(5)}});
  EXPECT_EQ(CountRunning(jobs), 4);
  EXPECT_TRUE(Of(jobs[4]).running);
}

TEST_F(CpuShareTest, FewJobsSplitTheCpusAndALoneOneKeepsThemAll) {
  Teach("train", 4, absl::Minutes(5));
  const JobId lone = Submit(Like("train"));
  EXPECT_EQ(Of(lone).threads, 0);
  End(lone, {.cpu = {4, 1, absl::Minutes(5)}});
  for (const JobId job : SubmitMany(Like("train"), 2)) EXPECT_EQ(Of(job).threads, 2);
}

TEST_F(CpuShareTest, RunningJobsShowWhatTheRestNeed) {
  const std::vector<JobId> first = SubmitMany(Like("train"), 4);
  for (const JobId job : first) Compute(job, 1);
  EXPECT_THAT(Why(Submit(Like("train"))), HasSubstr("waiting for a CPU"));
}

TEST_F(CpuShareTest, ShortIdleAndInteractiveJobsAreNeverHeldBack) {
  Teach("train", 4, absl::Minutes(5));
  Teach("quick", 1, absl::Milliseconds(300));
  Teach("brief", 1, absl::Seconds(10));
  Teach("download", 0.05, absl::Minutes(1));
  for (const JobId job : SubmitMany(Like("train"), 4)) Compute(job, 1);
  ASSERT_FALSE(Of(Submit(Like("train"))).running);

  for (const char* key : {"quick", "download", "unknown"}) {
    EXPECT_EQ(CountRunning(SubmitMany(Like(key), 6)), 6) << key;
  }
  EXPECT_TRUE(Of(Submit(Like("brief"))).running);
  Request at_terminal = Like("train");
  at_terminal.interactive = true;
  EXPECT_TRUE(Of(Submit(at_terminal)).running);
  Request kernel = Like("train");
  kernel.on_demand = true;
  EXPECT_TRUE(Of(Submit(kernel)).running);
}

TEST_F(CpuShareTest, NeitherAnotherOwnerNorALowerPriorityShutsAJobOut) {
  Teach("train", 4, absl::Minutes(5));
  Teach("other", 4, absl::Minutes(5));
  for (const JobId job : SubmitMany(Like("train"), 4)) Compute(job, 1);
  Request theirs = Like("other");
  theirs.owner = "ben";
  EXPECT_TRUE(Of(Submit(theirs)).running);
  Request urgent = Like("train");
  urgent.priority = 1;
  EXPECT_TRUE(Of(Submit(urgent)).running);
}

TEST_F(CpuShareTest, ASuspendedJobLeavesItsCpuToTheNext) {
  Teach("train", 4, absl::Minutes(5));
  const std::vector<JobId> jobs = SubmitMany(Like("train"), 5);
  Apply(UpdateRequested{.job = jobs[0], .suspended = true});
  EXPECT_TRUE(Of(jobs[4]).running);
}

TEST_F(CpuShareTest, ASweepKeepsToItsOwnLimitEvenAcrossARetry) {
  Request run = Like("sweep");
  run.group = 1;
  run.max_parallel = 2;
  const std::vector<JobId> jobs = SubmitMany(run, 5);
  EXPECT_EQ(CountRunning(jobs), 2);
  EXPECT_THAT(Why(jobs[2]), HasSubstr("--max-parallel is 2"));
  EXPECT_EQ(Of(jobs[0]).threads, 2);
  End(jobs[0], {.cause = Cause::kNativeCrash});
  Pass(absl::Minutes(1));
  EXPECT_EQ(Of(jobs[0]).attempts, 2);
  EXPECT_EQ(CountRunning(jobs), 2);
  End(jobs[1]);
  EXPECT_TRUE(Of(jobs[2]).running);
  EXPECT_FALSE(Of(jobs[3]).running);
}

}  // namespace
}  // namespace trainshed::scheduler
