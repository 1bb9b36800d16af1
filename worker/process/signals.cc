#include "worker/process/signals.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <ranges>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/file.h"

namespace trainshed::worker {
namespace {

constexpr std::array kShells = {"sh",  "bash", "dash",    "ash", "zsh",
                                "ksh", "fish", "busybox", "time"};
constexpr std::array kFilters = {"tee",  "cat",  "ts", "sed",  "awk", "gawk",
                                 "mawk", "grep", "tr", "gzip", "zstd"};
constexpr size_t kMostStacks = 8;
constexpr absl::Duration kTimeToPrint = absl::Seconds(1);

// A script's process is named after the script, so only the program tells what runs it.
std::string ProgramOf(const ProcessInfo& process) {
  std::error_code ignored;
  return std::filesystem::read_symlink(absl::StrCat("/proc/", process.id.pid, "/exe"), ignored)
      .filename();
}

// The pipe that one of its descriptors is, or empty.
std::string PipeOf(const ProcessInfo& process, int descriptor) {
  std::error_code ignored;
  const std::string target = std::filesystem::read_symlink(
      absl::StrCat("/proc/", process.id.pid, "/fd/", descriptor), ignored);
  return target.starts_with("pipe:") ? target : "";
}

// Whether it stands behind another process in a pipeline. A filter ends by itself once that has.
bool ReadsFromAnother(const ProcessInfo& process, const ProcessTree& tree) {
  const std::string input = PipeOf(process, STDIN_FILENO);
  if (input.empty()) return false;
  return std::ranges::count(kFilters, process.name) > 0 ||
         std::ranges::any_of(tree.processes(), [&](const ProcessInfo& other) {
           return PipeOf(other, STDOUT_FILENO) == input || PipeOf(other, STDERR_FILENO) == input;
         });
}

bool IsPythonThatCatches(const ProcessInfo& process, int signal) {
  const std::string status = ReadProcFile(process.id.pid, "status");
  uint64_t caught = 0;
  return IsPython(process) && absl::SimpleHexAtoi(FindField(status, "SigCgt"), &caught) &&
         (caught >> (signal - 1) & 1) != 0;
}

bool IsAlive(ProcessId id) {
  const std::optional<ProcessInfo> process = ReadProcess(id.pid);
  return process && process->id == id && !process->dead;
}

}  // namespace

bool IsPython(const ProcessInfo& process) {
  return absl::StrContains(ProgramOf(process), "python");
}

void PoliteStop::Ask(const ProcessTree& tree) {
  if (!present_) {
    present_.emplace();
    for (const ProcessInfo& process : tree.processes()) present_->insert(process.id);
  }
  std::set<pid_t> silent_parents = {getpid()};
  std::vector<ProcessId> targets;
  for (const ProcessInfo& process : tree.processes()) {
    if (!silent_parents.contains(process.parent)) continue;
    if (std::ranges::count(kShells, ProgramOf(process)) > 0) silent_parents.insert(process.id.pid);
    // Not what a shell starts after it was asked: that is its own cleaning up.
    const bool is_cleanup = !present_->contains(process.id) && process.parent != getpid();
    if (!asked_.contains(process.id) && !is_cleanup && !ReadsFromAnother(process, tree)) {
      targets.push_back(process.id);
    }
  }
  for (const ProcessId id : targets) {
    asked_.insert(id);
    SignalProcess(id, SIGTERM);
    SignalProcess(id, SIGCONT);
  }
}

bool NudgePythons(const ProcessTree& tree) {
  bool any = false;
  for (const ProcessInfo& process : tree.processes()) {
    if (!IsPythonThatCatches(process, SIGURG)) continue;
    SignalProcess(process.id, SIGURG);
    any = true;
  }
  return any;
}

void PrintPythonStacks(ProcessTree& tree) {
  tree.Freeze();
  std::vector<ProcessId> pythons;
  for (const ProcessInfo& process : tree.OwnProcesses()) {
    if (pythons.size() < kMostStacks && IsPythonThatCatches(process, SIGABRT))
      pythons.push_back(process.id);
  }
  // Children first: when a parent dies, some die with it.
  for (const ProcessId id : std::views::reverse(pythons)) {
    const rlimit no_core{};
    prlimit(id.pid, RLIMIT_CORE, &no_core, nullptr);
    SignalProcess(id, SIGABRT);
    SignalProcess(id, SIGCONT);
    const absl::Time limit = MonotonicNow() + kTimeToPrint;
    while (IsAlive(id) && MonotonicNow() < limit) absl::SleepFor(absl::Milliseconds(2));
  }
}

}  // namespace trainshed::worker
