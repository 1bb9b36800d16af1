// The last phase of an attempt: getting its log, its results and its outcome to the server.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "worker/attempt.h"
#include "worker/files/chore.h"

namespace trainshed::worker {

// A result is kept in `file` until it has been delivered, so that another worker could do that.
// Saving fails on a full disk.
bool SaveResult(const Path& file, const v1::AttemptResult& result);
std::optional<v1::AttemptResult> ReadSavedResult(const Path& file);

// What the server is told of the job's use of memory meanwhile.
v1::AttendRequest UsageWhileDelivering(const v1::AttemptResult& result);

// The log must be closed, and have been shipped once.
absl::Status Deliver(const AttemptContext& context, v1::AttemptResult result, Chore& chore);

}  // namespace trainshed::worker
