#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "scheduler/cluster/cluster_pool.h"
#include "server/config/kubernetes_settings.h"
#include "server/executor/executor.h"
#include "server/store/layout.h"
#include "trainshed/v1/worker_service.pb.h"

namespace trainshed::server {

struct KubernetesExecutorOptions {
  Layout layout;
  KubernetesSettings settings;
  // Where pods find the server.
  v1::ServerAddress address;
  // The same seed adopts the same pods.
  std::string seed;
};

// What the scheduler must know of the cluster. INVALID_ARGUMENT for settings that do not go
// together.
absl::StatusOr<scheduler::ClusterLimits> DescribeCluster(const KubernetesSettings& settings);

// Runs each attempt as a Job. It checks the settings and their files, but needs no answer from the
// API to start. SIGPIPE must be ignored.
absl::StatusOr<std::unique_ptr<Executor>> MakeKubernetesExecutor(KubernetesExecutorOptions options);

}  // namespace trainshed::server
