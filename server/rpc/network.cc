#include "server/rpc/network.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <memory>

#include "absl/strings/str_cat.h"
#include "base/rpc/access_code.h"
#include "base/status_macros.h"

namespace trainshed::server {
namespace {

// Binds without listening. That settles a port of 0, and gives the reason that gRPC would not.
absl::StatusOr<Fd> Reserve(HostPort& address) {
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error =
      getaddrinfo(address.host.c_str(), absl::StrCat(address.port).c_str(), &hints, &found);
  if (error != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot listen on ", ToString(address), ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owned(found, &freeaddrinfo);
  Fd bound(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  // The port is at the same place in an IPv4 address.
  sockaddr_in6 given{};
  socklen_t size = sizeof given;
  if (!bound || setsockopt(bound.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(bound.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      getsockname(bound.get(), reinterpret_cast<sockaddr*>(&given), &size) != 0) {
    return absl::FailedPreconditionError(ErrnoError("listen on", ToString(address)).message());
  }
  address.port = ntohs(given.sin6_port);
  return bound;
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

v1::ServerAddress Network::ForWorkers() const {
  v1::ServerAddress server;
  server.set_address(ToString(advertised));
  if (!certificate) return server;
  server.set_tls(true);
  server.set_trusted_pem(certificate->trusted);
  if (certificate->is_own) server.set_certificate_name(kOwnCertificateName);
  return server;
}

absl::StatusOr<std::optional<Network>> SetUpNetwork(const Layout& layout,
                                                    const NetworkSettings& settings) {
  if (!settings.listen) return std::nullopt;
  Network network{.listen = *settings.listen};
  ASSIGN_OR_RETURN(network.reservation, Reserve(network.listen));
  network.advertised = settings.advertise.value_or(
      HostPort{.host = network.listen.IsWildcard() ? HostName() : network.listen.host});
  if (network.advertised.port == 0) network.advertised.port = network.listen.port;
  // No client sends a token in the clear to any address but loopback.
  if (settings.NeedsTls(network.listen) || !network.advertised.IsLoopback()) {
    ASSIGN_OR_RETURN(network.certificate, LoadCertificate(layout, settings));
  }
  return network;
}

}  // namespace trainshed::server
