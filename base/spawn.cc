#include "base/spawn.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <cerrno>
#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "base/file.h"
#include "base/status_macros.h"

namespace trainshed {

std::vector<std::string> OwnEnvironment() {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) variables.emplace_back(*entry);
  return variables;
}

std::vector<char*> NullTerminated(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

absl::StatusOr<pid_t> Spawn(std::vector<std::string> command, const StandardStreams& streams,
                            std::vector<std::string> environment) {
  posix_spawn_file_actions_t files;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&files);
  posix_spawnattr_init(&attributes);
  const absl::Cleanup release = [&] {
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
  };
  const auto connect = [&](int from, int stream) {
    if (from == StandardStreams::kNowhere) {
      posix_spawn_file_actions_addopen(&files, stream, "/dev/null", O_RDWR, 0);
    } else {
      posix_spawn_file_actions_adddup2(&files, from, stream);
    }
  };
  // Input goes last, since descriptor 0 may be the very one that is to take the output.
  connect(streams.errors, STDERR_FILENO);
  connect(streams.output, STDOUT_FILENO);
  connect(streams.input, STDIN_FILENO);

  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  pid_t child = 0;
  errno = posix_spawnp(&child, command.front().c_str(), &files, &attributes,
                       NullTerminated(command).data(), NullTerminated(environment).data());
  if (errno != 0) return ErrnoError("run", command.front());
  return child;
}

// Forks, since posix_spawn cannot change the account.
absl::StatusOr<pid_t> SpawnAs(std::vector<std::string> command,
                              std::vector<std::string> environment, int output,
                              const std::optional<Account>& account) {
  const std::vector<char*> arguments = NullTerminated(command);
  const std::vector<char*> variables = NullTerminated(environment);
  ASSIGN_OR_RETURN(const Fd input, OpenFile("/dev/null", O_RDONLY));
  ASSIGN_OR_RETURN(Pipe report, MakePipe());
  const pid_t pid = fork();
  if (pid < 0) return ErrnoError("fork");
  if (pid == 0) {
    setsid();
    dup2(input.get(), STDIN_FILENO);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    // RocksDB and gRPC may have opened descriptors that would survive the exec.
    const int reporter = dup3(report.writer.get(), STDERR_FILENO + 1, O_CLOEXEC);
    CloseDescriptorsFrom(STDERR_FILENO + 2);
    if (!account || BecomeAccount(*account))
      execve(arguments[0], arguments.data(), variables.data());
    const char error = static_cast<char>(errno);
    [[maybe_unused]] const ssize_t written = write(reporter, &error, 1);
    _exit(EXIT_FAILURE);
  }
  report.writer.Close();
  const std::string error = ReadAll(report.reader).value_or("");
  if (error.empty()) return pid;
  errno = static_cast<unsigned char>(error[0]);
  return ErrnoError("run", command.front());
}

absl::StatusOr<std::string> OutputOf(std::vector<std::string> command) {
  ASSIGN_OR_RETURN(Pipe output, MakePipe());
  ASSIGN_OR_RETURN(const pid_t child,
                   Spawn(std::move(command),
                         {.output = output.writer.get(), .errors = StandardStreams::kNowhere}));
  output.writer.Close();
  absl::StatusOr<std::string> text = ReadAll(output.reader);
  waitpid(child, nullptr, 0);
  return text;
}

}  // namespace trainshed
