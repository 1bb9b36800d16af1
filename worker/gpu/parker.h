#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/file.h"
#include "worker/process/process_tree.h"

namespace trainshed::worker {

// Moves a job's GPU memory to the host and back. A helper process calls the driver, under a
// deadline, so no method waits. A parking that fails is undone. Not thread-safe.
class Parker {
 public:
  // `tree` must outlive this object.
  Parker(ProcessTree* tree, absl::Duration timeout) : tree_(tree), timeout_(timeout) {}

  // Whether Move would do anything.
  bool MustMove(bool park) const {
    return !helper_ && loss_.empty() && park != parked_ && (parked_ || failure_.empty());
  }
  // Begins to park or to restore. The job must not be frozen until `moving` is false again, as a
  // thread of its own does the work. `gpu_processes` of its processes are known to use the GPU.
  void Move(int gpu_processes);
  // Takes the end of any child, and returns whether that was the helper.
  bool OnEnded(pid_t pid);
  void CheckDeadline();
  // For a job that is being killed.
  void Abandon();

  bool moving() const { return helper_.has_value(); }
  bool parked() const { return parked_; }
  // Why a parking failed, as a clause, once it has been undone. It is not tried again.
  std::string failure() const { return moving() ? "" : failure_; }
  // Why the job can never use its GPU again, as a clause. Else empty.
  const std::string& loss() const { return loss_; }

 private:
  struct Helper {
    ProcessId id;
    Fd output;
    absl::Time deadline;
    bool parks = false;
  };

  void Start(bool parks, std::vector<std::string> arguments);
  void Restore();
  // `silence` is the error if the helper has not said how it went.
  void Conclude(const std::string& silence);
  void Settle(bool parks, const std::string& error);

  ProcessTree* const tree_;
  const absl::Duration timeout_;
  std::optional<Helper> helper_;
  // Those that the driver was asked to park.
  std::vector<ProcessId> members_;
  bool parked_ = false;
  std::string failure_;
  std::string loss_;
};

}  // namespace trainshed::worker
