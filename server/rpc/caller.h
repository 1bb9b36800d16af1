// Who is making a call.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/rpc/backend.h"
#include "server/store/ids.h"

namespace grpc {
class ServerContextBase;
}

namespace trainshed::server {

struct Caller : Principal {
  // Set for a worker, which has the name of its job's owner.
  std::optional<WorkerId> worker;
  absl::Time deadline;
  // The job that a user's call says it comes from.
  std::optional<JobId> inside;
};

// A worker must be that of a live attempt, and a user must have a token. Only on the server's own
// socket is there a caller with neither, who is the server's own user and an admin.
absl::StatusOr<Caller> Identify(const Backend& backend, const grpc::ServerContextBase& context);
// The same, but PERMISSION_DENIED for any other kind of caller.
absl::StatusOr<Caller> IdentifyUser(const Backend& backend, const grpc::ServerContextBase& context);
absl::StatusOr<Caller> IdentifyAdmin(const Backend& backend,
                                     const grpc::ServerContextBase& context);
absl::StatusOr<Caller> IdentifyWorker(const Backend& backend,
                                      const grpc::ServerContextBase& context);

}  // namespace trainshed::server
