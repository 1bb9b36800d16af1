// What an attempt used of each budget over time, in a text file beside its log. Each line is
//
//   [UNIX_MILLISECONDS,USED,BUDGET,USED,BUDGET,...]
//
// with a pair for the host and then for each GPU: the most bytes since the line before. Lines are
// at least 1/4 s and 1/500 of the attempt's age apart. That is as fine as a chart can show, and a
// year takes under 7,000 of them. Nothing is synced, so a reader skips what is not such a line.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/file.h"
#include "server/store/layout.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::server {

Path MemoryHistoryFile(const Layout& layout, WorkerId worker);

// Whole lines from `offset` on. None if there is no such file.
absl::StatusOr<std::string> ReadMemoryHistory(const Path& file, Bytes offset);

// Writes the history from one stream of a worker's reports, and goes on where an earlier stream
// stopped. One that lasts under a second writes nothing. Lines that cannot be written are dropped.
// Thread-safe.
class MemoryRecorder {
 public:
  // `has_room` says whether so many bytes may be written.
  MemoryRecorder(Path file, std::function<bool(Bytes)> has_room)
      : file_(std::move(file)), has_room_(std::move(has_room)) {}

  void SetBudgets(const v1::AttendResponse& orders);
  // Reports before the first budgets are ignored.
  void Add(const v1::AttendRequest& usage, absl::Time now);
  // Writes what has not had its line yet.
  void Finish();

 private:
  struct Meter {
    Bytes budget = 0;
    std::optional<Bytes> last_peak;
    // Since the last line.
    Bytes most_used = 0;
    Bytes most_budget = 0;

    void Add(Bytes used, Bytes peak);
  };

  void EndLine() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Write() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Path file_;
  const std::function<bool(Bytes)> has_room_;

  absl::Mutex mutex_;
  std::vector<Meter> meters_ ABSL_GUARDED_BY(mutex_);
  std::string unwritten_ ABSL_GUARDED_BY(mutex_);
  // Of the attempt's first line. Until the file has been opened, of this stream's.
  absl::Time origin_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  absl::Time last_report_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Time last_line_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  bool opened_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace trainshed::server
