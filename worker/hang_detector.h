#pragma once

#include <cstdint>
#include <functional>

#include "absl/time/time.h"

namespace trainshed::worker {

// Decides when a silent job is hung. It reads no clock: its times are how long the job has run.
class HangDetector {
 public:
  enum class Verdict { kFine, kBusyButSilent, kHung };

  struct Signs {
    // Any change means that the job has said something.
    int64_t activity = 0;
    // The CPU time of all the job's processes together.
    absl::Duration cpu_time;
    // One of its GPUs is computing; one that drives a display is.
    bool gpu_busy = false;
    bool display_busy = false;
  };

  // Both functions may be slow. `checkpoint_age` is asked only when the silence has run out, and
  // `traffic`, for the bytes moved since it was last asked, only now and then during a silence.
  HangDetector(absl::Duration limit, bool idle_only, std::function<absl::Duration()> checkpoint_age,
               std::function<int64_t()> traffic)
      : limit_(limit),
        idle_only_(idle_only),
        checkpoint_age_(std::move(checkpoint_age)),
        traffic_(std::move(traffic)) {}

  // kBusyButSilent comes once for each silence.
  Verdict Check(absl::Duration now, const Signs& signs);
  // Whether its CPUs and GPUs have been idle for the later half of a silence.
  bool IsIdle(absl::Duration now) const { return now - last_busy_ >= limit_ / 2; }

 private:
  void EndWindow(absl::Duration now, absl::Duration cpu_time);

  const absl::Duration limit_;
  const bool idle_only_;
  const std::function<absl::Duration()> checkpoint_age_;
  const std::function<int64_t()> traffic_;
  int64_t activity_ = 0;
  absl::Duration last_spoke_;
  // Windows in a row with traffic. -1: the last window was not measured.
  int windows_with_traffic_ = -1;
  absl::Duration last_heard_;
  absl::Duration last_busy_;
  absl::Duration display_last_idle_;
  absl::Duration window_start_;
  absl::Duration cpu_at_window_start_;
  bool warned_ = false;
};

}  // namespace trainshed::worker
