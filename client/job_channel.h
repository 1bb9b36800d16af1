#pragma once

#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "base/rpc/channel.h"
#include "trainshed/v1/channel_service.pb.h"

namespace trainshed {

// A client's end of one channel to a job; see channel_service.proto. One thread may send while
// another receives, and any may cancel at any time.
class JobChannel {
 public:
  // `connection` must outlive this object.
  explicit JobChannel(const Connection* connection);
  ~JobChannel();

  // Waits until the job has been reached. Call it once.
  absl::Status Open(std::string_view job, const v1::ChannelTarget& target);

  // Each is false once the channel has ended.
  bool Receive(v1::OpenChannelResponse& message);
  bool Send(std::string_view data, const v1::ChannelEvent& event = {});
  void CloseSending();
  void Cancel();

  // Why it ended. For after Receive has failed, and the last Send has returned.
  absl::Status Finish();

 private:
  struct Call;
  const std::unique_ptr<Call> call_;
};

}  // namespace trainshed
