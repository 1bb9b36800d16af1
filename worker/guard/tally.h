// The worker's side of the GPU guard: one mapped file, shared with every process of a job, through
// which the worker sets limits and reads what the guard has counted. docs/guard.md has the rules.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/file.h"
#include "base/units.h"
#include "worker/guard/layout.h"

namespace trainshed::worker {

// Each limit applies to the guard's count plus `uncounted`. A hard cap has all three equal.
struct GuardLimits {
  // Up to here an allocation goes ahead.
  Bytes budget = 0;
  // Up to here it waits for the budget to rise.
  Bytes room = 0;
  // Up to here it is refused once, and waits if it is repeated. Beyond, it is always refused.
  Bytes ceiling = 0;
  // What the outside reading shows beyond the guard's count, such as contexts.
  Bytes uncounted = 0;
  // Past both this and the room, it is refused even if it is repeated.
  Bytes worth_waiting = guard::kMaxSize;
};

// No figure is negative, and none is large enough for a sum of them to overflow.
struct GuardReading {
  // What the job's live processes have allocated, without `uncounted`.
  Bytes counted = 0;
  // The highest `counted` since the previous Read.
  Bytes high_water = 0;
  // The part of `counted` that the driver leaves out of its figures by process, which is NVIDIA's
  // managed memory, and how much of it has been held ever since the previous Read.
  Bytes unlisted = 0;
  Bytes unlisted_throughout = 0;
  // The highest `counted` so far, but it falls when the job gives up a trial: an allocation that
  // was sized by what was free, or all that led up to a refusal.
  Bytes needed = 0;
  // The largest budget that a waiting allocation needs, `uncounted` included; 0 if none waits.
  Bytes wanted = 0;
  // The budget that the latest refused allocation would have needed, and its size. Never cleared.
  Bytes refused_total = 0;
  Bytes refused_size = 0;
  int64_t refusals = 0;
  // Whether any process has asked this GPU for memory, and how many of those are alive.
  bool touched = false;
  int processes = 0;
  // A process has asked what is free while the room was under the ceiling.
  bool told_of_less = false;
  // A process has shared GPU memory with another.
  bool exchanged = false;
};

// Not thread-safe.
class GuardTally {
 public:
  struct Gpu {
    // "GPU-<uuid>". A GPU that has none goes by its number in guard::kGpusVariable.
    std::string id;
    GuardLimits limits;
  };

  // The job's variable that holds the file's absolute path.
  static constexpr char kVariable[] = TRAINSHED_GUARD_VARIABLE;

  // Takes 1 to 16 GPUs. Makes `file` and a FIFO named `file`.bell, replacing old ones. No
  // allocation waits for longer than `wait_limit`.
  static absl::StatusOr<std::unique_ptr<GuardTally>> Create(const Path& file, std::vector<Gpu> gpus,
                                                            absl::Duration wait_limit);
  GuardTally(const GuardTally&) = delete;
  GuardTally& operator=(const GuardTally&) = delete;
  ~GuardTally();

  // Makes waiting allocations decide again. Costs next to nothing if the limits are the same.
  void SetLimits(size_t gpu, GuardLimits limits);

  // Forgets dead processes first. Never blocks, whatever the job has done to the file.
  GuardReading Read(size_t gpu);

  // Becomes readable when an allocation on any of the GPUs starts to wait, or needs more than it
  // did. Read drains it, so read every GPU then.
  int fd() const { return bell_.get(); }

 private:
  struct Line {
    std::string id;
    guard::Limits limits;
    Bytes last_counted = 0;
    Bytes last_unlisted = 0;
    bool touched = false;
  };

  GuardTally(Fd file, Fd bell, guard::Tally* shared, absl::Duration wait_limit);
  void Describe();
  bool Mend();

  Fd file_;
  Fd bell_;
  guard::Tally* shared_;
  absl::Duration wait_limit_;
  std::vector<Line> lines_;
};

}  // namespace trainshed::worker
