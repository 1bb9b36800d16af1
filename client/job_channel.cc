#include "client/job_channel.h"

#include "base/text_file.h"
#include "grpcpp/client_context.h"
#include "trainshed/v1/channel_service.grpc.pb.h"

namespace trainshed {

struct JobChannel::Call {
  explicit Call(const Connection& connection)
      : stub(connection.channel()), context(connection.NewContext(absl::InfiniteDuration())) {}

  v1::ChannelService::Stub stub;
  std::unique_ptr<grpc::ClientContext> context;
  std::unique_ptr<grpc::ClientReaderWriter<v1::OpenChannelRequest, v1::OpenChannelResponse>> stream;
};

JobChannel::JobChannel(const Connection* connection) : call_(std::make_unique<Call>(*connection)) {}

JobChannel::~JobChannel() = default;

absl::Status JobChannel::Open(std::string_view job, const v1::ChannelTarget& target) {
  v1::OpenChannelRequest request;
  request.set_job_id(EscapeStrayBytes(job));
  *request.mutable_target() = target;
  call_->stream = call_->stub.OpenChannel(call_->context.get());
  call_->stream->Write(request);
  if (v1::OpenChannelResponse reached; Receive(reached)) return absl::OkStatus();
  const absl::Status status = Finish();
  return status.ok() ? absl::AbortedError("the job closed the channel before it was open") : status;
}

bool JobChannel::Receive(v1::OpenChannelResponse& message) { return call_->stream->Read(&message); }

bool JobChannel::Send(std::string_view data, const v1::ChannelEvent& event) {
  v1::OpenChannelRequest request;
  request.set_data(data);
  if (event.ByteSizeLong() > 0) *request.mutable_event() = event;
  return call_->stream->Write(request);
}

void JobChannel::CloseSending() { call_->stream->WritesDone(); }

void JobChannel::Cancel() { call_->context->TryCancel(); }

absl::Status JobChannel::Finish() { return FromGrpc(call_->stream->Finish()); }

}  // namespace trainshed
