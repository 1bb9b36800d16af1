// The Job and the Secret that run one attempt.
#pragma once

#include <sys/types.h>

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/units.h"
#include "server/config/kubernetes_settings.h"
#include "server/executor/kubernetes/json.h"

namespace trainshed::server::kubernetes {

// On every Job, pod and Secret: whose server it is, and the name of its Job.
inline constexpr char kServerLabel[] = "trainshed/server";
inline constexpr char kNameLabel[] = "trainshed/name";
// Kubernetes puts it on each pod of a Job that has several.
inline constexpr char kRankLabel[] = "batch.kubernetes.io/job-completion-index";
// From the template. Kueue holds a Job that has it until there is quota for all of its pods.
inline constexpr char kKueueLabel[] = "kueue.x-k8s.io/queue-name";

inline constexpr char kJobContainer[] = "job";
inline constexpr char kInjectContainer[] = "trainshed-inject";

// A container's limit beyond its job's budget: for the worker, and so that the worker, which can
// explain, stops a job before the kernel does.
inline constexpr Bytes kWorkerAllowance = MiB(128);

// What is the same for all of a server's pods.
struct Blueprint {
  KubernetesSettings settings;
  // As from ParseTemplate.
  Json pod_template;
  // Tells this state folder's objects from another's.
  std::string server;
  // The server's own, so that it can remove what jobs leave on the claim.
  uid_t user = 0;
  gid_t group = 0;
};

// One attempt. Its command and its variables are not here: the worker asks the server for them.
struct PodPlan {
  std::string name;
  std::string job;
  int attempt = 0;
  // How many pods it has. The rest is of each.
  int pods = 1;
  std::string owner;
  // Empty: the operator's.
  std::string image;
  Bytes memory = 0;
  int cpus = 0;
  int gpus = 0;
  // The budget on each.
  Bytes gpu_memory = 0;
  bool built_in = false;
  bool has_packages = false;
  // The owner's cache, as a folder of the claim.
  std::string cache;
  absl::Duration stop_grace;
  // Where earlier attempts met a faulty GPU, or were lost.
  std::set<std::string> faulty_nodes;
};

// Reads an operator's pod template. INVALID_ARGUMENT for one that would break an attempt.
absl::StatusOr<Json> ParseTemplate(std::string_view text);

// INVALID_ARGUMENT for text that cannot be the name of an image.
absl::Status CheckImageName(std::string_view image);

// The folder of the claim that is the HOME of all the owner's jobs.
std::string HomeOnClaim(std::string_view owner);

Json JobManifest(const Blueprint& blueprint, const PodPlan& plan);
// It has a trainshed.v1.Assignment for each rank. Kubernetes removes it along with the Job of that
// UID.
Json SecretManifest(const Blueprint& blueprint, const PodPlan& plan,
                    const std::vector<std::string>& assignments, std::string_view job_uid);

}  // namespace trainshed::server::kubernetes
