#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/rpc/editable_installs.h"
#include "worker/process/environment.h"

namespace trainshed::worker {

// For a job in a private copy: where its command, its PYTHONPATH or an editable install names code
// in the folder that was uploaded, has it find the copy's instead.
absl::Status LeadToCopy(const v1::JobSpec& spec, const Workspace& workspace,
                        Invocation& invocation);

// The folders for PYTHONPATH that lead editable installs from below `origin` to the job's copy.
// Python searches those before it asks an install.
absl::StatusOr<std::vector<std::string>> InstallsInCopy(
    const std::vector<EditableInstall>& installs, const Path& origin, const Workspace& workspace);

}  // namespace trainshed::worker
