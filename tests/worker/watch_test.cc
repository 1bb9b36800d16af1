// What watches a job's processes. Nothing here uses gRPC or absl::Mutex, so ThreadSanitizer can run
// it.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "absl/time/clock.h"
#include "gtest/gtest.h"
#include "worker/gpu/gpu_peak.h"
#include "worker/hang_detector.h"
#include "worker/memory/meter.h"
#include "worker/memory/survey.h"
#include "worker/process/leftovers.h"
#include "worker/process/process_tree.h"

namespace trainshed::worker {
namespace {

using Verdict = HangDetector::Verdict;

TEST(GpuPeakTest, ATrialIsForgottenUnlessItWasHeldForLong) {
  GpuPeak peak;
  absl::Time now = absl::UnixEpoch();
  peak.Observe(GiB(30), GiB(1), GiB(30), now);
  EXPECT_EQ(peak.value(), GiB(31));
  peak.Observe(GiB(30), GiB(1), GiB(2), now += absl::Seconds(5));
  EXPECT_EQ(peak.value(), GiB(3));
  peak.Observe(GiB(9), GiB(1), GiB(9), now);
  peak.Observe(GiB(9), GiB(1), GiB(9), now += absl::Minutes(1));
  peak.Observe(GiB(2), 0, GiB(2), now);
  EXPECT_EQ(peak.value(), GiB(10));
}

TEST(AnonymousMemoryTest, IsAllThatIsResidentWhereTheKernelDoesNotSay) {
  EXPECT_EQ(AnonymousMemory("VmRSS:\t9 kB\nRssAnon:\t0 kB\n"), 0);
  EXPECT_EQ(AnonymousMemory("VmSize:\t99 kB\nVmRSS:\t9 kB\n"), KiB(9));
}

class HangTest : public testing::Test {
 protected:
  // The verdicts other than kFine over `minutes` in which the job uses `cpus`, and says nothing.
  std::vector<Verdict> Silence(HangDetector& detector, int minutes, double cpus) {
    std::vector<Verdict> verdicts;
    for (int second = 0; second < minutes * 60; ++second) {
      now_ += absl::Seconds(1);
      signs_.cpu_time += absl::Seconds(cpus);
      const Verdict verdict = detector.Check(now_, signs_);
      if (verdict != Verdict::kFine) verdicts.push_back(verdict);
      if (verdict == Verdict::kHung) break;
    }
    return verdicts;
  }

  HangDetector Make(bool idle_only) {
    return {absl::Minutes(15), idle_only, [this] { return now_ - checkpoint_time_; },
            [this] { return std::exchange(traffic_, 0); }};
  }

