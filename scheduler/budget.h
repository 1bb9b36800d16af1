// How large a budget is, in any pool.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "scheduler/job.h"

namespace trainshed::scheduler {

// A smaller rise would only let a job run into its edge again.
inline constexpr Bytes kSmallestGrowth = MiB(16);
// The samples of a brief job can miss its peak, so no host budget that may grow starts under this.
inline constexpr Bytes kSmallestHostBudget = MiB(32);
// Most frameworks need more than these just to start.
inline constexpr Bytes kSmallestHostGuess = MiB(256);
inline constexpr Bytes kSmallestGpuGuess = MiB(768);

// The attempt can start once `minimum` is free, and gets up to `preferred`.
struct BudgetRange {
  Bytes minimum = 0;
  Bytes preferred = 0;
  BudgetSource source = BudgetSource::kFirstRun;
};

// All that is known of a job's need for one kind of memory.
struct MemoryDemand {
  std::optional<Cap> cap;
  BudgetFloor floor;
  // The peak of similar jobs, if any have run.
  std::optional<Bytes> similar_peak;
  // It serves a client, and may sit for days without using what it is given.
  bool mostly_idle = false;
  // It has waited so long that it no longer holds out for a size that is only a guess.
  bool impatient = false;

  // Whether it is unlikely to compute on a GPU that it is given.
  bool IsBystander() const { return mostly_idle || similar_peak == 0; }
  // Neither similar jobs nor its own attempts have shown what it needs.
  bool IsUnknown() const { return !similar_peak && floor.wanted == 0; }
  // The least that it is known to need.
  Bytes Least() const;
};

// The range for a demand that has a cap.
BudgetRange CappedRange(const MemoryDemand& demand);
// The best budget for a demand that has no cap and is not unknown.
Bytes LearnedBudget(const MemoryDemand& demand, DeviceKind kind);

// The range for a next attempt, on a device where jobs can have `offered` now and `capacity` at
// best. Each of a server's `gpus` should have host memory for new jobs.
BudgetRange HostRange(const MemoryDemand& demand, Bytes capacity, Bytes offered, int gpus);
// A new job that finds too little room is refused memory, and may have to start again. So on a
// `crowded` GPU, where a larger gap comes soon and others can use a small one, it waits for more.
BudgetRange GpuRange(const MemoryDemand& demand, Bytes capacity, Bytes offered, bool crowded);

// The budget for a job whose peak is known.
Bytes WithMargin(Bytes peak, DeviceKind kind);
// To whole MiB.
Bytes RoundUp(Bytes size);

// One step of growth: 1.5 times as much.
Bytes Grown(Bytes budget);

// Whether a host budget should grow ahead of need, so that the job does not have to pause.
bool NearEdge(Bytes used, Bytes budget);

// "it asks for 4 GiB", or "it needs 4 GiB" if the cap was planned.
std::string Asks(const Cap& cap);
// Empty unless the cap on host memory is over `most`, which is the limit that `source` names.
std::string WhyTooLarge(const std::optional<Cap>& cap, Bytes most, std::string_view source);
// FAILED_PRECONDITION, unless `why` is empty.
absl::Status NeverFitsIf(std::string_view why);

}  // namespace trainshed::scheduler
