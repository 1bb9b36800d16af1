// The state of the host's pool, shared by its parts and by nothing else.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "scheduler/host/device.h"
#include "scheduler/readings.h"
#include "scheduler/state.h"

namespace trainshed::scheduler {

// A job whose peak has not risen for this long has stopped growing, for now.
inline constexpr absl::Duration kGrowthLull = absl::Seconds(3);

// What similar jobs, running or ended, have shown of their need for host memory.
struct SimilarSize {
  // The highest peak among those that have ended or have stopped growing.
  Bytes peak = 0;
  // That peak is likely to be the whole need, and not just a quiet start.
  bool proven = false;
  // One that has outgrown its budget and is still growing, if any.
  std::optional<JobId> growing;
};

struct Host {
  Host(State& scheduler_state, DeviceLimits limits);

  State& state;
  // Host memory, then the GPUs in the order in which they became known. None is ever removed.
  std::deque<Device> devices;
  GpuSearch gpu_search;

  Device& memory() { return devices.front(); }
  const Device& memory() const { return devices.front(); }
  // Makes the device known, if it is not.
  Device& DeviceFor(const std::string& id, DeviceKind kind);
  const Device& DeviceOf(const Share& share) const;
  Device& DeviceOf(const Share& share) { return DeviceFor(share.device, share.kind); }
  // A device on which the running job waits for memory, if any.
  const Device* PausedOn(const Job& job) const;

  // As in State, with what similar jobs that are running have shown.
  MemoryDemand GpuDemand(const Job& job, DeviceKind kind) const;
  // `key` is as in Tenant.
  SimilarSize SimilarSizeOf(const std::string& key) const;

  // Many jobs wait for a GPU, and attempts on this one keep ending.
  bool IsCrowded(const Device& gpu) const;
  // What a queued job could have of the device once every attempt that is likely to end has done
  // so.
  Bytes Obtainable(const Device& device, const Entry& waiting) const;
  // `range`, from the size that the demand's cap awaits, if the job can expect that of the device.
  BudgetRange HoldOut(BudgetRange range, const MemoryDemand& demand, const Device& device,
                      const Job& job) const;
  // How much more host memory the job's owner may have.
  Bytes QuotaRoom(const Job& job) const;

  void ChangeBudget(Device& device, Tenant& tenant, Bytes budget);
};

}  // namespace trainshed::scheduler
