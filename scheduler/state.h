// The scheduler's working state, shared by its parts and by nothing else.
#pragma once

#include <array>
#include <compare>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "scheduler/budget.h"
#include "scheduler/config.h"
#include "scheduler/events.h"
#include "scheduler/host/device.h"
#include "scheduler/job.h"
#include "scheduler/profiles.h"

namespace trainshed::scheduler {

// A job's place in its owner's line: lower starts first.
struct Rank {
  int64_t negated_priority = 0;
  JobId job{};

  auto operator<=>(const Rank&) const = default;
};

inline Rank RankOf(const Job& job) { return {-int64_t{job.request.priority}, job.id}; }

struct Entry {
  Job job;
  // The jobs that it waits for, and those that wait for it.
  std::set<JobId> awaited;
  std::set<JobId> dependents;
  int times_passed = 0;
  // It runs on demand, and nobody has asked for it since its last attempt.
  bool dormant = false;
  // It was accepted before the GPUs were known, so it may never fit.
  bool unchecked = false;
  std::optional<absl::Time> retry_time;
  std::optional<absl::Time> lease_end;

  // The rest is only for a running job. `order` is higher for a younger attempt.
  int64_t order = 0;
  bool has_checkpoint = false;
  bool has_collectives = false;
  // A cluster has given it a node.
  bool placed = false;

  Attempt& attempt() { return job.attempt.value(); }
  const Attempt& attempt() const { return job.attempt.value(); }
};

struct Owner {
  // Queued jobs that wait for nothing but room: CPU jobs, and those that may use a GPU. They stand
  // apart so that a long line for the GPUs hides no CPU job.
  std::array<std::set<Rank>, 2> ready;
  Quota quota;
  int64_t queued = 0;
  // The Entry::order of their latest attempt.
  int64_t last_start = -1;
};

// Similar jobs need other sizes on the CPU than on each kind of GPU, so each has its own profile:
// of the `memory` that they use while they compute on `processor`.
std::string ProfileKeyOf(const Job& job, DeviceKind processor, DeviceKind memory);

struct State {
  State(Config settings, Profiles known);

  Config config;
  Profiles profiles;
  // Host memory, then the GPUs in the order in which they became known. None is ever removed.
  std::deque<Device> devices;
  GpuSearch gpu_search;
  // By profile key: a live job that was requeued for more GPU memory. Until a similar job has shown
  // its peak, the others go by that one's floor, and do not each find it out by dying.
  std::map<std::string, JobId> outgrown;

  std::map<JobId, Entry> jobs;
  std::map<std::string, Owner> owners;
  // By Entry::order, so oldest first.
  std::map<int64_t, Entry*> running;
  int64_t next_order = 0;
  int reserved_cpus = 0;
  bool draining = false;
  // The job that has been passed too often, if any: room is being gathered for it.
  std::optional<JobId> gathering_for;

  // What has been decided in this step.
  std::vector<Action> actions;

  Device& host() { return devices.front(); }
  const Device& host() const { return devices.front(); }
  // Makes the device known, if it is not.
  Device& DeviceFor(const std::string& id, DeviceKind kind);
  const Device& DeviceOf(const Share& share) const;
  Owner& OwnerOf(const Job& job) { return owners[job.request.owner]; }
  std::set<Rank>& LineOf(const Job& job) { return OwnerOf(job).ready[job.MayUseGpu() ? 1 : 0]; }

  MemoryDemand HostDemand(const Job& job, DeviceKind processor) const;
  // The job must be able to use `kind`.
  MemoryDemand GpuDemand(const Job& job, DeviceKind kind) const;

  // Many jobs wait for a GPU, and attempts on this one keep ending.
  bool IsCrowded(const Device& gpu) const;

  // Enters the job's attempt in the accounts.
  void Open(Entry& entry);
  void Close(Entry& entry, Bytes gpu_peak, absl::Time now);
  void ChangeBudget(Device& device, Tenant& tenant, Bytes budget);
  void OrderStop(Job& job, Stop stop);
  // A device on which the running job waits for memory, if any.
  const Device* PausedOn(const Job& job) const;
};

// The device's oldest attempt that waits for more of it and is not being stopped.
const Tenant* FirstPaused(const Device& device);

}  // namespace trainshed::scheduler
