// A list of GPU jobs to replay: made from a seed, or read from a file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/units.h"

namespace trainshed::trace {

struct TraceJob {
  double arrival_seconds = 0;
  // Jobs with one name are similar jobs.
  std::string name;
  Bytes peak = 0;
  // With a GPU to itself.
  double seconds = 0;
  // It holds `early` until this part of its work is done, and its peak from then on.
  Bytes early = 0;
  double peak_from = 0;
};

// In the order of arrival.
using Trace = std::vector<TraceJob>;

// Peaks are log-uniform from 0.6 to 28 GiB and run times from 2 to 60 minutes. A third of the jobs
// are new, and the rest repeat an earlier one, with a peak up to 2% and a time up to 20% apart.
Trace MakeTrace(uint64_t seed, int jobs);

// Lines of arrival in seconds, name, peak in MiB and seconds. The first may be a header.
absl::StatusOr<Trace> ParseTrace(std::string_view csv);

}  // namespace trainshed::trace
