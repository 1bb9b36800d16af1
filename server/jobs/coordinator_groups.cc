// The coordinator's dealings with sweeps.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/digest.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/jobs/coordinator.h"
#include "server/jobs/groups.h"
#include "server/jobs/likeness.h"
#include "server/jobs/records.h"
#include "server/jobs/spec.h"
#include "server/sweep/placeholders.h"
#include "server/sweep/points.h"

namespace trainshed::server {
namespace {

std::string DigestOfPoints(const Coordinator::Sweep& sweep) {
  Hasher hasher;
  hasher.AddField(absl::StrCat(sweep.max_parallel));
  for (const auto& run : sweep.runs) hasher.AddField(run.place.SerializeAsString());
  return std::move(hasher).Finish();
}

}  // namespace

absl::Status Coordinator::CheckQueueRoom(const Submission& submission, int64_t count) const {
  const absl::MutexLock lock(mutex_);
  return CheckAdmissible(submission, count);
}

absl::StatusOr<GroupId> Coordinator::SubmitSweep(const Sweep& sweep) {
  const Submission& common = sweep.common;
  if (common.spec.gpu().kind() != v1::DEVICE_KIND_HOST) parts_.gpus->RefreshIfIdle();
  // One for all, so that whichever run is first teaches the others their budget.
  const std::string profile_key = ProfileKey(common.owner, common.spec, common.sources);
  const absl::MutexLock lock(mutex_);
  if (absl::StatusOr<GroupId> repeat = RepeatedSweep(sweep); !absl::IsNotFound(repeat.status())) {
    return repeat;
  }
  RETURN_IF_ERROR(CheckAdmissible(common, std::ssize(sweep.runs)));
  ASSIGN_OR_RETURN(const GroupRecord group, GroupFor(sweep));
  const auto adapt = [&](size_t index, v1::JobSpec& spec) {
    const Sweep::Run& run = sweep.runs[index];
    FillRun(run.place, spec);
    spec.mutable_run()->set_group(group.group().id());
    spec.mutable_run()->set_max_parallel(sweep.max_parallel);
    spec.set_resume_from(run.resume_from);
    spec.set_checkpoint_key(run.checkpoint_key);
  };
  const JobRecord model = NewRecord({}, common.owner, common.spec, "", absl::Now());
  std::vector<JobRecord> records(sweep.runs.size(), model);
  for (size_t index = 0; JobRecord& record : records) {
    v1::Job& job = *record.mutable_job();
    adapt(index++, *job.mutable_spec());
    record.set_id(last_id_ + static_cast<int64_t>(index));
    record.set_profile_key(profile_key);
    job.set_id(absl::StrCat(record.id()));
    job.set_name(job.spec().name());
  }
  Store::Batch batch;
  sweep.group ? batch.UpdateGroup(group) : batch.AddGroup(group);
  RETURN_IF_ERROR(parts_.store->AddJobs(records, common.spec, adapt, std::move(batch)));
  last_id_ = records.back().id();
  std::vector<scheduler::Event> events;
  for (JobRecord& record : records) {
    hooks_.stored(record);
    events.emplace_back(scheduler::Submitted{ToSchedulerJob(live_.Add(std::move(record)).record)});
  }
  live_.SetTrial(group);
  Step(std::move(events));
  return GroupId{group.id()};
}

absl::StatusOr<GroupRecord> Coordinator::GroupFor(const Sweep& sweep) const {
  const v1::JobSpec& spec = sweep.common.spec;
  GroupRecord record;
  if (sweep.group) {
    ASSIGN_OR_RETURN(record, parts_.store->GetGroup(*sweep.group));
    ASSIGN_OR_RETURN(const auto runs, parts_.store->RunsOf(*sweep.group));
    if (runs.empty() || runs.rbegin()->first != sweep.newest_run) {
      return absl::FailedPreconditionError(
          absl::StrCat("another call has just changed ", record.group().id()));
    }
    // Whoever resumes a sweep has seen its failures, and wants every run tried.
    record.clear_trial();
    record.clear_halt();
  } else {
    ASSIGN_OR_RETURN(const GroupId last, parts_.store->LastGroupId());
    record.set_id(static_cast<int64_t>(last) + 1);
    record.set_points_digest(DigestOfPoints(sweep));
    if (sweep.runs.size() > kTrialRuns) record.mutable_trial()->set_last_job(last_id_ + kTrialRuns);
    v1::Group& group = *record.mutable_group();
    group.set_id(ToString(GroupId{record.id()}));
    group.set_owner(sweep.common.owner);
    group.set_max_parallel(sweep.max_parallel);
    *group.mutable_submit_time() = ToProto(absl::Now());
    for (const v1::Parameter& parameter : sweep.runs.front().place.parameters()) {
      group.add_parameters(parameter.name());
    }
  }
  record.add_idempotency_keys(sweep.common.idempotency_key);
  record.set_checkpoint_dir(spec.checkpoint_dir());
  record.mutable_group()->set_name(spec.name());
  *record.mutable_group()->mutable_command() = spec.command();
  return record;
}

absl::StatusOr<GroupId> Coordinator::FindRepeatedSweep(const Sweep& sweep) const {
  const absl::MutexLock lock(mutex_);
  return RepeatedSweep(sweep);
}

absl::StatusOr<GroupId> Coordinator::RepeatedSweep(const Sweep& sweep) const {
  const std::string& key = sweep.common.idempotency_key;
  if (key.empty()) return absl::NotFoundError("");
  if (sweep.group) {
    ASSIGN_OR_RETURN(const GroupRecord group, parts_.store->GetGroup(*sweep.group));
    const auto& keys = group.idempotency_keys();
    if (std::find(keys.begin() + 1, keys.end(), key) == keys.end()) return absl::NotFoundError("");
    return *sweep.group;
  }
  ASSIGN_OR_RETURN(const GroupId id, parts_.store->FindGroupByKey(sweep.common.owner, key));
  ASSIGN_OR_RETURN(const GroupRecord group, parts_.store->GetGroup(id));
  ASSIGN_OR_RETURN(const auto runs, parts_.store->RunsOf(id));
  if (!runs.empty() && group.points_digest() == DigestOfPoints(sweep)) {
    ASSIGN_OR_RETURN(v1::JobSpec earlier, parts_.store->GetSpec(runs.begin()->first));
    v1::JobSpec asked = sweep.common.spec;
    FillRun(earlier.run(), asked);
    if (IsSameRequest(std::move(earlier), std::move(asked))) return id;
  }
  return absl::AlreadyExistsError(absl::StrCat("the idempotency key '", Printable(key),
                                               "' belongs to ", ToString(id),
                                               ", which asks for something else"));
}

std::vector<JobId> Coordinator::LiveRuns(GroupId group) const {
  const absl::MutexLock lock(mutex_);
  return live_.RunsOf(group);
}

bool Coordinator::HasLiveRuns(GroupId group) const {
  const absl::MutexLock lock(mutex_);
  return live_.HasRuns(group);
}

}  // namespace trainshed::server
