// The Python environments and data folders that the operator has named for jobs to pick.
#pragma once

#include "absl/status/statusor.h"
#include "server/config/settings.h"
#include "server/users/users.h"
#include "trainshed/v1/spec.pb.h"

namespace trainshed::server {

// Replaces the names in `spec` by their paths, and gives a job that was sent with a token the first
// Python unless it picks one. Where the operator has named any of a kind, only admins may go beyond
// them; others get PERMISSION_DENIED.
absl::StatusOr<v1::JobSpec> ApplyCatalog(const Catalog& catalog, const Principal& principal,
                                         v1::JobSpec spec);

}  // namespace trainshed::server
