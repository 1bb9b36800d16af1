// Which GPUs a job could run on, and which of them it had best take.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "scheduler/host/host.h"
#include "scheduler/recovery.h"

namespace trainshed::scheduler {

// What keeps a job off a GPU, however much memory is free there.
enum class Obstacle {
  kNone,
  // The job wants the GPU to itself.
  kShared,
  // Another job has it to itself.
  kExclusive,
  kTooManyJobs,
  kSaturated,
  // A paused attempt is about to get what it waits for, and needs the free memory too.
  kPausedTenant,
};

// A `bystander` is as in Tenant.
Obstacle ObstacleOn(const Device& gpu, const Entry& entry, bool bystander, absl::Time now);

// A GPU that is in service and large enough for the job.
struct Candidate {
  // The GPU's place in Host::devices.
  size_t device = 0;
  BudgetRange range;
  Obstacle obstacle = Obstacle::kNone;
};

// Where a job's next attempt may run.
struct Route {
  bool on_gpu = false;
  // Of each kind, none or enough for the job. Best first.
  std::vector<Candidate> candidates;
  // Why no GPU will do, if the job would have had one of this server's.
  std::string why_not;
  // As in Attempt.
  bool prepare_only = false;
};

Route RouteOf(const Host& host, const Entry& entry);

// The first candidates of one kind that `accept` takes: as many as the job needs, or none.
template <typename Predicate>
std::vector<Candidate> Choose(const Host& host, const Job& job,
                              const std::vector<Candidate>& candidates, Predicate accept) {
  std::map<DeviceKind, std::vector<Candidate>> by_kind;
  for (const Candidate& candidate : candidates) {
    if (!accept(candidate)) continue;
    std::vector<Candidate>& chosen = by_kind[host.devices[candidate.device].kind()];
    chosen.push_back(candidate);
    if (std::ssize(chosen) == job.request.gpu.count) return chosen;
  }
  return {};
}

// A script may name one of its GPUs by the machine's number, or by its place in the job's list.
// This orders the list so that a number which could be either means the same GPU both ways.
void PutInJobOrder(const Host& host, std::vector<Candidate>& gpus);

// The kind of device that computes for an attempt on `gpus`, which may be none.
DeviceKind ProcessorOf(const Host& host, const std::vector<Candidate>& gpus);

GpuCeiling CeilingFor(const Host& host, const GpuRequest& request);

// FAILED_PRECONDITION, with the numbers, for a request that could never start.
absl::Status CheckFitsHost(const Host& host, const Request& request);

}  // namespace trainshed::scheduler
