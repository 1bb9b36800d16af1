#pragma once

#include <optional>

#include "absl/status/status.h"
#include "base/fork_request.h"
#include "base/process.h"

namespace trainshed::server {

// The process that forks workers (see base/fork_request.h). It is started when it is needed, again
// if it dies, and it ends with this object. Workers outlive it.
class WorkerFactory {
 public:
  explicit WorkerFactory(Path program) : program_(std::move(program)) {}

  absl::Status Make(const ForkRequest& request);

 private:
  absl::Status Start();
  absl::Status AwaitAnswer();

  Path program_;
  Fd socket_;
  // At first, long enough to load from a cold disk on a busy machine.
  absl::Duration patience_ = absl::Seconds(10);
  std::optional<ProcessInfo> process_;
};

}  // namespace trainshed::server
