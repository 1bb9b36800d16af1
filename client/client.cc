#include "client/client.h"

#include <cstdlib>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/digest.h"
#include "base/process.h"
#include "base/rpc/time.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"
#include "client/job_state.h"
#include "client/network_failure.h"
#include "client/private_server.h"
#include "trainshed/v1/dashboard_service.grpc.pb.h"
#include "trainshed/v1/job_service.grpc.pb.h"
#include "trainshed/v1/user_service.grpc.pb.h"

namespace trainshed {
namespace {

using Stub = v1::JobService::Stub;
using UserStub = v1::UserService::Stub;

constexpr absl::Duration kCallTimeout = absl::Seconds(30);
constexpr absl::Duration kPatience = absl::Seconds(30);
constexpr absl::Duration kNetworkPatience = absl::Minutes(2);
// An outage that is over by then is not worth a word.
constexpr absl::Duration kBlip = absl::Seconds(1);
constexpr absl::Duration kStopPatience = absl::Minutes(1);
constexpr absl::Duration kProbeInterval = absl::Milliseconds(50);
constexpr absl::Duration kFailedRestartInterval = absl::Seconds(5);
constexpr int kJobsInPage = 1000;

absl::Status NoServer(const Endpoint& endpoint) {
  return absl::UnavailableError("no server is running at " + AddressOf(endpoint));
}

absl::Status StillRunning(const v1::ServerInfo& server) {
  return absl::DeadlineExceededError(absl::StrCat(
      "the server (pid ", server.pid(), ") has not exited after a minute; it is safe to kill"));
}

template <typename Request>
Request RequestFor(std::string_view id) {
  Request request;
  request.set_id(EscapeStrayBytes(id));
  return request;
}

absl::Status CheckSize(const google::protobuf::Message& request, std::string_view what) {
  const auto size = static_cast<Bytes>(request.ByteSizeLong());
  if (size <= kMaxRequestSize) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(what, " take ", FormatSize(size),
                                                 "; the limit is ", FormatSize(kMaxRequestSize)));
}

template <typename Response>
absl::StatusOr<v1::Job> JobOf(absl::StatusOr<Response> response) {
  RETURN_IF_ERROR(response.status());
  return std::move(*response->mutable_job());
}

template <typename Service, typename Request, typename Response>
absl::StatusOr<Response> CallOnce(const Connection& connection,
                                  grpc::Status (Service::*method)(grpc::ClientContext*,
                                                                  const Request&, Response*),
                                  const Request& request, absl::Duration timeout = kCallTimeout) {
  Service stub(connection.channel());
  Response response;
  RETURN_IF_ERROR(
      FromGrpc((stub.*method)(connection.NewContext(timeout).get(), request, &response)));
  return response;
}

// A drain lasts for as long as this call does, so one that is interrupted is undone.
absl::Status RequestStop(const Connection& connection, bool drain) {
  v1::StopServerRequest request;
  request.set_drain(drain);
  request.set_wait(drain);
  return CallOnce(connection, &Stub::StopServer, request,
                  drain ? absl::InfiniteDuration() : kCallTimeout)
      .status();
}

bool IsGone(const ProcessId& process) {
  const std::optional<ProcessInfo> now = ReadProcess(process.pid);
  return !now || now->dead || now->id != process;
}

}  // namespace

