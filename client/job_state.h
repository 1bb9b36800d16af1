// What a client reads off a job.
#pragma once

#include <string>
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

}  // namespace trainshed
