#include "scheduler/budget.h"

#include <algorithm>

namespace trainshed::scheduler {
namespace {

// Little that people train with even starts in less.
constexpr Bytes kSmallestHostGuess = MiB(256);
// From the packing benchmark: with less, more new jobs start again, and with more, GPUs stand
// empty.
constexpr int kCrowdedGapPercent = 40;

Bytes RoundUp(Bytes size) { return (size + MiB(1) - 1) / MiB(1) * MiB(1); }

BudgetRange CappedRange(const Cap& cap, const BudgetFloor& floor) {
  return {std::clamp(floor.needed, cap.minimum, cap.preferred), cap.preferred, SourceOf(cap)};
}

Bytes Wanted(const MemoryDemand& demand, DeviceKind kind) {
  return std::max(demand.floor.wanted,
                  demand.similar_peak ? WithMargin(*demand.similar_peak, kind) : 0);
}

}  // namespace

BudgetSource SourceOf(const Cap& cap) {
  const bool declared = cap.minimum == cap.preferred && !cap.planned;
  return declared ? BudgetSource::kDeclared : BudgetSource::kPlanned;
}

bool IsUnknown(const MemoryDemand& demand) {
  return !demand.similar_peak && demand.floor.wanted == 0;
}

BudgetRange HostRange(const MemoryDemand& demand, const Ledger& host, int gpus) {
  if (demand.cap) return CappedRange(*demand.cap, demand.floor);
  const Bytes capacity = host.Capacity();
  if (IsUnknown(demand)) {
    const Bytes generous =
        std::max(capacity / std::max(4, 3 * gpus), std::min(GiB(1), capacity / 2));
    return {std::min(generous, std::max(kSmallestHostGuess, generous / 4)), generous,
            BudgetSource::kFirstRun};
  }
  // An estimate must not keep a job waiting for ever, so all that is available will do.
  const Bytes obtainable =
      std::min(Wanted(demand, DeviceKind::kHost), std::max(host.Offered(), kSmallestHostGuess));
  const Bytes size = std::min(std::max(obtainable, demand.floor.needed), capacity);
  return {size, size, BudgetSource::kLearned};
}

BudgetRange GpuRange(const MemoryDemand& demand, Bytes capacity, Bytes offered, bool crowded) {
  if (demand.cap) return CappedRange(*demand.cap, demand.floor);
  if (demand.mostly_idle && demand.floor.wanted == 0) {
    const Bytes size = std::min(kSmallestGpuGuess, capacity);
    return {size, size, BudgetSource::kFirstRun};
  }
  if (IsUnknown(demand)) {
    const Bytes gap = crowded ? capacity / 100 * kCrowdedGapPercent : capacity / 4;
    const Bytes least = std::min(std::max(std::min(gap, offered), kSmallestGpuGuess), capacity);
    return {least, std::max(least, capacity * 3 / 4), BudgetSource::kFirstRun};
  }
  // A GPU has no swap and no cache to give up, so starting under a known peak would be wasted.
  const Bytes obtainable = std::min(Wanted(demand, DeviceKind::kCuda), offered);
  const Bytes size = std::min(std::max({obtainable, LeastGpu(demand), MiB(1)}), capacity);
  return {size, size, BudgetSource::kLearned};
}

Bytes LeastGpu(const MemoryDemand& demand) {
  if (demand.cap) return CappedRange(*demand.cap, demand.floor).minimum;
  return std::max(demand.floor.needed, demand.similar_peak.value_or(0));
}

// A GPU job asks before it passes its budget and repeats its peak closely, so it needs less.
Bytes WithMargin(Bytes peak, DeviceKind kind) {
  return RoundUp(peak + (kind == DeviceKind::kHost ? peak / 5 + MiB(32) : peak / 64 + MiB(64)));
}

Bytes Grown(Bytes budget) { return RoundUp(budget + std::max(budget / 2, kSmallestGrowth)); }

// Above the 5/6 that a peak fills of its margin, so a job that repeats itself never grows.
bool NearEdge(Bytes used, Bytes budget) { return used >= budget - budget / 10; }

}  // namespace trainshed::scheduler