absl::StatusOr<Client> Client::Connect(Endpoint endpoint, ClientOptions options) {
  if (endpoint.network) {
    // gRPC's own resolver knows only DNS and /etc/hosts, and not mDNS or the rest of NSS.
    setenv("GRPC_DNS_RESOLVER", "native", /*overwrite=*/1);
    Connection connection = Connection::ToNetwork(*endpoint.network, endpoint.token);
    const absl::Status first =
        CallOnce(connection, &Stub::GetServer, v1::GetServerRequest()).status();
    if (IsTransient(first)) return ExplainUnreachable(endpoint, first);
    RETURN_IF_ERROR(ExplainRefusal(endpoint, first));
    return Client(std::move(endpoint), std::move(options), std::move(connection));
  }
  if (endpoint.private_home && options.autostart) {
    RETURN_IF_ERROR(EnsureServer(*endpoint.private_home));
  } else {
    ASSIGN_OR_RETURN(const bool listening, IsListening(endpoint.socket));
    if (!listening) return NoServer(endpoint);
  }
  ASSIGN_OR_RETURN(Connection connection, Connection::ToSocket(endpoint.socket, endpoint.token));
  return Client(std::move(endpoint), std::move(options), std::move(connection));
}

template <typename Method, typename Request>
auto Client::Call(Method method, const Request& request) const {
  decltype(CallOnce(connection_, method, request)) response;
  const absl::Status status = Retry([&] {
    response = CallOnce(connection_, method, request);
    return response.status();
  });
  if (!status.ok()) response = status;
  return response;
}

absl::StatusOr<v1::Job> Client::Submit(v1::JobSpec spec, std::string_view idempotency_key) const {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = std::move(spec);
  request.set_idempotency_key(idempotency_key.empty() ? RandomToken()
                                                      : EscapeStrayBytes(idempotency_key));
  RETURN_IF_ERROR(CheckSize(request, "the command and its environment"));
  return JobOf(Call(&Stub::SubmitJob, request));
}

absl::StatusOr<v1::Job> Client::Rerun(std::string_view id) const {
  auto request = RequestFor<v1::RerunJobRequest>(id);
  request.set_idempotency_key(RandomToken());
  return JobOf(Call(&Stub::RerunJob, request));
}

absl::StatusOr<v1::ResumeJobResponse> Client::Resume(v1::ResumeJobRequest request) const {
  if (request.idempotency_key().empty()) request.set_idempotency_key(RandomToken());
  return Call(&Stub::ResumeJob, request);
}

absl::StatusOr<v1::Group> Client::Sweep(v1::SubmitSweepRequest request) const {
  if (request.idempotency_key().empty()) request.set_idempotency_key(RandomToken());
  RETURN_IF_ERROR(CheckSize(request, "the points, the command and its environment"));
  ASSIGN_OR_RETURN(const auto response, Call(&Stub::SubmitSweep, request));
  return response.group();
}

absl::StatusOr<v1::Group> Client::GetGroup(std::string_view id) const {
  ASSIGN_OR_RETURN(const auto response, Call(&Stub::GetGroup, RequestFor<v1::GetGroupRequest>(id)));
  return response.group();
}

absl::StatusOr<v1::Group> Client::WaitGroup(std::string_view id) const {
  Stub stub(connection_.channel());
  while (true) {
    const auto context = connection_.NewContext(absl::InfiniteDuration());
    const auto reader = stub.WaitGroup(context.get(), RequestFor<v1::WaitGroupRequest>(id));
    v1::WaitGroupResponse response;
    while (reader->Read(&response)) {
    }
    absl::Status status = FromGrpc(reader->Finish());
    if (response.has_group()) return response.group();
    if (!IsTransient(status)) return ExplainRefusal(endpoint_, std::move(status));
    RETURN_IF_ERROR(ReconnectFollower(id));
  }
}

absl::StatusOr<v1::Job> Client::Get(std::string_view id, bool with_diff) const {
  auto request = RequestFor<v1::GetJobRequest>(id);
  request.set_with_diff(with_diff);
  return JobOf(Call(&Stub::GetJob, request));
}

