// Moves a job's folder to the server.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/file.h"
#include "client/client.h"

namespace trainshed {

// Sends what PlanUpload chooses from `root` for the job, less the content that the server has
// already, and returns the digest for JobSpec.upload. `notify` is told the size and what was
// skipped, first.
absl::StatusOr<std::string> UploadFolder(const Client& client, const Path& root,
                                         const v1::JobSpec& spec, const Notify& notify);

// Calls `upload_and_submit`, and again if the server drops content between those two steps.
absl::StatusOr<v1::Job> ResendIfDropped(
    absl::FunctionRef<absl::StatusOr<v1::Job>()> upload_and_submit, const Notify& notify);

}  // namespace trainshed
