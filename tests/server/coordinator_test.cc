// The coordinator on a real store, with an executor that only notes what it is told.
#include "server/jobs/coordinator.h"

#include <sys/resource.h>

#include <csignal>

#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "server/jobs/spec.h"
#include "tests/base/scratch_folder.h"

namespace trainshed::server {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class NotingExecutor final : public Executor {
 public:
  void Open(Listener* /*listener*/) override {}
  void Close() override {}
  absl::Status Check(const std::string& /*owner*/, const v1::JobSpec& /*spec*/) const override {
    return absl::OkStatus();
  }
  void Start(AttemptId attempt, const v1::Job& /*job*/, std::string /*credential*/) override {
    Note("start ", attempt);
  }
  void Stop(AttemptId attempt) override { Note("stop ", attempt); }
  void Release(AttemptId attempt) override { Note("release ", attempt); }
  absl::StatusOr<std::vector<AttemptId>> List() const override { return left_over; }
  std::map<pid_t, AttemptId> Locate(const std::vector<pid_t>& /*processes*/) const override {
    return {};
  }
  std::vector<v1::Protection> Protections() const override { return {}; }

  // Waits for at least `count` calls, and forgets them.
  std::vector<std::string> TakeCalls(size_t count = 0) {
    const absl::MutexLock lock(mutex_);
    const auto enough = [&] { return calls_.size() >= count; };
    mutex_.AwaitWithTimeout(absl::Condition(&enough), absl::Minutes(1));
    return std::exchange(calls_, {});
  }

  std::vector<AttemptId> left_over;

 private:
  void Note(const std::string& call, AttemptId attempt) {
    const absl::MutexLock lock(mutex_);
    calls_.push_back(call + ToString(attempt));
  }

  absl::Mutex mutex_;
  std::vector<std::string> calls_;
};

// While it lives no file can grow, as when a quota is used up.
class FailingDisk {
 public:
  FailingDisk() {
    signal(SIGXFSZ, SIG_IGN);
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit none{0, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &none);
  }
  ~FailingDisk() { setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_{};
};

class CoordinatorTest : public ScratchFolderTest {
 protected:
  static constexpr AttemptId kFirst{JobId{1}, 1};

  CoordinatorTest() { Restart(); }

  void Restart() {
    coordinator_.reset();
    store_.reset();
    store_ = Store::Open({root_}, "owner").value();
    const scheduler::Config config{.host = {.total = TotalHostMemory().value()}, .max_running = 1};
    coordinator_ = Coordinator::Recover({store_.get(), &reserve_, &executor_, &probe_, gpus_.get()},
                                        {[](JobId) {}, [](const JobRecord&) {}, [] {}}, config, 10)
                       .value();
  }

  absl::StatusOr<v1::Job> Submit(absl::Time deadline = absl::InfiniteFuture()) {
    v1::JobSpec spec;
    spec.add_command("true");
    v1::MemoryRequest& memory = *spec.add_memory();
    memory.set_kind(v1::DEVICE_KIND_HOST);
    memory.set_minimum_bytes(MiB(1));
    return coordinator_->Submit({"owner", NormalizeSpec(spec).value(), "", deadline});
  }

  absl::Status Report(v1::Cause cause) {
    v1::AttemptResult result;
    result.set_cause(cause);
    return coordinator_->ReportResult(kFirst, result);
  }

  v1::Job Get(int64_t id) { return coordinator_->Get(JobId{id}).value(); }

  DiskReserve reserve_{root_ / "reserve"};
  HostProbe probe_{[](pid_t) { return false; }};
  NotingExecutor executor_;
  std::unique_ptr<GpuInventory> gpus_ =
      GpuInventory::Open({.chosen = std::vector<std::string>()}, &executor_).value();
  std::unique_ptr<Store> store_;
  std::unique_ptr<Coordinator> coordinator_;
};

TEST_F(CoordinatorTest, ACallPastItsDeadlineChangesNothing) {
  EXPECT_TRUE(absl::IsDeadlineExceeded(Submit(absl::Now()).status()));
  EXPECT_EQ(Submit()->id(), "1");
  EXPECT_TRUE(absl::IsDeadlineExceeded(coordinator_->Cancel(JobId{1}, true, absl::Now()).status()));
  EXPECT_FALSE(coordinator_->Orders(kFirst)->has_stop());
}

TEST_F(CoordinatorTest, OneClaimantKeepsTheAttemptAcrossARestart) {
  ASSERT_TRUE(Submit().ok());
  EXPECT_TRUE(coordinator_->Claim(kFirst, "one")->granted());
  Restart();
  EXPECT_FALSE(coordinator_->Claim(kFirst, "other")->granted());
  EXPECT_TRUE(coordinator_->Claim(kFirst, "one")->granted());
}

TEST_F(CoordinatorTest, ARetryWaitsUntilTheOldWorkerIsProvenGone) {
  ASSERT_TRUE(Submit().ok());
  ASSERT_TRUE(Report(v1::CAUSE_KILLED).ok());
  ASSERT_TRUE(Report(v1::CAUSE_NONE).ok());
  EXPECT_THAT(executor_.TakeCalls(), ElementsAre("start 1.1"));
  coordinator_->OnGone(kFirst, "");
  EXPECT_THAT(executor_.TakeCalls(), ElementsAre("release 1.1", "start 1.2"));
  EXPECT_EQ(Get(1).attempts(0).cause(), v1::CAUSE_KILLED);
  EXPECT_TRUE(absl::IsPermissionDenied(Report(v1::CAUSE_NONE)));
}

TEST_F(CoordinatorTest, ARestartAdoptsLiveAttemptsAndClearsAwayOthers) {
  ASSERT_TRUE(Submit().ok());
  executor_.TakeCalls();
  executor_.left_over = {kFirst, {JobId{7}, 2}};
  Restart();
  EXPECT_THAT(executor_.TakeCalls(), ElementsAre("start 1.1", "release 7.2"));
}

TEST_F(CoordinatorTest, NothingIsDoneOrShownUntilItCanBeCommitted) {
  ASSERT_TRUE(Submit().ok());
  ASSERT_TRUE(Submit().ok());
  ASSERT_TRUE(Report(v1::CAUSE_NONE).ok());
  executor_.TakeCalls();
  std::optional<FailingDisk> disk(std::in_place);
  coordinator_->OnGone(kFirst, "");
  const absl::Status refused = Submit().status();
  const v1::Job first = Get(1);
  const v1::Job second = Get(2);
  const std::vector<std::string> calls = executor_.TakeCalls();
  disk.reset();

  EXPECT_FALSE(refused.ok());
  EXPECT_EQ(first.state(), v1::JOB_STATE_RUNNING);
  EXPECT_EQ(second.state(), v1::JOB_STATE_QUEUED);
  EXPECT_THAT(second.wait_reason(), HasSubstr("File too large"));
  EXPECT_THAT(calls, IsEmpty());
  EXPECT_THAT(executor_.TakeCalls(2), ElementsAre("release 1.1", "start 2.1"));
  Restart();
  EXPECT_EQ(Get(1).state(), v1::JOB_STATE_SUCCEEDED);
  EXPECT_EQ(Submit()->id(), "3");
}

}  // namespace
}  // namespace trainshed::server
