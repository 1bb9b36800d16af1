#include "server/web/dashboard.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/rpc/certificate.h"
#include "server/rpc/views.h"
#include "server/web/api.h"
#include "server/web/assets.h"
#include "server/web/metrics.h"

namespace trainshed::server::web {
namespace {

// Long enough to forward the port over SSH first.
constexpr absl::Duration kLinkLifetime = absl::Minutes(5);
constexpr absl::Duration kSessionLifetime = absl::Hours(7 * 24);
constexpr char kLoopback[] = "127.0.0.1";
constexpr size_t kMaxHostSize = 253;

bool IsHost(std::string_view text) {
  return text.size() <= kMaxHostSize && std::ranges::all_of(text, [](char character) {
           return absl::ascii_isalnum(character) || absl::StrContains(".-_:", character);
         });
}

bool IsToken(std::string_view secret) { return secret.starts_with("tsd_"); }

std::string_view BearerOf(const Request& request) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string_view header = request.authorization;
  if (!absl::StartsWithIgnoreCase(header, kScheme)) return {};
  return absl::StripAsciiWhitespace(header.substr(kScheme.size()));
}

int HttpStatusOf(const absl::Status& error) {
  if (absl::IsInvalidArgument(error)) return 400;
  if (absl::IsUnauthenticated(error)) return 401;
  return absl::IsNotFound(error) ? 404 : 500;
}

absl::StatusOr<Response> AssetAt(std::string_view path) {
  const std::string_view name = path == "/" ? "index.html" : path.substr(path.starts_with('/'));
  const auto asset = std::ranges::find(Assets(), name, &Asset::name);
  if (asset == Assets().end()) return absl::NotFoundError("there is no such page");
  return Response{.type = std::string(asset->type), .body = std::string(asset->content)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Dashboard>> Dashboard::Start(const Settings* settings,
                                                            const Backend* backend,
                                                            const JobTally* tally) {
  std::unique_ptr<Dashboard> dashboard(new Dashboard(settings, backend, tally));
  if (settings->http) RETURN_IF_ERROR(dashboard->Open().status());
  return dashboard;
}

Dashboard::Dashboard(const Settings* settings, const Backend* backend, const JobTally* tally)
    : settings_(*settings),
      backend_(*backend),
      tally_(*tally),
      address_(settings->http.value_or(HostPort{.host = kLoopback})),
      links_(kLinkLifetime),
      sessions_(kSessionLifetime) {}

absl::StatusOr<std::string> Dashboard::Link(const Principal& principal, const std::string& host) {
  ASSIGN_OR_RETURN(std::string reachable, HostFor(host));
  ASSIGN_OR_RETURN(const int port, Open());
  // A fragment is sent to no server, so no proxy logs it.
  return absl::StrCat(settings_.NeedsTls(address_) ? "https://" : "http://",
                      ToString(HostPort{std::move(reachable), port}),
                      "/#link=", links_.Issue(principal, absl::Now()));
}

absl::StatusOr<std::string> Dashboard::HostFor(const std::string& callers_host) const {
  if (!IsHost(callers_host)) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", Printable(callers_host, 100), "' is not the name of a host"));
  }
  if (!callers_host.empty() && !HostPort{callers_host}.IsLoopback()) {
    if (!address_.IsLoopback()) return callers_host;
    return absl::FailedPreconditionError(
        "this server shows its status page only on its own machine; its operator can start it "
        "with --http 0.0.0.0:PORT");
  }
  if (!address_.IsWildcard()) return address_.host;
  if (!callers_host.empty()) return callers_host;
  // The operator's certificate is more likely to have this name.
  return settings_.advertise ? settings_.advertise->host : kLoopback;
}

absl::StatusOr<int> Dashboard::Open() {
  const absl::MutexLock lock(mutex_);
  if (acceptor_ != nullptr) return acceptor_->port();
  TlsContext tls;
  if (settings_.NeedsTls(address_)) {
    ASSIGN_OR_RETURN(const Certificate certificate, LoadCertificate(backend_.layout, settings_));
    ASSIGN_OR_RETURN(tls, MakeTlsContext(certificate.chain, certificate.key));
  }
  ASSIGN_OR_RETURN(
      acceptor_,
      Acceptor::Open(address_, tls, SpeakHttp(std::bind_front(&Dashboard::Respond, this))));
  LOG(INFO) << "the status page is at " << (tls == nullptr ? "http://" : "https://")
            << ToString(HostPort{address_.host, acceptor_->port()});
  return acceptor_->port();
}

Response Dashboard::Respond(const Request& request) {
  absl::StatusOr<Response> response = Route(request);
  if (response.ok()) return *std::move(response);
  return {.status = HttpStatusOf(response.status()),
          .body = absl::StrCat(response.status().message(), "\n")};
}

absl::StatusOr<Response> Dashboard::Route(const Request& request) {
  const std::string_view secret = BearerOf(request);
  if (request.path == "/api/session") {
    if (request.method == "POST") return SignIn(secret);
    if (request.method == "DELETE") {
      sessions_.Take(secret, absl::Now());
      return Response{.type = kJsonType, .body = "{}"};
    }
  }
  if (request.method != "GET") return Response{.status = 405, .body = "the page only reads\n"};
  if (request.path == "/healthz") {
    return ready_ ? Response{.body = "ok\n"} : Response{.status = 503, .body = "starting\n"};
  }
  if (request.path != "/metrics" && !request.path.starts_with(kApiPrefix)) {
    return AssetAt(request.path);
  }
  ASSIGN_OR_RETURN(const Principal principal, Identify(secret));
  if (request.path != "/metrics") return AnswerApi(backend_, tally_, principal, request);
  return Response{.type = "text/plain; version=0.0.4; charset=utf-8",
                  .body = FormatMetrics(ViewServer(backend_, principal),
                                        ViewDevices(backend_, principal), tally_, absl::Now())};
}

absl::StatusOr<Response> Dashboard::SignIn(std::string_view secret) {
  absl::StatusOr<Principal> principal =
      absl::UnauthenticatedError("this link has been used, or is too old");
  if (IsToken(secret)) {
    principal = backend_.users->Authenticate(secret);
  } else if (const std::optional<Principal> linked = links_.Take(secret, absl::Now())) {
    principal = backend_.users->Renew(*linked);
  }
  RETURN_IF_ERROR(principal.status());
  return Response{.type = kJsonType,
                  .body = absl::StrCat(R"({"session":")",
                                       sessions_.Issue(*std::move(principal), absl::Now()), "\"}")};
}

absl::StatusOr<Principal> Dashboard::Identify(std::string_view secret) const {
  if (secret.empty()) {
    return absl::UnauthenticatedError("this needs the header 'Authorization: Bearer TOKEN'");
  }
  if (IsToken(secret)) return backend_.users->Authenticate(secret);
  const std::optional<Principal> principal = sessions_.Find(secret, absl::Now());
  if (!principal) return absl::UnauthenticatedError("the session has ended");
  return backend_.users->Renew(*principal);
}

}  // namespace trainshed::server::web
