#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/doorbell.h"
#include "worker/process/launch.h"
#include "worker/process/process_tree.h"

namespace trainshed::worker {

// Starts further processes in a running job, for any thread. The starting itself is left to the
// thread that watches the job, since that one collects every child and keeps the tree.
class Guests {
 public:
  struct Guest {
    Launched launched;
    // Gives one byte when the process has ended: its status, as a shell has it.
    Fd ending;
  };

  // For the thread that watches the job. Guests get the job's `invocation` and `options`, and
  // `bell` is rung when Serve should be called. `tree` and `bell` must live until Close.
  void Open(const Invocation& invocation, LaunchOptions options, ProcessTree* tree,
            const Doorbell* bell);
  void Serve();
  // For every child that has ended. Returns whether it was a guest.
  bool OnEnded(pid_t pid, int status);
  void Close();

  // The rest are thread-safe. The two that start a process fail unless this is open.
  bool is_open() const;
  // `input` and `on_terminal` are as in LaunchOptions. An empty `command` stands for a shell.
  absl::StatusOr<Guest> Start(std::vector<std::string> command, int input, bool on_terminal,
                              const std::string& terminal_type);
  // A program of ours, with the job's account, but outside its budget and its pauses.
  absl::StatusOr<Launched> StartOnlooker(std::vector<std::string> command);

 private:
  // Runs `task` on the watching thread, and waits for that.
  absl::Status Run(const std::function<absl::Status()>& task);

  mutable absl::Mutex mutex_;
  const Doorbell* bell_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::thread::id watcher_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);

  // Only the watching thread touches these.
  std::map<std::string, std::string> environment_;
  LaunchOptions options_;
  ProcessTree* tree_ = nullptr;
  std::map<pid_t, Fd> endings_;
};

}  // namespace trainshed::worker
