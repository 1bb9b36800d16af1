// The coordinator's dealings with live attempts: what their workers and the executor call.
#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "server/jobs/coordinator.h"
#include "server/jobs/device_views.h"
#include "server/jobs/records.h"

namespace trainshed::server {
namespace {

bool IsPaused(const v1::AttendRequest& usage) {
  return usage.paused_at_budget_bytes() != 0 ||
         std::ranges::any_of(usage.gpus(), &v1::GpuUsage::wanted_bytes);
}

v1::AttendResponse CurrentOrders(const LiveJob::Running& running) {
  v1::AttendResponse orders = running.orders;
  orders.set_waits(running.waits);
  orders.set_interrupts(running.interrupts);
  orders.set_crowded(running.crowded);
  if (running.askers > 0) orders.set_files_question(running.files_question);
  AddGpuLimits(running.gpu_limits, orders);
  return orders;
}

}  // namespace

absl::StatusOr<LiveJob*> Coordinator::FindAttempt(AttemptId attempt) const {
  LiveJob* job = live_.Find(attempt.job);
  if (job != nullptr && job->running && job->running->number == attempt.number &&
      job->running->prepare_only == job->record.live().prepare_only() && job->record.has_live() &&
      LiveAttemptOf(job->record) == attempt) {
    return job;
  }
  return absl::PermissionDeniedError(absl::StrCat("attempt ", ToString(attempt), " is not alive"));
}

absl::StatusOr<LiveJob*> Coordinator::FindWorker(WorkerId worker) const {
  ASSIGN_OR_RETURN(LiveJob * job, FindAttempt(worker.attempt));
  const store::v1::LiveAttempt& live = job->record.live();
  if (worker.rank < live.workers_size() && !live.workers(worker.rank).gone()) return job;
  return absl::PermissionDeniedError(absl::StrCat("worker ", ToString(worker), " is not alive"));
}

absl::StatusOr<std::string> Coordinator::OwnerOf(WorkerId worker) const {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const LiveJob* job, FindWorker(worker));
  return job->record.job().owner();
}

absl::StatusOr<v1::ClaimAttemptResponse> Coordinator::Claim(WorkerId worker,
                                                            const std::string& claimant) {
  const absl::MutexLock lock(mutex_);
  const JobId id = worker.attempt.job;
  ASSIGN_OR_RETURN(const LiveJob* job, FindWorker(worker));
  const store::v1::LiveWorker& stored = job->record.live().workers(worker.rank);
  if (stored.claimant().empty()) {
    live_.Change(id).mutable_live()->mutable_workers(worker.rank)->set_claimant(claimant);
    CommitAndAct();
  }
  if (live_.IsAhead(id)) return live_.error();
  ASSIGN_OR_RETURN(v1::JobSpec spec, parts_.store->GetSpec(id));
  v1::ClaimAttemptResponse response = ClaimResponseOf(job->record, std::move(spec));
  response.set_granted(stored.claimant() == claimant && !stored.has_result());
  response.set_rank(worker.rank);
  *response.mutable_orders() = CurrentOrders(job->running.value());
  AddGpuFacts(scheduler_->GpusOf(id), response);
  parts_.executor->Complete(response);
  return response;
}

absl::StatusOr<v1::AttendResponse> Coordinator::Orders(WorkerId worker) const {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const LiveJob* job, FindWorker(worker));
  return CurrentOrders(job->running.value());
}

void Coordinator::ReportUsage(WorkerId worker, const v1::AttendRequest& usage) {
  const absl::MutexLock lock(mutex_);
  const JobId id = worker.attempt.job;
  const absl::StatusOr<LiveJob*> job = FindWorker(worker);
  if (!job.ok() || (*job)->record.live().workers(worker.rank).has_result()) return;
  LiveJob::Worker& seen = (*job)->running.value().workers[worker.rank];
  const v1::AttendRequest before = std::exchange(seen.usage, usage);
  seen.last_heard = MonotonicNow();
  const bool new_phase = (*job)->record.live().workers(worker.rank).phase() != PhaseOf(usage);
  if (new_phase) SetPhase(worker.rank, PhaseOf(usage), live_.Change(id));
  // All of an attempt's workers have the same budgets, and the first speaks for them.
  if (worker.rank == 0 && scheduler_->Note(ToEvent(worker.attempt, usage), seen.last_heard)) {
    Step({});
  } else if (new_phase) {
    CommitAndAct();
  }
  if (IsPaused(before) != IsPaused(usage) || before.activity() != usage.activity()) {
    hooks_.changed(id);
  }
}

absl::StatusOr<v1::OpenFiles> Coordinator::AskOpenFiles(JobId id) {
  constexpr absl::Duration kTimeToAnswer = absl::Seconds(10);
  const absl::MutexLock lock(mutex_);
  const LiveJob* job = live_.Find(id);
  if (job == nullptr || !job->running) return v1::OpenFiles();
  const WorkerId worker{{id, job->running->number}};
  // Null once the job has no process that could write.
  const auto attempt = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) -> LiveJob::Running* {
    LiveJob* found = FindWorker(worker).value_or(nullptr);
    if (found == nullptr || found->running->prepare_only) return nullptr;
    const store::v1::LiveWorker& stored = found->record.live().workers(0);
    return stored.claimant().empty() || stored.has_result() ? nullptr : &*found->running;
  };
  if (attempt() == nullptr) return v1::OpenFiles();
  // By the clock, so that it is later than any that an earlier server asked.
  const int64_t question = attempt()->files_question = absl::GetCurrentTimeNanos();
  ++attempt()->askers;
  hooks_.changed(id);
  const auto answered = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return attempt() == nullptr || attempt()->workers[0].usage.open_files().question() >= question;
  };
  const bool in_time = mutex_.AwaitWithTimeout(absl::Condition(&answered), kTimeToAnswer);
  if (attempt() == nullptr) return v1::OpenFiles();
  --attempt()->askers;
  hooks_.changed(id);
  if (in_time) return attempt()->workers[0].usage.open_files();
  return absl::FailedPreconditionError(
      absl::StrCat("the worker of job ", ToString(id),
                   " does not answer, so it is not known which files are whole"));
}

