#pragma once

#include "absl/status/status.h"
#include "worker/process/environment.h"

namespace trainshed::worker {

// For a job in a private copy: where its command, its PYTHONPATH or an editable install names code
// in the folder that was uploaded, has it find the copy's instead.
absl::Status LeadToCopy(const v1::JobSpec& spec, const Workspace& workspace,
                        Invocation& invocation);

}  // namespace trainshed::worker
