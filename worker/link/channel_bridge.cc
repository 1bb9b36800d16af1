#include "worker/link/channel_bridge.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>

namespace trainshed::worker {
namespace {

constexpr absl::Duration kConnectInterval = absl::Milliseconds(10);
constexpr absl::Duration kDrainTime = absl::Seconds(1);

Fd Connect(const Path& socket_path) {
  const absl::StatusOr<SocketAddress> name = SocketAddress::Of(socket_path);
  Fd connection(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!name.ok() || !connection) return {};
  sockaddr_un address{.sun_family = AF_UNIX};
  name->path().copy(address.sun_path, sizeof address.sun_path - 1);
  if (connect(connection.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
    return {};
  return connection;
}

}  // namespace

ChannelBridge::~ChannelBridge() {
  Drain();
  for (auto& [id, channel] : channels_) channel.thread.join();
}

void ChannelBridge::Answer(const v1::AttendResponse& orders) {
  const absl::MutexLock lock(mutex_);
  if (draining_) return;
  std::erase_if(channels_, [](auto& pair) {
    if (pair.second.done) pair.second.thread.join();
    return pair.second.done;
  });
  waiting_.clear();
  const auto answer = [&](uint64_t id,
                          const v1::ChannelTarget& target) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    waiting_.insert(id);
    if (!channels_.contains(id))
      channels_[id] = {std::thread(&ChannelBridge::Serve, this, id, target), target.has_input()};
  };
  for (const uint64_t id : orders.channels()) answer(id, {});
  for (const v1::TargetedChannel& channel : orders.targeted())
    answer(channel.channel(), channel.target());
}

void ChannelBridge::Drain() {
  const absl::MutexLock lock(mutex_);
  draining_ = true;
  waiting_.clear();
  const auto all_done = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return std::ranges::all_of(
        channels_, [](const auto& pair) { return pair.second.done || pair.second.is_input; });
  };
  mutex_.AwaitWithTimeout(absl::Condition(&all_done), kDrainTime);
}

void ChannelBridge::Serve(uint64_t id, const v1::ChannelTarget& target) {
  const bool has_target = target.kind_case() != v1::ChannelTarget::KIND_NOT_SET;
  Fd job;
  if (Await(id, [&] {
        return has_target ? targets_->IsReady() : static_cast<bool>(job = Connect(socket_));
      })) {
    const auto channel = std::make_shared<ClientChannel>(id, link_->AnswerChannel());
    has_target ? targets_->Serve(target, channel) : channel->Splice(job);
  }
  const absl::MutexLock lock(mutex_);
  channels_.at(id).done = true;
}

bool ChannelBridge::Await(uint64_t id, absl::FunctionRef<bool()> is_ready) {
  const auto withdrawn = [&]()
                             ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !waiting_.contains(id); };
  while (!is_ready()) {
    const absl::MutexLock lock(mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&withdrawn), kConnectInterval)) return false;
  }
  return true;
}

}  // namespace trainshed::worker
