#pragma once

#include <string>

#include "base/file.h"

namespace trainshed::worker {

// The file of the certificate authorities that the system trusts. Empty if it has none, as in many
// images. Our own OpenSSL looks only where it was built.
inline std::string SystemAuthorities() {
  // Debian's, Red Hat's and SUSE's.
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (Exists(path)) return path;
  }
  return "";
}

}  // namespace trainshed::worker
