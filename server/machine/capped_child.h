// Runs one of our own programs that may hang or swell, and waits for it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/account.h"
#include "base/units.h"

namespace trainshed::server {

struct ChildCaps {
  Bytes memory = 0;
  Bytes output = 0;
  absl::Duration time;
  // Unset: the server's own.
  std::optional<Account> account;
};

// `command` starts with the program's path, whose own children must die with it. `environment` is
// all of its variables, as NAME=VALUE. SIGCHLD must be ignored, so no exit status is known.
//
// Returns its standard output and error, together, once it has ended in whatever way. OUT_OF_RANGE,
// with a message like "took more than 20s", if it had to be killed.
absl::StatusOr<std::string> RunCapped(std::vector<std::string> command,
                                      std::vector<std::string> environment, const ChildCaps& caps);

}  // namespace trainshed::server
