// Which GPUs a job could run on, and which of them it had best take.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "scheduler/state.h"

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
  // Memory that comes free belongs to a paused attempt first.
  kPausedTenant,
};

// A GPU that is in service and large enough for the job.
struct Candidate {
  // In State::devices.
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
};

Route RouteOf(const State& state, const Job& job);

// The first candidates of one kind that `accept` takes: as many as the job needs, or none.
template <typename Predicate>
std::vector<Candidate> Choose(const State& state, const Job& job,
                              const std::vector<Candidate>& candidates, Predicate accept) {
  std::map<DeviceKind, std::vector<Candidate>> by_kind;
  for (const Candidate& candidate : candidates) {
    if (!accept(candidate)) continue;
    std::vector<Candidate>& chosen = by_kind[state.devices[candidate.device].kind()];
    chosen.push_back(candidate);
    if (std::ssize(chosen) == job.request.gpu.count) return chosen;
  }
  return {};
}

// A script may name one of its GPUs by the machine's number, or by its place in the job's list.
// This orders the list so that a number which could be either means the same GPU both ways.
void PutInJobOrder(const State& state, std::vector<Candidate>& gpus);

// The host budget of an attempt on `gpus`, which may be none.
BudgetRange HostRangeBeside(const State& state, const Job& job, const std::vector<Candidate>& gpus);

// The most that each of the job's GPUs could give it.
struct GpuCeiling {
  // If no other program held anything.
  Bytes capacity = 0;
  Bytes offered = 0;
};
GpuCeiling CeilingFor(const State& state, const GpuRequest& request);

// "it asks for 4 GiB", or "it needs 4 GiB" if the cap was planned.
std::string Asks(const Cap& cap);
absl::Status NeverFits(std::string_view why);

// FAILED_PRECONDITION, with the numbers, for a request that could never start.
absl::Status CheckFits(const State& state, const Request& request);

}  // namespace trainshed::scheduler
