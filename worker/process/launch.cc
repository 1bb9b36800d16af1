#include "worker/process/launch.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/spawn.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace trainshed::worker {
namespace {

// Where the child tells its parent what went wrong. A successful exec closes it.
constexpr int kReportDescriptor = 3;
// Plenty for data loaders, yet few enough for programs that close every descriptor in turn.
constexpr rlim_t kMostOpenFiles = 65536;

// A null-terminated array of C strings, as exec wants.
class StringArray {
 public:
  explicit StringArray(std::vector<std::string> strings)
      : strings_(std::move(strings)), pointers_(NullTerminated(strings_)) {}

  char** get() { return pointers_.data(); }

 private:
  std::vector<std::string> strings_;
  std::vector<char*> pointers_;
};

// All is made ready before the fork, since the child may share its parent's memory.
struct ChildPlan {
  StringArray arguments;
  StringArray environment;
  std::vector<std::string> places;
  mode_t umask;
  std::optional<Account> account;
  const v1::ProcessSettings* settings;
  bool on_terminal;
  // What its standard input, output and error become.
  std::array<int, 3> streams;
  Fd workdir;
  Fd cgroup_members;
  Fd input;
  Pipe output;
  Pipe errors;
  Pipe report;
};

struct Failure {
  bool at_exec = false;
  int error = 0;
};

[[noreturn]] void Fail(int descriptor, bool at_exec) {
  const Failure failure{at_exec, errno};
  [[maybe_unused]] const ssize_t written = write(descriptor, &failure, sizeof failure);
  _exit(failure.error == ENOENT ? 127 : 126);
}

void ApplySettings(const v1::ProcessSettings& settings) {
  for (const v1::ResourceLimit& wanted : settings.limits()) {
    const auto resource = static_cast<__rlimit_resource>(wanted.resource());
    // One of these two is the attempt's marker.
    if (resource == RLIMIT_LOCKS || resource == RLIMIT_RSS) continue;
    rlimit limit{wanted.soft(), wanted.hard()};
    if (setrlimit(resource, &limit) == 0 || getrlimit(resource, &limit) != 0) continue;
    limit.rlim_cur = std::min<rlim_t>(wanted.soft(), limit.rlim_max);
    setrlimit(resource, &limit);
  }
  setpriority(PRIO_PROCESS, 0, settings.nice());
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (const int cpu : settings.cpus()) CPU_SET(cpu, &cpus);
  sched_setaffinity(0, sizeof cpus, &cpus);
}

[[noreturn]] void BecomeJob(ChildPlan& plan) {
  setsid();
  umask(plan.umask);
  // The folder is entered with the account's rights, and the cgroup with root's.
  if (fchdir(plan.workdir.get()) != 0 || (plan.account && syscall(SYS_setresuid, -1, 0, -1) != 0) ||
      (plan.cgroup_members && write(plan.cgroup_members.get(), "0", 1) != 1)) {
    Fail(plan.report.writer.get(), /*at_exec=*/false);
  }
  // If the machine runs out of memory after all, the kernel should kill a job, not the desktop.
  if (const int score = open("/proc/self/oom_score_adj", O_WRONLY); score >= 0) {
    [[maybe_unused]] const ssize_t written = write(score, "800", 3);
  }
  if (plan.account && !BecomeAccount(*plan.account))
    Fail(plan.report.writer.get(), /*at_exec=*/false);
  // Last, since a change of account clears it.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    dup2(plan.streams[stream], stream);
  if (plan.on_terminal) ioctl(STDIN_FILENO, TIOCSCTTY, 0);
  dup3(plan.report.writer.get(), kReportDescriptor, O_CLOEXEC);
  CloseDescriptorsFrom(kReportDescriptor + 1);
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = std::min(files.rlim_cur, kMostOpenFiles);
  setrlimit(RLIMIT_NOFILE, &files);
  if (plan.settings != nullptr) ApplySettings(*plan.settings);

  // The system call, since glibc will not reset the two signals that its posix_spawn left ignored.
  const std::array<uint64_t, 4> default_action{};
  for (int number = 1; number < NSIG; ++number) {
    syscall(SYS_rt_sigaction, number, default_action.data(), nullptr, sizeof(uint64_t));
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  int error = ENOENT;
  for (const std::string& place : plan.places) {
    // With a '/' in the name it searches nothing, but still gives a bare script to the shell.
    execvpe(place.c_str(), plan.arguments.get(), plan.environment.get());
    const bool absent = errno == ENOENT || errno == ENOTDIR;
    if (!absent || plan.places.size() == 1) error = errno;
    if (!absent && errno != EACCES) break;
  }
  errno = error;
  Fail(kReportDescriptor, /*at_exec=*/true);
}

// The kernel takes the carriage return for part of the interpreter's name.
bool HasWindowsFirstLine(const Path& script) {
  const absl::StatusOr<Fd> file = OpenFile(script, O_RDONLY | O_NONBLOCK);
  const std::string head = file.ok() ? ReadAt(*file, 0, 256).value_or("") : "";
  return head.starts_with("#!") && head.substr(0, head.find('\n')).ends_with('\r');
}

// Copying the mappings of gRPC's libraries, only to drop them, would slow every start. But a
// child under another account must not share memory with a worker that can become root.
[[gnu::noinline]] pid_t Fork(ChildPlan& plan) {
  // NOLINTNEXTLINE(bugprone-unsafe-functions)
  const pid_t pid = plan.account ? fork() : vfork();
  if (pid == 0) BecomeJob(plan);
  return pid;
}

}  // namespace

std::vector<std::string> PlacesOf(const Invocation& invocation) {
  const std::string& program = invocation.command[0];
  if (absl::StrContains(program, '/')) return {program};
  std::vector<std::string> places;
  for (const std::string_view folder : absl::StrSplit(invocation.environment.at("PATH"), ':')) {
    places.push_back(absl::StrCat(folder.empty() ? "." : folder, "/", program));
  }
  return places;
}

absl::StatusOr<Launched> Launch(const Invocation& invocation, const LaunchOptions& options) {
  std::vector<std::string> variables;
  variables.reserve(invocation.environment.size());
  for (const auto& [name, value] : invocation.environment) {
    variables.push_back(absl::StrCat(name, "=", value));
  }
  ChildPlan plan{StringArray(invocation.command),
                 StringArray(std::move(variables)),
                 PlacesOf(invocation),
                 options.umask,
                 options.account,
                 options.settings,
                 options.on_terminal};
  ASSIGN_OR_RETURN(plan.workdir, OpenFile(options.workdir, O_PATH | O_DIRECTORY));
  if (!options.cgroup.empty()) {
    const RootRights rights;
    ASSIGN_OR_RETURN(plan.cgroup_members, OpenFile(options.cgroup / "cgroup.procs", O_WRONLY));
  }
  ASSIGN_OR_RETURN(plan.input, OpenFile("/dev/null", O_RDONLY));
  ASSIGN_OR_RETURN(plan.output, MakePipe());
  ASSIGN_OR_RETURN(plan.errors, MakePipe());
  ASSIGN_OR_RETURN(plan.report, MakePipe());
  plan.streams = {options.input < 0 ? plan.input.get() : options.input,
                  (options.all_to_errors ? plan.errors : plan.output).writer.get(),
                  plan.errors.writer.get()};
  if (options.on_terminal) plan.streams.fill(options.input);

  const pid_t pid = Fork(plan);
  if (pid < 0) return ErrnoError("fork");
  plan.report.writer.Close();
  if (const std::string report = ReadAll(plan.report.reader).value_or("");
      report.size() == sizeof(Failure)) {
    Failure failure;
    std::memcpy(&failure, report.data(), sizeof failure);
    const bool has_crlf =
        failure.error == ENOENT && HasWindowsFirstLine(options.workdir / invocation.command[0]);
    const std::string message = absl::StrCat(
        "cannot run '", Printable(invocation.command[0]), "'",
        failure.at_exec ? "" : " in its folder and cgroup", ": ",
        has_crlf ? "its first line ends in CRLF" : std::generic_category().message(failure.error),
        "\n");
    WriteAll(plan.streams[STDERR_FILENO], message).IgnoreError();
  }
  return Launched{pid, std::move(plan.output.reader), std::move(plan.errors.reader)};
}

}  // namespace trainshed::worker
