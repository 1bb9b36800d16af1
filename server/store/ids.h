#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "scheduler/job.h"

namespace trainshed::server {

using scheduler::JobId;

struct AttemptId {
  JobId job{};
  int number = 0;

  auto operator<=>(const AttemptId&) const = default;
};

// "17".
std::string ToString(JobId job);
// "17.2".
std::string ToString(AttemptId attempt);

// Each reads only what ToString writes. Text that is no ID names no job, so it gets NoSuchJob.
absl::StatusOr<JobId> ParseJobId(std::string_view text);
std::optional<AttemptId> ParseAttemptId(std::string_view text);

absl::Status NoSuchJob(std::string_view id);

}  // namespace trainshed::server
