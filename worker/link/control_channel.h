#pragma once

#include <functional>
#include <optional>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "base/doorbell.h"
#include "worker/link/server_link.h"

namespace trainshed::worker {

// Keeps the server told of the job's use of memory, and keeps its latest orders, across any number
// of broken connections. No method waits for the server. Thread-safe.
class ControlChannel {
 public:
  // Returns the answer to the orders' question about files, if they have a new one.
  using Observer = std::function<std::optional<v1::OpenFiles>(const v1::AttendResponse&)>;

  // `link` must outlive this object. `observer` sees all later orders, on a thread of this object.
  ControlChannel(const ServerLink* link, v1::AttendResponse orders, v1::AttendRequest usage,
                 Observer observer);
  ~ControlChannel();

  // If the server has disowned the attempt, they say to kill it.
  v1::AttendResponse orders() const;
  // Whether the server is there to keep them up to date.
  bool connected() const;
  // Whether it has said that the attempt is over, so that no more will come.
  bool disowned() const;
  // Rung whenever the orders change.
  const Doorbell& doorbell() const { return doorbell_; }

  // It is sent at once if it is `urgent`, and otherwise within a second.
  void Publish(const v1::AttendRequest& usage, bool urgent);
  // What `change` makes of the report is sent at once, and with every later usage.
  void ReportToGang(absl::FunctionRef<void(v1::GangReport&)> change);

 private:
  void Listen();
  absl::Status AttendOnce();
  void Speak(AttendCall& attendance);

  const ServerLink* const link_;
  const Observer observer_;
  Doorbell doorbell_;

  mutable absl::Mutex mutex_;
  v1::AttendResponse orders_ ABSL_GUARDED_BY(mutex_);
  v1::AttendRequest usage_ ABSL_GUARDED_BY(mutex_);
  v1::OpenFiles open_files_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::GangReport> gang_ ABSL_GUARDED_BY(mutex_);
  bool urgent_ ABSL_GUARDED_BY(mutex_) = false;
  // The call that is open, if any.
  AttendCall* attendance_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool connected_ ABSL_GUARDED_BY(mutex_) = false;
  bool disowned_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread listener_;
};

}  // namespace trainshed::worker
