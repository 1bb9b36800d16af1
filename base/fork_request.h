// How the local executor asks for a worker. Loading gRPC's libraries takes longer than all the rest
// of starting a job, so one trainshed-worker process, the factory, loads them and forks each
// worker. Its stdin is a socket: a request comes as descriptors, and the answer is an errno in one
// byte.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "base/file.h"

namespace trainshed {

// As in base/spool_layout.h.
struct ForkRequest {
  Fd input;
  Fd alive;
  Fd folder;
};

absl::Status SendForkRequest(int socket, const ForkRequest& request);
// Waits. Nothing once the other side has gone, or if `socket` is not one.
std::optional<ForkRequest> ReceiveForkRequest(int socket);

}  // namespace trainshed
