#include "worker/reach/guests.h"

#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "worker/tracer/layout.h"

namespace trainshed::worker {
namespace {

std::string ShellOf(const std::map<std::string, std::string>& environment) {
  const auto named = environment.find("SHELL");
  if (named != environment.end() && access(named->second.c_str(), X_OK) == 0) return named->second;
  return access("/bin/bash", X_OK) == 0 ? "/bin/bash" : "/bin/sh";
}

absl::Status NotRunning() { return absl::FailedPreconditionError("the job's command has ended"); }

}  // namespace

void Guests::Open(const Invocation& invocation, LaunchOptions options, ProcessTree* tree,
                  const Doorbell* bell) {
  environment_ = invocation.environment;
  environment_[kGuestVariable] = "1";
  // Without its table the tracer does nothing, so what a guest reads and writes is not taken for
  // the job's. The others describe the terminal that the job was started from.
  for (const char* name : {tracer::kTableVariable, "COLUMNS", "LINES", "TQDM_NCOLS", "TQDM_NROWS"})
    environment_.erase(name);
  options_ = std::move(options);
  tree_ = tree;
  const absl::MutexLock lock(mutex_);
  bell_ = bell;
  watcher_ = std::this_thread::get_id();
}

void Guests::Serve() {
  std::deque<std::function<void()>> tasks;
  {
    const absl::MutexLock lock(mutex_);
    tasks.swap(tasks_);
  }
  for (const auto& task : tasks) task();
}

bool Guests::OnEnded(pid_t pid, int status) {
  constexpr int kSignalBase = 128;
  const auto ending = endings_.extract(pid);
  if (!ending) return false;
  const int code = WIFSIGNALED(status) ? kSignalBase + WTERMSIG(status) : WEXITSTATUS(status);
  WriteAll(ending.mapped().get(), std::string(1, static_cast<char>(code))).IgnoreError();
  return true;
}

void Guests::Close() {
  {
    const absl::MutexLock lock(mutex_);
    bell_ = nullptr;
  }
  Serve();
}

bool Guests::is_open() const {
  const absl::MutexLock lock(mutex_);
  return bell_ != nullptr;
}

absl::Status Guests::Run(const std::function<absl::Status()>& task) {
  std::packaged_task<absl::Status()> packaged([&] { return is_open() ? task() : NotRunning(); });
  std::future<absl::Status> outcome = packaged.get_future();
  bool is_watcher = false;
  {
    const absl::MutexLock lock(mutex_);
    if (bell_ == nullptr) return NotRunning();
    tasks_.emplace_back(
        [shared = std::make_shared<decltype(packaged)>(std::move(packaged))] { (*shared)(); });
    is_watcher = watcher_ == std::this_thread::get_id();
    bell_->Ring();
  }
  if (is_watcher) Serve();
  return outcome.get();
}

absl::StatusOr<Guests::Guest> Guests::Start(std::vector<std::string> command, int input,
                                            bool on_terminal, const std::string& terminal_type) {
  Guest guest;
  RETURN_IF_ERROR(Run([&]() -> absl::Status {
    Invocation invocation{.command = std::move(command), .environment = environment_};
    if (invocation.command.empty()) invocation.command = {ShellOf(environment_)};
    if (!terminal_type.empty()) invocation.environment["TERM"] = terminal_type;
    LaunchOptions options = options_;
    options.input = input;
    options.on_terminal = on_terminal;
    ASSIGN_OR_RETURN(Pipe ending, MakePipe());
    ASSIGN_OR_RETURN(guest.launched, Launch(invocation, options));
    tree_->AddGuest(guest.launched.pid);
    endings_[guest.launched.pid] = std::move(ending.writer);
    guest.ending = std::move(ending.reader);
    return absl::OkStatus();
  }));
  return guest;
}

absl::StatusOr<Launched> Guests::StartOnlooker(std::vector<std::string> command) {
  Launched launched;
  RETURN_IF_ERROR(Run([&]() -> absl::Status {
    ASSIGN_OR_RETURN(launched, Launch({.command = std::move(command)},
                                      {.workdir = "/", .account = options_.account}));
    if (const std::optional<ProcessInfo> process = ReadProcess(launched.pid))
      tree_->AddOnlooker(process->id);
    return absl::OkStatus();
  }));
  return launched;
}

}  // namespace trainshed::worker
