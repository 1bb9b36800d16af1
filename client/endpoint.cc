#include "client/endpoint.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/home.h"
#include "base/rpc/access_code.h"
#include "base/rpc/host_port.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed {
namespace {

absl::Status Refuse(const Setting& setting, std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(setting.source, ": ", problem));
}

// The caller fills in the token and the certificates to trust.
absl::StatusOr<Endpoint> ParseAddress(const Setting& server) {
  std::string_view path = server.value;
  const bool has_scheme = absl::ConsumePrefix(&path, "unix:");
  if (has_scheme && path.starts_with("///")) path.remove_prefix(2);
  if (path.starts_with('/') || (has_scheme && !path.empty())) return Endpoint{.socket = path};
  if (server.value.starts_with("tsd_")) return Refuse(server, "this is a token, not an address");
  const absl::StatusOr<HostPort> host = ParseHostPort(absl::AsciiStrToLower(server.value));
  if (!host.ok() || host->port == 0) {
    return Refuse(server, absl::StrCat("'", Printable(server.value),
                                       "' is not a server's address; write HOST:PORT, unix:PATH "
                                       "or an absolute path"));
  }
  return Endpoint{.network =
                      NetworkAddress{.address = ToString(*host), .tls = !host->IsLoopback()}};
}

bool IsSameServer(const Setting& first, const Setting& second) {
  const absl::StatusOr<Endpoint> a = ParseAddress(first);
  const absl::StatusOr<Endpoint> b = ParseAddress(second);
  if (!a.ok() || !b.ok()) return false;
  if (a->network && b->network) return a->network->address == b->network->address;
  return a->socket.lexically_normal() == b->socket.lexically_normal();
}

absl::StatusOr<std::string> ReadCaFile(const Setting& ca_file) {
  absl::StatusOr<std::string> pem = ReadFile(ca_file.value);
  if (!pem.ok()) return Refuse(ca_file, pem.status().message());
  if (!absl::StrContains(*pem, "-----BEGIN CERTIFICATE-----")) {
    return Refuse(ca_file, Printable(ca_file.value) + " holds no certificate in PEM form");
  }
  return pem;
}

// The user's login, and then the host's file.
std::vector<Path> ConfigFiles(const Path& config) {
  const absl::StatusOr<Path> login = LoginFile();
  // After a change of user, HOME may be a folder that cannot even be entered.
  return login.ok() && Exists(*login) ? std::vector{*login, config} : std::vector{config};
}

}  // namespace

std::string AddressOf(const Endpoint& endpoint) {
  return endpoint.network ? endpoint.network->address : Printable(endpoint.socket.native());
}

absl::StatusOr<Endpoint> ChooseEndpoint(const std::optional<std::string>& address,
                                        const Path& config) {
  ServerSettings settings{
      .server = address ? Setting{*address, "--server"} : VariableSetting("TRAINSHED_SERVER"),
      .token = VariableSetting("TRAINSHED_TOKEN"),
      .ca_file = VariableSetting("TRAINSHED_CA_FILE")};
  bool named = address || !settings.server.empty();
  for (const Path& file : ConfigFiles(config)) {
    const absl::StatusOr<std::optional<ServerSettings>> saved = ReadClientConfig(file);
    if (!saved.ok()) {
      // A damaged file does not stand in the way of someone who has said all that is needed.
      const bool needed = !named || (settings.token.empty() && !MakeEndpoint(settings).ok());
      if (needed) return saved.status();
      continue;
    }
    if (!saved->has_value()) continue;
    const ServerSettings& found = **saved;
    if (!std::exchange(named, true)) settings.server = found.server;
    if (!IsSameServer(settings.server, found.server)) continue;
    if (settings.token.empty()) settings.token = found.token;
    if (settings.ca_file.empty()) settings.ca_file = found.ca_file;
  }
  if (named) return MakeEndpoint(settings);
  ASSIGN_OR_RETURN(const Path home, FindHome());
  return Endpoint{.socket = ServerSocket(home), .private_home = home};
}

absl::StatusOr<Endpoint> MakeEndpoint(const ServerSettings& settings) {
  ASSIGN_OR_RETURN(Endpoint endpoint, ParseAddress(settings.server));
  const absl::StatusOr<AccessCode> code = ParseAccessCode(settings.token.value);
  if (!code.ok()) return Refuse(settings.token, code.status().message());
  endpoint.token = code->token;
  endpoint.token_source = settings.token.source;
  if (!endpoint.network) return endpoint;
  NetworkAddress& network = *endpoint.network;
  if (endpoint.token.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the server at ", network.address,
                     " needs a token; run the 'trainshed login' line that its admin gave you, or "
                     "set TRAINSHED_TOKEN"));
  }
  if (!code->certificate_pem.empty()) {
    network.trusted_pem = code->certificate_pem;
    network.certificate_name = kOwnCertificateName;
  } else if (!settings.ca_file.empty()) {
    ASSIGN_OR_RETURN(network.trusted_pem, ReadCaFile(settings.ca_file));
  }
  network.tls = network.tls || !network.trusted_pem.empty();
  return endpoint;
}

absl::StatusOr<bool> IsListening(const Path& socket) {
  const absl::StatusOr<SocketAddress> short_name = SocketAddress::Of(socket);
  if (absl::IsNotFound(short_name.status())) return false;
  RETURN_IF_ERROR(short_name.status());
  sockaddr_un address{.sun_family = AF_UNIX};
  if (short_name->path().size() >= sizeof address.sun_path) {
    errno = ENAMETOOLONG;
    return ErrnoError("connect to", socket);
  }
  short_name->path().copy(&address.sun_path[0], short_name->path().size());
  const Fd probe(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!probe) return ErrnoError("make a socket");
  if (connect(probe.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0) return true;
  if (errno == EAGAIN) return true;  // Its backlog is full.
  if (errno == ENOENT || errno == ECONNREFUSED) return false;
  return ErrnoError("connect to", socket);
}

}  // namespace trainshed
