#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/store/ids.h"

namespace trainshed::server {

// One thread that serves any number of open streams, each about one job. Thread-safe.
class StreamHub {
 public:
  class Stream {
   public:
    virtual ~Stream() = default;
    // Sends what there is to send, without waiting. It runs on the hub's thread alone. Once the hub
    // is `closing`, a stream with nothing to send must end.
    virtual void Advance(bool closing) = 0;
  };

  // Every stream is also advanced each `refresh`, for changes that nobody announces.
  explicit StreamHub(absl::Duration refresh);
  ~StreamHub() { Stop(); }

  // The hub owns the stream until Remove, and advances it soon.
  void Add(JobId job, std::shared_ptr<Stream> stream);
  void Remove(JobId job, Stream* stream);

  void Wake(JobId job);
  void Wake(JobId job, Stream* stream);
  void WakeAll();
  // Asks every stream to end, now and as they come.
  void Close();
  // Returns once no stream will be advanced again.
  void Stop();

 private:
  struct Member {
    std::shared_ptr<Stream> stream;
    bool awake = false;
  };
  using Key = std::pair<JobId, Stream*>;

  void Queue(const Key& key, Member& member) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Run();

  const absl::Duration refresh_;

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::map<Key, Member> members_ ABSL_GUARDED_BY(mutex_);
  // Streams take turns, so one with a long log does not hold up the others.
  std::deque<Key> queue_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace trainshed::server
