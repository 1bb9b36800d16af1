// Reaching the server: what clients and workers share.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/file.h"
#include "grpcpp/support/status.h"

namespace grpc {
class ChannelInterface;
class ClientContext;
}  // namespace grpc

namespace trainshed {

inline constexpr Bytes kMaxRequestSize = MiB(4);
// Names the job that a caller runs in; see job_service.proto.
inline constexpr char kJobHeader[] = "trainshed-job";

absl::Status FromGrpc(const grpc::Status& status);
grpc::Status ToGrpc(const absl::Status& status);

// The server may not have seen the call, and trying again may work.
bool IsTransient(const absl::Status& status);

// Names a Unix socket through a descriptor of its folder, because a socket's address holds only
// 107 bytes and gRPC reads some characters of a path as URI syntax.
class SocketAddress {
 public:
  // The socket's folder must exist.
  static absl::StatusOr<SocketAddress> Of(const Path& socket);

  // Both are valid in this process, while this object lives.
  const std::string& path() const { return path_; }
  std::string target() const { return "unix:" + path_; }

 private:
  SocketAddress(Fd folder, std::string path) : folder_(std::move(folder)), path_(std::move(path)) {}

  Fd folder_;
  std::string path_;
};

// A server on a network.
struct NetworkAddress {
  // HOST:PORT.
  std::string address;
  bool tls = true;
  // The certificates to trust. Empty: the system's.
  std::string trusted_pem;
  // The name that the certificate must have. Empty: HOST.
  std::string certificate_name;
};

// Each side pings after this long a silence, and gives the connection up after as long again.
inline constexpr absl::Duration kKeepAlive = absl::Seconds(10);

// A channel to the server, which reconnects by itself, and the caller's credential. Thread-safe.
class Connection {
 public:
  // Does not wait for the server. `credential` may be empty.
  static absl::StatusOr<Connection> ToSocket(const Path& socket, std::string credential);
  static Connection ToNetwork(const NetworkAddress& server, std::string credential);

  const std::shared_ptr<grpc::ChannelInterface>& channel() const { return channel_; }

  // A context for one call, with the credential and a deadline (none if `timeout` is infinite).
  std::unique_ptr<grpc::ClientContext> NewContext(absl::Duration timeout) const;

  // Returns false if there is still no server after `timeout`.
  bool WaitUntilConnected(absl::Duration timeout) const;

 private:
  explicit Connection(std::string credential) : credential_(std::move(credential)) {}

  std::optional<SocketAddress> socket_;
  std::string credential_;
  std::shared_ptr<grpc::ChannelInterface> channel_;
};

}  // namespace trainshed
