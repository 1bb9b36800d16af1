#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/file.h"
#include "server/machine/gpu/sample.h"

namespace trainshed::server {

// Finds out on which GPUs parking works, by parking and restoring a throw-away process on each. A
// success is kept for as long as the driver and Trainshed stay the same. Thread-safe.
class ParkTrials {
 public:
  // The most of a GPU that a trial takes, which jobs must not be given meanwhile.
  static constexpr Bytes kMemory = GiB(1);

  // `timeout` is for one parking or one restoring.
  ParkTrials(Path folder, absl::Duration timeout);

  // Begins the trials that are still to be made, on another thread. No job may be on these GPUs.
  void Begin(const std::vector<GpuSample>& gpus);
  bool IsUnderWay(const GpuSample& gpu) const;
  // Why no job on the GPU is parked, as a clause. Else empty.
  std::string ObstacleOn(const GpuSample& gpu) const;

 private:
  // The thread shares it, since a server that exits does not wait for a driver.
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace trainshed::server
