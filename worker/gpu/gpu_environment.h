// The variables that show a job its own GPUs alone, and put the guard in its way.
#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "base/file.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::worker {

// `tally` is the guard's. Fails if the job has a GPU and the guard is not installed.
absl::Status AddGpuVariables(const v1::ClaimAttemptResponse& claim_response, const Path& tally,
                             std::map<std::string, std::string>& environment);

}  // namespace trainshed::worker
