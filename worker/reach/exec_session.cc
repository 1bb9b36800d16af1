#include "worker/reach/exec_session.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <optional>
#include <thread>

#include "base/doorbell.h"
#include "base/status_macros.h"
#include "worker/reach/piped_input.h"
#include "worker/reach/terminal.h"

namespace trainshed::worker {
namespace {

// More than a pipe holds. What the command left in the background could write for ever.
constexpr int kMostFinalPieces = 32;

class ExecSession {
 public:
  explicit ExecSession(std::shared_ptr<ClientChannel> channel) : channel_(std::move(channel)) {}

  absl::Status Start(const v1::Exec& request, Guests& guests) {
    if (request.has_terminal()) {
      ASSIGN_OR_RETURN(terminal_, Terminal::Open(request.terminal()));
    } else if (request.piped_input()) {
      ASSIGN_OR_RETURN(input_, PipedInput::Open(std::nullopt));
    }
    const int input = terminal_ ? terminal_->device() : input_ ? input_->reader() : -1;
    ASSIGN_OR_RETURN(guest_, guests.Start({request.command().begin(), request.command().end()},
                                          input, terminal_.has_value(), request.terminal_type()));
    outputs_[0] = terminal_ ? terminal_->OpenScreen() : std::move(guest_.launched.output);
    outputs_[1] = std::move(guest_.launched.errors);
    for (const Fd& output : outputs_) fcntl(output.get(), F_SETFL, O_NONBLOCK);
    return absl::OkStatus();
  }

  void Run() {
    channel_->Accept();
    if (input_) input_->Attach(channel_);
    const std::jthread listener([this] { Listen(); });
    std::array<pollfd, 3> watched{};
    while (!client_gone_ && watched[2].revents == 0) {
      watched = {{{.fd = outputs_[0].get(), .events = POLLIN},
                  {.fd = outputs_[1].get(), .events = POLLIN},
                  {.fd = guest_.ending.get(), .events = POLLIN}}};
      doorbell_.Wait(absl::InfiniteDuration(), absl::MakeSpan(watched));
      for (size_t stream = 0; stream < outputs_.size(); ++stream) {
        if (watched[stream].revents != 0) Copy(stream);
      }
    }
    if (watched[2].revents != 0) return Finish();
    kill(-guest_.launched.pid, SIGHUP);
  }

 private:
  void Listen() {
    for (v1::AnswerChannelResponse message; channel_->Read(message);) {
      if (input_) input_->Take(message);
      if (terminal_ && message.event().has_resize()) terminal_->Resize(message.event().resize());
      if (terminal_) terminal_->Type(message.data());
    }
    client_gone_ = true;
    doorbell_.Ring();
  }

  // False if there was nothing.
  bool Copy(size_t stream) {
    const ssize_t size = read(outputs_[stream].get(), buffer_.data(), buffer_.size());
    if (size == 0 || (size < 0 && errno == EIO)) outputs_[stream].Close();
    v1::ChannelEvent event;
    event.set_errors(stream == 1);
    return size > 0 && channel_->Send(std::string_view(buffer_.data(), size), event);
  }

  void Finish() {
    for (size_t stream = 0; stream < outputs_.size(); ++stream) {
      for (int pieces = 0; pieces < kMostFinalPieces && Copy(stream);) ++pieces;
    }
    unsigned char status = 0;
    v1::ChannelEvent event;
    if (read(guest_.ending.get(), &status, 1) == 1) event.set_exit_status(status);
    if (input_) event.set_input_read(input_->ReadSoFar());
    channel_->Send("", event);
    channel_->Close();
  }

  const std::shared_ptr<ClientChannel> channel_;
  std::optional<Terminal> terminal_;
  std::unique_ptr<PipedInput> input_;
  Guests::Guest guest_;
  // Its standard output and error.
  std::array<Fd, 2> outputs_;
  std::string buffer_ = std::string(KiB(64), '\0');
  Doorbell doorbell_;
  std::atomic<bool> client_gone_ = false;
};

}  // namespace

absl::Status RunExecSession(const v1::Exec& request, Guests& guests,
                            const std::shared_ptr<ClientChannel>& channel) {
  ExecSession session(channel);
  RETURN_IF_ERROR(session.Start(request, guests));
  session.Run();
  return absl::OkStatus();
}

}  // namespace trainshed::worker
