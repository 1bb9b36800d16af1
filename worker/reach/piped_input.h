#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/doorbell.h"
#include "base/file.h"
#include "base/job_folders.h"
#include "worker/link/client_channel.h"

namespace trainshed::worker {

// How much of a job's piped input is kept for its next attempt.
inline constexpr Bytes kMostKeptInput = MiB(64);

// A pipe that a client fills by turns, as ChannelEvent describes. Thread-safe.
class PipedInput {
 public:
  // With `folders`, it starts with what earlier attempts were given, and keeps what this one is.
  static absl::StatusOr<std::unique_ptr<PipedInput>> Open(std::optional<JobFolders> folders);
  ~PipedInput();

  // The command's end of the pipe.
  int reader() const { return pipe_.reader.get(); }
  Bytes ReadSoFar() const;
  // Whether another attempt could be given the same.
  bool is_kept() const;
  // It needs more, and no client is there to give it.
  bool is_forsaken() const;

  // Until it is detached, this client is asked for input, and no longer any before it.
  void Attach(std::shared_ptr<ClientChannel> client);
  void Detach(const ClientChannel* client);
  // Takes the piece in a client's message, if it has one.
  void Take(const v1::AnswerChannelResponse& message);

 private:
  PipedInput(Pipe pipe, std::optional<JobFolders> folders)
      : pipe_(std::move(pipe)), folders_(std::move(folders)) {}

  absl::Status LoadKept();
  void Keep(std::string_view piece) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fill() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Bytes Unread() const;
  void Run();

  Pipe pipe_;
  const std::optional<JobFolders> folders_;
  Doorbell doorbell_;
  mutable absl::Mutex mutex_;
  // Closed once the input is too large to keep.
  Fd kept_ ABSL_GUARDED_BY(mutex_);
  // How much has arrived, and how much of that has gone into the pipe.
  Bytes arrived_ ABSL_GUARDED_BY(mutex_) = 0;
  Bytes written_ ABSL_GUARDED_BY(mutex_) = 0;
  // The next bytes for the pipe.
  std::string waiting_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::shared_ptr<ClientChannel> client_ ABSL_GUARDED_BY(mutex_);
  bool asked_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace trainshed::worker
