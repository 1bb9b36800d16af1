#include "server/rpc/submits.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/jobs/groups.h"
#include "server/jobs/records.h"
#include "server/jobs/resume.h"
#include "server/jobs/spec.h"
#include "server/sweep/placeholders.h"
#include "server/users/catalog.h"

namespace trainshed::server {
namespace {

// To wait for another user's job would be to learn of it.
absl::Status CheckAfter(const Backend& backend, const Caller& caller, const v1::JobSpec& spec) {
  const std::vector<std::string> inputs = InputJobs(spec);
  for (const std::string& text : AwaitedJobs(spec)) {
    const absl::StatusOr<JobId> id = ParseJobId(text);
    const absl::StatusOr<v1::Job> job = id.ok() ? backend.coordinator->Get(*id) : id.status();
    if (job.ok() && !caller.MaySee(job->owner())) return NoSuchJob(job->id());
    if (job.ok() && job->owner() != caller.name && std::ranges::count(inputs, text) > 0) {
      return absl::PermissionDeniedError(
          absl::StrCat("only its owner's jobs may read the results of job ", text));
    }
  }
  return absl::OkStatus();
}

// A job that is run again has no client to pipe it anything. Given nothing, a command that read its
// input the first time might well succeed at the wrong work.
absl::Status CheckReadNoInput(const v1::Job& job) {
  if (std::ranges::none_of(job.attempts(), &v1::Attempt::input_bytes)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("job ", job.id(),
                   " read input that was piped to it, which is not kept; pipe it to a new run"));
}

// What a client has sent, less what only the server may set.
absl::StatusOr<v1::JobSpec> AcceptSpec(const Backend& backend, const Caller& caller,
                                       const v1::JobSpec& sent) {
  RETURN_IF_ERROR(CheckAfter(backend, caller, sent));
  ASSIGN_OR_RETURN(v1::JobSpec spec, ApplyCatalog(*backend.catalog, caller, sent));
  spec.clear_code();
  spec.clear_resume_from();
  spec.clear_run();
  spec.set_default_python(sent.python().empty() && !spec.python().empty());
  spec.set_checkpoint_key(CheckpointKeyOf(spec));
  return spec;
}

absl::StatusOr<v1::JobSpec> SpecOfEnded(const Backend& backend, const JobRecord& record) {
  const v1::Job& job = record.job();
  if (!HasEnded(job)) {
    return absl::FailedPreconditionError(absl::StrCat("job ", job.id(), " has not ended"));
  }
  ASSIGN_OR_RETURN(v1::JobSpec spec, backend.store->GetSpec(JobId{record.id()}));
  spec.clear_piped_input();
  return WithUpdates(std::move(spec), job);
}

absl::StatusOr<v1::JobSpec> ApplyResume(const Backend& backend, const Caller& caller,
                                        v1::JobSpec spec, const v1::ResumeJobRequest& request) {
  ASSIGN_OR_RETURN(spec, SpecToResume(std::move(spec), request));
  spec.clear_piped_input();
  RETURN_IF_ERROR(CheckAfter(backend, caller, spec));
  return ApplyCatalog(*backend.catalog, caller, std::move(spec));
}

absl::Status CheckMayResume(const Caller& caller, const std::string& owner, std::string_view what) {
  if (owner == caller.name) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat("only its owner may resume ", what));
}

void LeaveSweep(v1::JobSpec& spec) {
  FillVariables(spec);
  spec.clear_run();
}

}  // namespace

absl::StatusOr<v1::Job> SubmitOneJob(const Backend& backend, const Caller& caller,
                                     const v1::SubmitJobRequest& request) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, AcceptSpec(backend, caller, request.spec()));
  return backend.intake->Submit(
      {caller.name, std::move(spec), request.idempotency_key(), caller.deadline});
}

absl::StatusOr<GroupId> SubmitGroup(const Backend& backend, const Caller& caller,
                                    const v1::SubmitSweepRequest& request) {
  ASSIGN_OR_RETURN(v1::JobSpec spec, AcceptSpec(backend, caller, request.spec()));
  return backend.intake->SubmitSweep(
      {caller.name, std::move(spec), request.idempotency_key(), caller.deadline}, request.sweep());
}

