#include "scheduler/host/eviction.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace trainshed::scheduler {
namespace {

// Time for someone to close the program that keeps a lone job from growing.
constexpr absl::Duration kWaitForOtherPrograms = absl::Minutes(1);
// A GPU's readings and its jobs' counts are taken apart, so a briefer shortage may be no real one.
constexpr absl::Duration kLastingShortage = absl::Seconds(1);

bool MayRerun(const Job& job) {
  // One that runs on demand would start again, but what its client was doing would not.
  return !job.request.on_demand && job.request.retries > 0 &&
         job.history.attempts < job.request.max_attempts;
}

bool OthersMatter(const Device& device, const Tenant& tenant) {
  const Bytes charge = device.ledger().ChargeOf(tenant.id());
  return device.ledger().Capacity() >= charge + std::max(charge / 4, kSmallestGrowth);
}

// How long an attempt that shares its device stays paused.
absl::Duration PatienceOf(const State& state, const Tenant& tenant) {
  const Entry& entry = state.jobs.at(tenant.id());
  if (entry.has_collectives || entry.attempt().gpus().size() > 1) {
    return std::min(state.config.pause_limit, kLongestCollectivePause);
  }
  const bool loses_little = entry.has_checkpoint && MayRerun(entry.job);
  return loses_little ? state.config.pause_limit : absl::InfiniteDuration();
}

// When a paused attempt gives up waiting, unless a deadlock comes first.
absl::Time EndOfPatience(const State& state, const Device& device, const Tenant& tenant) {
  const std::optional<absl::Time>& since = tenant.usage.paused_since;
  if (!since) return absl::InfiniteFuture();
  if (device.tenants().size() == 1) {
    // On a GPU the guard refuses what can never be had, and the job may well cope.
    if (device.is_gpu()) return absl::InfiniteFuture();
    if (!OthersMatter(device, tenant)) return *since;
    return *since + std::min(state.config.pause_limit, kWaitForOtherPrograms);
  }
  return *since + PatienceOf(state, tenant);
}

// For a job that cannot run again, a refused allocation is an error that it can handle, where a
// stop would be its end. Returns whether it was refused.
bool RefuseInsteadOfStopping(const Device& device, Tenant& tenant) {
  if (!device.is_gpu() || MayRerun(*tenant.job)) return false;
  tenant.usage.denied = true;
  tenant.usage.paused_since.reset();
  return true;
}

bool AnyStopping(const Device& device) {
  return std::ranges::any_of(
      device.tenants(), [](const Tenant& tenant) { return tenant.attempt().stop.has_value(); });
}

std::string DescribeUse(const Device& device, const Tenant& tenant) {
  return absl::StrCat(FormatSize(device.ledger().UseOf(tenant.id())), " of ", device.Memory());
}

void Order(State& state, const Device& device, const Tenant& tenant, StopKind kind,
           std::string summary) {
  state.OrderStop(*tenant.job,
                  {.kind = kind, .summary = std::move(summary), .device = device.id()});
}

// Attempts over budget go first, then those that can run again, and of those the youngest.
const Tenant* ChooseVictim(const Device& device, Bytes smallest_use) {
  const auto precedence = [&](const Tenant& tenant) {
    const bool over_budget =
        tenant.usage.paused_since || device.ledger().UseOf(tenant.id()) > tenant.share().budget;
    return std::tuple(over_budget, MayRerun(*tenant.job));
  };
  const Tenant* victim = nullptr;
  for (const Tenant& tenant : device.tenants()) {
    if (tenant.attempt().stop || device.ledger().UseOf(tenant.id()) < smallest_use) continue;
    if (victim == nullptr || precedence(tenant) >= precedence(*victim)) victim = &tenant;
  }
  return victim;
}

bool RelievePressure(State& state, const Device& device, absl::Time now) {
  const Ledger& ledger = device.ledger();
  if (ledger.reading().available >= ledger.limits().headroom / 2) return false;
  if (device.is_gpu() &&
      (device.unfreed() > 0 || now - device.short_since().value_or(now) < kLastingShortage)) {
    return false;
  }
  // The memory of an attempt that is being killed is about to come back.
  for (const Tenant& tenant : device.tenants()) {
    if (const auto& stop = tenant.attempt().stop; stop && !stop->graceful) return false;
  }
  // While others leave what jobs were promised, any shortage is an overshoot that a worker is
  // already dealing with, and no neighbour may pay for it.
  if (ledger.Free() >= 0 || ledger.Offered() == ledger.Capacity()) return false;
  // Stopping a tiny job would lose its work and help nobody.
  const Tenant* victim = ChooseVictim(device, /*smallest_use=*/ledger.limits().headroom / 8);
  if (victim == nullptr) return false;
  Order(state, device, *victim, StopKind::kPressure,
        absl::StrCat("Stopped while using ", DescribeUse(device, *victim), ", because the ",
                     device.is_gpu() ? "GPU" : "machine", " had only ",
                     FormatSize(ledger.reading().available), " left: ", ledger.DescribeOthers(),
                     "."));
  return true;
}

// Pausing an attempt that is past its GPU budget would give its neighbours nothing back.
bool StopTrespasser(State& state, const Device& gpu) {
  const Ledger& ledger = gpu.ledger();
  if (gpu.OfferedSoon() >= ledger.charged()) return false;
  for (const Tenant& tenant : gpu.tenants()) {
    const Share& share = tenant.share();
    const Bytes excess = ledger.UseOf(tenant.id()) - share.budget;
    // A hard cap is for the worker to enforce, and headroom is there for a context or so.
    const Bytes tolerated = tenant.usage.escaped ? 0 : ledger.limits().headroom;
    if (!MayGrow(share.source) || excess <= tolerated) continue;
    const bool alone = gpu.tenants().size() == 1;
    Order(
        state, gpu, tenant, alone ? StopKind::kOutgrown : StopKind::kYield,
        absl::StrCat("Stopped at ", DescribeUse(gpu, tenant), ", past its budget of ",
                     FormatSize(share.budget),
                     tenant.usage.escaped ? ", by allocations that the guard did not see: " : ": ",
                     alone ? absl::StrCat("jobs can have ", FormatSize(gpu.OfferedSoon()))
                           : "the rest was promised to other jobs",
                     "."));
    return true;
  }
  return false;
}

// The jobs that may yet end by themselves: those that run, and those that wait for one that may.
std::set<JobId> FindHopeful(const State& state) {
  std::set<JobId> hopeful;
  for (size_t before = SIZE_MAX; before != hopeful.size();) {
    before = hopeful.size();
    for (const auto& [order, entry] : state.running) {
      const Device* device = entry->attempt().stop ? nullptr : state.PausedOn(entry->job);
      // A lone attempt waits for no other, and its wait has an end of its own.
      if (device == nullptr || device->tenants().size() == 1 ||
          std::ranges::any_of(device->tenants(),
                              [&](const Tenant& other) { return hopeful.contains(other.id()); })) {
        hopeful.insert(entry->job.id);
      }
    }
  }
  return hopeful;
}

bool BreakDeadlock(State& state, Device& device) {
  if (FirstPaused(device) == nullptr || device.unfreed() > 0) return false;
  const std::set<JobId> hopeful = FindHopeful(state);
  if (std::ranges::any_of(device.tenants(),
                          [&](const Tenant& tenant) { return hopeful.contains(tenant.id()); })) {
    return false;
  }
  Tenant& victim = device.TenantOf(ChooseVictim(device, /*smallest_use=*/0)->id());
  if (RefuseInsteadOfStopping(device, victim)) return true;
  Order(state, device, victim, StopKind::kYield,
        absl::StrCat("Gave up its ", DescribeUse(device, victim), ", because all ",
                     device.tenants().size(), device.is_gpu() ? " jobs there" : " running jobs",
                     " were paused for more, with ", FormatSize(device.ledger().Offered()),
                     " between them."));
  return true;
}

void GiveUpWaiting(State& state, const Device& device, Tenant& tenant) {
  if (RefuseInsteadOfStopping(device, tenant)) return;
  const Ledger& ledger = device.ledger();
  if (device.tenants().size() > 1) {
    return Order(
        state, device, tenant, StopKind::kYield,
        absl::StrCat("Gave up its ", DescribeUse(device, tenant), ", after a pause of ",
                     trainshed::FormatDuration(PatienceOf(state, tenant)), " waiting for more."));
  }
  Order(state, device, tenant, StopKind::kOutgrown,
        absl::StrCat("Ran out of host memory: it reached ", FormatSize(ledger.UseOf(tenant.id())),
                     ", and jobs can have ", FormatSize(ledger.Offered()), " on this machine",
                     OthersMatter(device, tenant) ? " while " + ledger.DescribeOthers() : "", "."));
}

void Relieve(State& state, Device& device, absl::Time now) {
  if (device.is_gpu() && !AnyStopping(device) && StopTrespasser(state, device)) return;
  if (RelievePressure(state, device, now) || AnyStopping(device) || BreakDeadlock(state, device)) {
    return;
  }
  // Youngest first, so that what it frees may spare an older one.
  for (auto at = device.tenants().rbegin(); at != device.tenants().rend(); ++at) {
    if (now >= EndOfPatience(state, device, *at)) return GiveUpWaiting(state, device, *at);
  }
}

}  // namespace

void RelieveMemory(State& state, absl::Time now) {
  for (Device& device : state.devices) Relieve(state, device, now);
}

absl::Time NextReliefTime(const State& state) {
  absl::Time next = absl::InfiniteFuture();
  for (const Device& device : state.devices) {
    if (AnyStopping(device)) continue;
    for (const Tenant& tenant : device.tenants()) {
      next = std::min(next, EndOfPatience(state, device, tenant));
    }
  }
  return next;
}

}  // namespace trainshed::scheduler
