// Where and how the server listens, beyond its Unix socket.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "base/rpc/host_port.h"
#include "server/rpc/certificate.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::server {

struct Network {
  // Its port is never 0.
  HostPort listen;
  // As other machines reach it.
  HostPort advertised;
  // Unset: no TLS, which is for loopback alone.
  std::optional<Certificate> certificate;
  // Keeps the port from others until gRPC has it.
  Fd reservation;

  v1::ServerAddress ForWorkers() const;
  // As PEM. Empty unless the server made it.
  std::string OwnCertificate() const {
    return certificate && certificate->is_own ? certificate->chain : "";
  }
};

// Nothing without --listen.
absl::StatusOr<std::optional<Network>> SetUpNetwork(const Layout& layout,
                                                    const NetworkSettings& settings);

}  // namespace trainshed::server