void Coordinator::KeepResult(WorkerId worker, const LiveJob& job, v1::AttemptResult result) {
  KeepHighestPeaks(Measured(job, worker.rank, *job.record.job().attempts().rbegin()), result);
  JobRecord& record = live_.Change(worker.attempt.job);
  *record.mutable_live()->mutable_workers(worker.rank)->mutable_result() = std::move(result);
  SetPhase(worker.rank, v1::PHASE_DELIVERING, record);
}

absl::Status Coordinator::ReportResult(WorkerId worker, const v1::AttemptResult& result) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(LiveJob * job, FindWorker(worker));
  if (!job->record.live().workers(worker.rank).has_result()) {
    KeepResult(worker, *job, result);
    LiveJob::Worker& seen = job->running.value().workers[worker.rank];
    seen.usage.clear_gpus();
    for (const Bytes peak : job->record.live().workers(worker.rank).result().peak_gpu_bytes()) {
      seen.usage.add_gpus()->set_peak_bytes(peak);
    }
    seen.usage.clear_host_bytes();
    seen.usage.clear_activity();
    seen.usage.clear_park_obstacle();
    seen.usage.clear_paused_at_budget_bytes();
    seen.usage.set_phase(v1::PHASE_DELIVERING);
    seen.last_heard = seen.should_end = MonotonicNow();
    if (worker.rank == 0) scheduler_->Note(ToEvent(worker.attempt, seen.usage), seen.last_heard);
    Step({});
  }
  return live_.IsAhead(worker.attempt.job) ? live_.error() : absl::OkStatus();
}

void Coordinator::OnEnded(WorkerId worker, v1::AttemptResult seen) {
  const absl::MutexLock lock(mutex_);
  End(worker, std::move(seen));
}

// Nobody may ever come to take such a worker's order to stop. Without a claim no command has run,
// and once the worker counts as gone none can, so no proof need be waited for.
void Coordinator::EndUnclaimedWorkers() {
  std::vector<WorkerId> unclaimed;
  for (const JobId id : running_) {
    const LiveJob& job = *live_.Find(id);
    if (!job.running.value().orders.has_stop()) continue;
    for (int rank = 0; rank < job.record.live().workers_size(); ++rank) {
      if (!job.record.live().workers(rank).claimant().empty()) continue;
      unclaimed.push_back({{id, job.running.value().number}, rank});
    }
  }
  for (const WorkerId worker : unclaimed) {
    v1::AttemptResult result = WorkerLostResult("it was stopped before it could start");
    result.set_obeyed_stop(true);
    End(worker, std::move(result));
  }
}

void Coordinator::End(WorkerId worker, v1::AttemptResult seen) {
  const absl::StatusOr<LiveJob*> job = FindWorker(worker);
  if (!job.ok()) return;
  const auto [id, number] = worker.attempt;
  JobRecord& record = live_.Change(id);
  store::v1::LiveWorker& stored = *record.mutable_live()->mutable_workers(worker.rank);
  if (!stored.has_result()) {
    LOG(WARNING) << "attempt " << ToString(worker) << " left no result: " << seen.summary();
    KeepResult(worker, **job, std::move(seen));
  } else if (v1::AttemptResult result = stored.result(); AmendResult(seen, result)) {
    KeepResult(worker, **job, std::move(result));
  }
  stored.set_gone(true);
  if (!std::ranges::all_of(record.live().workers(), &store::v1::LiveWorker::gone)) {
    if (!FailedByItself(stored.result())) return CommitAndAct();
    return Step({scheduler::WorkerFailed{id, number, worker.rank}});
  }
  const bool had_gpus = !record.job().attempts().rbegin()->devices().empty();
  Step({scheduler::AttemptGone{id, number, ToOutcome(DecidingResult(record))}});
  // Its memory is not handed out until a reading shows that it is free.
  if (had_gpus) parts_.gpus->Hurry();
}

void Coordinator::OnPlaced(WorkerId worker, std::string node) {
  const absl::MutexLock lock(mutex_);
  const absl::StatusOr<LiveJob*> job = FindWorker(worker);
  if (!job.ok()) return;
  const store::v1::LiveAttempt& live = (*job)->record.live();
  if (live.workers(worker.rank).node() != node) {
    JobRecord& record = live_.Change(worker.attempt.job);
    if (worker.rank == 0) record.mutable_job()->mutable_attempts()->rbegin()->set_node(node);
    record.mutable_live()->mutable_workers(worker.rank)->set_node(std::move(node));
  }
  const auto is_placed = [](const store::v1::LiveWorker& each) { return !each.node().empty(); };
  if (!std::ranges::all_of(live.workers(), is_placed)) return CommitAndAct();
  Step({scheduler::Placed{worker.attempt.job, worker.attempt.number}});
}

void Coordinator::OnStalled(WorkerId worker, std::string reason) {
  const absl::MutexLock lock(mutex_);
  const absl::StatusOr<LiveJob*> job = FindWorker(worker);
  if (!job.ok()) return;
  LiveJob::Worker& seen = (*job)->running.value().workers[worker.rank];
  if (seen.stall == reason) return;
  seen.stall = std::move(reason);
  // Until now it had no way to speak.
  if (seen.stall.empty()) seen.last_heard = MonotonicNow();
  hooks_.changed(worker.attempt.job);
}

}  // namespace trainshed::server
