#include "worker/process/process_tree.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <map>
#include <ranges>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/file.h"

namespace trainshed::worker {
namespace {

constexpr absl::Duration kRediscovery = absl::Milliseconds(200);

// The latest PID that the kernel gave out. While it stands still, nothing has forked.
std::string LastPid() {
  const std::string load = ReadFile("/proc/loadavg").value_or("");
  return load.substr(load.rfind(' ') + 1);
}

// Finds a process's children, through its threads' lists if the kernel has them.
class ChildFinder {
 public:
  ChildFinder() {
    static const bool has_lists = Exists("/proc/thread-self/children");
    if (has_lists) return;
    scanned_.emplace();
    for (const pid_t pid : ListAllProcesses()) {
      if (const auto process = ReadProcess(pid)) (*scanned_)[process->parent].push_back(pid);
    }
  }

  std::vector<pid_t> ChildrenOf(pid_t parent) {
    if (scanned_) return (*scanned_)[parent];
    std::vector<pid_t> children;
    const auto threads = ListFolder(absl::StrCat("/proc/", parent, "/task"));
    for (const std::string& thread : threads.value_or(std::vector<std::string>())) {
      const std::string list = ReadProcFile(parent, absl::StrCat("task/", thread, "/children"));
      for (const std::string_view word : absl::StrSplit(list, ' ', absl::SkipWhitespace())) {
        if (pid_t child = 0; absl::SimpleAtoi(word, &child)) children.push_back(child);
      }
    }
    return children;
  }

 private:
  std::optional<std::map<pid_t, std::vector<pid_t>>> scanned_;
};

}  // namespace

ProcessTree::ProcessTree() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

const std::vector<ProcessInfo>& ProcessTree::Refresh() {
  std::erase_if(processes_, [this](ProcessInfo& known) {
    std::optional<ProcessInfo> now = ReadProcess(known.id.pid);
    if (!now || now->id != known.id || now->dead) {
      guests_.erase(known.id.pid);
      return true;
    }
    known = *std::move(now);
    return false;
  });
  if (const std::string last_pid = LastPid(); std::exchange(last_pid_, last_pid) != last_pid ||
                                              MonotonicNow() > discovered_ + kRediscovery) {
    Discover();
  }
  return processes_;
}

// It only adds: a kernel's list can skip a child while another is ending.
void ProcessTree::Discover() {
  discovered_ = MonotonicNow();
  std::set<pid_t> members = {getpid()};
  for (const ProcessInfo& process : processes_) members.insert(process.id.pid);
  ChildFinder finder;
  const auto add_children = [&](pid_t parent) {
    for (const pid_t child : finder.ChildrenOf(parent)) {
      if (members.contains(child)) continue;
      std::optional<ProcessInfo> process = ReadProcess(child);
      if (!process || process->dead || !members.contains(process->parent)) continue;
      if (onlookers_.contains(process->id)) continue;
      if (IsGuest(*process)) guests_[child] = process->id;
      members.insert(child);
      processes_.push_back(*std::move(process));
    }
  };
  add_children(getpid());
  // NOLINTNEXTLINE(modernize-loop-convert): the list grows on the way.
  for (size_t i = 0; i < processes_.size(); ++i) add_children(processes_[i].id.pid);
}

bool ProcessTree::IsGuest(const ProcessInfo& process) {
  if (!had_guests_ || process.parent != getpid()) return guests_.contains(process.parent);
  // An orphan may have lost its parent before either was seen.
  return guest_children_.erase(process.id.pid) > 0 ||
         absl::StrContains('\0' + ReadProcFile(process.id.pid, "environ"),
                           '\0' + std::string(kGuestVariable) + "=");
}

std::vector<ProcessInfo> ProcessTree::OwnProcesses() const {
  std::vector<ProcessInfo> own = processes_;
  std::erase_if(own, [&](const ProcessInfo& process) { return guests_.contains(process.id.pid); });
  return own;
}

bool ProcessTree::KillGuests() const {
  for (const auto& [pid, id] : guests_) SignalProcess(id, SIGKILL);
  return has_guests();
}

bool ProcessTree::Reap(absl::FunctionRef<void(pid_t, int)> on_ended) {
  while (true) {
    int status = 0;
    const pid_t pid = waitpid(-1, &status, WNOHANG | __WALL);
    if (pid <= 0) return pid == 0 || errno != ECHILD;
    on_ended(pid, status);
  }
}

void ProcessTree::Freeze() {
  for (bool found_more = true; found_more; Refresh()) {
    found_more = false;
    for (const ProcessInfo& process : processes_) {
      if (process.stopped) continue;
      // Also one that was frozen before, since anyone may have continued it.
      SignalProcess(process.id, SIGSTOP);
      if (frozen_.insert(process.id).second) found_more = true;
    }
  }
}

void ProcessTree::Thaw() {
  // Children first, so that no parent wakes to find one stopped.
  for (const ProcessInfo& process : std::views::reverse(processes_)) {
    if (frozen_.contains(process.id)) SignalProcess(process.id, SIGCONT);
  }
  frozen_.clear();
}

void ProcessTree::Kill() {
  // Those that are known go first, since they may be allocating flat out.
  for (const ProcessInfo& process : processes_) SignalProcess(process.id, SIGKILL);
  const size_t known = processes_.size();
  Discover();
  for (const ProcessInfo& process : processes_ | std::views::drop(known)) {
    SignalProcess(process.id, SIGKILL);
  }
  Refresh();
}

}  // namespace trainshed::worker
