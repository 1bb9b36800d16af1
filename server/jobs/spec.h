// Checks job specs, and derives from them what is stored and scheduled.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "scheduler/events.h"
#include "trainshed/v1/job_service.pb.h"

namespace trainshed::server {

// The spec with its defaults filled in, or INVALID_ARGUMENT. It looks at nothing but the spec.
absl::StatusOr<v1::JobSpec> NormalizeSpec(v1::JobSpec spec);

// Removes the memory requests that the planner added.
void DropPlannedMemory(v1::JobSpec& spec);

// Whether the caller has named any.
bool AsksForPackages(const v1::JobSpec& spec);
// The jobs whose results it mounts; and with those, all that must succeed first.
std::vector<std::string> InputJobs(const v1::JobSpec& spec);
std::vector<std::string> AwaitedJobs(const v1::JobSpec& spec);

// All but the job.
absl::StatusOr<scheduler::UpdateRequested> ToUpdate(const v1::UpdateJobRequest& request);

// The rest take normalized specs.

// Without inherited variables, any variable's value, or anything else that may be a secret.
v1::JobSpec Redact(v1::JobSpec spec);

// Whether both ask for the same job. What a client gathers unasked may differ between two tries.
bool IsSameRequest(v1::JobSpec a, v1::JobSpec b);

// What JobSpec.checkpoint_key becomes, from what a client has submitted.
std::string CheckpointKeyOf(const v1::JobSpec& spec);

scheduler::Request ToRequest(std::string owner, const v1::JobSpec& spec, std::string profile_key);

}  // namespace trainshed::server
