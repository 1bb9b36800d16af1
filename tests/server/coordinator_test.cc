// The coordinator on a real store, with an executor that only notes what it is told.
#include "server/jobs/coordinator.h"

#include <sys/resource.h>

#include <csignal>

#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "scheduler/cluster/cluster_pool.h"
#include "scheduler/host/host_pool.h"
#include "server/jobs/spec.h"
#include "server/users/credentials.h"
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
  void Start(WorkerId worker, const v1::Job& /*job*/, const std::string& /*node*/,
             std::string /*credential*/) override {
    Note("start ", worker);
  }
  bool StartsPromptly() const override { return true; }
  void Complete(v1::ClaimAttemptResponse& /*response*/) const override {}
  void Stop(WorkerId worker) override { Note("stop ", worker); }
  void Release(WorkerId worker) override { Note("release ", worker); }
  absl::Status StartNotifier(const std::string& /*owner*/,
                             const v1::Notification& /*notification*/) override {
    return absl::OkStatus();
  }
  void ReleaseNotifier(const std::string& /*job*/) override {}
  absl::StatusOr<std::vector<WorkerId>> List() const override { return left_over; }
  std::map<pid_t, WorkerId> Locate(const std::vector<pid_t>& /*processes*/) const override {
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

  std::vector<WorkerId> left_over;

 private:
  void Note(const std::string& call, WorkerId worker) {
    const absl::MutexLock lock(mutex_);
    calls_.push_back(call + ToString(worker));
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
  static constexpr WorkerId kFirst{{JobId{1}, 1}};
  static constexpr WorkerId kSecondRank{kFirst.attempt, 1};

  CoordinatorTest() { Restart(); }

  void Restart() {
    coordinator_.reset();
    store_.reset();
    store_ = Store::Open({root_}, "owner").value();
    const scheduler::PoolMaker pool =
        nodes_ == 1 ? scheduler::HostPoolOf({.total = TotalHostMemory().value()})
                    : scheduler::ClusterPoolOf({.first_memory = GiB(1), .max_memory = GiB(1)});
    coordinator_ = Coordinator::Recover({store_.get(), &reserve_, &executor_, &probe_, gpus_.get()},
                                        {[](JobId) {}, [](const JobRecord&) {}, [] {}},
                                        {.max_running = 1}, pool, 10)
                       .value();
  }

  absl::StatusOr<v1::Job> Submit(absl::Time deadline = absl::InfiniteFuture()) {
    v1::JobSpec spec;
    spec.add_command("true");
    spec.set_nodes(nodes_);
    v1::MemoryRequest& memory = *spec.add_memory();
    memory.set_kind(v1::DEVICE_KIND_HOST);
    memory.set_minimum_bytes(MiB(1));
    return coordinator_->Submit({"owner", NormalizeSpec(spec).value(), "", deadline});
  }

  absl::Status Report(v1::Cause cause, WorkerId worker = kFirst, bool obeyed_stop = false) {
    v1::AttemptResult result;
    result.set_cause(cause);
    result.set_obeyed_stop(obeyed_stop);
    return coordinator_->ReportResult(worker, result);
  }

  void ReportPhase(WorkerId worker, v1::Phase phase) {
    v1::AttendRequest usage;
    usage.set_phase(phase);
    coordinator_->ReportUsage(worker, usage);
  }

  absl::StatusOr<v1::ClaimAttemptResponse> Claim(WorkerId worker, const std::string& claimant) {
    v1::ClaimAttemptRequest request;
    request.set_claimant(claimant);
    return coordinator_->Claim(worker, request);
  }

  void StartWithTwoWorkers() {
    nodes_ = 2;
    Restart();
    ASSERT_TRUE(Submit().ok());
  }

  void ReportReady(WorkerId worker) {
    v1::AttendRequest usage;
    usage.mutable_gang()->set_ready(true);
    usage.mutable_gang()->mutable_meeting_point()->set_port(100 + worker.rank);
    coordinator_->ReportUsage(worker, usage);
  }

  v1::Job Get(int64_t id) { return coordinator_->Get(JobId{id}).value(); }

  int nodes_ = 1;
  DiskReserve reserve_{root_ / "reserve"};
  HostProbe probe_{[](pid_t) { return false; }};
  NotingExecutor executor_;
  std::unique_ptr<GpuInventory> gpus_ =
      GpuInventory::Open({.chosen = std::vector<std::string>()}, &executor_, {}).value();
  std::unique_ptr<Store> store_;
  std::unique_ptr<Coordinator> coordinator_;
};

TEST_F(CoordinatorTest, ACallPastItsDeadlineChangesNothing) {
  EXPECT_TRUE(absl::IsDeadlineExceeded(Submit(absl::Now()).status()));
  EXPECT_EQ(Submit()->id(), "1");
  EXPECT_TRUE(absl::IsDeadlineExceeded(coordinator_->Cancel({JobId{1}}, true, absl::Now())));
  EXPECT_FALSE(coordinator_->Orders(kFirst)->has_stop());
}

TEST_F(CoordinatorTest, OneClaimantKeepsTheAttemptAcrossARestart) {
  ASSERT_TRUE(Submit().ok());
  EXPECT_TRUE(Claim(kFirst, "one")->granted());
  Restart();
  EXPECT_FALSE(Claim(kFirst, "other")->granted());
  EXPECT_TRUE(Claim(kFirst, "one")->granted());
}

TEST_F(CoordinatorTest, ARetryWaitsUntilTheOldWorkerIsProvenGone) {
  ASSERT_TRUE(Submit().ok());
  ASSERT_TRUE(Report(v1::CAUSE_KILLED).ok());
  ASSERT_TRUE(Report(v1::CAUSE_NONE).ok());
  EXPECT_THAT(executor_.TakeCalls(), ElementsAre("start 1.1"));
  coordinator_->OnEnded(kFirst, {});
  EXPECT_THAT(executor_.TakeCalls(), ElementsAre("release 1.1", "start 1.2"));
  EXPECT_EQ(Get(1).attempts(0).cause(), v1::CAUSE_KILLED);
  EXPECT_TRUE(absl::IsPermissionDenied(Report(v1::CAUSE_NONE)));
}

TEST_F(CoordinatorTest, ARestartAdoptsLiveAttemptsAndClearsAwayOthers) {
  ASSERT_TRUE(Submit().ok());
  executor_.TakeCalls();
  executor_.left_over = {kFirst, {{JobId{7}, 2}}};
  Restart();
  EXPECT_THAT(executor_.TakeCalls(), ElementsAre("start 1.1", "release 7.2"));
}

TEST_F(CoordinatorTest, ThePhaseIsThatOfTheLastWorkerAndIsStored) {
  StartWithTwoWorkers();
  const auto stored_phase = [&] {
    Restart();
    return Get(1).attempts(0).phase();
  };
  ReportPhase(kFirst, v1::PHASE_RUNNING);
  EXPECT_EQ(stored_phase(), v1::PHASE_PREPARING);
  // As a worker of the first release reports.
  ReportPhase(kSecondRank, v1::PHASE_UNSPECIFIED);
  EXPECT_EQ(stored_phase(), v1::PHASE_RUNNING);
  ReportPhase(kFirst, v1::PHASE_SUSPENDED);
  EXPECT_EQ(stored_phase(), v1::PHASE_SUSPENDED);
  for (const WorkerId worker : {kFirst, kSecondRank})
    ASSERT_TRUE(Report(v1::CAUSE_NONE, worker).ok());
  EXPECT_EQ(stored_phase(), v1::PHASE_DELIVERING);
  for (const WorkerId worker : {kFirst, kSecondRank}) coordinator_->OnEnded(worker, {});
  EXPECT_EQ(stored_phase(), v1::PHASE_UNSPECIFIED);
  EXPECT_EQ(Get(1).state(), v1::JOB_STATE_SUCCEEDED);
}

TEST_F(CoordinatorTest, AWorkerThatFailsStopsTheOthersAndGivesTheAttemptItsCause) {
  StartWithTwoWorkers();
  EXPECT_THAT(executor_.TakeCalls(), ElementsAre("start 1.1", "start 1.1.r1"));
  EXPECT_TRUE(Claim(kFirst, "one")->granted());
  EXPECT_EQ(Claim(kSecondRank, "other")->rank(), 1);
  ASSERT_TRUE(Report(v1::CAUSE_NATIVE_CRASH, kSecondRank).ok());
  coordinator_->OnEnded(kSecondRank, {});
  Restart();
  EXPECT_THAT(executor_.TakeCalls(), ElementsAre("start 1.1"));
  EXPECT_EQ(coordinator_->Orders(kFirst)->stop().reason(), "one of its ranks has ended");
  EXPECT_EQ(Get(1).wait_reason(), "stopping: one of its ranks has ended");

  ASSERT_TRUE(Report(v1::CAUSE_CANCELLED, kFirst, /*obeyed_stop=*/true).ok());
  coordinator_->OnEnded(kFirst, {});
  EXPECT_EQ(Get(1).attempts(0).cause(), v1::CAUSE_NATIVE_CRASH);
  EXPECT_THAT(executor_.TakeCalls(), ElementsAre("release 1.1", "release 1.1.r1", "start 1.2"));
}

TEST_F(CoordinatorTest, AGangStartsOnlyOnceAllAreReadyEvenAcrossARestart) {
  StartWithTwoWorkers();
  ReportReady(kFirst);
  Restart();
  EXPECT_EQ(coordinator_->Orders(kSecondRank)->gang().meeting_point().port(), 100);
  EXPECT_FALSE(coordinator_->Orders(kFirst)->gang().start());
  ReportReady(kSecondRank);
  EXPECT_TRUE(coordinator_->Orders(kFirst)->gang().start());
  EXPECT_EQ(coordinator_->Orders(kFirst)->gang().meeting_point().port(), 100);
}

TEST_F(CoordinatorTest, AGangThatIsStoppingNeverStarts) {
  StartWithTwoWorkers();
  ReportReady(kFirst);
  ASSERT_TRUE(coordinator_->Cancel({JobId{1}}, false, absl::InfiniteFuture()).ok());
  ReportReady(kSecondRank);
  EXPECT_FALSE(coordinator_->Orders(kFirst)->gang().start());
}

TEST_F(CoordinatorTest, APodThatWasMadeForAnEarlierStartIsRefused) {
  StartWithTwoWorkers();
  v1::ClaimAttemptRequest request;
  request.set_claimant("late");
  *request.mutable_start_time() = Get(1).attempts(0).start_time();
  EXPECT_TRUE(coordinator_->Claim(kFirst, request).ok());
  request.mutable_start_time()->set_seconds(request.start_time().seconds() - 1);
  EXPECT_TRUE(absl::IsPermissionDenied(coordinator_->Claim(kSecondRank, request).status()));
}

TEST(WorkerCredentialsTest, EachRankHasItsOwnAndRankZeroHasTheAttempts) {
  const WorkerCredentials credentials("secret");
  const WorkerId first{{JobId{7}, 2}};
  const WorkerId other{first.attempt, 3};
  EXPECT_EQ(credentials.Issue(first),
            "worker:7.2:"
            "5a884739131a52a20183eaac0a2e3e3c203da1c05f53977630be204c9960017b");
  EXPECT_EQ(credentials.Verify(credentials.Issue(other)), other);
  EXPECT_EQ(credentials.Verify("worker:7.2.r3:" + credentials.Issue(first).substr(11)),
            std::nullopt);
  for (const char* name : {"7.2.r0", "7.2.r", "7.2.r-1", "7.2.r03", "7.r1"}) {
    EXPECT_EQ(ParseWorkerId(name), std::nullopt) << name;
  }
}

TEST_F(CoordinatorTest, JobsStartAgainOnceTheLastDrainIsUndone) {
  ASSERT_TRUE(Submit().ok());
  coordinator_->BeginDrain();
  coordinator_->BeginDrain();
  coordinator_->EndDrain();
  EXPECT_TRUE(coordinator_->Summarize().draining);
  coordinator_->EndDrain();
  EXPECT_FALSE(coordinator_->Summarize().draining);
}

TEST_F(CoordinatorTest, NothingIsDoneOrShownUntilItCanBeCommitted) {
  ASSERT_TRUE(Submit().ok());
  ASSERT_TRUE(Submit().ok());
  ASSERT_TRUE(Report(v1::CAUSE_NONE).ok());
  executor_.TakeCalls();
  std::optional<FailingDisk> disk(std::in_place);
  coordinator_->OnEnded(kFirst, {});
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
