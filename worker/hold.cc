#include "worker/hold.h"

#include <algorithm>
#include <utility>

#include "worker/process/collectives.h"

namespace trainshed::worker {
namespace {

constexpr absl::Duration kTimeBetweenLooks = absl::Seconds(2);
// Some drivers never say what a process holds.
constexpr absl::Duration kLongestWaitForReading = absl::Seconds(2);

}  // namespace

void Hold::Obey(const v1::AttendResponse& orders, bool ending) {
  parker_.CheckDeadline();
  const bool park = orders.parked() && (parker_.parked() || !ending);
  park_asked_ = park ? std::min(park_asked_, MonotonicNow()) : absl::InfiniteFuture();
  if (parker_.MustMove(park)) {
    // The server decided on an older report.
    if (park) obstacle_ = FindObstacle();
    if (!park || (obstacle_.empty() && IsKnownToFit(orders.parked_bytes()))) {
      SetFrozen(false);
      parker_.Move(gpus_.processes());
    }
  }
  if (!parker_.moving() && !parker_.parked()) {
    watchdog_.SetParkedRoom(0);
  } else if (park) {
    watchdog_.SetParkedRoom(orders.parked_bytes());
  }
  // A job that cannot be parked is about to be told so, and need not stop for that moment.
  const bool refused = orders.parked() && !parker_.parked();
  SetFrozen(orders.frozen() && !ending && !parker_.moving() && (frozen_ || !refused));
  if (!parker_.moving() && !ending) Narrate();
}

bool Hold::IsKnownToFit(Bytes room) const {
  return gpus_.used() <= room &&
         (!gpus_.reading_lags() || MonotonicNow() - park_asked_ >= kLongestWaitForReading);
}

void Hold::SetFrozen(bool frozen) {
  const bool was_frozen = std::exchange(frozen_, frozen);
  if (frozen) {
    tree_.Freeze();
  } else if (was_frozen && !watchdog_.paused()) {
    tree_.Thaw();
  }
}

void Hold::Narrate() {
  const std::string state = parker_.parked() ? "The job's GPU memory is parked on the host."
                            : frozen_        ? "The job is suspended."
                                             : "";
  if (std::exchange(told_, state) != state) log_.Notice(state.empty() ? "The job goes on." : state);
}

std::string Hold::FindObstacle() const {
  if (std::string memory = gpus_.ParkObstacle(); !memory.empty()) return memory;
  // The driver cannot work on a process that is frozen.
  if (watchdog_.paused()) return "it is paused for host memory";
  return HasCollectives(tree_.processes()) ? "its processes talk through NCCL or the like" : "";
}

void Hold::Describe(v1::AttendRequest& usage) {
  if (usage.gpus().empty()) return;
  if (const absl::Time now = MonotonicNow(); now >= next_look_ && !parker_.moving()) {
    obstacle_ = FindObstacle();
    next_look_ = now + kTimeBetweenLooks;
  }
  usage.set_parked(parker_.parked());
  usage.set_park_obstacle(parker_.failure().empty() ? obstacle_ : parker_.failure());
}

}  // namespace trainshed::worker
