#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/ids.h"
#include "trainshed/v1/job_service.pb.h"

namespace trainshed::v1 {
class AttemptResult;
}

namespace trainshed::server {

// Runs workers somewhere. Workers outlive it, and a later executor finds them again. Every method
// is thread-safe and safe to repeat, and none waits for a worker.
class Executor {
 public:
  // Called on a thread of the executor's own, with no lock held.
  class Listener {
   public:
    virtual ~Listener() = default;
    // It is proven that no process of the attempt is left. `detail` says how its worker went.
    virtual void OnGone(AttemptId attempt, std::string detail) = 0;
    // The same from a cluster, with its own account of the end. That has evidence only if the
    // cluster saw something amiss.
    virtual void OnEnded(AttemptId attempt, v1::AttemptResult account) = 0;
    // A cluster has given the attempt a node. Each executor says so once.
    virtual void OnPlaced(AttemptId attempt, std::string node) = 0;
    // Why the worker cannot start yet. Empty once it has.
    virtual void OnStalled(AttemptId attempt, std::string reason) = 0;
  };

  virtual ~Executor() = default;

  // Begins to act on calls, and to report. `listener` must live until Close returns.
  virtual void Open(Listener* listener) = 0;
  virtual void Close() = 0;

  // Why the job could not run, if that can be told before it queues.
  virtual absl::Status Check(const std::string& owner, const v1::JobSpec& spec) const = 0;

  // Starts the attempt's worker, or adopts the one that it has. OnGone follows, once. It is the
  // last of `job`'s attempts.
  virtual void Start(AttemptId attempt, const v1::Job& job, std::string credential) = 0;
  // Kills every process of a started attempt, without its worker's help.
  virtual void Stop(AttemptId attempt) = 0;
  // Stops the attempt if need be, and drops all that is kept of it. No OnGone follows.
  virtual void Release(AttemptId attempt) = 0;
  // The attempts that were started, by any executor, and not released.
  virtual absl::StatusOr<std::vector<AttemptId>> List() const = 0;

  // The attempt of each of this machine's `processes` that is part of one.
  virtual std::map<pid_t, AttemptId> Locate(const std::vector<pid_t>& processes) const = 0;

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
