#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace trainshed {

// An http or https URL, in the parts that a request needs.
struct WebAddress {
  // "https://HOST:PORT".
  std::string origin;
  // With the query. It starts with a slash.
  std::string path;
  // "NAME:PASSWORD", still percent-encoded. May be empty.
  std::string login;
};

// The error does not quote the URL, which may be a secret.
absl::StatusOr<WebAddress> ParseWebAddress(std::string_view url);

}  // namespace trainshed
