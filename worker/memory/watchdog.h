#pragma once

#include <algorithm>

#include "absl/time/time.h"
#include "worker/memory/meter.h"
#include "worker/process/process_tree.h"

namespace trainshed::worker {

// Holds a job to its budget. At a hard cap it has the job killed. At any other it freezes the job,
// and thaws it when the budget has grown. The job's helpers and guests go before it does. Not
// thread-safe.
class Watchdog {
 public:
  // Both must outlive this object.
  Watchdog(ProcessTree* tree, Meter* meter, Bytes budget, bool hard_cap);

  void SetBudget(Bytes budget);
  // Up to so much of what the job gains from now on is its parked GPU memory, and does not count.
  // A room that is widened keeps its starting point.
  void SetParkedRoom(Bytes room);
  // For a job that has been asked to end: it runs on, with a little more room, and is never paused.
  void StopPausing();
  // For a paused job that must answer its client: it gets a little more room, once, and keeps that
  // until it is back inside its budget. If it uses that up before it could have answered, it is
  // killed.
  void Reprieve();

  // Measures the processes that the tree last found. False if the job must be killed.
  [[nodiscard]] bool Check();
  // How long the next check can wait: as long as the fastest allocation would need to pass the
  // budget.
  absl::Duration Patience() const;

  Bytes budget() const { return budget_; }
  Bytes used() const { return usage_.likely; }
  Bytes peak() const { return peak_; }
  bool paused() const { return paused_; }

 private:
  // What the job is paused at, while the budget may grow.
  Bytes Edge() const { return std::max(budget_, reprieve_edge_); }
  bool IsOverBudget();
  Usage WithoutParked(Usage usage) const;
  void LimitMeter() { meter_->SetBudget(Edge() + parked_room_); }
  bool CheckPaused();
  // Kills a helper, if the job is so near its hard cap. Returns whether one is still dying.
  bool ShedForCap(bool over);

  ProcessTree* const tree_;
  Meter* const meter_;
  const double fastest_bytes_per_second_;
  Bytes budget_;
  // The job is killed past it. Unset while the budget may grow.
  std::optional<Bytes> cap_;
  Bytes reprieve_edge_ = 0;
  Bytes parked_room_ = 0;
  Bytes used_before_parking_ = 0;
  absl::Time answer_due_ = absl::InfinitePast();
  Usage usage_;
  Bytes peak_ = 0;
  bool growing_ = false;
  bool paused_ = false;
  absl::Time pause_start_;
  // The job is frozen until a helper's memory has been given back.
  bool shedding_ = false;
  const absl::Time start_ = MonotonicNow();
};

// Lets the calling thread wake on time even while a job keeps every CPU busy.
void RaiseThreadPriority();

}  // namespace trainshed::worker
