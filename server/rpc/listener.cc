#include "server/rpc/listener.h"

#include <sys/stat.h>

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/rpc/channel.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/impl/server_builder_option.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/rpc/services.h"

namespace trainshed::server {
namespace {

constexpr absl::Duration kShutdownGrace = absl::Seconds(2);

// gRPC adds reflection to every server of the process, and it would answer without a token.
class NoReflection final : public grpc::ServerBuilderOption {
 public:
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    std::erase_if(*plugins, [](const auto& plugin) {
      return absl::StrContains(plugin->name(), "reflection");
    });
  }
};

void AddNetwork(const Network& network, grpc::ServerBuilder& builder) {
  std::shared_ptr<grpc::ServerCredentials> credentials = grpc::InsecureServerCredentials();
  if (network.certificate) {
    grpc::SslServerCredentialsOptions options;
    options.pem_key_cert_pairs.push_back({network.certificate->key, network.certificate->chain});
    credentials = grpc::SslServerCredentials(options);
  }
  builder.AddListeningPort(ToString(network.listen), credentials);
  const auto keep_alive = static_cast<int>(absl::ToInt64Milliseconds(kKeepAlive));
  // A client that has vanished must not hold a lease, a channel or a half-written blob.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, keep_alive);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, keep_alive);
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", keep_alive);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             keep_alive / 10);
  // With it, a second server on the same port would get half of the calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
}

}  // namespace

// One gRPC server. It cannot tell which of its addresses a call came to, so addresses that are
// trusted differently have one each.
class Listener::Entrance {
 public:
  Entrance(Backend backend, std::shared_ptr<ChannelExchange> exchange, bool is_own)
      : backend_(std::move(backend)) {
    backend_.on_own_socket = is_own;
    services_.push_back(MakeChannelService(&backend_, std::move(exchange)));
    for (const auto make : {MakeJobService, MakeBlobService, MakeDashboardService, MakeFileService,
                            MakeUserService, MakeWorkerService}) {
      services_.push_back(make(&backend_));
    }
  }

  absl::Status Open(const Path& socket, const Network* network) {
    grpc::ServerBuilder builder;
    if (!backend_.on_own_socket) builder.SetOption(std::make_unique<NoReflection>());
    if (!socket.empty()) {
      ASSIGN_OR_RETURN(address_, SocketAddress::Of(socket));
      builder.AddListeningPort(address_.value().target(), grpc::InsecureServerCredentials());
    }
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    if (network != nullptr) {
      AddNetwork(*network, builder);
    } else {
      // A Unix socket has no bandwidth to measure, and the pings would slow every job's start.
      builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
      builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES,
                                 static_cast<int>(kMaxRequestSize));
    }
    builder.SetMaxReceiveMessageSize(static_cast<int>(kMaxRequestSize));
    for (const auto& service : services_) builder.RegisterService(service.get());
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::InternalError(
          absl::StrCat("cannot listen on ", network == nullptr ? Printable(socket.native())
                                                               : ToString(network->listen)));
    }
    socket_ = socket;
    // Until now the umask has shut others out.
    if (!socket.empty()) chmod(socket.c_str(), backend_.on_own_socket ? 0600 : 0666);
    for (const char* name :
         {"trainshed.v1.JobService", "trainshed.v1.BlobService", "trainshed.v1.ChannelService"}) {
      server_->GetHealthCheckService()->SetServingStatus(name, true);
    }
    return absl::OkStatus();
  }

  void RemoveSocket() const {
    if (!socket_.empty()) RemoveTree(socket_).IgnoreError();
  }

  void Shut(absl::Time deadline) const {
    if (server_ != nullptr) server_->Shutdown(absl::ToChronoTime(deadline));
  }

 private:
  Backend backend_;
  Path socket_;
  std::optional<SocketAddress> address_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  std::unique_ptr<grpc::Server> server_;
};

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(const Doors& doors,
                                                          const Backend& backend) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  std::unique_ptr<Listener> listener(new Listener(backend));
  if (!doors.worker_socket.empty() || doors.network != nullptr) {
    RETURN_IF_ERROR(listener->guarded_->Open(doors.worker_socket, doors.network));
  }
  // Last, since clients take it as the sign that the server is ready.
  RETURN_IF_ERROR(listener->own_->Open(doors.own_socket, nullptr));
  return listener;
}

Listener::Listener(const Backend& backend)
    : followers_(backend.followers), workers_(backend.workers) {
  const std::shared_ptr<ChannelExchange> exchange = MakeChannelExchange(backend);
  own_ = std::make_unique<Entrance>(backend, exchange, /*is_own=*/true);
  guarded_ = std::make_unique<Entrance>(backend, exchange, /*is_own=*/false);
}

Listener::~Listener() {
  // First, so that a client whose call breaks can tell a stop from a crash.
  own_->RemoveSocket();
  guarded_->RemoveSocket();
  followers_->Close();
  workers_->Close();
  const absl::Time deadline = absl::Now() + kShutdownGrace;
  own_->Shut(deadline);
  guarded_->Shut(deadline);
  followers_->Stop();
  workers_->Stop();
}

}  // namespace trainshed::server
