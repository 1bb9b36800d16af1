#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "base/process.h"

namespace trainshed::worker {

// Tells whether the processes that a successful command left are at work, as a trainer in the
// background is, or only idle or poll. It reads no clock: its times are how long the job has run.
class Leftovers {
 public:
  // `traffic` gives the bytes that they have moved since it was last called.
  Leftovers(absl::Duration now, std::function<Bytes()> traffic);

  // Call it several times a second. False once they have been idle for long enough to be ended.
  bool Check(absl::Duration now, const std::vector<ProcessInfo>& processes);

  bool have_worked() const { return have_worked_; }
  // Whether this one was itself seen computing.
  bool HasWorked(pid_t pid) const { return workers_.contains(pid); }

 private:
  struct Seen {
    absl::Duration own_cpu_at_start;
    absl::Duration cpu_at_start;
    int times_working = 0;
  };

  bool JudgeWindow(absl::Duration length, const std::vector<ProcessInfo>& processes);

  const std::function<Bytes()> traffic_;
  absl::Duration window_start_;
  absl::Duration last_work_;
  int samples_ = 0;
  int samples_with_sleep_ = 0;
  // Those that were there when the window began.
  std::map<ProcessId, Seen> seen_;
  std::set<pid_t> workers_;
  bool have_worked_ = false;
};

}  // namespace trainshed::worker
