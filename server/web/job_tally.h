#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/store/ids.h"
#include "server/store/store.h"

namespace trainshed::server::web {

struct DurationHistogram {
  // In seconds: from a job that does nothing to one that trains for a week.
  static constexpr std::array<double, 14> kBounds = {0.01, 0.1,  1,    5,     15,    60,    300,
                                                     900,  3600, 7200, 14400, 43200, 86400, 604800};

  // Of the durations up to each bound and above the one before; last, of all longer ones.
  std::array<uint64_t, kBounds.size() + 1> counts = {};
  double sum_seconds = 0;

  void Add(absl::Duration duration);
};

// Follows the stored records, so that neither a page nor a scrape has to read the store to learn
// which jobs are alive and what has happened. Thread-safe.
class JobTally {
 public:
  // Since the server started.
  struct Totals {
    int64_t submitted = 0;
    int64_t attempts_started = 0;
    std::map<v1::JobState, int64_t> jobs_ended;
    std::map<v1::Cause, int64_t> attempts_ended;
    DurationHistogram waits;
    DurationHistogram runs;
  };

  struct Live {
    int64_t running_count = 0;
    int64_t queued_count = 0;
    // Oldest first.
    std::vector<JobId> running;
    // By priority, then oldest first.
    std::vector<JobId> queued;
    // Since when the job that has waited longest has done so.
    absl::Time oldest_wait = absl::InfiniteFuture();
    // It moves whenever a job ends.
    int64_t ended_count = 0;
  };

  explicit JobTally(absl::Time start) : start_(start) {}

  // Takes each form of a live job's record in turn, up to the one that has ended. What the first
  // form holds happened under an earlier server, and is not counted.
  void Observe(const JobRecord& record);

  Totals totals() const;
  // One owner's jobs, or everyone's. Each list holds the first `limit`.
  Live ListLive(std::optional<std::string_view> owner, size_t limit) const;

 private:
  struct Entry {
    std::string owner;
    int priority = 0;
    int started = 0;
    int ended = 0;
    // In the future for a job that waits for a client, and not for the server.
    absl::Time queued_since;
  };

  const absl::Time start_;

  mutable absl::Mutex mutex_;
  std::map<JobId, Entry> live_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int64_t, std::less<>> ended_by_owner_ ABSL_GUARDED_BY(mutex_);
  Totals totals_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace trainshed::server::web
