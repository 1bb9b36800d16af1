// One GPU, as its vendor's driver shows it.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "server/machine/gpu/report.h"

namespace trainshed::server {

struct ListedProcess {
  // Perhaps of another namespace. 0 if the driver withholds it.
  pid_t pid = 0;
  std::optional<Bytes> bytes;
  // It was found in our own /proc, so the PID needs no proof.
  bool local = false;
};

// The two parts are read one after the other, so they may disagree.
struct MemoryUse {
  Bytes used = 0;
  std::vector<ListedProcess> processes;
};

inline Bytes Unexplained(const MemoryUse& use) {
  Bytes rest = use.used;
  for (const ListedProcess& process : use.processes) rest -= process.bytes.value_or(0);
  return rest;
}

// Any call may hang or crash.
class Device {
 public:
  virtual ~Device() = default;

  // Fills in all but the use of memory. What it has filled in before an error stands.
  virtual absl::Status Describe(ProbeReport& report) = 0;
  // Only after a description without trouble.
  virtual absl::StatusOr<MemoryUse> Measure() = 0;
  // The processes that have lately run kernels, by the PIDs that Measure gives. Empty if unknown.
  virtual std::set<pid_t> Computing() { return {}; }
  // The name of the device file that every process in the driver's list keeps open.
  virtual std::string_view device_file() const = 0;
};

// A listing has the keys that open the devices.
absl::StatusOr<ProbeReport> ListNvidiaGpus();
absl::StatusOr<std::unique_ptr<Device>> OpenNvidiaGpu(const std::string& key);

absl::StatusOr<ProbeReport> ListAmdGpus(const Path& sysfs);
absl::StatusOr<std::unique_ptr<Device>> OpenAmdGpu(const Path& sysfs, const std::string& key);

inline constexpr std::string_view kIntegratedTrouble =
    "it is an integrated GPU, whose use of the host's memory cannot be measured";

}  // namespace trainshed::server
