#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/status/statusor.h"
#include "base/account.h"
#include "base/file.h"
#include "worker/process/environment.h"

namespace trainshed::worker {

struct LaunchOptions {
  Path workdir;
  mode_t umask = 022;
  // Optional.
  Path cgroup;
  // What the worker acts as, if it is root. The job gets it for good.
  std::optional<Account> account;
  // The submitter's, which the job gets as far as its rights allow. Null: the worker's.
  const v1::ProcessSettings* settings = nullptr;
};

struct Launched {
  pid_t pid = 0;
  Fd output;
  Fd errors;
};

// Where the program may be, in the order that a shell would try.
std::vector<std::string> PlacesOf(const Invocation& invocation);

// Starts the command in a session of its own, with no input and none of the worker's descriptors or
// signal settings. As in a shell, one that cannot be run says why on its stderr and exits with 127
// or 126. It is killed if the calling thread ends.
absl::StatusOr<Launched> Launch(const Invocation& invocation, const LaunchOptions& options);

}  // namespace trainshed::worker
