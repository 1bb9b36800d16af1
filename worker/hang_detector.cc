#include "worker/hang_detector.h"

#include <algorithm>
#include <utility>

namespace trainshed::worker {
namespace {

// The threads of a deadlocked job still wake now and then, which costs less than this much of a
// CPU.
constexpr double kIdleShare = 0.02;
// In bytes a second. A logger's heartbeat is far less, and even a poor download is more.
constexpr double kLeastTraffic = 16 * 1024;

}  // namespace

HangDetector::Verdict HangDetector::Check(absl::Duration now, const Signs& signs) {
  EndWindow(now, signs.cpu_time);
  if (signs.gpu_busy) last_busy_ = now;
  if (!signs.display_busy) display_last_idle_ = now;
  if (std::exchange(activity_, signs.activity) != signs.activity) {
    last_heard_ = last_spoke_ = now;
    warned_ = false;
  }
  // A stuck kernel reads as busy, and freezes the desktop for as long as it is left to run.
  const bool holds_display = now - display_last_idle_ >= limit_ / 2;
  const bool busy = idle_only_ && now - last_busy_ < limit_ && !holds_display;
  if (now - last_heard_ < limit_ || (busy && warned_)) return Verdict::kFine;
  if (const absl::Duration age = checkpoint_age_(); age < limit_) {
    last_heard_ = now - age;
    warned_ = false;
    return Verdict::kFine;
  }
  warned_ = true;
  return busy ? Verdict::kBusyButSilent : Verdict::kHung;
}

void HangDetector::EndWindow(absl::Duration now, absl::Duration cpu_time) {
  const absl::Duration window = now - window_start_;
  if (window < std::min(limit_ / 6, absl::Seconds(10))) return;
  // The total falls when a process ends, which is a sign of life too.
  if (absl::AbsDuration(cpu_time - cpu_at_window_start_) > window * kIdleShare) last_busy_ = now;
  if (now - last_spoke_ < window) {
    windows_with_traffic_ = -1;
  } else {
    const bool moved =
        static_cast<double>(traffic_()) >= kLeastTraffic * absl::ToDoubleSeconds(window);
    windows_with_traffic_ = moved && windows_with_traffic_ >= 0 ? windows_with_traffic_ + 1 : 0;
    // One burst is not enough.
    if (windows_with_traffic_ >= 2) last_heard_ = now;
  }
  window_start_ = now;
  cpu_at_window_start_ = cpu_time;
}

}  // namespace trainshed::worker
