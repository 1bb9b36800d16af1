#include "worker/pod/entry.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/digest.h"
#include "base/job_folders.h"
#include "base/pod_layout.h"
#include "base/spool_layout.h"
#include "base/status_macros.h"

namespace trainshed::worker {
namespace {

volatile sig_atomic_t eviction_descriptor = -1;

// Leaves the file open for good, as `number`.
absl::Status Install(Fd file, int number) {
  // It may be that number already.
  const Fd aside(fcntl(file.get(), F_DUPFD_CLOEXEC, spool::kFolderDescriptor + 1));
  file.Close();
  return aside && dup2(aside.get(), number) == number ? absl::OkStatus() : ErrnoError("dup2");
}

// A pod that is deleted by force leaves the API before its processes end.
absl::StatusOr<Fd> LockJobFolder(bool is_first_rank) {
  ASSIGN_OR_RETURN(Fd lock, OpenFile(JobFolders{pod::kJobFolder}.lock(), O_RDWR | O_CREAT, 0666));
  // The other ranks wait for that one.
  if (!is_first_rank || flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  // Some volumes have no locks, and there Kubernetes' word must do.
  if (errno != EWOULDBLOCK) return lock;
  LOG(WARNING) << "waiting for an earlier attempt of the job to end";
  while (flock(lock.get(), LOCK_EX) != 0) {
    if (errno != EINTR) return ErrnoError("lock", pod::kJobFolder);
  }
  return lock;
}

}  // namespace

absl::Status EnterPod() {
  const Path folder = pod::kSpool;
  const char* index = std::getenv(pod::kRankVariable);
  const std::string rank = index == nullptr ? "0" : index;
  ASSIGN_OR_RETURN(const std::string assignment,
                   ReadFile(Path(pod::kSecretFolder) / pod::AssignmentFile(rank)));
  RETURN_IF_ERROR(MakeFolders(folder));
  RETURN_IF_ERROR(WriteFile(folder / spool::kAssignmentFile, assignment));
  // It names the claimant, so a second pod of the same attempt is refused.
  const uint64_t marker = std::stoull(RandomToken().substr(0, 15), nullptr, 16);
  RETURN_IF_ERROR(WriteFile(folder / spool::kMarkerFile, absl::StrCat(marker)));

  ASSIGN_OR_RETURN(Fd lock, LockJobFolder(rank == "0"));
  RETURN_IF_ERROR(Install(std::move(lock), spool::kAliveDescriptor));
  ASSIGN_OR_RETURN(Fd opened, OpenFile(folder, O_RDONLY | O_DIRECTORY));
  RETURN_IF_ERROR(Install(std::move(opened), spool::kFolderDescriptor));
  ASSIGN_OR_RETURN(Pipe go, MakePipe());
  RETURN_IF_ERROR(WriteAll(go.writer.get(), "g"));
  return Install(std::move(go.reader), STDIN_FILENO);
}

void ForwardEviction(const Fd& lifeline) {
  eviction_descriptor = lifeline.get();
  signal(SIGTERM, [](int) {
    const int saved = errno;
    [[maybe_unused]] const ssize_t written = write(eviction_descriptor, "e", 1);
    errno = saved;
  });
}

}  // namespace trainshed::worker
