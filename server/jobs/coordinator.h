#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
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
  };

  struct Overview {
    // As from DescribeDevices.
    std::vector<v1::Device> devices;
    Bytes host_capacity = 0;
    int64_t queued = 0;
    int64_t running = 0;
    bool draining = false;
  };

  // Takes over the stored jobs, and adopts, starts or clears away each one's worker.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Recover(Parts parts, Hooks hooks,
                                                              const scheduler::Config& config,
                                                              int max_queued);
  // Leaves running attempts running.
  ~Coordinator() override;

  // For clients, as in job_service.proto.
  absl::StatusOr<v1::Job> Submit(const Submission& submission);
  // The job that the same submission made before. NOT_FOUND if there is none.
  absl::StatusOr<v1::Job> FindRepeat(const Submission& submission) const;
  absl::StatusOr<v1::Job> Get(JobId id) const;
  absl::StatusOr<v1::Job> Cancel(JobId id, bool force, absl::Time deadline);
  absl::Status MarkFetched(JobId id, std::string_view manifest, absl::Time deadline);
  // Removes the record, and returns it. The job's files are the caller's to remove.
  absl::StatusOr<JobRecord> Remove(JobId id, bool force, absl::Time deadline);
  void CountFollowers(JobId id, int change);
  // A process of job `waiter` is waiting for another job. Does nothing unless `owner` has that job.
  void NoteWaiting(JobId waiter, const std::string& owner);
  // For a client that wants to reach `wanted`, or any attempt if its number is 0. Returns the
  // number of the live attempt, or else 0, having woken the job if it runs on demand.
  absl::StatusOr<int> Wake(AttemptId wanted);
  void Drain();
  void SetQuota(std::string owner, const scheduler::Quota& quota);
  // From a fresh reading.
  Overview Summarize();

  // For workers, as in worker_service.proto. PERMISSION_DENIED unless the attempt is alive.
  absl::StatusOr<std::string> OwnerOf(AttemptId attempt) const;
  absl::StatusOr<v1::ClaimAttemptResponse> Claim(AttemptId attempt, const std::string& claimant);
  absl::StatusOr<v1::AttendResponse> Orders(AttemptId attempt) const;
  void ReportUsage(AttemptId attempt, const v1::AttendRequest& usage);
  absl::Status ReportResult(AttemptId attempt, const v1::AttemptResult& result);

  void OnGone(AttemptId attempt, std::string detail) override;
  void OnEnded(AttemptId attempt, v1::AttemptResult account) override;
  void OnPlaced(AttemptId attempt, std::string node) override;
  void OnStalled(AttemptId attempt, std::string reason) override;

 private:
  Coordinator(Parts parts, Hooks hooks, int max_queued);

  absl::Status Load(const scheduler::Config& config);
  absl::Status CheckAdmissible(const Submission& submission) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<v1::Job> Repeat(const Submission& submission) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<v1::Job> View(JobId id) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // The job's running attempt, with what is measured of it.
  v1::Attempt Measured(JobId id, const LiveJob& job, v1::Attempt attempt) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void KeepResult(JobId id, const LiveJob& job, v1::AttemptResult result)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string WaitReason(JobId id, const LiveJob& job) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // The job, if the attempt is alive both in the store and in the scheduler.
  absl::StatusOr<LiveJob*> FindAttempt(AttemptId attempt) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  // Gives the events to the scheduler with a fresh reading, then commits and acts.
  void Step(std::vector<scheduler::Event> events) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnGpusMeasured(GpuInventory::Readings readings);
  void CommitAndAct() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Brings the executor and the worker in line with the job's record, which the store must have.
  void Act(JobId id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AnnounceGpuLimits() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void End(AttemptId attempt, v1::AttemptResult account) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndUnclaimedAttempts() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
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
  int64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time next_tick_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;

  Doorbell doorbell_;
  std::thread timekeeper_;
};

}  // namespace trainshed::server
