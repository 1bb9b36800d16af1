// The pool whose placement is Kubernetes'. It does not know how much room there is: it sizes each
// attempt once and for all, and limits how many wait for a node.
#pragma once

#include <optional>

#include "scheduler/pool.h"

namespace trainshed::scheduler {

struct ClusterLimits {
  // The host budget of a job of unknown size, and the most that any may have.
  Bytes first_memory = 0;
  Bytes max_memory = 0;
  // Unset: the cluster has no GPUs.
  std::optional<DeviceKind> gpu_kind;
  // Memory of the cluster's largest GPU.
  Bytes gpu_memory = 0;
  // An attempt can ask for part of a GPU.
  bool shares_gpus = false;
  // An attempt stays in the queue while so many of its owner's, none larger, wait for a node.
  int max_pending = 1;
  // How long an attempt with several pods keeps some nodes while it waits for the rest.
  absl::Duration gang_timeout = absl::Minutes(5);
};

PoolMaker ClusterPoolOf(const ClusterLimits& limits);

}  // namespace trainshed::scheduler
