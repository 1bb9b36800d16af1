// trainshed-worker: the server starts it, and it forks a worker for each attempt of a job. In a
// pod it is one worker.
//
// A worker is two processes, both subreapers, so that whichever is killed the other ends the job.
// The first, the warden, does nothing else. Its child, the supervisor, does all the work.
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <set>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/pod_layout.h"
#include "base/spool_layout.h"
#include "base/status_macros.h"
#include "worker/factory.h"
#include "worker/notify.h"
#include "worker/pod/entry.h"
#include "worker/pod/inject.h"
#include "worker/process/process_tree.h"
#include "worker/supervisor.h"

namespace trainshed::worker {
namespace {

absl::Status TakeOverSpool(const Path& spool) {
  uint64_t marker = 0;
  if (!absl::SimpleAtoi(ReadFile(spool / spool::kMarkerFile).value_or(""), &marker)) {
    return absl::FailedPreconditionError("the spool folder has no marker");
  }
  if (const absl::Status marked = MarkThisProcess(marker); !marked.ok()) {
    LOG(WARNING) << "a job would outlive the loss of both of its worker's processes: "
                 << marked.message();
  }
  return absl::OkStatus();
}

void SetUpSignals() {
  // A job that writes to a full disk or a closed pipe must not take its worker with it.
  for (const int ignored : {SIGPIPE, SIGXFSZ}) signal(ignored, SIG_IGN);
  sigset_t children;
  sigemptyset(&children);
  sigaddset(&children, SIGCHLD);
  pthread_sigmask(SIG_BLOCK, &children, nullptr);
}

// The assignment that this process was given by a variable or in a pod's Secret. Else an empty one.
v1::Assignment ReadOwnAssignment(bool in_pod) {
  std::string bytes;
  if (in_pod) bytes = ReadFile(Path(pod::kSecretFolder) / spool::kAssignmentFile).value_or("");
  if (const char* encoded = std::getenv(spool::kNotifyVariable); !in_pod && encoded != nullptr)
    absl::Base64Unescape(encoded, &bytes);
  v1::Assignment assignment;
  (void)assignment.ParseFromString(bytes);
  return assignment;
}

absl::Status Run(const std::set<std::string_view>& flags) {
  if (flags.contains(pod::kInjectFlag)) {
    return Inject(pod::kOwnFolder, {.trainer = flags.contains(pod::kWithTrainerFlag),
                                    .uv = flags.contains(pod::kWithUvFlag)});
  }
  const bool in_pod = flags.contains(pod::kRunFlag);
  if (in_pod || flags.contains(spool::kNotifyFlag)) {
    if (const v1::Assignment own = ReadOwnAssignment(in_pod); own.has_notification())
      return Notify(own);
  }
  if (in_pod) {
    RETURN_IF_ERROR(EnterPod());
  } else if (struct stat input{}; fstat(STDIN_FILENO, &input) != 0 || !S_ISSOCK(input.st_mode)) {
    return absl::FailedPreconditionError("only trainshed-server starts this program");
  } else if (!ForkWorkers()) {
    return absl::OkStatus();
  }
  const Path spool = absl::StrCat("/proc/self/fd/", spool::kFolderDescriptor);
  RETURN_IF_ERROR(TakeOverSpool(spool));
  SetUpSignals();
  // With it, gRPC would tear down its threads around the fork of the job.
  unsetenv("GRPC_ENABLE_FORK_SUPPORT");
  ProcessTree tree;
  ASSIGN_OR_RETURN(Pipe lifeline, MakePipe());
  const pid_t supervisor = fork();
  if (supervisor < 0) return ErrnoError("fork");
  if (supervisor == 0) {
    lifeline.writer.Close();
    Supervise(spool, lifeline.reader);
  }
  if (in_pod) ForwardEviction(lifeline.writer);
  int ending = 0;
  while (waitpid(supervisor, &ending, 0) < 0 && errno == EINTR) {
  }
  while (ProcessTree::Reap([](pid_t, int) {})) {
    tree.Kill();
    absl::SleepFor(absl::Milliseconds(5));
  }
  // Kubernetes passes on the last words of a container only if it fails.
  if (in_pod && ending != 0) return absl::InternalError("its supervisor did not finish");
  // The next job waits for this hangup, which an exit gives only after all its tidying up.
  close(spool::kAliveDescriptor);
  std::_Exit(EXIT_SUCCESS);
}

}  // namespace
}  // namespace trainshed::worker

int main(int count, char** arguments) {
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kWarning);
  const absl::Status status = trainshed::worker::Run({arguments + 1, arguments + count});
  if (status.ok()) return EXIT_SUCCESS;
  trainshed::WriteAll(STDERR_FILENO, absl::StrCat("trainshed-worker: ", status.message(), "\n"))
      .IgnoreError();
  return EXIT_FAILURE;
}
