#include "base/process.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <charconv>
#include <csignal>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/file.h"

namespace trainshed {
namespace {

bool CanLimitLocks() {
  static const bool can = [] {
    rlimit limit{};
    return getrlimit(RLIMIT_LOCKS, &limit) == 0 && setrlimit(RLIMIT_LOCKS, &limit) == 0;
  }();
  return can;
}

}  // namespace

std::optional<ProcessInfo> ReadProcess(pid_t pid) {
  const std::string stat = ReadProcFile(pid, "stat");
  // The name may hold spaces and brackets of its own.
  const size_t open = stat.find('(');
  const size_t close = stat.rfind(") ");
  if (open == std::string::npos || close == std::string::npos) return std::nullopt;
  const std::vector<std::string_view> fields =
      absl::StrSplit(std::string_view(stat).substr(close + 2), ' ');
  if (fields.size() < 20) return std::nullopt;
  // Numbered as in proc_pid_stat(5).
  const auto field = [&](size_t number) {
    int64_t value = 0;
    return absl::SimpleAtoi(fields[number - 3], &value) ? value : 0;
  };
  const std::string_view state = fields[0];
  return ProcessInfo{
      .id = {pid, static_cast<uint64_t>(field(22))},
      .parent = static_cast<pid_t>(field(4)),
      .name = stat.substr(open + 1, close - open - 1),
      .dead = (state == "Z" || state == "X") && field(20) <= 1,
      .stopped = state == "T" || state == "t",
      .working = state == "R" || state == "D",
      .page_faults = field(10),
      .cpu_time =
          absl::Seconds(field(14) + field(15) + field(16) + field(17)) / sysconf(_SC_CLK_TCK),
      .own_cpu_time = absl::Seconds(field(14) + field(15)) / sysconf(_SC_CLK_TCK),
  };
}

std::vector<pid_t> ListAllProcesses() {
  std::vector<pid_t> pids;
  for (const std::string& name : ListFolder("/proc").value_or(std::vector<std::string>())) {
    if (pid_t pid = 0; absl::SimpleAtoi(name, &pid)) pids.push_back(pid);
  }
  return pids;
}

std::string ReadProcFile(pid_t pid, std::string_view name) {
  return ReadFile(absl::StrCat("/proc/", pid, "/", name)).value_or("");
}

std::string_view FindField(std::string_view text, std::string_view name) {
  for (size_t at = text.find(name); at != std::string_view::npos; at = text.find(name, at + 1)) {
    const std::string_view rest = text.substr(at + name.size());
    if ((at == 0 || text[at - 1] == '\n') && (rest.starts_with(':') || rest.starts_with(' '))) {
      return absl::StripAsciiWhitespace(rest.substr(1, rest.find('\n') - 1));
    }
  }
  return {};
}

std::optional<int64_t> FindNumber(std::string_view text, std::string_view name) {
  const std::string_view value = FindField(text, name);
  int64_t number = 0;
  if (std::from_chars(value.begin(), value.end(), number).ec != std::errc()) return std::nullopt;
  return value.ends_with(" kB") ? KiB(number) : number;
}

Bytes AnonymousMemory(std::string_view status) {
  return FindNumber(status, "RssAnon").value_or(FindNumber(status, "VmRSS").value_or(0));
}

void SignalProcess(ProcessId process, int signal) {
  constexpr int kPidfdSendSignal = 424;  // Linux 5.1 and 5.3, newer than our headers.
  constexpr int kPidfdOpen = 434;
  // The descriptor pins the process, so the check that follows cannot go stale.
  const Fd pidfd(static_cast<int>(syscall(kPidfdOpen, process.pid, 0)));
  const std::optional<ProcessInfo> found = ReadProcess(process.pid);
  if (!found || found->id != process) return;
  if (pidfd) {
    syscall(kPidfdSendSignal, pidfd.get(), signal, nullptr, 0);
  } else {
    kill(process.pid, signal);
  }
}

absl::Status MarkThisProcess(uint64_t marker) {
  const auto resource = CanLimitLocks() ? RLIMIT_LOCKS : RLIMIT_RSS;
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = marker;
  return setrlimit(resource, &limit) == 0 ? absl::OkStatus() : ErrnoError("set a resource limit");
}

std::optional<uint64_t> ReadMarker(pid_t pid) {
  // Unlike prlimit, the file can be read for any user's process.
  if (CanLimitLocks()) return FindNumber(ReadProcFile(pid, "limits"), "Max file locks");
  rlimit limit{};
  if (prlimit(pid, RLIMIT_RSS, nullptr, &limit) != 0) return std::nullopt;
  return limit.rlim_cur;
}

bool IsInsideJob() { return ReadMarker(getpid()).value_or(0) >> 61 == 1; }

std::string BootId() {
  return std::string(
      absl::StripAsciiWhitespace(ReadFile("/proc/sys/kernel/random/boot_id").value_or("")));
}

int UsableCpus() {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

absl::Time MonotonicNow() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return absl::TimeFromTimespec(now);
}

}  // namespace trainshed
