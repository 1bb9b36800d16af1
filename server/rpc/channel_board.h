#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/store/ids.h"

namespace trainshed::server {

// The channels that wait for a worker to answer them. Thread-safe.
class ChannelBoard {
 public:
  void Post(AttemptId attempt, uint64_t channel) {
    const absl::MutexLock lock(mutex_);
    waiting_.emplace(attempt, channel);
  }

  // False if it was not there.
  bool Take(AttemptId attempt, uint64_t channel) {
    const absl::MutexLock lock(mutex_);
    return waiting_.erase({attempt, channel}) > 0;
  }

  std::vector<uint64_t> WaitingFor(AttemptId attempt) const {
    const absl::MutexLock lock(mutex_);
    std::vector<uint64_t> channels;
    for (auto at = waiting_.lower_bound({attempt, 0}); at != waiting_.end() && at->first == attempt;
         ++at) {
      channels.push_back(at->second);
    }
    return channels;
  }

 private:
  mutable absl::Mutex mutex_;
  std::set<std::pair<AttemptId, uint64_t>> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace trainshed::server
