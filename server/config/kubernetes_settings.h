#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "base/file.h"
#include "base/units.h"

namespace trainshed::server {

// The --kube-* flags.
struct KubernetesSettings {
  // HOST:PORT. Empty: the cluster that the server's own pod is in, and so for the next three.
  std::string api;
  Path ca;
  Path token;
  std::string name_space;

  // It has `trainshed-worker` on its PATH.
  std::string worker_image;
  // For that image. Empty leaves it to Kubernetes, which always pulls the tag `latest`.
  std::string pull_policy;
  // For jobs that name none. Empty: the worker's.
  std::string image;
  // The volume claim that the server has mounted as its folder of jobs.
  std::string claim;
  Path pod_template;

  // The budget of a job of unknown size, and the most that any may have.
  Bytes memory = GiB(4);
  Bytes max_memory = GiB(256);
  int max_pending = 16;
  absl::Duration pull_timeout = absl::Minutes(5);
  // For a job on several nodes: how long it keeps only some, and how long one may be silent.
  absl::Duration gang_timeout = absl::Minutes(5);
  absl::Duration node_timeout = absl::Seconds(30);

  // Such as "nvidia.com/gpu". Empty: the cluster has none.
  std::string gpu_resource;
  std::optional<Bytes> gpu_memory;
  bool hami = false;
};

}  // namespace trainshed::server
