#include "client/network_failure.h"

#include <algorithm>
#include <initializer_list>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/text.h"

namespace trainshed {
namespace {

// gRPC gives all of these one code. Its words differ between versions and TLS libraries.
bool Mentions(const absl::Status& status, std::initializer_list<std::string_view> phrases) {
  const std::string text =
      absl::StrReplaceAll(absl::AsciiStrToLower(status.message()), {{"_", " "}});
  return std::ranges::any_of(
      phrases, [&](std::string_view phrase) { return absl::StrContains(text, phrase); });
}

std::string_view WhyUntrusted(const NetworkAddress& server) {
  if (!server.certificate_name.empty()) {
    return "its certificate is not the one in your access code; if the server has a new one, ask "
           "an admin for a new code";
  }
  return server.trusted_pem.empty()
             ? "its certificate is not one that this machine trusts; use the whole code that "
               "'trainshed user add' printed, or name a CA file"
             : "its certificate has expired, or is not signed by anything in your CA file";
}

// Empty if gRPC's own words will have to do.
std::string_view FindCause(const NetworkAddress& server, const absl::Status& status) {
  if (Mentions(status, {"connection refused"})) return "nothing listens there (connection refused)";
  if (Mentions(status,
               {"dns resolution", "errors resolving", "address lookup failed", "getaddrinfo"}))
    return "its name is unknown";
  if (Mentions(status, {"no route to host", "is unreachable"})) return "there is no route to it";
  if (Mentions(status, {"verify failed"})) return WhyUntrusted(server);
  if (Mentions(status, {"hostname verification", "not in peer certificate"})) {
    return "its certificate is for another name; use the name that it was issued for";
  }
  if (Mentions(status, {"wrong version number", "packet length too long"})) {
    return "it does not speak TLS, which this client needs off loopback, or with a certificate or "
           "a CA file";
  }
  if (IsSilence(status)) return "it does not answer; check the address, and any firewall between";
  if (Mentions(status, {"socket closed", "connection reset", "end of tcp stream", "broken pipe"})) {
    return server.tls ? "it closed the connection, as a server without TLS would"
                      : "it closed the connection, as a server that needs TLS would; use the whole "
                        "code that 'trainshed user add' printed, or name a CA file";
  }
  return "";
}

}  // namespace

absl::Status ExplainUnreachable(const Endpoint& endpoint, const absl::Status& status) {
  const std::string_view cause = endpoint.network ? FindCause(*endpoint.network, status) : "";
  return absl::UnavailableError(cause.empty() ? absl::StrCat("the server at ", AddressOf(endpoint),
                                                             " does not answer: ", status.message())
                                              : absl::StrCat("cannot reach the server at ",
                                                             AddressOf(endpoint), ": ", cause));
}

bool IsSilence(const absl::Status& status) {
  return absl::IsDeadlineExceeded(status) ||
         Mentions(status, {"timeout", "timed out", "no route to host", "is unreachable"});
}

absl::Status ExplainRefusal(const Endpoint& endpoint, absl::Status status) {
  if (!absl::IsUnauthenticated(status) || endpoint.token.empty()) return status;
  return absl::UnauthenticatedError(absl::StrCat("the server at ", AddressOf(endpoint),
                                                 " refused the token from ", endpoint.token_source,
                                                 ": ", Printable(status.message())));
}

}  // namespace trainshed
