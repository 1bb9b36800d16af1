#include "server/jobs/live_jobs.h"

#include <utility>

#include "absl/functional/overload.h"
#include "absl/log/log.h"
#include "server/jobs/records.h"

namespace trainshed::server {

LiveJob& LiveJobs::Add(JobRecord record) {
  LiveJob& job = jobs_[JobId{record.id()}];
  job.record = std::move(record);
  for (const JobId source : DirectSources(job.record.job().spec()))
    heirs_.emplace(source, JobId{job.record.id()});
  return job;
}

void LiveJobs::Drop(JobId id) {
  for (const JobId source : DirectSources(jobs_.at(id).record.job().spec()))
    heirs_.erase({source, id});
  jobs_.erase(id);
}

std::optional<JobId> LiveJobs::HeirOf(JobId id) const {
  const auto found = heirs_.lower_bound({id, JobId{}});
  return found != heirs_.end() && found->first == id ? std::optional(found->second) : std::nullopt;
}

LiveJob* LiveJobs::Find(JobId id) {
  const auto found = jobs_.find(id);
  return found == jobs_.end() ? nullptr : &found->second;
}

const LiveJob* LiveJobs::Find(JobId id) const {
  const auto found = jobs_.find(id);
  return found == jobs_.end() ? nullptr : &found->second;
}

JobRecord& LiveJobs::Change(JobId id) {
  changed_.insert(id);
  return jobs_.at(id).record;
}

void LiveJobs::Write(const scheduler::Action& action, absl::Time now) {
  std::visit(
      absl::Overload{[&](const scheduler::SaveProfile& save) {
                       profile_changes_.SaveProfile(ToRecord(save.profile));
                     },
                     [&](const scheduler::ForgetProfile& forget) {
                       profile_changes_.RemoveProfile(forget.key);
                     },
                     [&](const auto& decision) { Record(decision, now, Change(decision.job)); }},
      action);
}

absl::StatusOr<std::set<JobId>> LiveJobs::Commit() {
  Store::Batch batch = profile_changes_;
  for (const JobId id : changed_) batch.UpdateJob(jobs_.at(id).record);
  absl::Status status = batch.empty() ? absl::OkStatus() : CommitUrgently(batch);
  if (status.ok() != error_.ok()) {
    LOG(WARNING) << (status.ok() ? "the store takes writes again" : status.message());
  }
  error_ = status;
  if (!status.ok()) return status;
  profile_changes_ = {};
  return std::exchange(changed_, {});
}

absl::Status LiveJobs::CommitUrgently(const Store::Batch& batch) {
  absl::Status status = store_->Commit(batch);
  while (absl::IsResourceExhausted(status) && reserve_->Spend(DiskReserve::Share::kAll))
    status = store_->Commit(batch);
  return status;
}

}  // namespace trainshed::server
