#pragma once

#include <algorithm>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "scheduler/host/ledger.h"
#include "scheduler/job.h"
#include "scheduler/readings.h"
#include "scheduler/state.h"

namespace trainshed::scheduler {

// What has been seen of one share of a live attempt. A new scheduler learns it again.
struct Usage {
  // What is in use, as the worker says.
  Bytes reported = 0;
  // What is in use, as the GPU's driver says. Unset: it does not say.
  std::optional<Bytes> measured;
  // On a GPU it is the worker's latest figure, which falls when a trial is given back.
  Bytes peak = 0;
  // The peak when it last rose by much, and since when it has stood still.
  Bytes plateau = 0;
  absl::Time plateau_since = absl::InfiniteFuture();
  bool settled = false;
  std::optional<absl::Time> paused_since;
  // It has come to the edge of a host budget, so its peak is no mere quiet start.
  bool outgrew = false;
  // These figures are of the programs that make its environment.
  bool preparing = false;

  // The rest is for GPUs. The first two are as in GpuUsage.
  Bytes wanted = 0;
  bool escaped = false;
  // The allocation that waits is to be refused.
  bool denied = false;
  // At some time the GPU had less than was promised.
  bool squeezed = false;
  // It is past trying out sizes: at some time, its peak has stood still for a while.
  bool at_work = false;
};

// A live attempt on a device. It points into the scheduler's state.
struct Tenant {
  Entry* entry = nullptr;
  Job* job = nullptr;
  // Its place in Attempt::shares.
  size_t index = 0;
  // As from ProfileKeyOf, for this device's memory.
  std::string profile_key;
  Usage usage;
  // Its budget when this scheduler first saw it.
  Bytes first_budget = 0;
  // It has not touched its GPU and is not expected to, so it takes no turn from jobs that do.
  bool bystander = false;

  JobId id() const { return job->id; }
  Attempt& attempt() const { return job->attempt.value(); }
  Share& share() const { return attempt().shares[index]; }
  // The most that it is known to need.
  Bytes Need() const { return std::max({usage.peak, usage.reported, usage.measured.value_or(0)}); }
  // Whether its budget may still change.
  bool Resizable() const {
    return MayGrow(share().source) && !attempt().stop && !attempt().parking;
  }
  // Its budget, and on the host the room for its parked GPU memory.
  Bytes Allowance() const { return share().budget + (index == 0 ? attempt().parked_size() : 0); }
  // Whether it is about to give all of its memory back.
  bool IsLeaving() const {
    return attempt().stop || (index > 0 && attempt().IsAt(ParkStep::kLeaving));
  }
  // Whether its peak has risen within the last `period`.
  bool RoseWithin(absl::Duration period, absl::Time now) const {
    return usage.plateau_since > now - period;
  }
};

// Host memory or a GPU: its ledger, who is on it, and whether it is fit for more.
class Device {
 public:
  Device(std::string id, DeviceKind kind, DeviceLimits limits);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  const std::string& id() const { return id_; }
  DeviceKind kind() const { return kind_; }
  bool is_gpu() const { return kind_ != DeviceKind::kHost; }
  // The ID as people see it, which for a GPU is cut short.
  std::string Name() const;
  // "host memory", or "memory on GPU-1a2b3c4d".
  std::string Memory() const;

  const Ledger& ledger() const { return ledger_; }
  // Oldest attempt first.
  const std::list<Tenant>& tenants() const { return tenants_; }
  std::list<Tenant>& tenants() { return tenants_; }
  const Tenant& TenantOf(JobId job) const;
  Tenant& TenantOf(JobId job);

  // The oldest attempt that waits for more of the device and is not being stopped, if any.
  const Tenant* FirstPaused() const;
  // Who else has the memory, such as "job 3 holds 2 GiB; other programs hold 1 GiB". May be empty.
  std::string DescribeHolders(JobId asker) const;

  // `entry` must stay where it is until Close.
  void Open(Entry& entry, size_t share, bool bystander);
  // Takes in the tenant's present allowance.
  void Recharge(Tenant& tenant);
  void Report(Tenant& tenant, Bytes used, Bytes peak, absl::Time now);
  // A GPU's memory stays unavailable until a later reading shows that it is free.
  void Close(JobId job, Bytes peak, absl::Time now);

  void Measure(Reading reading) { ledger_.Measure(std::move(reading)); }
  void Measure(GpuReading reading, absl::Time now);

  // The rest is for GPUs.

  // The latest reading. Before the first, the GPU is out of service.
  const GpuReading& reading() const { return reading_; }
  // The part of the ledger's `others` that ended attempts seem to hold still.
  Bytes unfreed() const { return unfreed_; }
  // What jobs may have in all, once that is free.
  Bytes OfferedSoon() const;
  // An attempt has lately given memory back by ending.
  bool HasTurnover() const;
  // Since when the GPU has had under half its headroom left.
  std::optional<absl::Time> short_since() const { return short_since_; }
  // Averaged over a few seconds. 0 if unknown.
  double load_percent() const { return load_percent_; }
  // Why no attempt may start on it, or empty.
  std::string OutOfService() const;

  // One program's bug looks just like a fault, so only different jobs in a row count against the
  // GPU.
  void NoteFault(const std::string& profile_key, absl::Time now);
  void NoteSuccess() { faulted_profiles_.clear(); }

 private:
  void Charge(Tenant& tenant);
  void AverageLoad(const GpuReading& reading);
  Bytes InferOthers(const GpuReading& reading, Bytes used);

  std::string id_;
  DeviceKind kind_;
  Ledger ledger_;
  std::list<Tenant> tenants_;
  std::map<JobId, std::list<Tenant>::iterator> tenants_by_job_;

  GpuReading reading_;
  Bytes unfreed_ = 0;
  absl::Time last_close_ = absl::InfinitePast();
  // What has left the figures of running attempts, but not yet the GPU's total.
  Bytes leaving_ = 0;
  // In the last few readings: what was in use beyond the jobs' own counts.
  std::deque<Bytes> unexplained_;
  std::optional<absl::Time> short_since_;
  double load_percent_ = 0;
  std::set<std::string> faulted_profiles_;
  std::optional<absl::Time> benched_until_;
};

}  // namespace trainshed::scheduler
