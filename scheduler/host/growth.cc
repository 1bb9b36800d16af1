#include "scheduler/host/growth.h"

#include <algorithm>

namespace trainshed::scheduler {
namespace {

constexpr absl::Duration kReclaimAfter = absl::Seconds(20);
constexpr absl::Duration kSoon = absl::Minutes(1);

bool Resizable(const Tenant& tenant) {
  return MayGrow(tenant.share().source) && !tenant.attempt().stop;
}

// The budget that the attempt would keep if it settled now.
Bytes SettledBudget(const Device& device, const Tenant& tenant) {
  const Share& share = tenant.share();
  const bool learned = share.source == BudgetSource::kLearned;
  // Nobody else could have the rest of an exclusive GPU.
  if (!Resizable(tenant) || (device.is_gpu() ? tenant.job->request.gpu.exclusive : learned)) {
    return share.budget;
  }
  // A learned budget gives back only what it grew by for a trial, or what was added to it as a
  // guess after the job ran short.
  Bytes known = learned ? tenant.first_budget : 0;
  if (const Bytes needed = tenant.job->history.gpu.needed; needed > 0) {
    known = std::min(known, WithMargin(needed, device.kind()));
  }
  const Bytes enough = std::max(WithMargin(tenant.Need(), device.kind()), known);
  return enough + kSmallestGrowth <= share.budget ? enough : share.budget;
}

void ShrinkIfSettled(State& state, Device& device, Tenant& tenant) {
  if (!tenant.usage.settled) return;
  const Bytes budget = SettledBudget(device, tenant);
  if (budget < tenant.share().budget) state.ChangeBudget(device, tenant, budget);
}

// Nobody knows how much more host memory a job wants, so it gets a good step.
void GrowOnHost(State& state, Device& host, Tenant& tenant) {
  const Bytes charge = host.ledger().ChargeOf(tenant.id());
  const Bytes budget = std::min(Grown(charge), charge + host.ledger().Free());
  if (budget >= charge + kSmallestGrowth) state.ChangeBudget(host, tenant, budget);
}

// Part of `size` would be of no use.
void GrowOnGpu(State& state, Device& gpu, Tenant& tenant, Bytes size, absl::Time now) {
  const Bytes room = gpu.ledger().ChargeOf(tenant.id()) + gpu.ledger().Free();
  if (size > room) return;
  // Otherwise the budget would shrink back before the allocation shows.
  tenant.usage.settled = false;
  if (tenant.usage.peak > 0) tenant.usage.plateau_since = now;
  state.ChangeBudget(gpu, tenant, std::min(WithMargin(size, gpu.kind()), room));
}

// A job that has not touched its GPU keeps its generous guess from the queue, but not for ever from
// a neighbour that is paused: it may be a script that will never use it.
void ReclaimUntouched(State& state, Device& gpu, const Tenant& paused, absl::Time now) {
  if (now - paused.usage.paused_since.value() < kReclaimAfter) return;
  const auto spare = [&](const Tenant& tenant) {
    const bool untouched = Resizable(tenant) && tenant.share().source == BudgetSource::kFirstRun &&
                           tenant.Need() == 0 && !tenant.usage.paused_since;
    return untouched ? std::max<Bytes>(0, tenant.share().budget - kSmallestGpuGuess) : 0;
  };
  Bytes lacking = paused.usage.wanted - gpu.ledger().ChargeOf(paused.id()) - gpu.ledger().Free();
  Bytes all_spare = 0;
  for (const Tenant& tenant : gpu.tenants()) all_spare += spare(tenant);
  if (all_spare < lacking) return;
  for (auto at = gpu.tenants().rbegin(); at != gpu.tenants().rend() && lacking > 0; ++at) {
    const Bytes taken = std::min(spare(*at), lacking);
    if (taken > 0) state.ChangeBudget(gpu, *at, at->share().budget - taken);
    lacking -= taken;
  }
}

void Resize(State& state, Device& device, absl::Time now) {
  for (Tenant& tenant : device.tenants()) {
    if (Resizable(tenant) && !tenant.usage.paused_since) ShrinkIfSettled(state, device, tenant);
  }
  for (Tenant& tenant : device.tenants()) {
    if (!Resizable(tenant) || !tenant.usage.paused_since) continue;
    if (device.is_gpu()) {
      ReclaimUntouched(state, device, tenant, now);
      GrowOnGpu(state, device, tenant, tenant.usage.wanted, now);
    } else {
      GrowOnHost(state, device, tenant);
    }
  }
  const bool none_waits = FirstPaused(device) == nullptr;
  for (Tenant& tenant : device.tenants()) {
    if (!Resizable(tenant) || tenant.usage.paused_since) continue;
    const Bytes used = device.ledger().UseOf(tenant.id());
    if (device.is_gpu()) {
      if (used > tenant.share().budget) GrowOnGpu(state, device, tenant, used, now);
    } else if (none_waits && NearEdge(used, tenant.share().budget)) {
      GrowOnHost(state, device, tenant);
    }
  }
}

}  // namespace

void ResizeBudgets(State& state, absl::Time now) {
  for (Device& device : state.devices) Resize(state, device, now);
}

Bytes SoonFree(const Device& gpu, JobId asker) {
  Bytes spare = gpu.unfreed();
  for (const Tenant& tenant : gpu.tenants()) {
    if (tenant.id() == asker || tenant.usage.paused_since) continue;
    if (tenant.attempt().stop) {
      spare += gpu.ledger().ChargeOf(tenant.id());
    } else if (tenant.job->request.settle_time <= kSoon) {
      const Bytes least = tenant.Need() == 0 ? kSmallestGpuGuess : 0;
      spare +=
          std::max<Bytes>(0, tenant.share().budget - std::max(SettledBudget(gpu, tenant), least));
    }
  }
  return spare;
}

}  // namespace trainshed::scheduler
