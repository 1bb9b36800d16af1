#include "server/web/job_tally.h"

#include <algorithm>
#include <utility>

#include "base/rpc/time.h"

namespace trainshed::server::web {
namespace {

// When the job began to wait for the attempt at `index`.
absl::Time QueuedAt(const v1::Job& job, int index) {
  return FromProto(index == 0 ? job.submit_time() : job.attempts(index - 1).end_time());
}

}  // namespace

void DurationHistogram::Add(absl::Duration duration) {
  const double seconds = std::max(0.0, absl::ToDoubleSeconds(duration));
  ++counts.at(std::ranges::lower_bound(kBounds, seconds) - kBounds.begin());
  sum_seconds += seconds;
}

void JobTally::Observe(const JobRecord& record) {
  const v1::Job& job = record.job();
  const int started = job.attempts_size();
  const int ended = started - (record.has_live() ? 1 : 0);
  const bool on_demand = job.spec().retry().on_demand();

  const absl::MutexLock lock(mutex_);
  const auto [place, is_new] = live_.try_emplace(JobId{record.id()});
  Entry& entry = place->second;
  if (is_new) {
    entry = {job.owner(), job.spec().priority(), started, ended};
    if (FromProto(job.submit_time()) >= start_) ++totals_.submitted;
  }
  for (; entry.started < started; ++entry.started) {
    ++totals_.attempts_started;
    if (on_demand) continue;
    totals_.waits.Add(FromProto(job.attempts(entry.started).start_time()) -
                      QueuedAt(job, entry.started));
  }
  for (; entry.ended < ended; ++entry.ended) {
    const v1::Attempt& attempt = job.attempts(entry.ended);
    ++totals_.attempts_ended[attempt.cause()];
    totals_.runs.Add(FromProto(attempt.run_time()));
  }
  entry.queued_since = on_demand ? absl::InfiniteFuture() : QueuedAt(job, ended);
  if (!HasEnded(job)) return;
  ++totals_.jobs_ended[job.state()];
  ++ended_by_owner_[job.owner()];
  live_.erase(place);
}

JobTally::Totals JobTally::totals() const {
  const absl::MutexLock lock(mutex_);
  return totals_;
}

JobTally::Live JobTally::ListLive(std::optional<std::string_view> owner, size_t limit) const {
  Live live;
  std::vector<std::pair<int64_t, JobId>> queued;
  {
    const absl::MutexLock lock(mutex_);
    for (const auto& [id, entry] : live_) {
      if (owner && entry.owner != *owner) continue;
      if (entry.started > entry.ended) {
        ++live.running_count;
        if (live.running.size() < limit) live.running.push_back(id);
      } else {
        queued.emplace_back(-int64_t{entry.priority}, id);
        live.oldest_wait = std::min(live.oldest_wait, entry.queued_since);
      }
    }
    for (const auto& [name, count] : ended_by_owner_) {
      if (!owner || name == *owner) live.ended_count += count;
    }
  }
  live.queued_count = std::ssize(queued);
  const auto last = queued.begin() + static_cast<ptrdiff_t>(std::min(limit, queued.size()));
  std::partial_sort(queued.begin(), last, queued.end());
  for (auto job = queued.begin(); job != last; ++job) live.queued.push_back(job->second);
  return live;
}

}  // namespace trainshed::server::web
