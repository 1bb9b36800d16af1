// Makes this process fit to be a server. Call these before any thread is started.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace trainshed::server {

// Drops what was inherited from whoever started it: descriptors, folder, umask and signal handling.
// Returns a descriptor that becomes readable at SIGTERM or SIGINT.
absl::StatusOr<Fd> StartAfresh();

// For a server that a client has started: takes all CPUs, and drops the soft limits that happened
// to be that client's. Inside a Slurm allocation it keeps to the allocation's CPUs.
void ShedStartersLimits();

// Makes the state folder, for its owner alone, and locks it. ALREADY_EXISTS if a server has it.
absl::StatusOr<Fd> LockHome(const Path& home);

// Tells the process that was left in the foreground how starting went.
class Starter {
 public:
  // Forks, and returns in the child. The parent prints what Report is given and exits.
  static absl::StatusOr<Starter> Detach();

  // Only the first call counts.
  void Report(int exit_code, std::string_view message);

 private:
  explicit Starter(Fd pipe) : pipe_(std::move(pipe)) {}

  Fd pipe_;
};

// Sends stdout and stderr to `file`, first setting it aside if it has grown large.
absl::Status LogTo(const Path& file);

}  // namespace trainshed::server
