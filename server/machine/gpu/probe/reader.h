#pragma once

#include <memory>
#include <set>

#include "server/machine/gpu/probe/device.h"

namespace trainshed::server {

// Turns what a driver says into a reading that can be trusted.
class DeviceReader {
 public:
  explicit DeviceReader(std::unique_ptr<Device> device) : device_(std::move(device)) {}

  ProbeReport Read();

 private:
  absl::Status Fill(ProbeReport& report);
  absl::StatusOr<MemoryUse> MeasureSteadily();
  void Prove(const std::vector<ListedProcess>& listed);

  std::unique_ptr<Device> device_;
  // What the listed processes left unexplained, when that was last steady.
  Bytes unexplained_ = 0;
  // The listed PIDs that are ours. One stays so while it is listed, even as its process dies.
  std::set<pid_t> proven_;
};

}  // namespace trainshed::server
