// The server's TLS certificate.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/config/settings.h"
#include "server/store/layout.h"

namespace trainshed::server {

// All as PEM.
struct Certificate {
  std::string chain;
  std::string key;
  // What a client must trust. Empty: the system's authorities.
  std::string trusted;
  // The server made it, so it has the name kOwnCertificateName and is its own authority.
  bool is_own = false;
};

// The operator's, checked; or else the server's own, which is made on first use and then kept.
absl::StatusOr<Certificate> LoadCertificate(const Layout& layout, const NetworkSettings& settings);

}  // namespace trainshed::server
