// How large a budget is, on any device.
#pragma once

#include <optional>

#include "scheduler/host/ledger.h"
#include "scheduler/job.h"

namespace trainshed::scheduler {

// A smaller rise would only let a job run into its edge again.
inline constexpr Bytes kSmallestGrowth = MiB(16);

// Little that people train with even starts in less.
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

  // Whether it is unlikely to compute on a GPU that it is given.
  bool IsBystander() const { return mostly_idle || similar_peak == 0; }
};

BudgetSource SourceOf(const Cap& cap);
// Neither similar jobs nor its own attempts have shown what it needs.
bool IsUnknown(const MemoryDemand& demand);

// The budget for a next attempt. Each of a server's `gpus` should have room for new jobs.
BudgetRange HostRange(const MemoryDemand& demand, const Ledger& host, int gpus);
// A new job that finds too little room is refused memory, and may have to start again. So on a
// `crowded` GPU, where a larger gap comes soon and others can use a small one, it waits for more.
BudgetRange GpuRange(const MemoryDemand& demand, Bytes capacity, Bytes offered, bool crowded);

// The smallest GPU on which a next attempt has a chance.
Bytes LeastGpu(const MemoryDemand& demand);

// The budget for a job whose peak is known.
Bytes WithMargin(Bytes peak, DeviceKind kind);

// One step of growth: 1.5 times as much.
Bytes Grown(Bytes budget);

// Whether a host budget should grow ahead of need, so that the job does not have to pause.
bool NearEdge(Bytes used, Bytes budget);

}  // namespace trainshed::scheduler
