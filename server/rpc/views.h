// The server as one caller may see it. The RPCs and the status page show these and nothing else.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/rpc/backend.h"

namespace trainshed::server {

// Another user's job is NOT_FOUND, as if there were none.
absl::StatusOr<v1::Job> ViewJob(const Backend& backend, const Principal& principal, JobId id);
absl::StatusOr<v1::Job> ViewJob(const Backend& backend, const Principal& principal,
                                std::string_view id);

absl::StatusOr<GroupRecord> FindGroup(const Backend& backend, const Principal& principal,
                                      std::string_view id);
absl::StatusOr<v1::Group> ViewGroup(const Backend& backend, const Principal& principal,
                                    std::string_view id);
absl::StatusOr<v1::ListJobsResponse> ViewJobs(const Backend& backend, const Principal& principal,
                                              const v1::ListJobsRequest& request);

// Measures the host and the GPUs first.
std::vector<v1::Device> ViewDevices(const Backend& backend, const Principal& principal);

// `check_logout` is as in GetServerRequest.
v1::ServerInfo ViewServer(const Backend& backend, const Principal& principal,
                          bool check_logout = false);

}  // namespace trainshed::server
