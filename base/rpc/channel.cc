#include "base/rpc/channel.h"

#include <fcntl.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"

namespace trainshed {
namespace {

int Milliseconds(absl::Duration duration) {
  return static_cast<int>(absl::ToInt64Milliseconds(duration));
}

grpc::ChannelArguments CommonArguments(absl::Duration longest_backoff) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(static_cast<int>(MiB(64)));
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, Milliseconds(longest_backoff));
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // Each Connection gets a socket of its own, so that bulk data never delays control messages.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return arguments;
}

}  // namespace

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

bool IsTransient(const absl::Status& status) {
  // A server that shuts down cancels the calls that are under way.
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status);
}

absl::StatusOr<SocketAddress> SocketAddress::Of(const Path& socket) {
  ASSIGN_OR_RETURN(Fd folder, OpenFile(socket.has_parent_path() ? socket.parent_path() : ".",
                                       O_PATH | O_DIRECTORY));
  std::string path = absl::StrCat("/proc/self/fd/", folder.get(), "/", socket.filename().native());
  return SocketAddress(std::move(folder), std::move(path));
}

absl::StatusOr<Connection> Connection::ToSocket(const Path& socket, std::string credential) {
  ASSIGN_OR_RETURN(SocketAddress address, SocketAddress::Of(socket));
  grpc::ChannelArguments arguments = CommonArguments(/*longest_backoff=*/absl::Milliseconds(500));
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
  // A worker's connections are short, and what suits a network would be much of their cost.
  arguments.SetInt(GRPC_ARG_MINIMAL_STACK, 1);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, static_cast<int>(kMaxRequestSize));
  Connection connection(std::move(credential));
  connection.channel_ =
      grpc::CreateCustomChannel(address.target(), grpc::InsecureChannelCredentials(), arguments);
  connection.socket_ = std::move(address);
  return connection;
}

Connection Connection::ToNetwork(const NetworkAddress& server, std::string credential) {
  grpc::ChannelArguments arguments = CommonArguments(/*longest_backoff=*/absl::Seconds(2));
  // Despite its name, this is how long one try to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, Milliseconds(kKeepAlive));
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, Milliseconds(kKeepAlive));
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, Milliseconds(kKeepAlive));
  arguments.SetInt("grpc.http2.ping_timeout_ms", Milliseconds(kKeepAlive));
  // A job may be silent for hours while its follower waits.
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // A restarted server may be back under the same name at another address.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  if (!server.certificate_name.empty()) arguments.SetSslTargetNameOverride(server.certificate_name);
  Connection connection(std::move(credential));
  connection.channel_ = grpc::CreateCustomChannel(
      "dns:///" + server.address,
      server.tls ? grpc::SslCredentials({.pem_root_certs = server.trusted_pem})
                 : grpc::InsecureChannelCredentials(),
      arguments);
  return connection;
}

std::unique_ptr<grpc::ClientContext> Connection::NewContext(absl::Duration timeout) const {
  auto context = std::make_unique<grpc::ClientContext>();
  if (timeout != absl::InfiniteDuration()) {
    context->set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  }
  if (!credential_.empty()) context->AddMetadata("authorization", "Bearer " + credential_);
  if (const char* own = std::getenv("TRAINSHED_JOB_ID")) {
    if (int64_t job = 0; absl::SimpleAtoi(own, &job))
      context->AddMetadata(kJobHeader, absl::StrCat(job));
  }
  return context;
}

bool Connection::WaitUntilConnected(absl::Duration timeout) const {
  return channel_->WaitForConnected(absl::ToChronoTime(absl::Now() + timeout));
}

}  // namespace trainshed