absl::StatusOr<std::vector<v1::Job>> Client::List(int enough,
                                                  const std::vector<v1::JobState>& states,
                                                  std::string_view name,
                                                  std::string_view group) const {
  std::vector<v1::Job> jobs;
  v1::ListJobsRequest request;
  request.mutable_states()->Assign(states.begin(), states.end());
  request.set_name(EscapeStrayBytes(name));
  request.set_group(EscapeStrayBytes(group));
  do {
    request.set_page_size(
        name.empty() ? std::min(kJobsInPage, enough - static_cast<int>(jobs.size())) : kJobsInPage);
    ASSIGN_OR_RETURN(v1::ListJobsResponse page, Call(&Stub::ListJobs, request));
    for (v1::Job& job : *page.mutable_jobs()) jobs.push_back(std::move(job));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty() && std::ssize(jobs) < enough);
  return jobs;
}

absl::StatusOr<v1::Job> Client::Cancel(std::string_view id, bool force) const {
  auto request = RequestFor<v1::CancelJobRequest>(id);
  request.set_force(force);
  return JobOf(Call(&Stub::CancelJob, request));
}

absl::StatusOr<v1::Job> Client::Update(std::string_view id, v1::UpdateJobRequest changes) const {
  changes.set_id(EscapeStrayBytes(id));
  return JobOf(Call(&Stub::UpdateJob, changes));
}

absl::Status Client::Remove(std::string_view id, bool force) const {
  auto request = RequestFor<v1::RemoveJobRequest>(id);
  request.set_force(force);
  bool repeated = false;
  return Retry([&] {
    absl::Status status = CallOnce(connection_, &Stub::RemoveJob, request).status();
    // The try whose answer was lost may have done the work.
    if (repeated && absl::IsNotFound(status)) return absl::OkStatus();
    repeated = true;
    return status;
  });
}

absl::Status Client::MarkFetched(const v1::Job& job) const {
  auto request = RequestFor<v1::MarkFetchedRequest>(job.id());
  request.set_manifest(job.results().manifest());
  return Call(&Stub::MarkFetched, request).status();
}

absl::StatusOr<v1::Job> Client::Follow(v1::FollowJobRequest request, OnResponse on_response) const {
  request.set_id(EscapeStrayBytes(request.id()));
  Stub stub(connection_.channel());
  v1::Job job;
  while (true) {
    const auto context = connection_.NewContext(absl::InfiniteDuration());
    const auto reader = stub.FollowJob(context.get(), request);
    absl::Status handling;
    for (v1::FollowJobResponse response; handling.ok() && reader->Read(&response);) {
      handling = on_response(response);
      if (response.has_job()) job = std::move(*response.mutable_job());
      if (!response.has_next()) continue;
      // Resuming from here would follow the next attempt instead.
      if (request.single_attempt() && request.start().attempt() != 0 &&
          response.next().attempt() > request.start().attempt()) {
        context->TryCancel();
        reader->Finish();
        RETURN_IF_ERROR(handling);
        return job;
      }
      *request.mutable_start() = response.next();
    }
    if (!handling.ok()) context->TryCancel();
    absl::Status status = FromGrpc(reader->Finish());
    RETURN_IF_ERROR(handling);
    if (status.ok()) return job;
    if (!IsTransient(status)) return ExplainRefusal(endpoint_, std::move(status));
    RETURN_IF_ERROR(request.snapshot() ? Reconnect() : ReconnectFollower(request.id()));
  }
}

absl::StatusOr<v1::LogPosition> Client::FindLogTail(const v1::FollowJobRequest& follow,
                                                    int64_t lines) const {
  auto request = RequestFor<v1::FindLogTailRequest>(follow.id());
  request.set_lines(lines);
  request.set_attempt(follow.start().attempt());
  request.set_rank(follow.rank());
  *request.mutable_streams() = follow.streams();
  ASSIGN_OR_RETURN(const auto response, Call(&Stub::FindLogTail, request));
  return response.start();
}

absl::StatusOr<v1::Job> Client::Wait(std::string_view id) const {
  return Follow(RequestFor<v1::FollowJobRequest>(id),
                [](const v1::FollowJobResponse&) { return absl::OkStatus(); });
}

