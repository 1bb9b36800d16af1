#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "base/process.h"

namespace trainshed::worker {

// Measures how many CPUs a job wants. The time that its threads wait for one counts too, or on a
// crowded machine every job would look nearly idle. Times are on the job's own clock.
class CpuMeter {
 public:
  struct Use {
    double demand = 0;
    absl::Duration time;
  };

  bool IsDue(absl::Duration now) const { return now >= sampled_ + absl::Seconds(1); }
  void Sample(absl::Duration now, const std::vector<ProcessInfo>& processes);

  // Over the last few seconds. Nothing before the first sample.
  const std::optional<Use>& recent() const { return recent_; }
  // Over the whole run, once this process has waited for all of the job's.
  Use Whole(absl::Duration now) const;

 private:
  static absl::Duration TimeOfEndedChildren();

  const absl::Duration earlier_children_ = TimeOfEndedChildren();
  absl::Duration sampled_;
  // What each thread had run or waited at the last sample.
  std::map<pid_t, absl::Duration> threads_;
  absl::Duration wanted_;
  std::optional<Use> recent_;
};

}  // namespace trainshed::worker
