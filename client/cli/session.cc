#include "client/cli/session.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cli/commands.h"
#include "client/cli/raw_terminal.h"

namespace trainshed {
namespace {

// Ctrl-], as in telnet.
constexpr char kDetachKey = 0x1d;
constexpr absl::Duration kTimeBeforeReopening = absl::Milliseconds(100);

class Session {
 public:
  Session(JobChannel& channel, OwnInput& input, Console& console)
      : channel_(channel), input_(input), console_(console) {}

  SessionEnd Run(bool on_terminal) {
    std::optional<RawTerminal> terminal;
    if (on_terminal) terminal.emplace(&console_, &bell_);
    std::thread sender(on_terminal ? &Session::SendKeys : &Session::SendInput, this);
    absl::Status writing;
    Bytes read = 0;
    for (v1::OpenChannelResponse message; channel_.Receive(message);) {
      const v1::ChannelEvent& event = message.event();
      if (writing.ok())
        writing =
            event.errors() ? console_.WriteErr(message.data()) : console_.WriteOut(message.data());
      if (!writing.ok()) channel_.Cancel();
      if (event.has_exit_status()) end_.exit_status = event.exit_status();
      if (event.has_input_read()) read = event.input_read();
      if (event.wants_input()) {
        wanted_ = read;
        bell_.Ring();
      }
    }
    over_ = true;
    bell_.Ring();
    sender.join();
    input_.TakeUpTo(read);
    end_.status.Update(writing);
    end_.status.Update(channel_.Finish());
    return end_;
  }

 private:
  void SendKeys() {
    std::string size_sent;
    for (std::array<char, KiB(4)> keys{}; !over_;) {
      v1::ChannelEvent event;
      *event.mutable_resize() = SizeOfOwnTerminal().value_or(v1::TerminalSize());
      if (const std::string size = event.SerializeAsString();
          std::exchange(size_sent, size) != size)
        channel_.Send("", event);
      std::array<pollfd, 1> keyboard = {{{.fd = STDIN_FILENO, .events = POLLIN}}};
      bell_.Wait(absl::InfiniteDuration(), absl::MakeSpan(keyboard));
      if (keyboard[0].revents == 0 || over_) continue;
      const ssize_t count = TEMP_FAILURE_RETRY(read(STDIN_FILENO, keys.data(), keys.size()));
      const std::string_view typed(keys.data(), std::max<ssize_t>(count, 0));
      // A terminal that is gone leaves the job running too.
      end_.detached = typed.empty() || typed.find(kDetachKey) != std::string_view::npos;
      if (end_.detached) return channel_.Cancel();
      channel_.Send(typed);
    }
  }

  void SendInput() {
    for (Bytes answered = -1; !over_;) {
      const Bytes wanted = wanted_;
      if (wanted == answered) {
        bell_.Wait(absl::InfiniteDuration());
        continue;
      }
      input_.TakeUpTo(wanted);
      const auto piece =
          wanted == input_.taken()
              ? input_.Peek(bell_)
              : absl::DataLossError("the input that an earlier attempt had read was lost with it");
      if (!piece.ok()) {
        end_.status = absl::DataLossError(piece.status().message());
        return channel_.Cancel();
      }
      if (!piece->has_value()) continue;
      v1::ChannelEvent event;
      event.set_input_offset(answered = wanted);
      event.set_input_ends((*piece)->is_last);
      channel_.Send((*piece)->data, event);
    }
  }

  JobChannel& channel_;
  OwnInput& input_;
  Console& console_;
  Doorbell bell_;
  // The offset of the piece that the worker has asked for.
  std::atomic<Bytes> wanted_ = -1;
  std::atomic<bool> over_ = false;
  SessionEnd end_;
};

}  // namespace

SessionEnd RunSession(JobChannel& channel, bool on_terminal, OwnInput& input, Console& console) {
  return Session(channel, input, console).Run(on_terminal);
}

JobInput::JobInput(const Client* client, const v1::Job& job, Console* console)
    : client_(*client), console_(*console) {
  if (job.spec().piped_input() || job.spec().has_terminal())
    thread_ = std::thread(&JobInput::Run, this, job.id(), job.spec().has_terminal());
}

void JobInput::Run(const std::string& job, bool on_terminal) {
  v1::ChannelTarget target;
  target.set_input(true);
  for (absl::Duration pause;; pause = kTimeBeforeReopening) {
    const std::shared_ptr<JobChannel> channel = client_.NewChannel();
    {
      const absl::MutexLock lock(mutex_);
      if (mutex_.AwaitWithTimeout(absl::Condition(&stopping_), pause)) return;
      channel_ = channel;
    }
    SessionEnd end{channel->Open(job, target)};
    if (end.status.ok()) end = RunSession(*channel, on_terminal, input_, console_);
    if (end.detached) {
      console_.Say(absl::StrCat("detached; job ", job, " goes on, and 'trainshed attach ", job,
                                "' returns to it"));
      std::_Exit(EXIT_SUCCESS);
    }
    if (absl::IsDataLoss(end.status)) {
      // It would wait for ever, or take part of its input for the whole.
      console_.Say(absl::StrCat(end.status.message(), ", so job ", job, " is cancelled"));
      client_.Cancel(job, /*force=*/false).IgnoreError();
      std::_Exit(kExitOwnFailure);
    }
    if (absl::IsFailedPrecondition(end.status)) return;
  }
}

void JobInput::Stop() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    if (channel_ != nullptr) channel_->Cancel();
  }
  if (thread_.joinable()) thread_.join();
}

void JobInput::Finish(const v1::Job& job) {
  const bool was_giving = thread_.joinable();
  Stop();
  for (const v1::Attempt& attempt : job.attempts()) {
    if (was_giving) input_.TakeUpTo(attempt.input_bytes());
  }
}

}  // namespace trainshed
