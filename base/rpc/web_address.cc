#include "base/rpc/web_address.h"

#include "absl/strings/ascii.h"
#include "re2/re2.h"

namespace trainshed {

absl::StatusOr<WebAddress> ParseWebAddress(std::string_view url) {
  constexpr size_t kLongest = 2000;
  constexpr int kLastPort = 65535;
  static constexpr LazyRE2 kForm = {
      R"((?i)(https?://)(?:([^/?#@\s]*)@)?([a-z0-9._-]+|\[[0-9a-f:.]+\])(?::(\d{1,5}))?)"
      R"(([/?][!"$-~]*)?(?:#\S*)?)"};
  WebAddress address;
  std::string host;
  std::string port;
  url = absl::StripAsciiWhitespace(url);
  if (url.size() > kLongest ||
      !RE2::FullMatch(url, *kForm, &address.origin, &address.login, &host, &port, &address.path) ||
      (!port.empty() && std::stoi(port) > kLastPort)) {
    return absl::InvalidArgumentError(
        "the URL to notify must be like https://HOST/PATH, in at most 2,000 bytes of ASCII and "
        "with no spaces");
  }
  absl::AsciiStrToLower(&address.origin);
  address.origin += host + (port.empty() ? "" : ":" + port);
  if (!address.path.starts_with('/')) address.path.insert(0, "/");
  return address;
}

}  // namespace trainshed
