#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/config/settings.h"
#include "server/rpc/backend.h"
#include "server/web/acceptor.h"
#include "server/web/http.h"
#include "server/web/job_tally.h"
#include "server/web/passes.h"

namespace trainshed::server::web {

// Serves the status page, /metrics and /healthz. Without --http it has no port and no thread until
// someone asks for a link.
//
// A link is traded for a session, so what stays in a browser's history is useless, and what stays
// in its storage can only read. The page sends it in a header: a cookie would also go to every
// other port of the host. Thread-safe.
class Dashboard {
 public:
  // All three must outlive the result.
  static absl::StatusOr<std::unique_ptr<Dashboard>> Start(const Settings* settings,
                                                          const Backend* backend,
                                                          const JobTally* tally);

  // Until then /healthz fails.
  void SetReady() { ready_ = true; }

  // As in dashboard_service.proto.
  absl::StatusOr<std::string> Link(const Principal& principal, const std::string& host);

 private:
  Dashboard(const Settings* settings, const Backend* backend, const JobTally* tally);

  // The port, which is opened the first time.
  absl::StatusOr<int> Open();
  absl::StatusOr<std::string> HostFor(const std::string& callers_host) const;

  Response Respond(const Request& request);
  absl::StatusOr<Response> Route(const Request& request);
  absl::StatusOr<Response> SignIn(std::string_view secret);
  // `secret` is a user's token or a browser's session.
  absl::StatusOr<Principal> Identify(std::string_view secret) const;

  const Settings& settings_;
  const Backend& backend_;
  const JobTally& tally_;
  const HostPort address_;
  Passes links_;
  Passes sessions_;
  std::atomic<bool> ready_ = false;

  absl::Mutex mutex_;
  // Last, so that its threads end first.
  std::unique_ptr<Acceptor> acceptor_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace trainshed::server::web
