#include "client/private_server.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "base/home.h"
#include "base/process.h"
#include "base/spawn.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/endpoint.h"

namespace trainshed {
namespace {

// How long to wait for a server that holds the lock to start listening, or to finish exiting.
constexpr absl::Duration kLockHolderPatience = absl::Minutes(1);
constexpr Bytes kMaxStartOutput = KiB(64);

struct Exit {
  int wait_status = 0;
  std::string output;

  bool HasCode(int code) const {
    return WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == code;
  }
};

std::vector<std::string> ServerEnvironment(const Path& home) {
  std::vector<std::string> variables = OwnEnvironment();
  std::erase_if(variables, [](const std::string& variable) {
    return variable.starts_with("TRAINSHED_HOME=") || variable.starts_with("TRAINSHED_TOKEN=");
  });
  variables.push_back("TRAINSHED_HOME=" + home.native());
  return variables;
}

absl::StatusOr<Exit> RunToExit(const std::vector<std::string>& command,
                               std::vector<std::string> environment) {
  // A file, unlike a pipe, needs no reader and no end-of-file from the child's descendants.
  const Fd output(memfd_create("server-output", MFD_CLOEXEC));
  if (!output) return ErrnoError("make a file in memory");
  ASSIGN_OR_RETURN(
      const pid_t child,
      Spawn(command, {.output = output.get(), .errors = output.get()}, std::move(environment)));
  Exit exit;
  while (waitpid(child, &exit.wait_status, 0) < 0) {
    if (errno != EINTR) return ErrnoError("wait for", command.front());
  }
  ASSIGN_OR_RETURN(exit.output, ReadAt(output, 0, kMaxStartOutput));
  return exit;
}

absl::Status StartFailure(const Exit& exit, const Path& home) {
  std::string why(absl::StripPrefix(absl::StripAsciiWhitespace(exit.output), "trainshed-server: "));
  if (why.empty()) {
    why = absl::StrCat(WIFSIGNALED(exit.wait_status)
                           ? "it died of " + SignalName(WTERMSIG(exit.wait_status))
                           : absl::StrCat("it exited with status ", WEXITSTATUS(exit.wait_status)),
                       "; see ", Printable(ServerLog(home).native()));
  }
  return absl::FailedPreconditionError("cannot start the server: " + why);
}

absl::StatusOr<Fd> TakeStartLock(const Path& home) {
  const Path path = home / "start.lock";
  ASSIGN_OR_RETURN(Fd lock, OpenFile(path, O_RDWR | O_CREAT));
  while (flock(lock.get(), LOCK_EX) != 0) {
    if (errno != EINTR) return ErrnoError("lock", path);
  }
  return lock;
}

}  // namespace

absl::StatusOr<ServerStart> StartServer(const Path& home, const std::vector<std::string>& flags) {
  ASSIGN_OR_RETURN(bool listening, IsListening(ServerSocket(home)));
  if (listening) return ServerStart{};
  ASSIGN_OR_RETURN(const Path program, SiblingProgram("trainshed-server"));
  std::vector<std::string> command = {program.native(), "--detach"};
  command.insert(command.end(), flags.begin(), flags.end());

  RETURN_IF_ERROR(MakeFolders(home, 0700));
  ASSIGN_OR_RETURN(const Fd lock, TakeStartLock(home));
  const absl::Time deadline = MonotonicNow() + kLockHolderPatience;
  for (bool is_first = true; MonotonicNow() < deadline; is_first = false) {
    ASSIGN_OR_RETURN(listening, IsListening(ServerSocket(home)));
    if (listening) return ServerStart{};
    // The lock may be held on another machine, which the server itself can tell.
    if (is_first || !IsServerAlive(home)) {
      ASSIGN_OR_RETURN(Exit exit, RunToExit(command, ServerEnvironment(home)));
      if (exit.HasCode(0)) return ServerStart{.started = true, .output = std::move(exit.output)};
      if (!exit.HasCode(kExitAlreadyRunning)) return StartFailure(exit, home);
    }
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::FailedPreconditionError(
      absl::StrCat("a server has held ", Printable(ServerLock(home).native()), " for ",
                   trainshed::FormatDuration(kLockHolderPatience), " without listening; see ",
                   Printable(ServerLog(home).native())));
}

absl::Status EnsureServer(const Path& home) {
  return StartServer(home, {"--saved-settings"}).status();
}

absl::StatusOr<std::string> ServerProgramHelp() {
  ASSIGN_OR_RETURN(const Path program, SiblingProgram("trainshed-server"));
  ASSIGN_OR_RETURN(Exit exit, RunToExit({program.native(), "--help"}, {}));
  return std::move(exit.output);
}

bool IsServerAlive(const Path& home) {
  const absl::StatusOr<Fd> lock = OpenFile(ServerLock(home), O_RDONLY);
  return lock.ok() && flock(lock->get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

bool HasServerCrashed(const Path& home) {
  // In this order: a server that is stopping still has its socket, until just before it exits.
  return !IsServerAlive(home) && Exists(ServerSocket(home));
}

}  // namespace trainshed
