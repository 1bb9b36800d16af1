// The calls that make jobs, as in job_service.proto. The caller may see each ID that is given.
#pragma once

#include "absl/status/statusor.h"
#include "server/rpc/backend.h"
#include "server/rpc/caller.h"

namespace trainshed::server {

absl::StatusOr<v1::Job> SubmitOneJob(const Backend& backend, const Caller& caller,
                                     const v1::SubmitJobRequest& request);
absl::StatusOr<GroupId> SubmitGroup(const Backend& backend, const Caller& caller,
                                    const v1::SubmitSweepRequest& request);
absl::StatusOr<v1::Job> RerunOneJob(const Backend& backend, const Caller& caller, JobId id,
                                    const v1::RerunJobRequest& request);
absl::StatusOr<v1::Job> ResumeOneJob(const Backend& backend, const Caller& caller, JobId id,
                                     const v1::ResumeJobRequest& request);
absl::Status ResumeGroup(const Backend& backend, const Caller& caller, const GroupRecord& group,
                         const v1::ResumeJobRequest& request);

}  // namespace trainshed::server
