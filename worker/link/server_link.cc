#include "worker/link/server_link.h"

#include "absl/base/no_destructor.h"
#include "absl/time/clock.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "grpc/grpc.h"
#include "grpcpp/impl/channel_interface.h"
#include "trainshed/v1/channel_service.grpc.pb.h"
#include "trainshed/v1/worker_service.grpc.pb.h"

namespace trainshed::worker {
namespace {

using Stub = v1::WorkerService::Stub;

constexpr absl::Duration kCallTimeout = absl::Minutes(1);
constexpr absl::Duration kRetryDelay = absl::Milliseconds(100);
constexpr Bytes kSmallPiece = KiB(4);

template <typename AnyStub, typename Request, typename Response>
class GrpcCall final : public StreamingCall<Request, Response> {
 public:
  using Stream = std::unique_ptr<grpc::ClientReaderWriter<Request, Response>>;

  GrpcCall(const Connection& connection, Stream (AnyStub::*method)(grpc::ClientContext*))
      : stub_(connection.channel()),
        context_(connection.NewContext(absl::InfiniteDuration())),
        stream_((stub_.*method)(context_.get())) {}

  bool Read(Response& response) override { return stream_->Read(&response); }
  bool Write(const Request& request) override { return stream_->Write(request); }
  void Cancel() override { context_->TryCancel(); }
  absl::Status Finish() override { return FromGrpc(stream_->Finish()); }

 private:
  AnyStub stub_;
  std::unique_ptr<grpc::ClientContext> context_;
  Stream stream_;
};

template <typename Request, typename Response>
absl::StatusOr<Response> Call(const Connection& connection,
                              grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                           Response*),
                              const Request& request) {
  Response response;
  Stub stub(connection.channel());
  RETURN_IF_ERROR(
      FromGrpc((stub.*method)(connection.NewContext(kCallTimeout).get(), request, &response)));
  return response;
}

absl::StatusOr<Connection> Dial(const v1::Assignment& assignment) {
  if (!assignment.has_server_address()) {
    return Connection::ToSocket(assignment.server_socket(), assignment.credential());
  }
  const v1::ServerAddress& server = assignment.server_address();
  return Connection::ToNetwork(
      {server.address(), server.tls(), server.trusted_pem(), server.certificate_name()},
      assignment.credential());
}

}  // namespace

absl::StatusOr<std::unique_ptr<ServerLink>> ServerLink::Open(const v1::Assignment& assignment,
                                                             Patience patience) {
  ASSIGN_OR_RETURN(Connection control, Dial(assignment));
  ASSIGN_OR_RETURN(Connection bulk, Dial(assignment));
  return std::unique_ptr<ServerLink>(
      new ServerLink(std::move(control), std::move(bulk), std::move(patience)));
}

ServerLink::ServerLink(Connection control, Connection bulk, Patience patience)
    : control_(std::move(control)),
      bulk_(std::move(bulk)),
      patience_(std::move(patience)),
      blobs_(&bulk_, [this] { return AwaitConnection(bulk_); }),
      files_(&bulk_, [this] { return AwaitConnection(bulk_); }) {}

absl::StatusOr<v1::ClaimAttemptResponse> ServerLink::Claim(
    const v1::ClaimAttemptRequest& request) const {
  while (true) {
    auto response = Call(control_, &Stub::ClaimAttempt, request);
    if (response.ok()) return response;
    RETURN_IF_ERROR(AwaitRetry(response.status()));
  }
}

absl::Status ServerLink::ReportResult(const v1::AttemptResult& result) const {
  v1::ReportResultRequest request;
  *request.mutable_result() = result;
  while (true) {
    const auto response = Call(control_, &Stub::ReportResult, request);
    if (response.ok()) return absl::OkStatus();
    RETURN_IF_ERROR(AwaitRetry(response.status()));
  }
}

absl::StatusOr<v1::AppendLogResponse> ServerLink::AppendLog(
    const v1::AppendLogRequest& request) const {
  // A small piece delays nothing, and a short job then never needs its second connection.
  const bool is_small = std::ssize(request.data()) <= kSmallPiece;
  return Call(is_small ? control_ : bulk_, &Stub::AppendLog, request);
}

std::unique_ptr<AttendCall> ServerLink::Attend() const {
  return std::make_unique<GrpcCall<Stub, v1::AttendRequest, v1::AttendResponse>>(control_,
                                                                                 &Stub::Attend);
}

std::unique_ptr<AnswerCall> ServerLink::AnswerChannel() const {
  // The control connection may have found a restarted server first.
  bulk_.WaitUntilConnected(absl::Seconds(1));
  using Channels = v1::ChannelService::Stub;
  return std::make_unique<GrpcCall<Channels, v1::AnswerChannelRequest, v1::AnswerChannelResponse>>(
      bulk_, &Channels::AnswerChannel);
}

absl::Status ServerLink::AwaitRetry(const absl::Status& error) const {
  // Any other error is the server's own trouble, such as a full disk, and may pass.
  const bool refused = absl::IsPermissionDenied(error) || absl::IsInvalidArgument(error) ||
                       absl::IsFailedPrecondition(error) || absl::IsUnimplemented(error);
  return refused ? error : AwaitConnection(control_);
}

absl::Status ServerLink::AwaitConnection(const Connection& connection) const {
  const absl::Time start = MonotonicNow();
  absl::SleepFor(kRetryDelay);
  do {
    RETURN_IF_ERROR(patience_(MonotonicNow() - start));
  } while (!connection.WaitUntilConnected(5 * kRetryDelay));
  return absl::OkStatus();
}

void WarmUpRpc() {
  grpc_init();  // Never shut down, so its threads stay.
  // Making a channel registers most of gRPC's parts, and starts threads that last only as long as
  // some channel does. It connects only when used.
  static const absl::NoDestructor<absl::StatusOr<Connection>> kIdle(
      Connection::ToSocket("/unused", ""));
}

}  // namespace trainshed::worker