absl::StatusOr<std::vector<v1::Device>> Client::ListDevices() const {
  ASSIGN_OR_RETURN(const auto response, Call(&Stub::ListDevices, v1::ListDevicesRequest()));
  return std::vector<v1::Device>(response.devices().begin(), response.devices().end());
}

absl::StatusOr<v1::ServerInfo> Client::GetServer(bool check_logout) const {
  v1::GetServerRequest request;
  request.set_check_logout(check_logout);
  ASSIGN_OR_RETURN(const auto response, Call(&Stub::GetServer, request));
  return response.server();
}

absl::Status Client::StopServer(const v1::ServerInfo& server, bool drain) const {
  if (endpoint_.network) return StopRemoteServer(server, drain);
  const std::optional<ProcessInfo> process = ReadProcess(server.pid());
  RETURN_IF_ERROR(Retry([&] {
    absl::Status status = RequestStop(connection_, drain);
    const bool left_without_answering =
        IsTransient(status) && !IsListening(endpoint_.socket).value_or(true);
    return left_without_answering ? absl::OkStatus() : status;
  }));
  // The process is watched too, since another client may start a new server at any moment. So is
  // the socket, since the lock of another user's server cannot be seen.
  const absl::Time deadline = drain ? absl::InfiniteFuture() : MonotonicNow() + kStopPatience;
  while (IsServerAlive(server.home()) || IsListening(endpoint_.socket).value_or(false)) {
    if (process && IsGone(process->id)) break;
    if (MonotonicNow() > deadline) return StillRunning(server);
    absl::SleepFor(drain ? kProbeInterval : absl::Milliseconds(5));
  }
  return absl::OkStatus();
}

