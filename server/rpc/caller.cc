#include "server/rpc/caller.h"

#include "absl/strings/strip.h"
#include "base/rpc/channel.h"
#include "base/status_macros.h"
#include "grpcpp/server_context.h"
#include "server/users/credentials.h"

namespace trainshed::server {

absl::StatusOr<Caller> Identify(const Backend& backend, const grpc::ServerContextBase& context) {
  const store::v1::Identity& identity = backend.store->identity();
  const absl::Time deadline = absl::FromChrono(context.deadline());
  const auto header = context.client_metadata().find("authorization");
  if (header == context.client_metadata().end()) {
    if (!backend.on_own_socket) {
      return absl::UnauthenticatedError(
          "this server needs a token; ask an admin for a `trainshed login` command");
    }
    return Caller{{.name = identity.local_owner(), .admin = true}, std::nullopt, deadline};
  }
  const std::string_view credential =
      absl::StripPrefix({header->second.data(), header->second.size()}, "Bearer ");
  if (!WorkerCredentials::LooksLikeOne(credential)) {
    ASSIGN_OR_RETURN(Principal user, backend.users->Authenticate(credential));
    return Caller{std::move(user), std::nullopt, deadline};
  }
  const std::optional<WorkerId> worker = WorkerCredentials(identity.secret()).Verify(credential);
  if (!worker) return absl::PermissionDeniedError("this server did not issue that credential");
  ASSIGN_OR_RETURN(std::string owner, backend.coordinator->OwnerOf(*worker));
  return Caller{{.name = std::move(owner)}, worker, deadline};
}

absl::StatusOr<Caller> IdentifyUser(const Backend& backend,
                                    const grpc::ServerContextBase& context) {
  ASSIGN_OR_RETURN(Caller caller, Identify(backend, context));
  if (const auto header = context.client_metadata().find(kJobHeader);
      header != context.client_metadata().end()) {
    const absl::StatusOr<JobId> id = ParseJobId({header->second.data(), header->second.size()});
    if (id.ok()) caller.inside = *id;
  }
  if (!caller.worker) return caller;
  return absl::PermissionDeniedError("a worker's credential is good for its own attempt alone");
}

absl::StatusOr<Caller> IdentifyAdmin(const Backend& backend,
                                     const grpc::ServerContextBase& context) {
  ASSIGN_OR_RETURN(Caller caller, IdentifyUser(backend, context));
  if (caller.admin) return caller;
  return absl::PermissionDeniedError("only an admin may do that, and " + caller.name +
                                     " is not one");
}

absl::StatusOr<Caller> IdentifyWorker(const Backend& backend,
                                      const grpc::ServerContextBase& context) {
  ASSIGN_OR_RETURN(Caller caller, Identify(backend, context));
  if (caller.worker) return caller;
  return absl::PermissionDeniedError("this call needs a worker's credential");
}

}  // namespace trainshed::server
