#include "server/machine/capped_child.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "base/file.h"
#include "base/process.h"
#include "base/spawn.h"
#include "base/status_macros.h"

namespace trainshed::server {
namespace {

constexpr int kMillisecondsBetweenSamples = 5;

Bytes MemoryOf(pid_t pid) {
  const std::string status = ReadProcFile(pid, "status");
  return AnonymousMemory(status) + FindNumber(status, "VmSwap").value_or(0);
}

}  // namespace

absl::StatusOr<std::string> RunCapped(std::vector<std::string> command,
                                      std::vector<std::string> environment, const ChildCaps& caps) {
  ASSIGN_OR_RETURN(Pipe pipe, MakePipe());
  ASSIGN_OR_RETURN(const pid_t pid, SpawnAs(std::move(command), std::move(environment),
                                            pipe.writer.get(), caps.account));
  pipe.writer.Close();
  const std::optional<ProcessInfo> child = ReadProcess(pid);
  const absl::Cleanup kill_child = [&] {
    if (child) SignalProcess(child->id, SIGKILL);
  };
  const absl::Time deadline = MonotonicNow() + caps.time;
  std::string output;
  while (MonotonicNow() < deadline) {
    pollfd readable{.fd = pipe.reader.get(), .events = POLLIN};
    if (poll(&readable, 1, kMillisecondsBetweenSamples) > 0) {
      std::array<char, 4096> piece{};
      const ssize_t count = read(readable.fd, piece.data(), piece.size());
      if (count == 0) return output;
      output.append(piece.data(), std::max<ssize_t>(count, 0));
    }
    if (std::ssize(output) > caps.output) {
      return absl::OutOfRangeError("printed more than " + FormatSize(caps.output));
    }
    if (MemoryOf(pid) > caps.memory) {
      return absl::OutOfRangeError("took more than " + FormatSize(caps.memory) + " of memory");
    }
  }
  return absl::OutOfRangeError("took more than " + trainshed::FormatDuration(caps.time));
}

}  // namespace trainshed::server
