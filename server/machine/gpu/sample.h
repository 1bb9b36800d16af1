// What a GPU looks like from outside, at one moment.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/units.h"

namespace trainshed::server {

enum class GpuVendor { kNvidia, kAmd };

struct GpuProcess {
  // 0 unless it is proven to be a process of our PID namespace that uses the GPU. A number from
  // another namespace may also be that of an unrelated process here.
  pid_t pid = 0;
  // Printable, and never empty.
  std::string name;
  // Unknown is never 0.
  std::optional<Bytes> bytes;
  // It has lately run kernels. False for all if the driver does not say whose the load is.
  bool computing = false;
};

struct GpuSample {
  // "GPU-" and the UUID, as CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES take it.
  std::string id;
  GpuVendor vendor = GpuVendor::kNvidia;
  // What those variables call it otherwise; for NVIDIA, with CUDA_DEVICE_ORDER=PCI_BUS_ID.
  int number = 0;
  std::string model;
  // The version of NVIDIA's driver.
  std::string driver;
  // Less what the driver reserves. 0 if its memory cannot be measured.
  Bytes total = 0;
  // Agrees with `processes`, even while they allocate and free.
  std::optional<Bytes> used;
  std::optional<int> utilization_percent;
  bool display = false;
  // The driver lets only one process at a time use it.
  bool single_process = false;
  // Every process has a PID and a size, and together they explain nearly all of `used`.
  bool itemized = false;
  // Compute and graphics, each once.
  std::vector<GpuProcess> processes;
  // Why the GPU is out of service, or empty. With trouble, the figures above may be missing.
  std::string trouble;
  // MonotonicNow() before the reading began.
  absl::Time taken;
};

// How far the listing of this host's GPUs has got.
struct GpuDiscovery {
  // A driver has yet to give its first answer for some GPU.
  bool pending = false;
  // Why a driver has not shown its GPUs, or one of them. Else empty.
  std::string trouble;
};

// One thing that can be measured on this host, or why it cannot.
struct GpuProtection {
  std::string name;
  bool active = false;
  std::string detail;
};

}  // namespace trainshed::server
