#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "base/cause.h"
#include "base/units.h"

namespace trainshed::worker {

// A diagnosis in the making.
struct Verdict {
  Cause cause;
  // What happened. The caller adds the location and the full stop.
  std::string summary;
  std::string location;
  // If empty, the usual advice for the cause.
  std::string advice;
  // What tells this failure from others of its cause, if the summary says too much for that.
  std::optional<std::string> identity;
  // As in Diagnosis, where the output says more than the guard.
  std::optional<Bytes> needed_gpu;
  // These two are as in Diagnosis.
  std::optional<int> rank;
  std::optional<absl::Time> time;
};

}  // namespace trainshed::worker
