// The second phase of an attempt: from starting its command to naming the cause of its end.
#pragma once

#include "worker/attempt.h"
#include "worker/prepare.h"

namespace trainshed::worker {

// The result lacks what is known of the job's files, and `log_bytes`. By then none of the job's
// processes is left.
v1::AttemptResult RunCommand(const AttemptContext& context, Prepared prepared);

}  // namespace trainshed::worker
