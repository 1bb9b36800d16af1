#pragma once

#include "absl/status/statusor.h"
#include "trainshed/v1/job.pb.h"
#include "worker/files/chore.h"
#include "worker/files/workspace.h"

namespace trainshed::worker {

// Sends the server the job's output folder, and what it has written in a private working folder.
// What is sparse, does not fit after `wait_for_room`, or is left by a cancel stays where it is, and
// the server reads it there. It fails only when the server is out of reach.
absl::StatusOr<v1::Results> SendResults(const Workspace& workspace, const v1::JobSpec& spec,
                                        const BlobClient& blobs, absl::Duration wait_for_room,
                                        Chore& chore);

}  // namespace trainshed::worker
