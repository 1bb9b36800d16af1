// How the workers of a gang begin and end together. See GangReport in worker_service.proto.
#pragma once

#include "absl/status/statusor.h"
#include "worker/attempt.h"
#include "worker/process/environment.h"

namespace trainshed::worker {

// These two wait, and end with CANCELLED after a stop.
//
// Before the job's folders are touched. Rank 0 waits until no rank of an earlier attempt is left,
// and the others until rank 0 is ready. The result must stay open while the command runs.
absl::StatusOr<Fd> AwaitTurnToPrepare(const AttemptContext& context, Chore& chore);
// Just before the command. It waits for all ranks, and tells `invocation` where they meet.
absl::Status AwaitOtherRanks(const AttemptContext& context, Chore& chore, Invocation& invocation);

// Says how this rank has ended. Rank 0 then waits for the others, and gets the ending of the whole.
v1::AttemptResult ShareEnding(const AttemptContext& context, v1::AttemptResult own);

}  // namespace trainshed::worker
