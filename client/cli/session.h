// Joins this process's terminal or input to a command in a job.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/console.h"
#include "client/cli/own_input.h"
#include "client/client.h"

namespace trainshed {

struct SessionEnd {
  // How the channel ended.
  absl::Status status;
  // Set if the command has.
  std::optional<int> exit_status;
  // The user has pressed Ctrl-].
  bool detached = false;
};

// Serves an open channel to an `exec` or `input` target until it ends. It passes on the terminal if
// `on_terminal`, and otherwise gives `input` when it is asked to. DATA_LOSS if that cannot be done.
SessionEnd RunSession(JobChannel& channel, bool on_terminal, OwnInput& input, Console& console);

// Gives a job its terminal or its piped input from this process, over all its attempts and any cut
// link. If the user detaches, or the input fails, it ends the process.
class JobInput {
 public:
  // `client` and `console` must outlive this object.
  JobInput(const Client* client, const v1::Job& job, Console* console);
  ~JobInput() { Stop(); }

  // For when the job has ended: takes from standard input just what the job has read.
  void Finish(const v1::Job& job);

 private:
  void Run(const std::string& job, bool on_terminal);
  void Stop();

  const Client& client_;
  Console& console_;
  OwnInput input_;
  absl::Mutex mutex_;
  std::shared_ptr<JobChannel> channel_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace trainshed
