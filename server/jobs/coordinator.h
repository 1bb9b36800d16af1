#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/doorbell.h"
#include "scheduler/scheduler.h"
#include "server/executor/executor.h"
#include "server/jobs/live_jobs.h"
#include "server/machine/gpu_inventory.h"
#include "server/machine/host_probe.h"

namespace trainshed::server {

// Carries out the scheduler's decisions in the one safe order: commit, then act. Users, workers and
// the executor only ever see what is in the store, so a server that dies at any point is replaced
// by one that does the same from there. If the store cannot be written, decisions wait.
// Thread-safe.
class Coordinator final : public Executor::Listener {
 public:
  // All must outlive the coordinator.
  struct Parts {
    Store* store = nullptr;
    DiskReserve* reserve = nullptr;
    Executor* executor = nullptr;
    HostProbe* probe = nullptr;
    GpuInventory* gpus = nullptr;
  };

  // They are called under the coordinator's lock, so they must only pass the word on.
  struct Hooks {
    std::function<void(JobId)> changed;
    std::function<void(const JobRecord&)> ended;
    std::function<void()> drained;
    // Each form that the store has had of a live job's record, up to the one that has ended.
    std::function<void(const JobRecord&)> stored = [](const JobRecord&) {};
  };

  struct Submission {
    std::string owner;
    // Normalized.
    v1::JobSpec spec;
    std::string idempotency_key;
    absl::Time deadline = absl::InfiniteFuture();
    // A digest of its source files, by which similar jobs are known. May be empty.
    std::string sources;
  };

  // The runs of a new sweep, or more runs of an earlier one.
  struct Sweep {
    struct Run {
      // All but its group and `max_parallel`.
      v1::SweepRun place;
      // These two are as in JobSpec.
      std::string resume_from;
      std::string checkpoint_key;
    };

    // Its spec has the placeholders.
    Submission common;
    std::vector<Run> runs;
    int max_parallel = 0;
    // For an earlier sweep: its ID, and the newest of its runs that the caller has seen.
    std::optional<GroupId> group;
    JobId newest_run{};
  };

  struct Overview {
    // As from DescribeDevice.
    std::vector<v1::Device> devices;
    Bytes host_capacity = 0;
    int64_t queued = 0;
    int64_t running = 0;
    bool draining = false;
  };

  // Takes over the stored jobs, and adopts, starts or clears away each one's worker.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Recover(Parts parts, Hooks hooks,
                                                              const scheduler::Config& config,
                                                              const scheduler::PoolMaker& make_pool,
                                                              int max_queued);
  // Leaves running attempts running.
  ~Coordinator() override;

  // For clients, as in job_service.proto.
  absl::StatusOr<v1::Job> Submit(const Submission& submission);
  // The job that the same submission made before. NOT_FOUND if there is none.
  absl::StatusOr<v1::Job> FindRepeat(const Submission& submission) const;
  absl::StatusOr<v1::Job> Get(JobId id) const;
  // These two do the same to each of the jobs, in one commit.
  absl::Status Cancel(const std::vector<JobId>& ids, bool force, absl::Time deadline);
  absl::Status Update(const std::vector<JobId>& ids, const v1::UpdateJobRequest& changes,
                      absl::Time deadline);
  // Whether the queue would take so many more of the submission.
  absl::Status CheckQueueRoom(const Submission& submission, int64_t count) const;
  absl::StatusOr<GroupId> SubmitSweep(const Sweep& sweep);
  // As FindRepeat.
  absl::StatusOr<GroupId> FindRepeatedSweep(const Sweep& sweep) const;
  std::vector<JobId> LiveRuns(GroupId group) const;
  bool HasLiveRuns(GroupId group) const;
  absl::Status MarkFetched(JobId id, std::string_view manifest, absl::Time deadline);
  // For a job that has ended. See Job.notification.
  absl::Status NoteNotified(JobId id, std::string outcome);
  // Removes the record, and returns it. The job's files are the caller's to remove.
  absl::StatusOr<JobRecord> Remove(JobId id, bool force, absl::Time deadline);
  void CountFollowers(JobId id, int change);
  // A process of job `waiter` is waiting for another job. Does nothing unless `owner` has that job.
  void NoteWaiting(JobId waiter, const std::string& owner);
  // For a client that wants to reach `worker`, of any attempt if that number is 0. Returns the
  // number of the live attempt, or else 0, having woken the job if it runs on demand.
  // FAILED_PRECONDITION if the client would start a process in a job that is frozen.
  absl::StatusOr<int> Wake(WorkerId worker, bool starts_process);
  void Interrupt(JobId id);
  // Asks the job's workers, if it has any, what the job has open for writing, and waits for that.
  absl::StatusOr<v1::OpenFiles> AskOpenFiles(JobId id);
  // The live jobs from `newest` down, at most `limit`: one owner's, or everyone's.
  std::vector<JobId> ListLive(std::optional<std::string_view> owner, bool queued, bool running,
                              JobId newest, size_t limit) const;

