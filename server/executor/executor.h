#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/rpc/results.h"
#include "server/store/ids.h"
#include "trainshed/v1/job_service.pb.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::server {

// Runs workers somewhere. Workers outlive it, and a later executor finds them again. Every method
// is thread-safe and safe to repeat, and none waits for a worker.
class Executor {
 public:
  // Called on a thread of the executor's own, with no lock held.
  class Listener {
   public:
    virtual ~Listener() = default;
    // It is proven that no process of the worker or its command is left. `seen` is the end as the
    // executor saw it, for a worker that left no result. It has evidence only if the executor saw
    // something amiss, and may then correct a result.
    virtual void OnEnded(WorkerId worker, v1::AttemptResult seen) = 0;
    // A cluster has given the worker a node. Each executor says so once.
    virtual void OnPlaced(WorkerId worker, std::string node) = 0;
    // Why the worker cannot start yet. Empty once it has.
    virtual void OnStalled(WorkerId worker, std::string reason) = 0;
  };

  virtual ~Executor() = default;

  // Begins to act on calls, and to report. `listener` must live until Close returns.
  virtual void Open(Listener* listener) = 0;
  virtual void Close() = 0;

  // Why the job could not run, if that can be told before it queues.
  virtual absl::Status Check(const std::string& owner, const v1::JobSpec& spec) const = 0;

  // Starts a worker of the last of `job`'s attempts, or adopts it. `node` is where it was placed,
  // if it has been. OnEnded follows, once.
  virtual void Start(WorkerId worker, const v1::Job& job, const std::string& node,
                     std::string credential) = 0;
  // Whether a worker that has been started is sure to come and take its orders soon.
  virtual bool StartsPromptly() const = 0;
  // Adds what a worker must know of where it runs.
  virtual void Complete(v1::ClaimAttemptResponse& response) const = 0;
  // Kills every process of a started worker and its command, without that worker's help.
  virtual void Stop(WorkerId worker) = 0;
  // Stops the worker if need be, and drops all that is kept of it. No OnEnded follows.
  virtual void Release(WorkerId worker) = 0;
  // Has a process with the rights of the owner's jobs post the notification, unless one has. It
  // outlives the executor, and leaves its outcome in the owner's cache.
  virtual absl::Status StartNotifier(const std::string& owner,
                                     const v1::Notification& notification) = 0;
  virtual void ReleaseNotifier(const std::string& job) = 0;

  // The workers that were started, by any executor, and not released.
  virtual absl::StatusOr<std::vector<WorkerId>> List() const = 0;

  // The worker that each of this machine's `processes` belongs to, if any.
  virtual std::map<pid_t, WorkerId> Locate(const std::vector<pid_t>& processes) const = 0;

  virtual std::vector<v1::Protection> Protections() const = 0;
};

inline v1::Protection Protect(std::string name, bool active, std::string detail) {
  v1::Protection protection;
  protection.set_name(std::move(name));
  protection.set_active(active);
  protection.set_detail(std::move(detail));
  return protection;
}

}  // namespace trainshed::server
