#include "worker/reach/piped_input.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace trainshed::worker {
namespace {

// Nothing announces that a pipe has been emptied, so it is looked at: soon, and then less often.
constexpr absl::Duration kFirstLook = absl::Microseconds(100);
constexpr absl::Duration kSlowestLook = absl::Milliseconds(50);

}  // namespace

absl::StatusOr<std::unique_ptr<PipedInput>> PipedInput::Open(std::optional<JobFolders> folders) {
  ASSIGN_OR_RETURN(Pipe pipe, MakePipe());
  fcntl(pipe.writer.get(), F_SETFL, O_NONBLOCK);
  std::unique_ptr<PipedInput> input(new PipedInput(std::move(pipe), std::move(folders)));
  if (input->folders_) RETURN_IF_ERROR(input->LoadKept());
  input->thread_ = std::thread(&PipedInput::Run, input.get());
  return input;
}

PipedInput::~PipedInput() {
  {
    const absl::MutexLock lock(mutex_);
    closing_ = true;
  }
  doorbell_.Ring();
  if (thread_.joinable()) thread_.join();
}

absl::Status PipedInput::LoadKept() {
  const absl::MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(kept_, OpenFile(folders_->piped_input(), O_RDWR | O_CREAT | O_NOFOLLOW));
  ASSIGN_OR_RETURN(arrived_, FileSize(kept_));
  if (arrived_ > kMostKeptInput) {
    return absl::FailedPreconditionError("an earlier attempt was piped more input than is kept");
  }
  // The mark has the size, as a loss of power may have spared it and not the input.
  ended_ = ReadFile(folders_->piped_input_ended()).value_or("") == absl::StrCat(arrived_);
  return absl::OkStatus();
}

Bytes PipedInput::Unread() const {
  int count = 0;
  ioctl(reader(), FIONREAD, &count);
  return count;
}

Bytes PipedInput::ReadSoFar() const {
  const absl::MutexLock lock(mutex_);
  return written_ - Unread();
}

bool PipedInput::is_kept() const {
  const absl::MutexLock lock(mutex_);
  return static_cast<bool>(kept_);
}

bool PipedInput::is_forsaken() const {
  const absl::MutexLock lock(mutex_);
  return client_ == nullptr && !ended_ && written_ == arrived_ && Unread() == 0;
}

void PipedInput::Attach(std::shared_ptr<ClientChannel> client) {
  const absl::MutexLock lock(mutex_);
  client_ = std::move(client);
  asked_ = false;
  doorbell_.Ring();
}

void PipedInput::Detach(const ClientChannel* client) {
  const absl::MutexLock lock(mutex_);
  if (client_.get() == client) client_.reset();
}

void PipedInput::Take(const v1::AnswerChannelResponse& message) {
  const absl::MutexLock lock(mutex_);
  // Only what was asked for, so that no client can fill this process's memory.
  if (!message.event().has_input_offset() || message.event().input_offset() != arrived_ ||
      written_ < arrived_ || ended_)
    return;
  waiting_ = message.data();
  ended_ = message.event().input_ends();
  if (kept_) Keep(waiting_);
  arrived_ += std::ssize(waiting_);
  asked_ = false;
  doorbell_.Ring();
}

void PipedInput::Keep(std::string_view piece) {
  const Bytes size = arrived_ + std::ssize(piece);
  if (size <= kMostKeptInput && WriteAt(kept_, arrived_, piece).ok()) {
    if (ended_) WriteFile(folders_->piped_input_ended(), absl::StrCat(size)).IgnoreError();
    return;
  }
  // An empty file of too large a size tells the next attempt, even if this worker is lost.
  for (const Bytes length : {Bytes{0}, kMostKeptInput + 1}) {
    if (ftruncate(kept_.get(), length) != 0) break;
  }
  kept_.Close();
}

void PipedInput::Fill() {
  while (written_ < arrived_) {
    if (waiting_.empty())
      waiting_ = ReadAt(kept_, written_, std::min(arrived_ - written_, MiB(1))).value_or("");
    const ssize_t count = write(pipe_.writer.get(), waiting_.data(), waiting_.size());
    if (count <= 0) return;
    waiting_.erase(0, count);
    written_ += count;
  }
  if (ended_) pipe_.writer.Close();
}

void PipedInput::Run() {
  for (absl::Duration pause = kFirstLook;; pause = std::min(2 * pause, kSlowestLook)) {
    std::array<pollfd, 1> room = {{{.fd = -1, .events = POLLOUT}}};
    std::shared_ptr<ClientChannel> to_ask;
    v1::ChannelEvent question;
    bool must_look = false;
    {
      const absl::MutexLock lock(mutex_);
      if (closing_) return;
      const Bytes before = written_;
      Fill();
      if (written_ > before) pause = kFirstLook;
      if (!waiting_.empty()) room[0].fd = pipe_.writer.get();
      const bool may_ask = written_ == arrived_ && !ended_ && !asked_ && client_ != nullptr;
      must_look = may_ask && Unread() > 0;
      if (may_ask && !must_look) {
        asked_ = true;
        to_ask = client_;
        question.set_input_read(written_);
        question.set_wants_input(true);
      }
    }
    if (to_ask != nullptr) std::exchange(to_ask, nullptr)->Send("", question);
    doorbell_.Wait(must_look ? pause : absl::InfiniteDuration(), absl::MakeSpan(room));
  }
}

}  // namespace trainshed::worker
