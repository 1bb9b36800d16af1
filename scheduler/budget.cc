#include "scheduler/budget.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace trainshed::scheduler {
namespace {

// From the packing benchmark: with less, more new jobs start again, and with more, GPUs stand
// empty.
constexpr int kCrowdedGapPercent = 40;

// A margin is given where there is room, and never waited for. Nor is a guess, beyond what jobs can
// have now.
BudgetRange LearnedRange(const MemoryDemand& demand, DeviceKind kind, Bytes least, Bytes capacity,
                         Bytes offered) {
  const Bytes guess = demand.impatient ? 0 : std::min(demand.floor.wanted, offered);
  const Bytes minimum = std::min(std::max(least, guess), capacity);
  return {minimum, std::clamp(LearnedBudget(demand, kind), minimum, capacity),
          BudgetSource::kLearned};
}

}  // namespace

Bytes MemoryDemand::Least() const {
  return cap ? CappedRange(*this).minimum : std::max(floor.needed, similar_peak.value_or(0));
}

BudgetRange CappedRange(const MemoryDemand& demand) {
  const Cap& cap = demand.cap.value();
  const bool declared = cap.minimum == cap.preferred && !cap.planned;
  return {std::clamp(demand.floor.needed, cap.minimum, cap.preferred), cap.preferred,
          declared ? BudgetSource::kDeclared : BudgetSource::kPlanned};
}

Bytes LearnedBudget(const MemoryDemand& demand, DeviceKind kind) {
  return std::max({demand.floor.wanted, demand.floor.needed,
                   demand.similar_peak ? WithMargin(*demand.similar_peak, kind) : 0});
}

BudgetRange HostRange(const MemoryDemand& demand, Bytes capacity, Bytes offered, int gpus) {
  if (demand.cap) return CappedRange(demand);
  if (demand.IsUnknown()) {
    const Bytes generous =
        std::max(capacity / std::max(4, 3 * gpus), std::min(GiB(1), capacity / 2));
    const Bytes least =
        demand.impatient ? 2 * kSmallestHostBudget : std::max(kSmallestHostGuess, generous / 4);
    return {std::min(generous, least), generous, BudgetSource::kFirstRun};
  }
  // A host budget can wait to grow, so a job may start under a peak that other programs rule out.
  offered = std::max(offered, kSmallestHostGuess);
  const Bytes peak = std::min(RoundUp(demand.similar_peak.value_or(0)), offered);
  return LearnedRange(demand, DeviceKind::kHost,
                      std::max({peak, demand.floor.needed, kSmallestHostBudget}), capacity,
                      offered);
}

BudgetRange GpuRange(const MemoryDemand& demand, Bytes capacity, Bytes offered, bool crowded) {
  if (demand.cap) return CappedRange(demand);
  if (demand.mostly_idle && demand.floor.wanted == 0) {
    const Bytes size = std::min(kSmallestGpuGuess, capacity);
    return {size, size, BudgetSource::kFirstRun};
  }
  if (demand.IsUnknown()) {
    const Bytes gap = demand.impatient ? 0
                      : crowded        ? capacity / 100 * kCrowdedGapPercent
                                       : capacity / 4;
    const Bytes least = std::min(std::max(std::min(gap, offered), kSmallestGpuGuess), capacity);
    return {least, std::max(least, capacity * 3 / 4), BudgetSource::kFirstRun};
  }
  // A GPU has no swap and no cache to give up, so starting under a known peak would be wasted.
  BudgetRange range =
      LearnedRange(demand, DeviceKind::kCuda, std::max(demand.Least(), MiB(1)), capacity, offered);
  range.preferred = std::max(range.minimum, std::min(range.preferred, offered));
  return range;
}

Bytes RoundUp(Bytes size) { return (size + MiB(1) - 1) / MiB(1) * MiB(1); }

// A GPU job asks before it passes its budget and repeats its peak closely, so it needs less.
Bytes WithMargin(Bytes peak, DeviceKind kind) {
  return RoundUp(peak + (kind == DeviceKind::kHost ? peak / 5 + MiB(32) : peak / 64 + MiB(64)));
}

Bytes Grown(Bytes budget) { return RoundUp(budget + std::max(budget / 2, kSmallestGrowth)); }

// Above the 5/6 that a peak fills of its margin, so a job that repeats itself never grows.
bool NearEdge(Bytes used, Bytes budget) { return used >= budget - budget / 10; }

std::string Asks(const Cap& cap) {
  return absl::StrCat("it ", cap.planned ? "needs " : "asks for ", FormatSize(cap.minimum));
}

std::string WhyTooLarge(const std::optional<Cap>& cap, Bytes most, std::string_view source) {
  if (!cap || cap->minimum <= most) return "";
  return absl::StrCat(Asks(*cap), " of host memory, and jobs can have at most ", FormatSize(most),
                      " (", source, ")");
}

absl::Status NeverFitsIf(std::string_view why) {
  if (why.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("the job can never fit: ", why));
}

}  // namespace trainshed::scheduler
