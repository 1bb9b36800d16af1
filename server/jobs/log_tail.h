#pragma once

#include "absl/status/statusor.h"
#include "server/store/log_store.h"
#include "trainshed/v1/job_service.pb.h"

namespace trainshed::server {

// Answers a FindLogTail call about job `id`. It reads the log from its end, and no further back
// than it must.
absl::StatusOr<v1::LogPosition> FindLogTail(const LogStore& logs, JobId id, const v1::Job& job,
                                            const v1::FindLogTailRequest& request);

}  // namespace trainshed::server
