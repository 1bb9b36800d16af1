#include "server/machine/gpu/probe_process.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "base/spawn.h"
#include "base/status_macros.h"

namespace trainshed::server {

bool ProbeProcess::CanAsk(absl::Time now) const {
  return !busy_ && now >= retry_ && !(killed_ && socket_);
}

void ProbeProcess::Ask(absl::Time now) {
  asked_ = now;
  busy_ = true;
  allowed_ = socket_ ? patience_ : start_patience_;
  if (!socket_) spawned_ = Start();
  // If the probe has died, the hangup says so.
  if (socket_) send(socket_.get(), "\n", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

std::optional<ProbeReport> ProbeProcess::Collect(absl::Time now) {
  Receive();
  if (!busy_) return std::nullopt;
  std::optional<ProbeReport> report = TakeReport(received_);
  if (!report && socket_ && now < deadline()) return std::nullopt;
  busy_ = false;
  hung_ = !report && socket_;
  if (hung_) {
    report = {.error = absl::StrCat("the driver gave no answer in ",
                                    trainshed::FormatDuration(allowed_))};
  } else if (!report) {
    report = {.error = spawned_.ok() ? "the process that reads the driver crashed"
                                     : std::string(spawned_.message())};
  }
  if (report->error.empty()) {
    errors_in_a_row_ = 0;
  } else {
    Kill();
    // By default, from a quarter of a second up to about a minute.
    retry_ = now + patience_ / 20 * (1 << std::min(errors_in_a_row_++, 8));
  }
  return report;
}

absl::Time ProbeProcess::deadline() const {
  if (!busy_) return absl::InfiniteFuture();
  return socket_ ? asked_ + allowed_ : asked_;
}

void ProbeProcess::Kill() {
  if (socket_) SignalProcess(process_, SIGKILL);
  killed_ = true;
}

absl::Status ProbeProcess::Start() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return ErrnoError("make a socket");
  }
  Fd ours(ends[0]);
  const Fd theirs(ends[1]);

  // Some of the vendors' libraries print banners.
  ASSIGN_OR_RETURN(const pid_t pid,
                   Spawn(command_, {.input = theirs.get(), .output = StandardStreams::kNowhere}));
  process_ = ReadProcess(pid).value_or(ProcessInfo()).id;
  socket_ = std::move(ours);
  received_.clear();
  killed_ = false;
  return absl::OkStatus();
}

void ProbeProcess::Receive() {
  std::array<char, 4096> chunk{};
  while (socket_) {
    const ssize_t size = recv(socket_.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
    if (size > 0) {
      received_.append(chunk.data(), size);
    } else if (size < 0 && errno == EAGAIN) {
      return;
    } else {
      socket_.Close();
    }
  }
}

}  // namespace trainshed::server
