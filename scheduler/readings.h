// What the server measures of its machine, from outside the jobs.
#pragma once

#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/time/time.h"
#include "base/units.h"
#include "scheduler/job.h"

namespace trainshed::scheduler {

struct DeviceLimits {
  Bytes total = 0;
  // Never given to jobs.
  Bytes headroom = 0;
  // The operator's cap on all jobs together.
  Bytes limit = std::numeric_limits<Bytes>::max();
};

// One measurement of a device.
struct Reading {
  Bytes available = 0;
  // The other program that holds most, such as "firefox (pid 12, 9 GiB)". Empty if unknown.
  std::string largest_holder;
};

// One measurement of a GPU, from outside the jobs.
struct GpuReading {
  std::string id;
  DeviceKind kind = DeviceKind::kCuda;
  // What CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES calls it.
  int number = 0;
  DeviceLimits limits;
  bool display = false;
  // How many jobs may compute on it at once. Unset: as many as fit.
  std::optional<int> max_jobs;
  // When the reading began, on the scheduler's clock.
  absl::Time taken;
  // Why it cannot be used, or empty.
  std::string trouble;
  std::optional<Bytes> used;
  std::optional<int> utilization_percent;
  // What the driver attributes to each job's processes.
  std::map<JobId, Bytes> jobs;
  // How many processes of each job it lists.
  std::map<JobId, int> processes;
  // The jobs that are computing. Unset: the driver does not say whose the load is.
  std::optional<std::set<JobId>> computing;
  // What it attributes to processes that are known to be other programs.
  Bytes known_others = 0;
  // What it still attributes to processes that have ended, whose owners can no longer be told.
  Bytes ended = 0;
  // The driver accounts for every process, so a job that is not in `jobs` holds nothing.
  bool itemized = false;
  // The other program that holds most, as in Reading.
  std::string largest_holder;
  // Why no job's memory can be parked from it, as a clause. Else empty.
  std::string park_obstacle = "the server has not yet tried parking on its GPU";
};

// How far the server has got in finding the machine's GPUs.
struct GpuSearch {
  // A driver is installed, and has yet to give its first answer.
  bool pending = false;
  // Why the machine's GPUs, or some of them, are not among those that were found. Else empty.
  std::string trouble;
};

}  // namespace trainshed::scheduler
