#include "absl/log/log.h"
#include "base/rpc/access_code.h"
#include "base/rpc/channel.h"
#include "base/status_macros.h"
#include "server/rpc/caller.h"
#include "server/rpc/services.h"
#include "trainshed/v1/user_service.grpc.pb.h"

namespace trainshed::server {
namespace {

class UserService final : public v1::UserService::Service {
 public:
  explicit UserService(const Backend& backend) : backend_(backend) {}

  grpc::Status AddUser(grpc::ServerContext* context, const v1::AddUserRequest* request,
                       v1::AddUserResponse* response) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      // On Kubernetes, each pod's mounts keep users apart.
      const auto admit = [&] {
        return backend_.accounts == nullptr ? absl::OkStatus() : backend_.accounts->Admit(*request);
      };
      ASSIGN_OR_RETURN(Users::Added added, backend_.users->Add(*request, admit));
      LOG(INFO) << caller.name << (request->no_token() ? " changed the user " : " gave a token to ")
                << request->name();
      backend_.coordinator->SetQuota(request->name(), ToQuota(added.user.quota()));
      RecheckStreams();
      *response->mutable_user() = std::move(added.user);
      response->set_address(backend_.info.address());
      if (request->no_token()) return absl::OkStatus();
      response->set_access_code(ToString(AccessCode{added.token, backend_.own_certificate}));
      if (backend_.info.address().empty()) {
        response->add_warnings(
            "the server is not listening on a network, so no other machine or account can use this "
            "token yet; start it with --listen HOST:PORT, and then ask for another");
      }
      if (backend_.accounts != nullptr && !backend_.accounts->separate()) {
        response->add_warnings(backend_.accounts->Describe());
      }
      return absl::OkStatus();
    });
  }

  grpc::Status RevokeUser(grpc::ServerContext* context, const v1::RevokeUserRequest* request,
                          v1::RevokeUserResponse* response) override {
    return Serve(context, [&](const Caller& caller) -> absl::Status {
      ASSIGN_OR_RETURN(const int revoked, backend_.users->Revoke(*request));
      LOG(INFO) << caller.name << " revoked " << revoked << " of the tokens of " << request->name();
      RecheckStreams();
      response->set_revoked_tokens(revoked);
      return absl::OkStatus();
    });
  }

  grpc::Status ListUsers(grpc::ServerContext* context, const v1::ListUsersRequest* /*request*/,
                         v1::ListUsersResponse* response) override {
    return Serve(context, [&](const Caller&) {
      for (v1::User& user : backend_.users->List()) *response->add_users() = std::move(user);
      return absl::OkStatus();
    });
  }

 private:
  grpc::Status Serve(const grpc::ServerContext* context,
                     absl::FunctionRef<absl::Status(const Caller&)> handle) const {
    const absl::StatusOr<Caller> caller = IdentifyAdmin(backend_, *context);
    return ToGrpc(caller.ok() ? handle(*caller) : caller.status());
  }

  // Each looks at its caller's rights when it is woken.
  void RecheckStreams() const {
    backend_.followers->WakeAll();
    backend_.workers->WakeAll();
  }

  const Backend& backend_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeUserService(const Backend* backend) {
  return std::make_unique<UserService>(*backend);
}

}  // namespace trainshed::server
