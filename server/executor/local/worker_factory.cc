#include "server/executor/local/worker_factory.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <vector>

#include "base/spawn.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::server {
namespace {

constexpr absl::Duration kLongestPatience = absl::Seconds(160);

}  // namespace

absl::Status WorkerFactory::Make(const ForkRequest& request) {
  if (!socket_ || !SendForkRequest(socket_.get(), request).ok()) {
    RETURN_IF_ERROR(Start());
    // If it has died already, the answer says so.
    SendForkRequest(socket_.get(), request).IgnoreError();
  }
  return AwaitAnswer();
}

absl::Status WorkerFactory::AwaitAnswer() {
  unsigned char error = 0;
  ssize_t size = 0;
  do {
    size = read(socket_.get(), &error, 1);
  } while (size < 0 && errno == EINTR);
  if (size == 1) {
    errno = error;
    return error == 0 ? absl::OkStatus() : ErrnoError("fork a worker");
  }
  const bool silent = size < 0 && errno == EAGAIN;
  if (process_) SignalProcess(process_->id, SIGKILL);
  socket_.Close();
  // It may only be slow to load, as under gVisor on a busy machine.
  if (silent) patience_ = std::min(2 * patience_, kLongestPatience);
  const std::string name = Printable(program_.native());
  return silent ? absl::UnavailableError(name + " does not answer")
                : absl::InternalError(name + " died before it could start a worker");
}

absl::Status WorkerFactory::Start() {
  socket_.Close();
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return ErrnoError("make a socket");
  }
  Fd own(ends[0]);
  const Fd other(ends[1]);
  const timeval limit = absl::ToTimeval(patience_);
  setsockopt(own.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);

  std::vector<std::string> variables = OwnEnvironment();
  // So that symbols are bound once, and not again in each worker. Jobs inherit no variable of it.
  variables.insert(variables.begin(), "LD_BIND_NOW=1");
  ASSIGN_OR_RETURN(const pid_t pid,
                   Spawn({program_.native()}, {.input = other.get()}, std::move(variables)));
  process_ = ReadProcess(pid);
  socket_ = std::move(own);
  return absl::OkStatus();
}

}  // namespace trainshed::server
