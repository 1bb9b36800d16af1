// The truth of a simulation: what the store would hold, and what the jobs and the machine really
// do. It is kept from the scheduler's actions alone.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "scheduler/cluster/cluster_pool.h"
#include "scheduler/scheduler.h"

namespace trainshed::scheduler::simulation {

enum class Setting { kHost, kHostWithGpus, kCluster };

inline constexpr DeviceLimits kHostLimits{.total = GiB(18), .headroom = GiB(2)};
inline constexpr Bytes kGpuHeadroom = MiB(256);
inline constexpr ClusterLimits kCluster{.first_memory = GiB(2),
                                        .max_memory = GiB(16),
                                        .gpu_kind = DeviceKind::kCuda,
                                        .gpu_memory = GiB(16),
                                        .shares_gpus = true,
                                        .max_pending = 2};
// The cluster's nodes together, and the largest of them: a larger pod is never placed.
inline constexpr Bytes kAllNodes = GiB(32);
inline constexpr Bytes kLargestNode = GiB(12);
inline constexpr int kCpus = 8;
inline constexpr int kMaxRunning = 12;
inline constexpr absl::Duration kPauseLimit = absl::Minutes(10);
// What a job that leaks would use by its end.
inline constexpr Bytes kBoundless = GiB(1 << 10);

struct SimulatedJob {
  Job stored;
  // What it uses once it is under way, on the host and on each of its GPUs.
  Bytes host_need = 0;
  Bytes gpu_need = 0;
  // How many CPUs it keeps busy.
  double cpu_demand = 0;
  // It never ends by itself; and it then uses no CPU.
  bool endless = false;
  bool idle = false;
  bool cancel_requested = false;
  // How many of its attempts ended while they were making way.
  int times_preempted = 0;
  // It runs on demand, and a client has asked for it since its last attempt.
  bool wanted = true;
  // Since when it has been queued although there was room for it.
  std::optional<absl::Time> fits_since;

  struct Run {
    int64_t start_number = 0;
    // It has a node, or needs none.
    bool placed = true;
    // So many more steps of work pass before it grows.
    int64_t quiet_steps = 0;
    absl::Time last_step;
    absl::Duration run_time;
    bool has_checkpoint = false;
    Bytes used = 0;
    Bytes gpu_used = 0;
    // An allocation has waited for a GPU budget of this size, since this time.
    Bytes gpu_wanted = 0;
    absl::Time gpu_wait_start;
    // `gpu_used` is in host memory.
    bool parked = false;
    // The driver hangs until then, and has failed afterwards.
    std::optional<absl::Time> hang_end;
    std::string park_obstacle;
    // The latest report that this scheduler has had.
    UsageReported told;
  };
  Run run;

  bool running() const { return stored.attempt.has_value(); }
  const Attempt& attempt() const { return stored.attempt.value(); }
  Bytes HeldOn(size_t share) const {
    if (share == 0) return run.used + (run.parked ? attempt().parked_size() : 0);
    return run.parked ? 0 : run.gpu_used;
  }
  // What the scheduler knows of HeldOn(0).
  Bytes KnownHostUse() const {
    return run.told.used + (attempt().IsAt(ParkStep::kParked) ? attempt().parked_size() : 0);
  }
  bool leaks() const { return host_need == kBoundless || gpu_need == kBoundless; }
  // A job that has stood still must tell of its pause anew.
  void ForgetPauses() {
    run.told.paused_at = 0;
    run.told.gpus.clear();
  }
  // As far as the scheduler has been told. Share 0 is host memory.
  bool KnownPausedOn(size_t share) const {
    if (stored.IsFrozen() || share >= attempt().held().size()) return false;
    const Bytes budget = attempt().shares[share].budget;
    if (share == 0) return run.told.paused_at == budget;
    return share <= run.told.gpus.size() && run.told.gpus[share - 1].wanted > budget;
  }
};

// Host memory or a GPU.
struct SimulatedDevice {
  DeviceLimits limits;
  // What other programs hold.
  Bytes others = 0;
  bool can_park = false;
};

struct World {
  Setting setting = Setting::kHost;
  absl::Time now = absl::UnixEpoch();
  // By ID. A cluster has none.
  std::map<std::string, SimulatedDevice> devices;
  std::map<JobId, SimulatedJob> jobs;
  std::map<JobId, Ending> ended;
  std::map<std::string, Profile> profiles;
  std::map<std::string, Quota> quotas;
  bool draining = false;

  // The sum of `measure(job, share)` over every share of the device.
  template <typename Measure>
  Bytes SumOn(const std::string& device, Measure measure) const {
    Bytes sum = 0;
    for (const auto& [id, job] : jobs) {
      for (size_t share = 0; job.running() && share < job.attempt().held().size(); ++share) {
        if (job.attempt().shares[share].device == device) sum += measure(job, share);
      }
    }
    return sum;
  }

  Bytes InUse(const std::string& device) const {
    return devices.at(device).others +
           SumOn(device, [](const SimulatedJob& job, size_t share) { return job.HeldOn(share); });
  }
};

}  // namespace trainshed::scheduler::simulation
