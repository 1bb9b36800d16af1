#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "base/file.h"
#include "worker/link/server_link.h"

namespace trainshed::worker {

// The worker's end of one client's channel. One thread may read while any others send.
class ClientChannel {
 public:
  ClientChannel(uint64_t id, std::unique_ptr<AnswerCall> call) : id_(id), call_(std::move(call)) {}
  ~ClientChannel();

  // One of these two comes first.
  void Accept();
  void Refuse(const absl::Status& why);

  // Each is false once the client has gone.
  bool Read(v1::AnswerChannelResponse& message) { return call_->Read(message); }
  bool Send(std::string_view data, const v1::ChannelEvent& event = {});
  // Says that there is no more. Read then fails, once the client has had all that was sent.
  void Close();

  // Accepts, and joins the channel to a connected socket until both sides are done.
  void Splice(const Fd& socket);

 private:
  bool Write(const v1::AnswerChannelRequest& message);

  const uint64_t id_;
  const std::unique_ptr<AnswerCall> call_;
  absl::Mutex writing_;
};

}  // namespace trainshed::worker
