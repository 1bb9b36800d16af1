// Brings a store of format 1 to the present format. It may be interrupted anywhere, and repeated.
#include <vector>

#include "base/status_macros.h"
#include "server/store/keys.h"
#include "server/store/store.h"

namespace trainshed::server {
namespace {

constexpr int kJobsInBatch = 1000;

// Format 1 had one worker to an attempt, no phases, and stops that did not say why.
void UpgradeLiveAttempt(JobRecord& record) {
  if (!record.has_live() || !record.live().workers().empty()) return;
  store::v1::LiveAttempt& live = *record.mutable_live();
  v1::Attempt& attempt = *record.mutable_job()->mutable_attempts()->rbegin();
  attempt.set_phase(live.has_result()         ? v1::PHASE_DELIVERING
                    : live.claimant().empty() ? v1::PHASE_PREPARING
                                              : v1::PHASE_RUNNING);
  store::v1::LiveWorker& worker = *live.add_workers();
  worker.set_claimant(live.claimant());
  worker.set_phase(attempt.phase());
  worker.set_node(attempt.node());
  if (live.has_result()) *worker.mutable_result() = live.result();
  live.clear_claimant();
  live.clear_result();
  if (!live.has_stop()) return;
  store::v1::Stop& stop = *live.mutable_stop();
  const bool cancelled = stop.kind() == store::v1::STOP_KIND_CANCEL;
  stop.set_cause(cancelled            ? v1::CAUSE_CANCELLED
                 : stop.gpu().empty() ? v1::CAUSE_HOST_OOM
                                      : v1::CAUSE_DEVICE_OOM);
  stop.set_reason(cancelled ? "it was cancelled" : "memory ran short");
}

}  // namespace

absl::Status Store::Migrate() {
  for (std::optional<JobId> newest; newest != JobId{0};) {
    std::vector<JobRecord> records;
    RETURN_IF_ERROR(VisitJobs(newest, [&](JobRecord record) {
      records.push_back(std::move(record));
      return std::ssize(records) < kJobsInBatch;
    }));
    newest = JobId{records.empty() ? 0 : records.back().id() - 1};
    Batch batch;
    for (JobRecord& record : records) {
      UpgradeLiveAttempt(record);
      // Format 1 kept the variables in the spec, and had no index of the jobs that have ended.
      if (record.environment().empty()) {
        ASSIGN_OR_RETURN(v1::JobSpec spec, GetSpec(JobId{record.id()}));
        ASSIGN_OR_RETURN(const std::string environment, environments_.Take(spec));
        PutSpec(record, spec, environment, batch);
      }
      batch.UpdateJob(record);
    }
    RETURN_IF_ERROR(Commit(batch));
  }
  RETURN_IF_ERROR(EraseOldValues());
  Batch batch;
  batch.changes_.emplace_back(keys::kFormat, absl::StrCat(kFormatVersion));
  return Commit(batch);
}

}  // namespace trainshed::server
