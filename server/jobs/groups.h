// What follows for a sweep from its runs.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/store.h"

namespace trainshed::server {

std::optional<GroupId> GroupOf(const v1::JobSpec& spec);

// The latest run of each point, in the points' order.
absl::StatusOr<std::vector<JobId>> LatestRuns(const Store& store, GroupId id);
absl::StatusOr<std::vector<JobRecord>> ReadLatestRuns(const Store& store, GroupId id);

// With its state, its counts and its summary.
absl::StatusOr<v1::Group> DescribeGroup(const Store& store, const GroupRecord& record);

// Takes the end of a run into the trial of a group that has one. Returns whether the group has
// turned out to be broken, and has been given its `halt`.
bool JudgeRun(const JobRecord& ended, GroupRecord& group);

}  // namespace trainshed::server
