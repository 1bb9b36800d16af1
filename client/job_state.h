// What a client reads off a job.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "trainshed/v1/job.pb.h"

namespace trainshed {

bool HasEnded(const v1::Job& job);

// Whether it is meant as a group's ID, such as "g7". The server says whether it is one.
inline bool IsGroupId(std::string_view id) {
  return id.size() > 1 && id[0] == 'g' && id[1] >= '0' && id[1] <= '9';
}

// The status that a shell would show for a job that has ended: its own, or 128+N after signal N.
// Only a job that succeeded gets 0.
int ExitStatusOf(const v1::Job& job);

// Those of its last attempt.
std::vector<std::string> WarningsOf(const v1::Job& job);

inline bool HasFiles(const v1::Results& results) {
  return !results.manifest().empty() || results.unstored_count() > 0;
}

// Of the latest attempt that has shown any. Empty if none has.
const v1::Progress& ProgressOf(const v1::Job& job);
// Its last value. "loss" stands for the training's, whatever the job calls that.
std::optional<double> MetricOf(const v1::Job& job, std::string_view name);
// `key` is a metric for lowest first, or "-" and a metric. Jobs that lack it come last, in the
// order that they had. NOT_FOUND if all do.
absl::Status SortByMetric(std::string_view key, std::vector<v1::Job>& jobs);

}  // namespace trainshed
