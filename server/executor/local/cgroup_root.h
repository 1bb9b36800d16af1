// The cgroup v2 subtree that has been delegated to the server. It touches no other.
#pragma once

#include "absl/status/statusor.h"
#include "base/file.h"

namespace trainshed::server {

// The cgroup that systemd has delegated to this process alone, or empty.
Path FindSystemdCgroup();

// Moves the server into a leaf of `root`, and turns on the memory controller for jobs beside it.
absl::Status AdoptCgroup(const Path& root);

// Kills what is left in a job's cgroup and removes it. False if that must be tried again.
bool RemoveCgroup(const Path& cgroup);

}  // namespace trainshed::server
