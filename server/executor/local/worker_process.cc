#include "server/executor/local/worker_process.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/process.h"
#include "base/spool_layout.h"
#include "base/status_macros.h"

namespace trainshed::server {

absl::Status WorkerProcess::MakeSpool(const Path& spool, uint64_t marker) {
  RETURN_IF_ERROR(MakeFolders(spool));
  const Path fifo = spool / spool::kAliveFile;
  if (mkfifo(fifo.c_str(), 0600) != 0) return ErrnoError("make", fifo);
  return WriteFile(spool / spool::kMarkerFile, absl::StrCat(marker));
}

absl::StatusOr<WorkerProcess> WorkerProcess::Adopt(const Path& spool) {
  ASSIGN_OR_RETURN(Fd alive, OpenFile(spool / spool::kAliveFile, O_RDONLY | O_NONBLOCK));
  return WorkerProcess(std::move(alive));
}

absl::StatusOr<WorkerProcess> WorkerProcess::Spawn(WorkerFactory& factory, const Path& spool) {
  ASSIGN_OR_RETURN(WorkerProcess worker, Adopt(spool));
  ASSIGN_OR_RETURN(Pipe input, MakePipe());
  ForkRequest request{.input = std::move(input.reader)};
  ASSIGN_OR_RETURN(request.alive, OpenFile(spool / spool::kAliveFile, O_WRONLY));
  // The folder is renamed while the worker starts, so it gets a descriptor rather than a path.
  ASSIGN_OR_RETURN(request.folder, OpenFile(spool, O_RDONLY | O_DIRECTORY));
  RETURN_IF_ERROR(factory.Make(request));
  worker.input_ = std::move(input.writer);
  return worker;
}

void WorkerProcess::Go() {
  // If the worker has died, the hangup says so.
  WriteAll(input_.get(), "\n").IgnoreError();
  input_.Close();
}

bool WorkerProcess::Alive() const {
  // Only read() can tell that a FIFO had no writer when it was opened.
  char ignored = 0;
  return read(alive_.get(), &ignored, 1) != 0;
}

std::optional<uint64_t> MarkerOf(const Path& spool) {
  uint64_t marker = 0;
  const bool read = absl::SimpleAtoi(ReadFile(spool / spool::kMarkerFile).value_or(""), &marker);
  return read ? std::optional(marker) : std::nullopt;
}

int KillMarkedProcesses(const Path& spool) {
  const std::optional<uint64_t> marker = MarkerOf(spool);
  if (!marker) return 0;
  int alive = 0;
  for (const pid_t pid : ListAllProcesses()) {
    // Identified before its marker is read, so that the signal cannot reach a successor.
    const std::optional<ProcessInfo> process = ReadProcess(pid);
    if (!process || process->dead || ReadMarker(pid) != marker) continue;
    SignalProcess(process->id, SIGKILL);
    if (kill(pid, 0) == 0) ++alive;  // One that took another user's rights is beyond us.
  }
  return alive;
}

}  // namespace trainshed::server
