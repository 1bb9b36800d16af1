#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "scheduler/job.h"

namespace trainshed::server {

using scheduler::JobId;

// Rises in the order of submission, apart from the jobs' IDs.
enum class GroupId : int64_t {};

struct AttemptId {
  JobId job{};
  int number = 0;

  auto operator<=>(const AttemptId&) const = default;
};

// One of an attempt's workers. Rank 0 goes by the attempt's own name, wherever a name is needed.
struct WorkerId {
  AttemptId attempt;
  int rank = 0;

  auto operator<=>(const WorkerId&) const = default;
};

// What the names of a worker's things have after those of its attempt's: nothing for rank 0, and
// such as ".r3" for any other.
std::string RankSuffix(int rank);

// "17".
std::string ToString(JobId job);
// "g7".
std::string ToString(GroupId group);
// "17.2".
std::string ToString(AttemptId attempt);
// "17.2", or "17.2.r3".
std::string ToString(WorkerId worker);

// Each reads only what ToString writes. Text that is no ID names no job, so it gets NoSuchJob.
absl::StatusOr<JobId> ParseJobId(std::string_view text);
std::optional<GroupId> ParseGroupId(std::string_view text);
std::optional<AttemptId> ParseAttemptId(std::string_view text);
std::optional<WorkerId> ParseWorkerId(std::string_view text);

absl::Status NoSuchJob(std::string_view id);
absl::Status NoSuchGroup(std::string_view id);

// Streams are woken by job. Those that wait for a group stand under this ID, which no job has.
inline JobId WakeKeyOf(GroupId group) { return JobId{-static_cast<int64_t>(group)}; }

}  // namespace trainshed::server
