#pragma once

#include <atomic>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/rpc/blob_client.h"
#include "base/rpc/channel.h"
#include "base/rpc/file_client.h"
#include "client/endpoint.h"
#include "client/job_channel.h"
#include "trainshed/v1/job_service.pb.h"
#include "trainshed/v1/user_service.pb.h"

namespace trainshed {

// Receives one sentence for the user.
using Notify = std::function<void(std::string_view)>;

struct ClientOptions {
  // Start the private server when it is not running.
  bool autostart = true;
  // Told when a call has to wait for the server. It may be called from any calling thread.
  Notify notify = [](std::string_view) {};
};

// The public services, as their protos describe them. A call is repeated after a transient error,
// for half a minute or over a network for two, so it rides out a restart of the server or a cut
// link. Thread-safe.
class Client {
 public:
  using OnResponse = absl::FunctionRef<absl::Status(const v1::FollowJobResponse&)>;

  // UNAVAILABLE if no server listens and none may be started. One on a network is tried only once,
  // so that a wrong address, certificate or token is found at once.
  static absl::StatusOr<Client> Connect(Endpoint endpoint, ClientOptions options = {});

  const Endpoint& endpoint() const { return endpoint_; }

  // An empty `idempotency_key` is replaced by a random one, so no retry makes a second job.
  absl::StatusOr<v1::Job> Submit(v1::JobSpec spec, std::string_view idempotency_key = "") const;
  absl::StatusOr<v1::Job> Rerun(std::string_view id) const;
  // The same goes for these two requests' keys.
  absl::StatusOr<v1::ResumeJobResponse> Resume(v1::ResumeJobRequest request) const;
  absl::StatusOr<v1::Group> Sweep(v1::SubmitSweepRequest request) const;
  absl::StatusOr<v1::Group> GetGroup(std::string_view id) const;
  // Returns the group once it has ended, however long the server is away meanwhile.
  absl::StatusOr<v1::Group> WaitGroup(std::string_view id) const;
  absl::StatusOr<v1::Job> Get(std::string_view id, bool with_diff = false) const;
  // Newest first. It asks for no more once it has `enough`.
  absl::StatusOr<std::vector<v1::Job>> List(int enough = std::numeric_limits<int>::max(),
                                            const std::vector<v1::JobState>& states = {},
                                            std::string_view name = "",
                                            std::string_view group = "") const;
  // These three also take a group's ID.
  absl::StatusOr<v1::Job> Cancel(std::string_view id, bool force) const;
  absl::StatusOr<v1::Job> Update(std::string_view id, v1::UpdateJobRequest changes) const;
  absl::Status Remove(std::string_view id, bool force) const;
  absl::Status MarkFetched(const v1::Job& job) const;

  // Passes each response to `on_response`, whose error ends the call, and returns the job as last
  // seen. After a lost connection it resumes with no byte repeated or lost. Unless `request` is
  // for a snapshot it waits for the server for as long as it takes, and starts a private one again
  // only after a crash.
  absl::StatusOr<v1::Job> Follow(v1::FollowJobRequest request, OnResponse on_response) const;
  // Where to start `follow` for only its last `lines`.
  absl::StatusOr<v1::LogPosition> FindLogTail(const v1::FollowJobRequest& follow,
                                              int64_t lines) const;
  // Returns the job once it has ended.
  absl::StatusOr<v1::Job> Wait(std::string_view id) const;

  absl::StatusOr<std::vector<v1::Device>> ListDevices() const;
  absl::StatusOr<v1::ServerInfo> GetServer(bool check_logout = false) const;
  // Stops the server that GetServer described, and returns once it has exited.
  absl::Status StopServer(const v1::ServerInfo& server, bool drain) const;

  absl::StatusOr<v1::AddUserResponse> AddUser(const v1::AddUserRequest& request) const;
  // Returns how many tokens it revoked. An empty `token_id` stands for all of the user's.
  absl::StatusOr<int> RevokeUser(std::string_view name, std::string_view token_id) const;
  absl::StatusOr<std::vector<v1::User>> ListUsers() const;

  // Returns the link. `host` is as in OpenDashboardRequest.
  absl::StatusOr<std::string> OpenDashboard(std::string_view host) const;

  // None may outlive this object, nor a move of it.
  std::unique_ptr<JobChannel> NewChannel() const {
    return std::make_unique<JobChannel>(&connection_);
  }
  BlobClient Blobs() const;
  FileClient Files() const;

 private:
  Client(Endpoint endpoint, ClientOptions options, Connection connection)
      : endpoint_(std::move(endpoint)),
        options_(std::move(options)),
        connection_(std::move(connection)) {}

  template <typename Method, typename Request>
  auto Call(Method method, const Request& request) const;
  absl::Status Retry(absl::FunctionRef<absl::Status()> call) const;
  // Waits a bounded time for the server to be back.
  absl::Status Reconnect() const;
  // Waits for the server to be back, without undoing a deliberate stop.
  absl::Status ReconnectFollower(std::string_view id) const;
  // Waits for the connection to a server on a network. If that takes a while, it tells the user
  // what happens `meanwhile`.
  bool AwaitLink(absl::Duration patience, std::string_view meanwhile) const;
  absl::Status StopRemoteServer(const v1::ServerInfo& server, bool drain) const;

  Endpoint endpoint_;
  ClientOptions options_;
  Connection connection_;
  // The user has been told of an outage, which several threads may be waiting out.
  std::unique_ptr<std::atomic<bool>> link_lost_ = std::make_unique<std::atomic<bool>>(false);
};

}  // namespace trainshed
