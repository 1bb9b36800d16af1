// What the Kubernetes executor mounts in a job's container, and its worker expects there.
#pragma once

#include <string>

#include "base/spool_layout.h"

namespace trainshed::pod {

// The pod's own disk. An init container fills its `bin` and `lib` from the worker's image.
inline constexpr char kOwnFolder[] = "/trainshed/pod";
inline constexpr char kWorker[] = "/trainshed/pod/bin/trainshed-worker";
inline constexpr char kSpool[] = "/trainshed/pod/spool";

// A Secret, with a trainshed.v1.Assignment for each rank.
inline constexpr char kSecretFolder[] = "/trainshed/secret";
inline std::string AssignmentFile(const std::string& rank) {
  return spool::kAssignmentFile + (rank == "0" ? "" : "." + rank);
}

// Set in each pod of an attempt that has several: its rank, by Kubernetes, and its IP address.
inline constexpr char kRankVariable[] = "JOB_COMPLETION_INDEX";
inline constexpr char kAddressVariable[] = "TRAINSHED_POD_IP";

// On the volume claim.
inline constexpr char kJobFolder[] = "/trainshed/job";
inline constexpr char kHome[] = "/trainshed/home";
inline constexpr char kCache[] = "/trainshed/cache";

// The worker's arguments. The first is for the init container, and the next two may follow it.
inline constexpr char kInjectFlag[] = "--inject";
inline constexpr char kWithTrainerFlag[] = "--with-trainer";
inline constexpr char kWithUvFlag[] = "--with-uv";
inline constexpr char kRunFlag[] = "--pod";

}  // namespace trainshed::pod
