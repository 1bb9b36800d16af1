#pragma once

#include "absl/status/statusor.h"
#include "server/store/log_store.h"
#include "trainshed/v1/job_service.pb.h"

namespace trainshed::server {

// Answers a FindLogTail call about job `id`. It reads the log from its end, and no further back
// than it must.
absl::StatusOr<v1::LogPosition> FindLogTail(const LogStore& logs, JobId id, const v1::Job& job,
                                            const v1::FindLogTailRequest& request);

// The end of the worker's standard output and error together: at most so many lines, and 256 KiB.
absl::StatusOr<std::string> ReadLastLines(const LogStore& logs, WorkerId worker, int lines);

}  // namespace trainshed::server
