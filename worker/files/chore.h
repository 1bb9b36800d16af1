#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "base/units.h"
#include "worker/link/control_channel.h"

namespace trainshed::worker {

// Work on a job's files while no command runs. Once it takes long the server is told of it, and a
// stop can end it. Not thread-safe.
class Chore {
 public:
  // Before the command any stop ends it at once. Afterwards only a cancel does, and it still gets
  // `grace`, or a moment if the cancel was forced. `usage` is what the server is told meanwhile.
  static Chore BeforeCommand(ControlChannel* control);
  static Chore AfterCommand(ControlChannel* control, v1::AttendRequest usage, absl::Duration grace);

  // `activity` completes "the job is", as "storing its results" does.
  void Begin(std::string activity);
  // Counts `size` as done. CANCELLED if the work must end.
  absl::Status Step(Bytes size);
  void End();

  // Whether the job has been cancelled, so that no attempt follows.
  bool cancelled() const { return control_->orders().stop().cancelled(); }

 private:
  explicit Chore(ControlChannel* control) : control_(control) {}

  ControlChannel* control_;
  v1::AttendRequest usage_;
  std::optional<absl::Duration> grace_;
  std::string activity_;
  Bytes done_ = 0;
  absl::Time next_report_ = absl::InfiniteFuture();
  absl::Time deadline_ = absl::InfiniteFuture();
};

}  // namespace trainshed::worker
