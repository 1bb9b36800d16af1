#include "server/jobs/orders.h"

#include <algorithm>
#include <utility>

#include "base/rpc/time.h"
#include "server/jobs/gang_verdict.h"
#include "server/jobs/records.h"
#include "server/sweep/placeholders.h"

namespace trainshed::server {
namespace {

bool MayGrow(v1::BudgetSource source) {
  return scheduler::MayGrow(static_cast<scheduler::BudgetSource>(source));
}

void AddGangOrders(const store::v1::LiveAttempt& gang, v1::AttendResponse& orders) {
  v1::GangOrders& own = *orders.mutable_gang();
  if (gang.has_meeting_point()) *own.mutable_meeting_point() = gang.meeting_point();
  own.set_start(std::ranges::all_of(gang.workers(), &store::v1::LiveWorker::ready));
  own.set_ended(static_cast<int>(std::ranges::count_if(gang.workers(), EndingOf)));
  if (gang.stop().kind() == store::v1::STOP_KIND_WORKER_FAILED) {
    v1::StopOrder& stop = *orders.mutable_stop();
    stop.set_hung(gang.stop().cause() == v1::CAUSE_HANG);
    stop.set_peer_failed(!stop.hung());
    stop.set_cause_unknown(!IsCauseKnown(gang));
  }
  // The end of a pod may say more than its worker knew. That of rank 0 cannot be waited for.
  const auto is_final = [](const store::v1::LiveWorker& worker) {
    return EndingOf(worker) != nullptr && (worker.gone() || !MayBeAmended(*EndingOf(worker)));
  };
  if (gang.workers(0).has_ending() &&
      std::all_of(gang.workers().begin() + 1, gang.workers().end(), is_final)) {
    *own.mutable_verdict() = JudgeGang(gang).result;
  }
}

}  // namespace

v1::AttendResponse OrdersOf(const JobRecord& record) {
  v1::AttendResponse orders;
  orders.set_host_budget_bytes(LastAttempt(record).host_budget_bytes());
  for (const v1::DeviceUse& gpu : LastAttempt(record).devices()) {
    orders.add_gpus()->set_budget_bytes(gpu.budget_bytes());
  }
  if (record.job().suspended() || record.live().has_parking()) {
    const scheduler::Job job = ToSchedulerJob(record);
    const scheduler::Attempt& attempt = job.attempt.value();
    orders.set_frozen(job.IsFrozen());
    orders.set_parked(attempt.parking && !attempt.IsAt(scheduler::ParkStep::kReturning));
    orders.set_parked_bytes(attempt.parked_size());
  }
  if (const absl::Duration timeout = FromProto(record.job().spec().timeout());
      timeout > absl::ZeroDuration()) {
    *orders.mutable_timeout() = ToProto(timeout);
    *orders.mutable_time_left() = ToProto(timeout - FromProto(record.history().run_time()));
  }
  if (record.live().has_stop()) {
    orders.mutable_stop()->set_graceful(record.live().stop().graceful());
    orders.mutable_stop()->set_cancelled(record.live().stop().kind() ==
                                         store::v1::STOP_KIND_CANCEL);
    orders.mutable_stop()->set_reason(record.live().stop().reason());
  }
  if (record.live().workers_size() > 1) AddGangOrders(record.live(), orders);
  return orders;
}

v1::ClaimAttemptResponse ClaimResponseOf(const JobRecord& record, v1::JobSpec spec) {
  const v1::Attempt& attempt = LastAttempt(record);
  v1::ClaimAttemptResponse claim_response;
  claim_response.set_job_id(record.job().id());
  claim_response.set_attempt(attempt.number());
  claim_response.set_hard_cap(!MayGrow(attempt.host_budget_source()));
  for (const v1::DeviceUse& gpu : attempt.devices()) {
    v1::GpuGrant& grant = *claim_response.add_gpus();
    grant.set_id(gpu.id());
    grant.set_kind(gpu.kind());
    grant.set_hard_cap(!MayGrow(gpu.budget_source()));
    grant.set_learned(gpu.budget_source() == v1::BUDGET_SOURCE_LEARNED);
  }
  if (attempt.number() > 1)
    *claim_response.mutable_previous() = record.job().attempts(attempt.number() - 2);
  claim_response.set_workers(record.live().workers_size());
  claim_response.set_notice(attempt.placement());
  claim_response.set_prepare_only(record.live().prepare_only());
  claim_response.set_threads(spec.cpus() > 0 ? spec.cpus() : attempt.threads());
  claim_response.set_microbatch(attempt.microbatch());
  if (const v1::AttendResponse orders = OrdersOf(record); orders.has_time_left()) {
    *claim_response.mutable_time_left() = orders.time_left();
  }
  FillVariables(spec);
  *claim_response.mutable_spec() = std::move(spec);
  return claim_response;
}

}  // namespace trainshed::server