absl::Status Client::StopRemoteServer(const v1::ServerInfo& server, bool drain) const {
  // Its process cannot be seen from here. It has left if its address says so, or if a successor
  // answers there; silence shows nothing.
  const auto has_left = [&] {
    const auto now = CallOnce(connection_, &Stub::GetServer, v1::GetServerRequest());
    if (!now.ok()) return IsTransient(now.status()) && !IsSilence(now.status());
    return FromProto(now->server().start_time()) != FromProto(server.start_time());
  };
  RETURN_IF_ERROR(Retry([&] {
    absl::Status status = RequestStop(connection_, drain);
    return IsTransient(status) && has_left() ? absl::OkStatus() : status;
  }));
  const absl::Time deadline = drain ? absl::InfiniteFuture() : MonotonicNow() + kStopPatience;
  while (!has_left()) {
    if (MonotonicNow() > deadline) return StillRunning(server);
    absl::SleepFor(4 * kProbeInterval);
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::AddUserResponse> Client::AddUser(const v1::AddUserRequest& request) const {
  return Call(&UserStub::AddUser, request);
}

absl::StatusOr<int> Client::RevokeUser(std::string_view name, std::string_view token_id) const {
  v1::RevokeUserRequest request;
  request.set_name(EscapeStrayBytes(name));
  request.set_token_id(EscapeStrayBytes(token_id));
  ASSIGN_OR_RETURN(const auto response, Call(&UserStub::RevokeUser, request));
  return response.revoked_tokens();
}

absl::StatusOr<std::vector<v1::User>> Client::ListUsers() const {
  ASSIGN_OR_RETURN(const auto response, Call(&UserStub::ListUsers, v1::ListUsersRequest()));
  return std::vector<v1::User>(response.users().begin(), response.users().end());
}

absl::StatusOr<std::string> Client::OpenDashboard(std::string_view host) const {
  v1::OpenDashboardRequest request;
  request.set_host(host);
  ASSIGN_OR_RETURN(const auto response, Call(&v1::DashboardService::Stub::OpenDashboard, request));
  return response.url();
}

BlobClient Client::Blobs() const {
  return {&connection_, [this] { return Reconnect(); }};
}

FileClient Client::Files() const {
  return {&connection_, [this] { return Reconnect(); }};
}

absl::Status Client::Retry(absl::FunctionRef<absl::Status()> call) const {
  absl::Status status = call();
  const absl::Time deadline = MonotonicNow() + (endpoint_.network ? kNetworkPatience : kPatience);
  while (IsTransient(status)) {
    if (MonotonicNow() > deadline) return ExplainUnreachable(endpoint_, status);
    RETURN_IF_ERROR(Reconnect());
    status = call();
  }
  // With a message, it is the server's own refusal, as of a layer that the trainer lacks.
  if (absl::IsUnimplemented(status) && status.message().empty()) {
    return absl::UnimplementedError(absl::StrCat("the server at ", AddressOf(endpoint_),
                                                 " is too old for this; restart or upgrade it"));
  }
  return ExplainRefusal(endpoint_, std::move(status));
}

absl::Status Client::Reconnect() const {
  if (endpoint_.network) {
    const std::string patience = trainshed::FormatDuration(kNetworkPatience);
    if (AwaitLink(kNetworkPatience, "trying again for " + patience)) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat("the connection to ", AddressOf(endpoint_),
                                               " has not come back in ", patience));
  }
  // Nobody else is expected to bring a private server back.
  const absl::Duration patience = endpoint_.private_home ? absl::ZeroDuration() : kPatience;
  const absl::Time deadline = MonotonicNow() + patience;
  do {
    absl::SleepFor(kProbeInterval);
    if (endpoint_.private_home && options_.autostart) return EnsureServer(*endpoint_.private_home);
    ASSIGN_OR_RETURN(const bool listening, IsListening(endpoint_.socket));
    if (listening) return absl::OkStatus();
  } while (MonotonicNow() < deadline);
  return NoServer(endpoint_);
}

absl::Status Client::ReconnectFollower(std::string_view id) const {
  const std::string safe =
      absl::StrCat(IsGroupId(id) ? "" : "job ", Printable(id),
                   " is safe, and this command waits for the server to come back");
  if (endpoint_.network) {
    AwaitLink(absl::InfiniteDuration(), safe);
    return absl::OkStatus();
  }
  const std::optional<Path>& home = endpoint_.private_home;
  bool told = false;
  const auto tell_once = [&](std::string_view problem) {
    if (!std::exchange(told, true)) options_.notify(absl::StrCat(problem, "; ", safe));
  };
  while (true) {
    absl::SleepFor(told ? 4 * kProbeInterval : kProbeInterval);
    ASSIGN_OR_RETURN(const bool listening, IsListening(endpoint_.socket));
    if (listening) return absl::OkStatus();
    if (!home) {
      tell_once(NoServer(endpoint_).message());
    } else if (!Exists(*home)) {
      return absl::NotFoundError(
          absl::StrCat("the server's folder ", Printable(home->native()), " is gone"));
    } else if (options_.autostart && HasServerCrashed(*home)) {
      const absl::Status restart = EnsureServer(*home);
      if (restart.ok()) return restart;
      tell_once(restart.message());
      absl::SleepFor(kFailedRestartInterval);
    } else if (!IsServerAlive(*home) && !Exists(endpoint_.socket)) {
      tell_once("the server was stopped");
    }
  }
}

bool Client::AwaitLink(absl::Duration patience, std::string_view meanwhile) const {
  const absl::Time deadline = MonotonicNow() + patience;
  absl::SleepFor(kProbeInterval);
  while (!connection_.WaitUntilConnected(kBlip)) {
    if (MonotonicNow() > deadline) return false;
    if (link_lost_->exchange(true)) continue;
    options_.notify(absl::StrCat("lost the connection to ", AddressOf(endpoint_), "; ", meanwhile));
  }
  if (link_lost_->exchange(false)) options_.notify("the connection is back");
  return true;
}

}  // namespace trainshed