  // No attempt starts while any drain lasts.
  void BeginDrain();
  void EndDrain();
  // Whether, within `timeout`, the last attempt has ended or ReleaseDrains has been called. The
  // drain must then not be ended.
  bool AwaitDrained(absl::Duration timeout) const;
  // Lets every AwaitDrained return, as the server is about to exit.
  void ReleaseDrains();

  void SetQuota(std::string owner, const scheduler::Quota& quota);
  // Measures the host first.
  Overview Summarize();

  // For workers, as in worker_service.proto. PERMISSION_DENIED unless the worker is alive.
  absl::StatusOr<std::string> OwnerOf(WorkerId worker) const;
  absl::StatusOr<v1::ClaimAttemptResponse> Claim(WorkerId worker,
                                                 const v1::ClaimAttemptRequest& request);
  absl::StatusOr<v1::AttendResponse> Orders(WorkerId worker) const;
  void ReportUsage(WorkerId worker, const v1::AttendRequest& usage);
  absl::Status ReportResult(WorkerId worker, const v1::AttemptResult& result);

  void OnEnded(WorkerId worker, v1::AttemptResult seen) override;
  void OnPlaced(WorkerId worker, std::string node) override;
  void OnStalled(WorkerId worker, std::string reason) override;

 private:
  Coordinator(Parts parts, Hooks hooks, int max_queued);

  absl::Status Load(const scheduler::Config& config, const scheduler::PoolMaker& make_pool);
  absl::Status CheckAdmissible(const Submission& submission, int64_t count) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<GroupId> RepeatedSweep(const Sweep& sweep) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<GroupRecord> GroupFor(const Sweep& sweep) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Gives a client's events to the scheduler. An error if they could not be committed.
  absl::Status StepFor(std::vector<scheduler::Event> events, absl::Time deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<v1::Job> Repeat(const Submission& submission) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<v1::Job> View(JobId id) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // The job's running attempt, with what is measured of one of its workers.
  v1::Attempt Measured(const LiveJob& job, int rank) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void KeepResult(WorkerId worker, const LiveJob& job, v1::AttemptResult result)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string WaitReason(JobId id, const LiveJob& job) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // The job, if the attempt is alive both in the store and in the scheduler.
  absl::StatusOr<LiveJob*> FindAttempt(AttemptId attempt) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // The same, if the attempt also has that worker and it is not gone.
  absl::StatusOr<LiveJob*> FindWorker(WorkerId worker) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  // Gives the events to the scheduler with a fresh reading, then commits and acts.
  void Step(std::vector<scheduler::Event> events) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnGpusMeasured(GpuInventory::Readings readings);
  void CommitAndAct() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Brings the executor and the worker in line with the job's record, which the store must have.
  void Act(JobId id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AnnounceGpuLimits() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AnnounceCrowding() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void End(WorkerId worker, const v1::AttemptResult& seen) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // For an attempt that has planned. Unset, with the result made a failure, if the job cannot run.
  std::optional<scheduler::Request> TakePlan(JobRecord& record) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // `before` is the worker's report before its present one.
  void TakeGangReport(WorkerId worker, const LiveJob& job, const v1::GangReport& before)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // What the scheduler must be told, by all that is known of an attempt's several workers.
  std::vector<scheduler::Event> ReviewGang(AttemptId attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndLostWorkers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndUnclaimedWorkers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void KillSilentWorkers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Time NextTick() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void KeepTime();

  const Parts parts_;
  const Hooks hooks_;
  const int max_queued_;

  mutable absl::Mutex mutex_;
  std::optional<scheduler::Scheduler> scheduler_ ABSL_GUARDED_BY(mutex_);
  mutable LiveJobs live_ ABSL_GUARDED_BY(mutex_);
  // The jobs that have LiveJob::running.
  std::set<JobId> running_ ABSL_GUARDED_BY(mutex_);
  // Those of them that have a lease.
  std::set<JobId> leased_ ABSL_GUARDED_BY(mutex_);
  int64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time next_tick_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  int drains_ ABSL_GUARDED_BY(mutex_) = 0;
  bool drained_ ABSL_GUARDED_BY(mutex_) = false;
  // A job may be stopped once the host has less than this, and its owner told who is to blame.
  Bytes headroom_ ABSL_GUARDED_BY(mutex_) = 0;
  // As in scheduler::Config.
  absl::Duration silence_limit_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;

  Doorbell doorbell_;
  std::thread timekeeper_;
};

}  // namespace trainshed::server
