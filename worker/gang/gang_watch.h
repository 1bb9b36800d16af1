#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "absl/time/time.h"
#include "worker/diagnosis/stuck.h"
#include "worker/link/control_channel.h"

namespace trainshed::worker {

// What the monitor of one rank does for the sake of a gang: it leaves a hang to the server, which
// hears all ranks, and gathers what tells a rank that is stuck from one that waits. Not
// thread-safe.
class GangWatch {
 public:
  // `control` must outlive this object. `read_stacks` may be slow.
  GangWatch(ControlChannel* control, std::function<Stuck()> read_stacks)
      : control_(*control), read_stacks_(std::move(read_stacks)) {}

  // Whether to ask again if the rank is hung. A rank may be silent for days, and asking is slow.
  bool IsCheckDue(int64_t activity) const;
  void ReportSilence(bool silent, int64_t activity);
  void ReportEviction();

  // For an order with `peer_failed`: whether this rank is to be left alone a little longer.
  bool Lingers(const v1::StopOrder& order);
  // After that: a failure in its output counts only if it came later than this.
  std::optional<absl::Time> failures_since() const { return failures_since_; }

  // Reads the stacks, unless that has been done in this silence.
  const Stuck& FindStuck();
  const std::optional<Stuck>& stuck() const { return stuck_; }

 private:
  ControlChannel& control_;
  const std::function<Stuck()> read_stacks_;
  bool silent_ = false;
  int64_t activity_ = 0;
  absl::Time next_check_;
  std::optional<Stuck> stuck_;
  absl::Time linger_end_ = absl::InfiniteFuture();
  std::optional<absl::Time> failures_since_;
};

}  // namespace trainshed::worker
