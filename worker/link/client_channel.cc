#include "worker/link/client_channel.h"

#include <sys/socket.h>
#include <unistd.h>

#include <string>
#include <thread>

#include "base/text.h"

namespace trainshed::worker {

ClientChannel::~ClientChannel() {
  // The server ends the call once it has passed everything on.
  for (v1::AnswerChannelResponse unwanted; Read(unwanted);) {
  }
  call_->Finish().IgnoreError();  // The client hears of it from the server.
}

bool ClientChannel::Write(const v1::AnswerChannelRequest& message) {
  const absl::MutexLock lock(writing_);
  return call_->Write(message);
}

void ClientChannel::Accept() {
  v1::AnswerChannelRequest message;
  message.set_channel(id_);
  Write(message);
}

void ClientChannel::Refuse(const absl::Status& why) {
  v1::AnswerChannelRequest message;
  message.set_channel(id_);
  message.set_refusal(Printable(why.message()));
  Write(message);
}

bool ClientChannel::Send(std::string_view data, const v1::ChannelEvent& event) {
  v1::AnswerChannelRequest message;
  message.set_data(data);
  if (event.ByteSizeLong() > 0) *message.mutable_event() = event;
  return Write(message);
}

void ClientChannel::Close() {
  v1::AnswerChannelRequest message;
  message.set_closed(true);
  Write(message);
}

void ClientChannel::Splice(const Fd& socket) {
  Accept();
  const std::jthread to_job([&] {
    for (v1::AnswerChannelResponse message; Read(message);) {
      // If the job has stopped reading, what it has written must still be passed on.
      WriteAll(socket.get(), message.data()).IgnoreError();
      if (message.closed()) shutdown(socket.get(), SHUT_WR);
    }
    shutdown(socket.get(), SHUT_RDWR);
  });
  std::string buffer(KiB(256), '\0');
  for (ssize_t size = 0;
       (size = TEMP_FAILURE_RETRY(read(socket.get(), buffer.data(), buffer.size()))) > 0;) {
    if (!Send(std::string_view(buffer.data(), size))) return;
  }
  Close();
}

}  // namespace trainshed::worker
