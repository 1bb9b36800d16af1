#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "server/executor/local/worker_factory.h"

namespace trainshed::server {

// A worker, known by its spool folder (see base/spool_layout.h) and never by a PID. Destroying this
// leaves it running, unless it is still waiting for Go.
class WorkerProcess {
 public:
  // Makes a spool folder, with no worker in it yet.
  static absl::Status MakeSpool(const Path& spool, uint64_t marker);
  // Starts a worker in the spool folder, in a session of its own. It waits for Go.
  static absl::StatusOr<WorkerProcess> Spawn(WorkerFactory& factory, const Path& spool);
  // Watches whatever worker the folder has, if any.
  static absl::StatusOr<WorkerProcess> Adopt(const Path& spool);

  // Tells the worker that its assignment is in the folder.
  void Go();

  bool Alive() const;
  // Reports POLLHUP once a worker that was alive is gone.
  int descriptor() const { return alive_.get(); }

 private:
  explicit WorkerProcess(Fd alive) : alive_(std::move(alive)) {}

  Fd alive_;
  Fd input_;
};

// What marks the processes of the spool's worker and job.
std::optional<uint64_t> MarkerOf(const Path& spool);

// Sends SIGKILL to every process with the spool's marker: the worker's and the job's. Returns how
// many were alive, so call it until there are none.
int KillMarkedProcesses(const Path& spool);

}  // namespace trainshed::server
