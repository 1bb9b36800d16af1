#pragma once

#include <string>

#include "absl/time/time.h"
#include "trainshed/v1/worker_service.pb.h"
#include "worker/gpu/gpu_keeper.h"
#include "worker/gpu/parker.h"
#include "worker/memory/watchdog.h"
#include "worker/output/log_spool.h"
#include "worker/process/process_tree.h"

namespace trainshed::worker {

// Freezes and parks a job, and undoes both, as the server's latest orders say. So a new server
// finishes what an old one began just by repeating them. Not thread-safe.
class Hold {
 public:
  // All must outlive this object.
  Hold(ProcessTree* tree, Watchdog* watchdog, const GpuKeeper* gpus, LogSpool* log,
       absl::Duration park_timeout)
      : tree_(*tree), watchdog_(*watchdog), gpus_(*gpus), log_(*log), parker_(tree, park_timeout) {}

  // A job that is `ending` must run, to save itself.
  void Obey(const v1::AttendResponse& orders, bool ending);
  // Fills in what the server must know of parking.
  void Describe(v1::AttendRequest& usage);

  Parker& parker() { return parker_; }
  bool frozen() const { return frozen_; }
  // The job cannot get on with its work, so its clock stands still.
  bool holds() const { return frozen_ || parker_.moving() || parker_.parked(); }
  // Its GPU memory is on its way, or about to come back.
  bool IsInTransit(const v1::AttendResponse& orders) const {
    return parker_.moving() || (parker_.parked() && !orders.parked());
  }

 private:
  // Why the driver would refuse or damage the job, as a clause. Else empty.
  std::string FindObstacle() const;
  // Until it is, the job stays on its GPU: the server widens the room as it learns the job's size.
  bool IsKnownToFit(Bytes room) const;
  void SetFrozen(bool frozen);
  void Narrate();

  ProcessTree& tree_;
  Watchdog& watchdog_;
  const GpuKeeper& gpus_;
  LogSpool& log_;
  Parker parker_;
  bool frozen_ = false;
  // As last found. Looking takes a walk through the job's threads, so it is not done each time.
  std::string obstacle_;
  absl::Time next_look_ = absl::InfinitePast();
  // Since when the job has been meant to be parked.
  absl::Time park_asked_ = absl::InfiniteFuture();
  // What the job's log last said of it.
  std::string told_;
};

}  // namespace trainshed::worker
