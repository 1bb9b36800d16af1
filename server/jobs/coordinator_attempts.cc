// The coordinator's dealings with live attempts: what their workers and the executor call.
#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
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

}  // namespace

absl::StatusOr<LiveJob*> Coordinator::FindAttempt(AttemptId attempt) const {
  LiveJob* job = live_.Find(attempt.job);
  if (job != nullptr && job->running && job->running->number == attempt.number &&
      job->record.has_live() && LiveAttemptOf(job->record) == attempt) {
    return job;
  }
  return absl::PermissionDeniedError(absl::StrCat("attempt ", ToString(attempt), " is not alive"));
}

absl::StatusOr<std::string> Coordinator::OwnerOf(AttemptId attempt) const {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const LiveJob* job, FindAttempt(attempt));
  return job->record.job().owner();
}

absl::StatusOr<v1::ClaimAttemptResponse> Coordinator::Claim(AttemptId attempt,
                                                            const std::string& claimant) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const LiveJob* job, FindAttempt(attempt));
  if (job->record.live().claimant().empty()) {
    live_.Change(attempt.job).mutable_live()->set_claimant(claimant);
    CommitAndAct();
  }
  if (live_.IsAhead(attempt.job)) return live_.error();
  ASSIGN_OR_RETURN(v1::JobSpec spec, parts_.store->GetSpec(attempt.job));
  v1::ClaimAttemptResponse claim_response = ClaimResponseOf(job->record, std::move(spec));
  claim_response.set_granted(job->record.live().claimant() == claimant &&
                             !job->record.live().has_result());
  *claim_response.mutable_orders() = job->running.value().orders;
  AddGpuLimits(job->running.value().gpu_limits, *claim_response.mutable_orders());
  AddGpuFacts(*scheduler_, claim_response);
  return claim_response;
}

absl::StatusOr<v1::AttendResponse> Coordinator::Orders(AttemptId attempt) const {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(const LiveJob* job, FindAttempt(attempt));
  v1::AttendResponse orders = job->running.value().orders;
  orders.set_waits(job->running.value().waits);
  AddGpuLimits(job->running.value().gpu_limits, orders);
  return orders;
}

void Coordinator::ReportUsage(AttemptId attempt, const v1::AttendRequest& usage) {
  const absl::MutexLock lock(mutex_);
  const absl::StatusOr<LiveJob*> job = FindAttempt(attempt);
  if (!job.ok() || (*job)->record.live().has_result()) return;
  LiveJob::Running& running = (*job)->running.value();
  const v1::AttendRequest before = std::exchange(running.usage, usage);
  running.last_heard = MonotonicNow();
  Step({ToEvent(attempt, usage)});
  if (IsPaused(before) != IsPaused(usage) || before.activity() != usage.activity()) {
    hooks_.changed(attempt.job);
  }
}

absl::Status Coordinator::ReportResult(AttemptId attempt, const v1::AttemptResult& result) {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(LiveJob * job, FindAttempt(attempt));
  if (!job->record.live().has_result()) {
    LiveJob::Running& running = job->running.value();
    KeepResult(attempt.job, *job, result);
    running.usage.clear_gpus();
    for (const Bytes peak : job->record.live().result().peak_gpu_bytes()) {
      running.usage.add_gpus()->set_peak_bytes(peak);
    }
    running.usage.clear_host_bytes();
    running.usage.clear_activity();
    running.usage.clear_paused_at_budget_bytes();
    running.last_heard = running.should_end = MonotonicNow();
    Step({ToEvent(attempt, running.usage)});
  }
  return live_.IsAhead(attempt.job) ? live_.error() : absl::OkStatus();
}

void Coordinator::OnGone(AttemptId attempt, std::string detail) {
  OnEnded(attempt, LostResult(detail));
}

void Coordinator::OnEnded(AttemptId attempt, v1::AttemptResult account) {
  const absl::MutexLock lock(mutex_);
  End(attempt, std::move(account));
}

// A pod may wait for a node for hours, with nobody in it to take an order. Without a claim no
// command has run, and once the attempt has ended none can, so no proof need be waited for.
void Coordinator::EndUnclaimedAttempts() {
  std::vector<AttemptId> unclaimed;
  for (const JobId id : running_) {
    const LiveJob& job = *live_.Find(id);
    if (job.running.value().orders.has_stop() && job.record.live().claimant().empty()) {
      unclaimed.push_back({id, job.running.value().number});
    }
  }
  for (const AttemptId attempt : unclaimed) {
    End(attempt, LostResult("it was stopped before it could start"));
  }
}

void Coordinator::End(AttemptId attempt, v1::AttemptResult account) {
  const absl::StatusOr<LiveJob*> job = FindAttempt(attempt);
  if (!job.ok()) return;
  const JobRecord& record = (*job)->record;
  if (!record.live().has_result()) {
    LOG(WARNING) << "attempt " << ToString(attempt) << " left no result: " << account.summary();
    KeepResult(attempt.job, **job, std::move(account));
  } else if (v1::AttemptResult result = record.live().result(); AmendResult(account, result)) {
    KeepResult(attempt.job, **job, std::move(result));
  }
  const bool had_gpus = !record.job().attempts().rbegin()->devices().empty();
  Step({scheduler::AttemptGone{attempt.job, attempt.number, ToOutcome(record.live().result())}});
  // Its memory is not handed out until a reading shows that it is free.
  if (had_gpus) parts_.gpus->Hurry();
}

void Coordinator::OnPlaced(AttemptId attempt, std::string node) {
  const absl::MutexLock lock(mutex_);
  const absl::StatusOr<LiveJob*> job = FindAttempt(attempt);
  if (!job.ok()) return;
  if ((*job)->record.job().attempts().rbegin()->node() != node) {
    live_.Change(attempt.job)
        .mutable_job()
        ->mutable_attempts()
        ->rbegin()
        ->set_node(std::move(node));
  }
  Step({scheduler::Placed{attempt.job, attempt.number}});
}

void Coordinator::OnStalled(AttemptId attempt, std::string reason) {
  const absl::MutexLock lock(mutex_);
  const absl::StatusOr<LiveJob*> job = FindAttempt(attempt);
  if (!job.ok()) return;
  std::string& stall = (*job)->running.value().stall;
  if (stall == reason) return;
  stall = std::move(reason);
  // Until now it had no way to speak.
  if (stall.empty()) (*job)->running.value().last_heard = MonotonicNow();
  hooks_.changed(attempt.job);
}

}  // namespace trainshed::server
