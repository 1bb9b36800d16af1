// Tells torchrun, Lightning, accelerate, JAX and Keras about a job's nodes, each in its own words.
#pragma once

#include "worker/process/environment.h"

namespace trainshed::worker {

// One process is expected for each GPU, and one on a node without any.
int ProcessesOnEachNode(const v1::ClaimAttemptResponse& claim_response);

// A variable or a flag that the job has already stands.
void TellLaunchers(const v1::ClaimAttemptResponse& claim_response, const v1::MeetingPoint& point,
                   const Path& workdir, Invocation& invocation);

}  // namespace trainshed::worker
