#include "worker/factory.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "absl/synchronization/notification.h"
#include "base/digest.h"
#include "base/fork_request.h"
#include "base/spool_layout.h"

namespace trainshed::worker {
namespace {

// What each worker would otherwise do for itself, on its job's time.
void WarmUp() {
  Digest("");  // OpenSSL reads its settings, and loads its algorithms.
  // The first wait for an absl::Mutex times the CPU's clock, with sleeps.
  absl::Notification().WaitForNotificationWithTimeout(absl::Microseconds(1));
}

void TakeOn(ForkRequest request) {
  setsid();
  signal(SIGCHLD, SIG_DFL);
  // Out of the way first, since they may have come under the very numbers that they are to have.
  for (Fd* each : {&request.input, &request.alive, &request.folder}) {
    *each = Fd(fcntl(each->get(), F_DUPFD, spool::kFolderDescriptor + 1));
  }
  dup2(request.input.get(), STDIN_FILENO);
  dup2(request.alive.get(), spool::kAliveDescriptor);
  dup2(request.folder.get(), spool::kFolderDescriptor);
}

}  // namespace

bool ForkWorkers() {
  CloseDescriptorsFrom(STDERR_FILENO + 1);
  signal(SIGCHLD, SIG_IGN);
  WarmUp();
  while (std::optional<ForkRequest> request = ReceiveForkRequest(STDIN_FILENO)) {
    const pid_t child = fork();
    if (child == 0) {
      TakeOn(*std::move(request));
      return true;
    }
    const char error = static_cast<char>(child < 0 ? errno : 0);
    request.reset();
    if (write(STDIN_FILENO, &error, 1) != 1) break;
  }
  return false;
}

}  // namespace trainshed::worker
