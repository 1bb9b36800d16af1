#include "server/daemon.h"

#include <fcntl.h>
#include <malloc.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/home.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/store/layout.h"

namespace trainshed::server {
namespace {

constexpr Bytes kLargestLog = MiB(16);

absl::Status Redirect(const Path& file, int flags, std::initializer_list<int> descriptors) {
  ASSIGN_OR_RETURN(const Fd opened, OpenFile(file, flags));
  for (const int descriptor : descriptors) dup2(opened.get(), descriptor);
  return absl::OkStatus();
}

[[noreturn]] void AwaitReport(const Fd& pipe) {
  const std::string report = ReadAll(pipe).value_or("");
  WriteAll(STDERR_FILENO, report.empty()
                              ? "trainshed-server: it died while starting; see server.log "
                                "in the state folder\n"
                              : std::string_view(report).substr(1))
      .IgnoreError();
  _exit(report.empty() ? EXIT_FAILURE : report[0]);
}

}  // namespace

absl::StatusOr<Fd> StartAfresh() {
  CloseDescriptorsFrom(STDERR_FILENO + 1);
  // A closed standard descriptor would be taken by the next file to be opened.
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
      return ErrnoError("open", "/dev/null");
  }
  if (chdir("/") != 0) return ErrnoError("enter", "/");
  umask(077);
  // Each follower takes a descriptor.
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  // Any thread may fill the store's buffers, and each thread's heap would keep their size for good.
  mallopt(M_ARENA_MAX, 1);

  for (const int ignored : {SIGPIPE, SIGCHLD, SIGHUP, SIGXFSZ}) signal(ignored, SIG_IGN);
  sigset_t stops;
  sigemptyset(&stops);
  for (const int stop : {SIGTERM, SIGINT}) {
    signal(stop, SIG_DFL);
    sigaddset(&stops, stop);
  }
  pthread_sigmask(SIG_SETMASK, &stops, nullptr);
  Fd signals(signalfd(-1, &stops, SFD_CLOEXEC));
  if (!signals) return ErrnoError("watch signals");
  return signals;
}

void ShedStartersLimits() {
  for (const auto resource : {RLIMIT_CPU, RLIMIT_FSIZE, RLIMIT_DATA, RLIMIT_AS, RLIMIT_NPROC}) {
    rlimit limit{};
    getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
  }
  if (getpriority(PRIO_PROCESS, 0) > 0) setpriority(PRIO_PROCESS, 0, 0);
  if (std::getenv("SLURM_JOB_ID") != nullptr) return;
  cpu_set_t all;
  std::memset(&all, 0xff, sizeof all);
  sched_setaffinity(0, sizeof all, &all);
}

absl::StatusOr<Fd> LockHome(const Path& home) {
  RETURN_IF_ERROR(MakeFolders(home));
  struct stat info{};
  if (stat(home.c_str(), &info) != 0) return ErrnoError("inspect", home);
  if (info.st_uid != geteuid() || (info.st_mode & S_ISVTX) != 0) {
    return absl::PermissionDeniedError(absl::StrCat(
        "the state folder must be this user's alone, and ", Printable(home.native()), " is not"));
  }
  // Root's may have been opened for jobs under other accounts to pass through, and they still run.
  const mode_t allowed =
      geteuid() == 0 && Exists(Layout{home}.worker_socket().parent_path()) ? 0711 : 0700;
  if ((info.st_mode & 0777 & ~allowed) != 0 && chmod(home.c_str(), allowed) != 0) {
    return ErrnoError("protect", home);
  }

  ASSIGN_OR_RETURN(Fd lock, OpenFile(ServerLock(home), O_RDWR | O_CREAT));
  // A client takes the lock for an instant, to see whether a server has it.
  for (int tries = 0; flock(lock.get(), LOCK_EX | LOCK_NB) != 0; ++tries) {
    if (errno != EWOULDBLOCK) return ErrnoError("lock", ServerLock(home));
    if (tries == 10) {
      return absl::AlreadyExistsError("a server is already running in " + Printable(home.native()));
    }
    absl::SleepFor(absl::Milliseconds(10));
  }
  return lock;
}

absl::StatusOr<Starter> Starter::Detach() {
  ASSIGN_OR_RETURN(Pipe pipe, MakePipe());
  const pid_t child = fork();
  if (child < 0) return ErrnoError("fork");
  if (child > 0) {
    pipe.writer.Close();
    AwaitReport(pipe.reader);
  }
  setsid();
  RETURN_IF_ERROR(Redirect("/dev/null", O_RDWR, {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}));
  return Starter(std::move(pipe.writer));
}

void Starter::Report(int exit_code, std::string_view message) {
  if (!pipe_) return;
  WriteAll(pipe_.get(), static_cast<char>(exit_code) + std::string(message)).IgnoreError();
  pipe_.Close();
}

absl::Status LogTo(const Path& file) {
  std::error_code error;
  if (std::filesystem::file_size(file, error) > kLargestLog && !error) {
    std::filesystem::rename(file, file.native() + ".old", error);
  }
  return Redirect(file, O_WRONLY | O_CREAT | O_APPEND, {STDOUT_FILENO, STDERR_FILENO});
}

}  // namespace trainshed::server
