#pragma once

#include <algorithm>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "trainshed/v1/job.pb.h"

namespace trainshed {

// INVALID_ARGUMENT unless one of the job's nodes has that rank.
inline absl::Status CheckRank(const v1::Job& job, int rank) {
  const int nodes = std::max(1, job.spec().nodes());
  if (rank >= 0 && rank < nodes) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("job ", job.id(), " has no rank ", rank,
                                                 ": ranks count its nodes from 0, and it has ",
                                                 nodes));
}

}  // namespace trainshed
