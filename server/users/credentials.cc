#include "server/users/credentials.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace trainshed::server {
namespace {

constexpr std::string_view kPrefix = "worker:";

const unsigned char* AsBytes(const std::string& text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

}  // namespace

std::string WorkerCredentials::Issue(WorkerId worker) const {
  const std::string name = ToString(worker);
  std::string mac(32, '\0');
  CHECK(HMAC(EVP_sha256(), secret_.data(), static_cast<int>(secret_.size()), AsBytes(name),
             name.size(), reinterpret_cast<unsigned char*>(mac.data()), nullptr));
  return absl::StrCat(kPrefix, name, ":", absl::BytesToHexString(mac));
}

std::optional<WorkerId> WorkerCredentials::Verify(std::string_view credential) const {
  const std::string_view rest = absl::StripPrefix(credential, kPrefix);
  const std::optional<WorkerId> worker = ParseWorkerId(rest.substr(0, rest.find(':')));
  if (!worker) return std::nullopt;
  const std::string expected = Issue(*worker);
  const bool same = expected.size() == credential.size() &&
                    CRYPTO_memcmp(expected.data(), credential.data(), expected.size()) == 0;
  return same ? worker : std::nullopt;
}

bool WorkerCredentials::LooksLikeOne(std::string_view text) { return text.starts_with(kPrefix); }

}  // namespace trainshed::server
