#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/file.h"
#include "trainshed/v1/worker_service.pb.h"
#include "worker/diagnosis/diagnosis.h"
#include "worker/gpu/gpu_peak.h"
#include "worker/guard/tally.h"

namespace trainshed::worker {

// Holds an attempt to its GPU budgets. It passes the server's orders on to the guard, and holds the
// guard's count against the driver's reading. For an attempt with no GPU it does nothing.
class GpuKeeper {
 public:
  // Makes the guard's tally at `tally`.
  static absl::StatusOr<GpuKeeper> Open(const v1::ClaimAttemptResponse& claim_response,
                                        const Path& tally);

  // Becomes readable when Check should be called at once. -1 with no GPU.
  int bell() const { return tally_ == nullptr ? -1 : tally_->fd(); }

  // Orders that are not `current` may carry a reading from long ago.
  void Check(const v1::AttendResponse& orders, bool current, absl::Time now);

  // Until then no allocation waits for a neighbour: a thread that waits in one handles no signal.
  void RefuseToWaitUntil(absl::Time time) { no_waiting_until_ = std::max(no_waiting_until_, time); }

  // It has passed a hard cap, by allocations that the guard did not see.
  bool broke_cap() const;
  // An allocation waits for memory.
  bool waiting() const;
  // Some GPU that the job has touched is computing; one that drives a display is.
  bool busy() const;
  bool busy_on_display() const;
  // What it holds on all its GPUs, by the guard's count or the driver's reading if that is more.
  Bytes used() const;
  // The driver's latest reading is below the guard's count, so its contexts may not be known yet.
  bool reading_lags() const;
  // How many of its processes have asked for GPU memory.
  int processes() const;
  // What it has of the kinds of memory that the driver cannot park, as a clause. Else empty.
  std::string ParkObstacle() const;

  void Describe(v1::AttendRequest& usage) const;
  std::vector<Bytes> Peaks() const;
  // Of the GPU that bears most on a failure.
  std::optional<GpuEnding> Conclude(absl::Time now) const;

 private:
  struct Gpu {
    v1::GpuGrant grant;
    v1::GpuOrders orders;
    GuardReading reading;
    // The guard's recent high-water marks: oldest and highest first.
    std::deque<std::pair<absl::Time, Bytes>> highs;
    // Its recent counts of what the driver lists by process, and of what it does not: oldest and
    // lowest first.
    std::deque<std::pair<absl::Time, Bytes>> listed_lows;
    std::deque<std::pair<absl::Time, Bytes>> unlisted_lows;
    Bytes uncounted = 0;
    GpuPeak peak;
    // The server has said, at some time, that the job is past trying out sizes.
    bool at_work = false;
    bool escaped = false;
    absl::Time refused_time = absl::InfinitePast();

    void Take(const GuardReading& latest, absl::Time now);
    void Compare(Bytes measured);
    GuardLimits Limits(bool current) const;
    bool busy() const { return orders.busy() && peak.value() > 0; }
  };

  std::unique_ptr<GuardTally> tally_;
  std::vector<Gpu> gpus_;
  absl::Time no_waiting_until_ = absl::InfinitePast();
};

}  // namespace trainshed::worker
