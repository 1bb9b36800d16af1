#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/file.h"
#include "base/log_frame.h"

namespace trainshed::worker {

// The worker's copy of an attempt's log, kept until the server has it. What a full disk refuses is
// held in memory. Thread-safe.
class LogSpool {
 public:
  // Goes on after whatever the file holds. A new one starts at `stored`, as the server has that
  // much.
  static absl::StatusOr<std::unique_ptr<LogSpool>> Open(const Path& path, Bytes stored = 0);

  // Never waits, and never fails.
  void Append(LogStream stream, std::string_view data);
  // A line of Trainshed's own words.
  void Notice(std::string_view sentence);
  // Too much is held in memory, so the job should wait before it writes more.
  bool IsBackedUp();
  // Nothing more will be appended.
  void Close();

  struct Piece {
    std::string data;
    bool closed = false;
  };
  // Waits until there is data at `offset` or the log is closed, and then until `linger_until` (a
  // MonotonicNow) for `size` bytes of it. So the data is empty only at the end of a closed log.
  absl::StatusOr<Piece> Read(Bytes offset, Bytes size, absl::Time linger_until);
  // The server has `stored` bytes, and will never again ask for the first `synced`.
  void Release(Bytes stored, Bytes synced);

  Bytes size() const;
  // Whether all of it would outlive this process.
  bool IsOnDisk() const;

 private:
  LogSpool(Path path, Fd file, Bytes size)
      : path_(std::move(path)), file_(std::move(file)), file_size_(size) {}

  Bytes Size() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return file_size_ + std::ssize(overflow_);
  }

  const Path path_;
  const Fd file_;

  mutable absl::Mutex mutex_;
  Bytes file_size_ ABSL_GUARDED_BY(mutex_);
  // The log from `file_size_` on.
  std::string overflow_ ABSL_GUARDED_BY(mutex_);
  Bytes released_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace trainshed::worker
