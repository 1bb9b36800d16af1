#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "base/file.h"
#include "worker/link/client_channel.h"
#include "worker/link/server_link.h"

namespace trainshed::worker {

// Answers clients' channels (see channel_service.proto), each on a thread of its own, so that a
// slow client holds up no other. Thread-safe.
class ChannelBridge {
 public:
  // Serves the channels that have a target.
  class Targets {
   public:
    virtual ~Targets() = default;
    // Until then those channels wait.
    virtual bool IsReady() const = 0;
    // Returns once it is done with the channel.
    virtual void Serve(const v1::ChannelTarget& target,
                       const std::shared_ptr<ClientChannel>& channel) = 0;
  };

  // `link` and `targets` must outlive this object. Other channels lead to the job's `socket`.
  ChannelBridge(const ServerLink* link, Path socket, Targets* targets)
      : link_(link), socket_(std::move(socket)), targets_(targets) {}
  // Waits for every client to leave. A worker exits instead.
  ~ChannelBridge();

  // Takes all the channels that clients wait on now.
  void Answer(const v1::AttendResponse& orders);

  // For when the job's processes are gone: gives their last words a moment to be passed on.
  void Drain();

 private:
  struct Channel {
    std::thread thread;
    // It carries nothing from the job, so nobody need wait for it.
    bool is_input = false;
    bool done = false;
  };

  void Serve(uint64_t id, const v1::ChannelTarget& target);
  // Waits for `is_ready`. False if the client or the job has gone first.
  bool Await(uint64_t id, absl::FunctionRef<bool()> is_ready);

  const ServerLink* const link_;
  const Path socket_;
  Targets* const targets_;
  absl::Mutex mutex_;
  std::set<uint64_t> waiting_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Channel> channels_ ABSL_GUARDED_BY(mutex_);
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace trainshed::worker