absl::StatusOr<v1::Job> RerunOneJob(const Backend& backend, const Caller& caller, JobId id,
                                    const v1::RerunJobRequest& request) {
  ASSIGN_OR_RETURN(const JobRecord record, backend.store->GetJob(id));
  ASSIGN_OR_RETURN(v1::JobSpec spec, SpecOfEnded(backend, record));
  RETURN_IF_ERROR(CheckReadNoInput(record.job()));
  LeaveSweep(spec);
  spec.clear_after();
  spec.clear_code();
  // In place it runs today's code, of which Git has not been asked.
  if (spec.has_workdir()) spec.clear_checkout();
  RETURN_IF_ERROR(ApplyCatalog(*backend.catalog, caller, spec).status());
  return backend.intake->Submit(
      {record.job().owner(), std::move(spec), request.idempotency_key(), caller.deadline});
}

absl::StatusOr<v1::Job> ResumeOneJob(const Backend& backend, const Caller& caller, JobId id,
                                     const v1::ResumeJobRequest& request) {
  ASSIGN_OR_RETURN(const JobRecord record, backend.store->GetJob(id));
  const v1::Job& job = record.job();
  ASSIGN_OR_RETURN(v1::JobSpec spec, SpecOfEnded(backend, record));
  RETURN_IF_ERROR(CheckMayResume(caller, job.owner(), "job " + job.id()));
  const bool same_command = request.changes().command().empty();
  if (same_command) RETURN_IF_ERROR(CheckReadNoInput(job));
  // Otherwise it takes the place of a run whose point is still to be done.
  if (!same_command || job.state() == v1::JOB_STATE_SUCCEEDED) LeaveSweep(spec);
  ASSIGN_OR_RETURN(spec, ApplyResume(backend, caller, std::move(spec), request));
  spec.set_resume_from(backend.files->ResumePoint(record));
  return backend.intake->Submit(
      {caller.name, std::move(spec), request.idempotency_key(), caller.deadline});
}

absl::Status ResumeGroup(const Backend& backend, const Caller& caller, const GroupRecord& group,
                         const v1::ResumeJobRequest& request) {
  const v1::Group& about = group.group();
  RETURN_IF_ERROR(CheckMayResume(caller, about.owner(), about.id()));
  Coordinator::Sweep sweep{.common = {.owner = caller.name,
                                      .idempotency_key = request.idempotency_key(),
                                      .deadline = caller.deadline},
                           .max_parallel = about.max_parallel(),
                           .group = GroupId{group.id()}};
  if (backend.coordinator->FindRepeatedSweep(sweep).ok()) return absl::OkStatus();
  ASSIGN_OR_RETURN(std::vector<JobRecord> runs, ReadLatestRuns(*backend.store, *sweep.group));
  std::ranges::sort(runs, {}, &JobRecord::id);
  if (!runs.empty()) sweep.newest_run = JobId{runs.back().id()};
  std::erase_if(runs, [](const JobRecord& run) {
    return !HasEnded(run.job()) || run.job().state() == v1::JOB_STATE_SUCCEEDED;
  });
  if (runs.empty()) {
    return absl::FailedPreconditionError(about.id() + " has no run that failed or was cancelled");
  }
  for (const JobRecord& run : runs) {
    sweep.runs.push_back({run.job().spec().run(), backend.files->ResumePoint(run),
                          run.job().spec().checkpoint_key()});
  }
  ASSIGN_OR_RETURN(v1::JobSpec spec, SpecOfEnded(backend, runs.front()));
  spec.clear_run();
  spec.set_name(about.name());
  *spec.mutable_command() = about.command();
  spec.set_checkpoint_dir(group.checkpoint_dir());
  ASSIGN_OR_RETURN(sweep.common.spec, ApplyResume(backend, caller, std::move(spec), request));
  return backend.intake->SubmitRuns(std::move(sweep), /*needed=*/{}).status();
}

}  // namespace trainshed::server
