// What a job's command is given: its arguments and its environment.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "trainshed/v1/worker_service.pb.h"
#include "worker/files/workspace.h"

namespace trainshed::worker {

struct Invocation {
  std::vector<std::string> command;
  std::map<std::string, std::string> environment;
  // Keeps its rendezvous port from other attempts.
  Fd port_claim;
  // The size of its thread pools, as far as the server could make them smaller.
  int pool_threads = 1;
};

// The worker's own environment gets in only in a pod, where it is the container's. The spec's
// Python and packages are left to the caller.
absl::StatusOr<Invocation> PlanInvocation(const v1::ClaimAttemptResponse& claim_response,
                                          const Workspace& workspace);

// The variables whose values must not be quoted back from the job's output, with those values.
std::vector<std::pair<std::string, std::string>> SecretsOf(const v1::JobSpec& spec);

}  // namespace trainshed::worker
