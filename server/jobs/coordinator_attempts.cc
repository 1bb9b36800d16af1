// The coordinator's dealings with live attempts: what their workers and the executor call.
#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/process.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "server/jobs/coordinator.h"
#include "server/jobs/device_views.h"
#include "server/jobs/gang_verdict.h"
#include "server/jobs/orders.h"
#include "server/jobs/planner.h"
#include "server/jobs/records.h"
#include "server/jobs/spec.h"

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
  if (running.read_stacks) orders.mutable_gang()->set_read_stacks(true);
  if (running.askers > 0) orders.set_files_question(running.files_question);
  AddGpuLimits(running.gpu_limits, orders);
  return orders;
}

}  // namespace

absl::StatusOr<LiveJob*> Coordinator::FindAttempt(AttemptId attempt) const {
  LiveJob* job = live_.Find(attempt.job);
  if (job != nullptr && job->running && job->running->number == attempt.number &&
      job->record.has_live() && LiveAttemptOf(job->record) == attempt &&
      job->running->start_time == FromProto(LastAttempt(job->record).start_time())) {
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

absl::StatusOr<v1::ClaimAttemptResponse> Coordinator::Claim(
    WorkerId worker, const v1::ClaimAttemptRequest& request) {
  const absl::MutexLock lock(mutex_);
  const JobId id = worker.attempt.job;
  ASSIGN_OR_RETURN(LiveJob * job, FindWorker(worker));
  if (request.has_start_time() &&
      FromProto(request.start_time()) != job->running.value().start_time) {
    return absl::PermissionDeniedError("the attempt has started again, with other workers");
  }
  const std::string& claimant = request.claimant();
  const store::v1::LiveWorker& stored = job->record.live().workers(worker.rank);
  if (stored.claimant().empty()) {
    live_.Change(id).mutable_live()->mutable_workers(worker.rank)->set_claimant(claimant);
    job->running.value().workers[worker.rank].last_heard = MonotonicNow();
    job->record.live().workers_size() == 1 ? CommitAndAct() : Step({CountGang(job->record)});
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
  // All of an attempt's workers have the same budgets, so the fullest speaks for them.
  const std::vector<LiveJob::Worker>& all = (*job)->running.value().workers;
  if (all.size() > 1) TakeGangReport(worker, **job, before.gang());
  if (worker.rank == 0 &&
      scheduler_->Note(ToEvent(worker.attempt, FullestUsage(all)), seen.last_heard)) {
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
  const AttemptId attempt{id, job->running->number};
  const absl::Time start = job->running->start_time;
  // The latest reports of the workers whose processes could write.
  const auto writers = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    std::vector<const v1::OpenFiles*> answers;
    const LiveJob* found = FindAttempt(attempt).value_or(nullptr);
    if (found == nullptr || found->running->prepare_only) return answers;
    for (int rank = 0; rank < found->record.live().workers_size(); ++rank) {
      const store::v1::LiveWorker& stored = found->record.live().workers(rank);
      if (stored.claimant().empty() || stored.has_result()) continue;
      answers.push_back(&found->running->workers[rank].usage.open_files());
    }
    return answers;
  };
  if (writers().empty()) return v1::OpenFiles();
  LiveJob::Running& running = live_.Find(id)->running.value();
  // By the clock, so that it is later than any that an earlier server asked.
  const int64_t question = running.files_question = absl::GetCurrentTimeNanos();
  ++running.askers;
  hooks_.changed(id);
  const auto answered = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return std::ranges::all_of(
        writers(), [&](const v1::OpenFiles* answer) { return answer->question() >= question; });
  };
  const bool in_time = mutex_.AwaitWithTimeout(absl::Condition(&answered), kTimeToAnswer);
  if (LiveJob* still = FindAttempt(attempt).value_or(nullptr);
      still != nullptr && still->running.value().start_time == start) {
    --still->running.value().askers;
    hooks_.changed(id);
  }
  if (!in_time) {
    return absl::FailedPreconditionError(
        absl::StrCat("a worker of job ", ToString(id),
                     " does not answer, so it is not known which files are whole"));
  }
  v1::OpenFiles open;
  for (const v1::OpenFiles* answer : writers()) open.MergeFrom(*answer);
  return open;
}

void Coordinator::KeepResult(WorkerId worker, const LiveJob& job, v1::AttemptResult result) {
  KeepHighestPeaks(Measured(job, worker.rank), result);
  // Kubernetes keeps no times of a container that was evicted, or lost with its node.
  if (FromProto(result.run_time()) == absl::ZeroDuration()) {
    *result.mutable_run_time() = job.running.value().workers.at(worker.rank).usage.run_time();
  }
  JobRecord& record = live_.Change(worker.attempt.job);
  store::v1::LiveWorker& stored = *record.mutable_live()->mutable_workers(worker.rank);
  if (!result.has_failure_time()) *result.mutable_failure_time() = ToProto(absl::Now());
  // Of any other rank the two are the same, unless its pod was lost between them.
  if (worker.rank > 0 && stored.has_ending()) {
    result = std::move(*stored.mutable_ending());
    stored.clear_ending();
  }
  *stored.mutable_result() = std::move(result);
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
    Step(ReviewGang(worker.attempt));
  }
  return live_.IsAhead(worker.attempt.job) ? live_.error() : absl::OkStatus();
}

void Coordinator::OnEnded(WorkerId worker, v1::AttemptResult seen) {
  const absl::MutexLock lock(mutex_);
  End(worker, seen);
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
    End(worker, result);
  }
}

