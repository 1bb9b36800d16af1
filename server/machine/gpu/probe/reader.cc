#include "server/machine/gpu/probe/reader.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "server/machine/gpu/probe/open_files.h"

namespace trainshed::server {
namespace {

constexpr size_t kMaxMeasurements = 15;
constexpr Bytes kNoise = MiB(16);
// A driver's own tables belong to no process.
constexpr Bytes kMaxUnexplained = MiB(256);

// There the kernel's PIDs, which drivers give, are ours.
bool InFirstPidNamespace() {
  constexpr ino_t kFirst = 0xEFFFFFFC;  // PROC_PID_INIT_INO
  struct stat info{};
  return stat("/proc/self/ns/pid", &info) == 0 && info.st_ino == kFirst;
}

std::string NameOf(const ListedProcess& process, bool ours) {
  if (process.pid == 0) return "an unidentified process";
  if (!ours) return absl::StrCat("the driver's process ", process.pid);
  const std::optional<ProcessInfo> found = ReadProcess(process.pid);
  if (!found) return "a process that has ended";
  return found->name.empty() ? "an unnamed process" : found->name;
}

}  // namespace

ProbeReport DeviceReader::Read() {
  ProbeReport report;
  report.error = Fill(report).message();
  return report;
}

absl::Status DeviceReader::Fill(ProbeReport& report) {
  GpuSample& sample = report.sample;
  RETURN_IF_ERROR(device_->Describe(report));
  if (!sample.trouble.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const MemoryUse use, MeasureSteadily());
  sample.used = std::min(use.used, sample.total);
  if (Unexplained(use) > kMaxUnexplained) {
    report.gap = absl::StrCat("the driver names no process for ", FormatSize(Unexplained(use)));
  }
  Prove(use.processes);
  const std::set<pid_t> computing =
      sample.utilization_percent > 0 ? device_->Computing() : std::set<pid_t>();
  for (const ListedProcess& process : use.processes) {
    const bool ours = process.local || proven_.contains(process.pid);
    sample.processes.push_back({ours ? process.pid : 0, NameOf(process, ours), process.bytes,
                                computing.contains(process.pid)});
    if (!ours) report.gap = "the driver's PIDs cannot be matched with this PID namespace";
    if (!process.bytes) report.gap = "the driver does not say what each process holds";
  }
  sample.itemized = report.gap.empty();
  return absl::OkStatus();
}

// Memory that is allocated or freed in the middle of a measurement is in the total but not in the
// list, or the reverse. That would pass for another program's coming or going, so a change in what
// the list leaves unexplained is believed only if it lasts.
absl::StatusOr<MemoryUse> DeviceReader::MeasureSteadily() {
  std::vector<MemoryUse> measurements;
  while (measurements.size() < kMaxMeasurements) {
    ASSIGN_OR_RETURN(MemoryUse use, device_->Measure());
    if (std::abs(Unexplained(use) - unexplained_) <= kNoise) return use;
    measurements.push_back(std::move(use));
    absl::SleepFor(absl::Milliseconds(1));
  }
  std::ranges::sort(measurements, {}, Unexplained);
  const MemoryUse& median = measurements[kMaxMeasurements / 2];
  // A figure from unsteady measurements may be wrong, and must not vouch for later ones.
  if (Unexplained(measurements.back()) - Unexplained(measurements.front()) <= kNoise) {
    unexplained_ = Unexplained(median);
  }
  return median;
}

void DeviceReader::Prove(const std::vector<ListedProcess>& listed) {
  const bool first_namespace = InFirstPidNamespace();
  std::set<pid_t> proven;
  bool strangers = false;
  for (const ListedProcess& process : listed) {
    if (process.local || process.pid == 0) continue;
    if (proven_.contains(process.pid) ||
        HasDeviceOpen("/proc", process.pid, device_->device_file()).value_or(first_namespace)) {
      proven.insert(process.pid);
    } else {
      strangers = true;
    }
  }
  // Where the driver gives another namespace's PIDs, a match with one of ours is only chance.
  if (strangers && !first_namespace) proven.clear();
  proven_ = std::move(proven);
}

}  // namespace trainshed::server
