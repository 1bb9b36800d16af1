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
  // Its standard input. -1: an empty one.
  int input = -1;
  // That is a terminal, which becomes its own and takes its output too.
  bool on_terminal = false;
  // Its standard output goes where its errors do.
  bool all_to_errors = false;
};

struct Launched {
  pid_t pid = 0;
  // Unused on a terminal.
  Fd output;
  Fd errors;
};

// Where the program may be, in the order that a shell would try.
std::vector<std::string> PlacesOf(const Invocation& invocation);

// Starts the command in a session of its own, with none of the worker's descriptors or
// signal settings. As in a shell, one that cannot be run says why on its stderr and exits with 127
// or 126. It is killed if the calling thread ends.
absl::StatusOr<Launched> Launch(const Invocation& invocation, const LaunchOptions& options);

}  // namespace trainshed::worker
