// Budgets for attempts that a cluster places. There the scheduler keeps no account of room: it
// sizes each attempt once and for all, and limits how many wait for a node.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "scheduler/state.h"

namespace trainshed::scheduler {

struct Handover {
  // As in Attempt. Empty if the cluster could never take the job.
  std::vector<Share> shares;
  // Why it gets no GPU, if it would have had one, or why it gets nothing.
  std::string why_not;

  int gpus() const { return static_cast<int>(shares.size()) - 1; }
};

// All of these need Config::cluster.
Handover PlanHandover(const State& state, const Job& job);

// FAILED_PRECONDITION, with the numbers, for a request that could never start.
absl::Status CheckFitsCluster(const ClusterLimits& cluster, const Request& request);

// Whether the job's owner has as many attempts like `handover` waiting for a node as they may.
bool TooManyPending(const State& state, const Job& job, const Handover& handover);

// Why a job that is ready has not been handed over.
std::string ExplainClusterWait(const State& state, const Job& job);

}  // namespace trainshed::scheduler
