#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "scheduler/events.h"
#include "scheduler/recovery.h"
#include "scheduler/state.h"
#include "scheduler/views.h"

namespace trainshed::scheduler {

// Why a job that has History::fell_back gets no GPU.
inline constexpr char kFellBack[] = "an earlier attempt could not use its GPU";

// Where attempts run: this host, or a cluster. The queue says whose turn it is, and the pool says
// whether there is room, and how much the attempt gets. A pool reads the scheduler's state, and
// changes it only through State::SetBudget, SetParking and RequestStop. It does no I/O.
class Pool {
 public:
  // What a next attempt is given.
  struct Placement {
    Attempt attempt;
    // Why it runs on the CPU, if the job would have had a GPU.
    std::string why_no_gpu;
    // As in Run.
    double expected_cpus = 0;
  };

  // One pass over the queue. Nothing but the starts that it allows may change the pool meanwhile.
  class Round {
   public:
    virtual ~Round() = default;

    // False once no job could be placed.
    virtual bool HasRoom() const = 0;
    // Takes room for the job, which must then be started. Nothing if there is none.
    virtual std::optional<Placement> Place(const Entry& entry) = 0;
    // Leaves later jobs only the room that this one will not need. False, having done nothing, if
    // the job would then still wait for something that may never happen.
    virtual bool GatherFor(const Entry& entry) = 0;
    // Leaves later jobs none of the room that is being made for this one.
    virtual void KeepFor(const Entry& entry, const Way& way) = 0;
  };

  virtual ~Pool() = default;

  // FAILED_PRECONDITION, with the numbers, for a request that could never start.
  virtual absl::Status CheckFits(const Request& request) const = 0;
  // True while it is finding out what it has, so that CheckFits lets too much through.
  virtual bool IsStarting() const = 0;
  // All the memory that jobs could have. The other fields are 0.
  virtual Holding Capacity() const = 0;
  // The least host memory, and the number of GPUs, that the job's next attempt would hold.
  virtual Holding NeedOf(const Entry& entry) const = 0;

  virtual void Observe(Observation observation) = 0;
  virtual std::unique_ptr<Round> BeginRound() = 0;

  // These follow an attempt through its life. `entry` stays where it is, and holds the attempt.
  virtual void Open(Entry& entry) = 0;
  // Returns whether the report calls for a decision at once. Its cost does not depend on how many
  // attempts there are.
  virtual bool Report(const Entry& entry, const UsageReported& report) = 0;
  // Adds to the worker's outcome what only the pool has seen.
  virtual Circumstances Review(const Entry& entry, Outcome& outcome) const = 0;
  virtual void Close(const Entry& entry, Cause cause, const Outcome& outcome) = 0;

  // Resizes and stops live attempts, as their use of memory demands.
  virtual void Adjust() = 0;
  // False if the budgets and limits of a live attempt never change.
  virtual bool Resizes() const = 0;
  // When Adjust may next act with no other change.
  virtual absl::Time NextDeadline() const = 0;

  // Completes `way`, whose `stopped` attempts leave in any case, with the first of `yielding` that
  // `waiting` needs out of its way. Nothing if not even all would do.
  virtual std::optional<Way> FindWay(const Entry& waiting, std::span<Entry* const> yielding,
                                     Way way) const = 0;
  // Why the GPU memory of a live attempt could not be parked now, as a clause. Else empty.
  virtual std::string ParkObstacle(const Entry& entry) const = 0;
  // For an attempt that FindWay has listed as parked.
  virtual void Preempt(Entry& entry) = 0;
  // Brings parked attempts back where there is room. It is called on both sides of a pass over the
  // queue, and before it leaves out those that would have to make way for a queued job.
  virtual void Restore(bool queue_was_served) = 0;

  // What the pool lacks for a job that is paused or is ready to start, as a phrase for users. Empty
  // if it lacks nothing.
  virtual std::string ExplainShortage(const Entry& entry) const = 0;
  // Host memory first.
  virtual std::vector<DeviceView> Devices() const = 0;
  // For each GPU of the job's live attempt.
  virtual std::vector<GpuView> GpusOf(const Entry& entry) const = 0;
};

// Makes the pool of one scheduler, whose state outlives it.
using PoolMaker = std::function<std::unique_ptr<Pool>(State&)>;

}  // namespace trainshed::scheduler
