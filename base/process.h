// Processes, as /proc shows them.
#pragma once

#include <sys/types.h>

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/units.h"

namespace trainshed {

// A PID may be used again; with its start time it names one process for a whole boot.
struct ProcessId {
  pid_t pid = 0;
  uint64_t start_ticks = 0;

  auto operator<=>(const ProcessId&) const = default;
};

struct ProcessInfo {
  ProcessId id;
  pid_t parent = 0;
  std::string name;
  // Every thread has ended, and the memory is free.
  bool dead = false;
  // Stopped by a signal or a debugger.
  bool stopped = false;
  // Its first thread is computing, or waiting for a CPU or a disk.
  bool working = false;
  int64_t page_faults = 0;
  // Its own, and that of the children it has waited for.
  absl::Duration cpu_time;
  absl::Duration own_cpu_time;
};

// Nothing if the process is gone.
std::optional<ProcessInfo> ReadProcess(pid_t pid);
std::vector<pid_t> ListAllProcesses();

// The text of /proc/PID/NAME, or empty if it cannot be read.
std::string ReadProcFile(pid_t pid, std::string_view name);

// From text made of lines like "Name: value" or "name value": the value, or empty.
std::string_view FindField(std::string_view text, std::string_view name);
// The same as a number, in bytes where the line says kB.
std::optional<int64_t> FindNumber(std::string_view text, std::string_view name);

// From the text of /proc/PID/status: the resident memory that no file backs. Where the kernel does
// not tell the kinds apart, as under gVisor, it is all that is resident.
Bytes AnonymousMemory(std::string_view status);

// Does nothing if the process is gone, even if its PID is in use again.
void SignalProcess(ProcessId process, int signal);

// A marker is a number that every descendant of a process inherits. It is kept as the soft
// RLIMIT_LOCKS, which Linux no longer enforces. Unlike a variable, that survives `env -i` and
// programs that overwrite their environment to retitle themselves. gVisor refuses that limit, so
// there it is RLIMIT_RSS, which is not enforced either.
absl::Status MarkThisProcess(uint64_t marker);
std::optional<uint64_t> ReadMarker(pid_t pid);
// Whether this process has the marker of some server's job: 62 bits, with the top one set.
bool IsInsideJob();

// Differs after every restart of the machine.
std::string BootId();

// How many CPUs this process may run on.
int UsableCpus();

// The time since some fixed moment. Unlike the wall clock it never jumps, and it stands still while
// the machine sleeps.
absl::Time MonotonicNow();

}  // namespace trainshed
