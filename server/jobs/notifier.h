#pragma once

#include <list>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/doorbell.h"
#include "server/executor/executor.h"
#include "server/jobs/coordinator.h"
#include "server/store/layout.h"
#include "server/store/store.h"

namespace trainshed::server {

// Sees to it that each job's end is posted to its `notify` URL, once. The posting is done by a
// process with the job's rights, which notes its outcome in a file. So a new server can start that
// process again without knowing how far the last one got. Thread-safe.
class Notifier {
 public:
  // Both must outlive this object.
  Notifier(Layout layout, const Store* store, Executor* executor)
      : layout_(std::move(layout)), store_(store), executor_(executor) {}
  ~Notifier() { Close(); }

  // Takes over what the last server left. Call it before the executor is opened.
  absl::Status Recover();
  // `coordinator` must live until Close returns.
  void Open(Coordinator* coordinator);
  void Close();

  // For a job that has just ended. It does not wait.
  void Add(const JobRecord& record);

 private:
  struct Pending {
    JobId job;
    std::string owner;
    v1::Notification notification;
    // When to give up on it. Unset until it has been started.
    std::optional<absl::Time> deadline;
    std::string outcome;
  };

  void Run();
  void Take(const JobRecord& record);
  void StartSome();
  // True once its outcome is on record.
  bool Finish(Pending& pending);

  const Layout layout_;
  const Store* const store_;
  Executor* const executor_;
  Coordinator* coordinator_ = nullptr;
  Doorbell doorbell_;
  absl::Mutex mutex_;
  std::vector<JobRecord> added_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  // Only the thread touches it while that runs.
  std::list<Pending> pending_;
  std::thread thread_;
};

}  // namespace trainshed::server
