#include "server/jobs/live_jobs.h"

#include <utility>

#include "absl/functional/overload.h"
#include "absl/log/log.h"
#include "server/jobs/groups.h"
#include "server/jobs/records.h"

namespace trainshed::server {

LiveJob& LiveJobs::Add(JobRecord record) {
  LiveJob& job = jobs_[JobId{record.id()}];
  job.record = std::move(record);
  for (const JobId source : DirectSources(job.record.job().spec()))
    heirs_.emplace(source, JobId{job.record.id()});
  if (const std::optional<GroupId> group = GroupOf(job.record.job().spec())) {
    groups_[*group].runs.insert(JobId{job.record.id()});
  }
  return job;
}

void LiveJobs::Drop(JobId id) {
  if (const std::optional<GroupId> group = GroupOf(jobs_.at(id).record.job().spec())) {
    std::set<JobId>& runs = groups_.at(*group).runs;
    runs.erase(id);
    if (runs.empty()) groups_.erase(*group);
  }
  for (const JobId source : DirectSources(jobs_.at(id).record.job().spec()))
    heirs_.erase({source, id});
  jobs_.erase(id);
}

std::optional<JobId> LiveJobs::HeirOf(JobId id) const {
  const auto found = heirs_.lower_bound({id, JobId{}});
  return found != heirs_.end() && found->first == id ? std::optional(found->second) : std::nullopt;
}

std::vector<JobId> LiveJobs::RunsOf(GroupId group) const {
  const auto found = groups_.find(group);
  if (found == groups_.end()) return {};
  return {found->second.runs.begin(), found->second.runs.end()};
}

void LiveJobs::SetTrial(const GroupRecord& group) {
  groups_.at(GroupId{group.id()}).record = group;
}

absl::Status LiveJobs::LoadTrial(JobId job) {
  const std::optional<GroupId> group = GroupOf(jobs_.at(job).record.job().spec());
  if (!group || groups_.at(*group).record.id() != 0) return absl::OkStatus();
  const absl::StatusOr<GroupRecord> record = store_->GetGroup(*group);
  if (record.ok()) SetTrial(*record);
  return absl::IsNotFound(record.status()) ? absl::OkStatus() : record.status();
}

void LiveJobs::JudgeIfOnTrial(const JobRecord& ended) {
  const std::optional<GroupId> id = GroupOf(ended.job().spec());
  if (!id || !groups_.at(*id).record.has_trial()) return;
  Group& group = groups_.at(*id);
  if (JudgeRun(ended, group.record)) {
    const std::string why = "Cancelled because " + group.record.halt();
    for (const JobId run : group.runs) {
      halts_.emplace_back(scheduler::CancelRequested{.job = run, .summary = why});
    }
  }
  other_changes_.UpdateGroup(group.record);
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
      absl::Overload{
          [&](const scheduler::SaveProfile& save) {
            other_changes_.SaveProfile(ToRecord(save.profile));
          },
          [&](const scheduler::ForgetProfile& forget) { other_changes_.RemoveProfile(forget.key); },
          [&](const auto& decision) { Record(decision, now, Change(decision.job)); }},
      action);
  if (const auto* end = std::get_if<scheduler::EndJob>(&action)) {
    JudgeIfOnTrial(jobs_.at(end->job).record);
  }
}

absl::StatusOr<std::set<JobId>> LiveJobs::Commit() {
  Store::Batch batch = other_changes_;
  for (const JobId id : changed_) batch.UpdateJob(jobs_.at(id).record);
  absl::Status status = batch.empty() ? absl::OkStatus() : CommitUrgently(batch);
  if (status.ok() != error_.ok()) {
    LOG(WARNING) << (status.ok() ? "the store takes writes again" : status.message());
  }
  error_ = status;
  if (!status.ok()) return status;
  other_changes_ = {};
  return std::exchange(changed_, {});
}

absl::Status LiveJobs::CommitUrgently(const Store::Batch& batch) {
  absl::Status status = store_->Commit(batch);
  while (absl::IsResourceExhausted(status) && reserve_->Spend(DiskReserve::Share::kAll))
    status = store_->Commit(batch);
  return status;
}

}  // namespace trainshed::server
