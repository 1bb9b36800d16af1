#pragma once

#include "absl/status/statusor.h"
#include "trainshed/v1/job_service.pb.h"

namespace trainshed::server {

// The spec of a job that resumes one which had `spec`, as ResumeJobRequest describes it, but
// without `resume_from`. No I/O.
absl::StatusOr<v1::JobSpec> SpecToResume(v1::JobSpec spec, const v1::ResumeJobRequest& request);

}  // namespace trainshed::server
