#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/executor/executor.h"
#include "server/store/disk_reserve.h"
#include "server/store/layout.h"
#include "server/users/accounts.h"

namespace trainshed::server {

// The markers (see base/process.h) of one state folder's attempts share their top bits.
class MarkerFamily {
 public:
  // The same seed gives the same family.
  explicit MarkerFamily(std::string_view seed);

  uint64_t NewMarker() const;
  bool Includes(pid_t process) const;

 private:
  uint64_t prefix_;
};

struct LocalExecutorOptions {
  Layout layout;
  Path worker_program;
  MarkerFamily markers;
  // An adopted cgroup v2 folder, or empty.
  Path cgroup;
  // These must outlive the executor.
  const Accounts* accounts = nullptr;
  DiskReserve* reserve = nullptr;
};

// Runs workers on this host. One is always kept started, with gRPC set up, so that a job need not
// wait for that. SIGCHLD and SIGPIPE must be ignored.
absl::StatusOr<std::unique_ptr<Executor>> MakeLocalExecutor(LocalExecutorOptions options);

}  // namespace trainshed::server
