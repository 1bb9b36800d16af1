#include "worker/gang/gang_watch.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/process.h"

namespace trainshed::worker {
namespace {

constexpr absl::Duration kCheckInterval = absl::Seconds(30);
// Time for a launcher to notice that one of its processes has died, and to say which.
constexpr absl::Duration kLinger = absl::Milliseconds(1500);
// A job may print an error and go on. So one counts as its failure only if it is this recent, or
// while nothing else explains the end.
constexpr absl::Duration kJustNow = absl::Seconds(3);
constexpr absl::Duration kLately = absl::Minutes(1);

}  // namespace

bool GangWatch::IsCheckDue(int64_t activity) const {
  return !silent_ || activity != activity_ || MonotonicNow() >= next_check_ ||
         stuck_.has_value() != control_.orders().gang().read_stacks();
}

void GangWatch::ReportSilence(bool silent, int64_t activity) {
  activity_ = activity;
  next_check_ = MonotonicNow() + kCheckInterval;
  const bool had_stacks = stuck_.has_value();
  if (silent && control_.orders().gang().read_stacks()) {
    FindStuck();
  } else {
    stuck_.reset();
  }
  if (std::exchange(silent_, silent) == silent && had_stacks == stuck_.has_value()) return;
  control_.ReportToGang([&](v1::GangReport& report) {
    report.set_silent(silent);
    report.set_has_stacks(stuck_.has_value());
  });
}

void GangWatch::ReportEviction() {
  control_.ReportToGang([](v1::GangReport& report) { report.set_evicted(true); });
}

bool GangWatch::Lingers(const v1::StopOrder& order) {
  if (failures_since_) return false;
  linger_end_ = std::min(linger_end_, MonotonicNow() + kLinger);
  if (order.cause_unknown() && MonotonicNow() < linger_end_) return true;
  failures_since_ = absl::Now() - (order.cause_unknown() ? kLately : kJustNow);
  // The others may have given up waiting for this one.
  if (order.cause_unknown()) FindStuck();
  return false;
}

const Stuck& GangWatch::FindStuck() { return stuck_ ? *stuck_ : stuck_.emplace(read_stacks_()); }

}  // namespace trainshed::worker