  absl::Duration now_;
  absl::Duration checkpoint_time_ = -absl::InfiniteDuration();
  HangDetector::Signs signs_;
  int64_t traffic_ = 0;
};

TEST_F(HangTest, ByDefaultBusySilenceGetsOneWarningAndIdleSilenceIsAHang) {
  HangDetector detector = Make(/*idle_only=*/true);
  EXPECT_EQ(Silence(detector, 60, 1.0), std::vector{Verdict::kBusyButSilent});
  EXPECT_EQ(Silence(detector, 60, 0.005), std::vector{Verdict::kHung});
  EXPECT_EQ(now_, absl::Minutes(75));
}

TEST_F(HangTest, ABusyGpuExcusesSilenceUnlessItDrivesADisplay) {
  signs_.gpu_busy = true;
  HangDetector detector = Make(/*idle_only=*/true);
  EXPECT_EQ(Silence(detector, 40, 0.0), std::vector{Verdict::kBusyButSilent});
  signs_.display_busy = true;
  EXPECT_EQ(Silence(detector, 10, 1.0), std::vector{Verdict::kHung});
}

TEST_F(HangTest, AChosenTimeoutCountsBusySilenceFromTheLastSignOfLife) {
  HangDetector detector = Make(/*idle_only=*/false);
  EXPECT_TRUE(Silence(detector, 10, 1.0).empty());
  ++signs_.activity;
  EXPECT_TRUE(Silence(detector, 10, 1.0).empty());
  checkpoint_time_ = now_;
  EXPECT_EQ(Silence(detector, 60, 1.0), std::vector{Verdict::kHung});
  EXPECT_EQ(now_, absl::Minutes(35));
}

TEST_F(HangTest, SteadyTrafficIsLifeAndAHeartbeatOrABurstIsNot) {
  HangDetector detector = Make(/*idle_only=*/true);
  const auto run = [&](int minutes, const auto& bytes_in_second) {
    for (int second = 0; second < minutes * 60; ++second) {
      traffic_ += bytes_in_second(second);
      now_ += absl::Seconds(1);
      if (detector.Check(now_, signs_) == Verdict::kHung) return false;
    }
    return true;
  };
  EXPECT_TRUE(run(60, [](int) { return 100'000; }));
  EXPECT_FALSE(run(16, [](int second) { return second % 60 == 30 ? 5'000'000 : 2'000; }));
}

// Shows `Leftovers` one process for a minute, and returns when it was given up, if it was.
std::optional<double> WatchLeftover(ProcessInfo process, double own_cpus, double child_cpus,
                                    Bytes traffic) {
  Leftovers leftovers(absl::ZeroDuration(), [&] { return traffic; });
  const absl::Duration step = absl::Milliseconds(100);
  for (absl::Duration now; now < absl::Minutes(1); now += step) {
    process.own_cpu_time += step * own_cpus;
    process.cpu_time += step * (own_cpus + child_cpus);
    if (!leftovers.Check(now, {process})) return absl::ToDoubleSeconds(now);
  }
  return std::nullopt;
}

TEST(LeftoversTest, WorkIsWaitedForAndIdlingOrPollingIsNot) {
  const ProcessInfo python{.id = {7, 1}, .name = "python"};
  EXPECT_EQ(WatchLeftover(python, 0.9, 0, 0), std::nullopt);
  EXPECT_EQ(WatchLeftover(python, 0.01, 0, MiB(1)), std::nullopt);
  EXPECT_EQ(WatchLeftover({.id = {7, 1}, .name = "python", .working = true}, 0.05, 0, 0),
            std::nullopt);
  EXPECT_EQ(WatchLeftover({.id = {7, 1}, .name = "bash"}, 0.01, 0.9, 0), std::nullopt);
  EXPECT_EQ(WatchLeftover(python, 0.02, 0, KiB(2)), 3.0);
  EXPECT_EQ(WatchLeftover({.id = {7, 1}, .name = "sleep"}, 0, 0.3, KiB(2)), 3.0);
}

class TreeTest : public testing::Test {
 protected:
  ~TreeTest() override {
    while (ProcessTree::Reap([](pid_t, int) {})) tree_.Kill();
  }

  // Forks a process that does `work`, and returns once it has. The process then waits to be killed.
  template <typename Work>
  static void Spawn(const Work& work) {
    Pipe done = MakePipe().value();
    if (fork() == 0) {
      work();
      done.writer.Close();
      while (true) pause();
    }
    done.writer.Close();
    ReadAll(done.reader).IgnoreError();
  }

  template <typename Condition>
  static bool Eventually(const Condition& condition) {
    const absl::Time limit = MonotonicNow() + absl::Minutes(2);
    while (!condition()) {
      if (MonotonicNow() > limit) return false;
      absl::SleepFor(absl::Milliseconds(1));
    }
    return true;
  }

  int64_t CountStopped() {
    return std::ranges::count(tree_.Refresh(), true, &ProcessInfo::stopped);
  }

  ProcessTree tree_;
};

TEST_F(TreeTest, HoldsDaemonsAndThawsOnlyWhatItFroze) {
  Spawn([] {
    setsid();
    if (fork() != 0) _exit(0);
  });
  Spawn([] {});
  ASSERT_TRUE(Eventually([&] { return tree_.Refresh().size() == 2; }));
  SignalProcess(tree_.processes().front().id, SIGSTOP);
  ASSERT_TRUE(Eventually([&] { return CountStopped() == 1; }));
  tree_.Freeze();
  ASSERT_TRUE(Eventually([&] { return CountStopped() == 2; }));
  tree_.Thaw();
  EXPECT_EQ(CountStopped(), 1);
}

TEST_F(TreeTest, FreezesAgainWhatSomeoneElseContinued) {
  Spawn([] {});
  ASSERT_EQ(tree_.Refresh().size(), 1);
  tree_.Freeze();
  ASSERT_TRUE(Eventually([&] { return CountStopped() == 1; }));
  SignalProcess(tree_.processes().front().id, SIGCONT);
  ASSERT_EQ(CountStopped(), 0);
  tree_.Freeze();
  ASSERT_TRUE(Eventually([&] { return CountStopped() == 1; }));
  tree_.Thaw();
  EXPECT_EQ(CountStopped(), 0);
}

TEST_F(TreeTest, SamplesCatchUpWithPagesThatForksCopy) {
  constexpr Bytes kSize = MiB(64);
  void* block = mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::memset(block, 1, kSize);
  const std::unique_ptr<Meter> meter = MakeProcMeter();
  meter->SetBudget(GiB(4));
  for (int i = 0; i < 4; ++i) Spawn([] {});
  const Bytes shared = meter->Measure(tree_.Refresh());
  EXPECT_LT(shared, 2 * ReadResident(getpid()).anonymous);

  for (int i = 0; i < 4; ++i) Spawn([&] { std::memset(block, 2, kSize); });
  EXPECT_TRUE(
      Eventually([&] { return meter->Sample(tree_.Refresh()).likely > shared + 3 * kSize; }));
  munmap(block, kSize);
}

}  // namespace
}  // namespace trainshed::worker
