#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/store/ids.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::server {

// The channels that wait for a worker to answer them. Thread-safe.
class ChannelBoard {
 public:
  void Post(AttemptId attempt, uint64_t channel, v1::ChannelTarget target) {
    const absl::MutexLock lock(mutex_);
    waiting_[{attempt, channel}] = std::move(target);
  }

  // False if it was not there.
  bool Take(AttemptId attempt, uint64_t channel) {
    const absl::MutexLock lock(mutex_);
    return waiting_.erase({attempt, channel}) > 0;
  }

  std::vector<v1::TargetedChannel> WaitingFor(WorkerId worker) const {
    const AttemptId attempt = worker.attempt;
    const absl::MutexLock lock(mutex_);
    std::vector<v1::TargetedChannel> channels;
    for (auto at = waiting_.lower_bound({attempt, 0});
         at != waiting_.end() && at->first.first == attempt; ++at) {
      if (at->second.rank() != worker.rank) continue;
      channels.emplace_back().set_channel(at->first.second);
      *channels.back().mutable_target() = at->second;
    }
    return channels;
  }

 private:
  mutable absl::Mutex mutex_;
  std::map<std::pair<AttemptId, uint64_t>, v1::ChannelTarget> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace trainshed::server
