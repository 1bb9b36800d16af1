// What a client reads off a job.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trainshed/v1/job.pb.h"

namespace trainshed {

bool HasEnded(const v1::Job& job);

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

}  // namespace trainshed
