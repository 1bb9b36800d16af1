#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "scheduler/host/ledger.h"
#include "scheduler/job.h"

namespace trainshed::scheduler {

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
  // As in Reading.
  std::string largest_holder;
};

// How far the server has got in finding the machine's GPUs.
struct GpuSearch {
  // A driver is installed, and has yet to give its first answer.
  bool pending = false;
  // Why the machine's GPUs, or some of them, are not among those that were found. Else empty.
  std::string trouble;
};

// What has been seen of one share of a live attempt. A new scheduler learns it again.
struct Usage {
  // By the worker.
  Bytes reported = 0;
  // By the driver. Unset: it does not say.
  std::optional<Bytes> measured;
  // On a GPU it is the worker's latest figure, which falls when a trial is given back.
  Bytes peak = 0;
  // The peak when it last rose by much, and since when it has stood still.
  Bytes plateau = 0;
  absl::Time plateau_since = absl::InfiniteFuture();
  bool settled = false;
  std::optional<absl::Time> paused_since;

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
  Job* job = nullptr;
  // In Attempt::shares.
  size_t index = 0;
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
};

// Host memory or a GPU: its account, who is on it, and whether it is fit for more.
class Device {
 public:
  Device(std::string id, DeviceKind kind, DeviceLimits limits);

  const std::string& id() const { return id_; }
  DeviceKind kind() const { return kind_; }
  bool is_gpu() const { return kind_ != DeviceKind::kHost; }
  // For people: a GPU's ID cut short.
  std::string Name() const;
  // "host memory", or "memory on GPU-1a2b3c4d".
  std::string Memory() const;

  const Ledger& ledger() const { return ledger_; }
  // Oldest attempt first.
  const std::vector<Tenant>& tenants() const { return tenants_; }
  std::vector<Tenant>& tenants() { return tenants_; }
  const Tenant& TenantOf(JobId job) const;
  Tenant& TenantOf(JobId job);

  // `job` must stay where it is until Close.
  void Open(Job* job, size_t share, bool bystander);
  void SetBudget(Tenant& tenant, Bytes budget);
  void Report(Tenant& tenant, Bytes used, Bytes peak, absl::Time now);
  // A GPU's memory stays unavailable until a later reading shows that it is free.
  void Close(JobId job, Bytes peak, absl::Time now);

  void Measure(Reading reading) { ledger_.Measure(std::move(reading)); }
  void Measure(GpuReading reading, absl::Time now);

  // The rest is for GPUs.

  // The latest. Before the first, the GPU is out of service.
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
  std::vector<Tenant> tenants_;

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