void Coordinator::End(WorkerId worker, const v1::AttemptResult& seen) {
  const absl::StatusOr<LiveJob*> job = FindWorker(worker);
  if (!job.ok()) return;
  const auto [id, number] = worker.attempt;
  JobRecord& record = live_.Change(id);
  store::v1::LiveWorker& stored = *record.mutable_live()->mutable_workers(worker.rank);
  const bool has_spoken = EndingOf(stored) != nullptr;
  if (!stored.has_result()) {
    LOG(WARNING) << "attempt " << ToString(worker) << " left no result: " << seen.summary();
    KeepResult(worker, **job, seen);
  }
  // The result of a gang's rank 0 may be about another rank.
  const bool is_own = !stored.result().is_verdict() || JudgeGang(record.live()).rank == worker.rank;
  if (stored.has_ending()) AmendResult(seen, *stored.mutable_ending());
  if (has_spoken && is_own) {
    AmendResult(seen, *stored.mutable_result());
  }
  stored.set_gone(true);
  if (!std::ranges::all_of(record.live().workers(), &store::v1::LiveWorker::gone)) {
    return Step(ReviewGang(worker.attempt));
  }
  const int gpus = LastAttempt(record).devices_size();
  std::optional<scheduler::Request> planned;
  if (record.job().spec().unplanned()) planned = TakePlan(record);
  Step({scheduler::AttemptGone{id, number, ToOutcome(ResultOfAttempt(record.live(), gpus)),
                               std::move(planned)}});
  // Its memory is not handed out until a reading shows that it is free.
  if (gpus > 0) parts_.gpus->Hurry();
}

std::optional<scheduler::Request> Coordinator::TakePlan(JobRecord& record) const {
  v1::AttemptResult& result = *record.mutable_live()->mutable_workers(0)->mutable_result();
  if (result.cause() != v1::CAUSE_NONE) return std::nullopt;
  const absl::StatusOr<scheduler::Request> planned =
      [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) -> absl::StatusOr<scheduler::Request> {
    ASSIGN_OR_RETURN(const TrainerPlan plan, ReadPlan(result.plan()));
    ASSIGN_OR_RETURN(v1::JobSpec spec, WithPlan(record.job().spec(), plan));
    scheduler::Request request = ToRequest(record.job().owner(), spec, record.profile_key());
    RETURN_IF_ERROR(scheduler_->CheckFits(request, /*count=*/0));
    *record.mutable_job()->mutable_spec() = std::move(spec);
    return request;
  }();
  if (planned.ok()) return *planned;
  result = ToRefusal(planned.status());
  return std::nullopt;
}

void Coordinator::OnPlaced(WorkerId worker, std::string node) {
  const absl::MutexLock lock(mutex_);
  const absl::StatusOr<LiveJob*> job = FindWorker(worker);
  if (!job.ok()) return;
  const store::v1::LiveAttempt& live = (*job)->record.live();
  if (live.workers(worker.rank).node() != node) {
    SetNode(worker.rank, node, live_.Change(worker.attempt.job));
  }
  std::vector<scheduler::Event> events = {CountGang((*job)->record)};
  const auto is_placed = [](const store::v1::LiveWorker& each) { return !each.node().empty(); };
  if (std::ranges::all_of(live.workers(), is_placed)) {
    events.emplace_back(scheduler::Placed{worker.attempt.job, worker.attempt.number});
  }
  Step(std::move(events));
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
