// What the scheduler shows of its pool.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "scheduler/job.h"

namespace trainshed::scheduler {

// A device and the attempts that are charged to it, as in trainshed.v1.Device.
struct DeviceView {
  struct Charge {
    JobId job{};
    Bytes budget = 0;
    Bytes used = 0;
  };

  std::string id = kHost;
  DeviceKind kind = DeviceKind::kHost;
  // Empty where only the machine's probes know it.
  std::string model;
  Bytes total = 0;
  Bytes headroom = 0;
  Bytes others = 0;
  Bytes offered = 0;
  Bytes charged = 0;
  Bytes used = 0;
  std::vector<Charge> tenants;
  bool display = false;
  std::optional<int> utilization_percent;
  std::string out_of_service;
  bool use_unknown = false;
};

// What an attempt may allocate on one of its GPUs, as in trainshed.v1.GpuOrders.
struct GpuLimits {
  Bytes room = 0;
  Bytes ceiling = 0;
  std::optional<Bytes> measured;
  bool busy = false;
  std::optional<Bytes> trial_limit;
  int processes = 0;

  bool operator==(const GpuLimits&) const = default;
};

// One GPU of a live attempt.
struct GpuView {
  // These three are as in trainshed.v1.GpuGrant.
  int number = 0;
  Bytes total = 0;
  bool display = false;
  // How many GPUs of its kind the machine has, or 0 if that is not known.
  int of_its_kind = 0;
  Bytes used = 0;
  Bytes peak = 0;
  GpuLimits limits;
};

}  // namespace trainshed::scheduler
