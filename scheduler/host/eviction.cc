#include "scheduler/host/eviction.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "scheduler/host/parking.h"

namespace trainshed::scheduler {
namespace {

// Time for someone to close the program that keeps a lone job from growing.
constexpr absl::Duration kWaitForOtherPrograms = absl::Minutes(1);
// A GPU's readings and its jobs' counts are taken apart, so a briefer shortage may be no real one.
constexpr absl::Duration kLastingShortage = absl::Seconds(1);
// The longest that a job which cannot run again waits for others like it to finish.
constexpr absl::Duration kLongestWaitInPack = absl::Hours(7 * 24);
// A worker lets a job that has been asked to end take this much more, to save itself.
constexpr Bytes kRoomToSave = MiB(256);

// Whether `most` is enough beyond the tenant's charge for another attempt to get much further.
bool IsWellBeyond(Bytes most, const Device& device, const Tenant& tenant) {
  const Bytes charge = device.ledger().ChargeOf(tenant.id());
  return most >= charge + std::max(charge / 4, kSmallestGrowth);
}

bool OthersMatter(const Device& device, const Tenant& tenant) {
  return IsWellBeyond(device.ledger().Capacity(), device, tenant);
}

// Whether it is the owner's quota, and not the host, that has no more for the tenant.
bool IsAtQuota(const Host& host, const Device& device, const Tenant& tenant) {
  const Bytes past_budget = device.ledger().ChargeOf(tenant.id()) - tenant.share().budget;
  return !device.is_gpu() && host.QuotaRoom(*tenant.job) < past_budget + kSmallestGrowth;
}

// Whether the tenant's pack started together with it, and is working through its larger members.
bool WaitsInPack(const Host& host, const Tenant& tenant) {
  if (!tenant.job->HasOneChance()) return false;
  return std::ranges::any_of(host.memory().tenants(), [&](const Tenant& other) {
    const bool in_pack = other.profile_key == tenant.profile_key ||
                         (other.job->HasOneChance() && other.usage.outgrew);
    return in_pack && other.Resizable() && !other.usage.paused_since &&
           other.Need() >= tenant.Need();
  });
}

// Whether the tenant can give up the device's memory and lose nothing.
bool CanPark(const Host& host, const Device& device, const Tenant& tenant) {
  return device.is_gpu() && WhyNotParkable(host, *tenant.entry).empty() &&
         std::max(tenant.usage.wanted, device.ledger().UseOf(tenant.id())) <=
             device.ledger().Capacity();
}

// How long an attempt that shares its device stays paused.
absl::Duration PatienceOf(const Host& host, const Device& device, const Tenant& tenant) {
  const Entry& entry = *tenant.entry;
  const absl::Duration limit = host.state.config.pause_limit;
  if (entry.run.has_collectives || entry.attempt().gpus().size() > 1) {
    return std::min(limit, kLongestCollectivePause);
  }
  if (entry.run.has_checkpoint && entry.job.MayRerun()) return limit;
  if (!entry.job.request.on_demand && CanPark(host, device, tenant)) return limit;
  // The guard ends this wait, at GpuWaitLimit, with an error that the job may handle.
  if (device.is_gpu()) return absl::InfiniteDuration();
  if (entry.job.request.on_demand) return limit;
  if (WaitsInPack(host, tenant)) return std::max(limit, kLongestWaitInPack);
  // It waits for as long as its work would take to do again, unless that keeps others waiting.
  return std::max(
      limit, host.state.HasReady() ? std::min(entry.run.run_time, 3 * limit) : entry.run.run_time);
}

// When a paused attempt gives up waiting, unless a deadlock comes first.
absl::Time EndOfPatience(const Host& host, const Device& device, const Tenant& tenant) {
  const std::optional<absl::Time>& since = tenant.usage.paused_since;
  if (!since || tenant.entry->run.has_helpers) return absl::InfiniteFuture();
  const auto could_make_room = [&](const Tenant& other) {
    return other.job->request.owner == tenant.job->request.owner && !other.usage.paused_since;
  };
  if (IsAtQuota(host, device, tenant) && std::ranges::none_of(device.tenants(), could_make_room)) {
    return *since;
  }
  if (device.tenants().size() == 1) {
    // On a GPU the guard refuses what can never be had, and the job may well cope.
    if (device.is_gpu()) return absl::InfiniteFuture();
    if (!OthersMatter(device, tenant)) return *since;
    return *since + std::min(host.state.config.pause_limit, kWaitForOtherPrograms);
  }
  return *since + PatienceOf(host, device, tenant);
}

// For a job that cannot run again, a refused allocation is an error that it can handle, where a
// stop would be its end. Returns whether it was refused.
bool RefuseInsteadOfStopping(const Host& host, const Device& device, Tenant& tenant) {
  if (!device.is_gpu() || tenant.job->MayRerun()) return false;
  // A person would rather have the error than wait for a parked kernel.
  if (!tenant.job->request.on_demand && CanPark(host, device, tenant)) return false;
  tenant.usage.denied = true;
  tenant.usage.paused_since.reset();
  return true;
}

bool AnyStopping(const Device& device) {
  return std::ranges::any_of(device.tenants(), &Tenant::IsLeaving);
}

std::string DescribeUse(const Device& device, const Tenant& tenant) {
  return absl::StrCat(FormatSize(device.ledger().UseOf(tenant.id())), " of ", device.Memory());
}

std::string AdviceFor(StopKind kind, const Device& device) {
  if (kind == StopKind::kPressure) {
    return "Close the programs that hold the memory; `trainshed devices` lists them.";
  }
  if (kind == StopKind::kOutgrown) {
    return "Use a smaller batch or model, stream the data instead of loading it whole, or give the "
           "server more memory.";
  }
  return absl::StrCat("With ", device.is_gpu() ? "--gpu-memory" : "--memory",
                      ", a job starts only when all that it needs is free.");
}

bool IsShort(const Device& device) {
  return device.ledger().reading().available < device.ledger().limits().headroom / 2;
}

// The job is parked if it can be. Otherwise it gets SIGTERM and its grace, if the device has room
// for it to go on that long. A kernel has nothing to save then, and a person waits for it.
void StopForMemory(Host& host, const Device& device, const Tenant& tenant, StopKind kind,
                   std::string summary) {
  if (kind != StopKind::kOutgrown && CanPark(host, device, tenant)) {
    return Park(host, *tenant.entry, ParkReason::kMemory);
  }
  const bool has_room =
      !IsShort(device) && (device.is_gpu() || device.ledger().reading().available >= kRoomToSave);
  host.state.RequestStop(
      *tenant.job, {.kind = kind,
                    .graceful = has_room && !tenant.job->request.on_demand,
                    .summary = std::move(summary),
                    .device = device.id(),
                    .cause = device.is_gpu() ? Cause::kDeviceOom : Cause::kHostOom,
                    .reason = device.is_gpu() ? "GPU memory ran short" : "host memory ran short",
                    .advice = AdviceFor(kind, device)});
}

// The grace of a stop for memory lasts only while the device can afford it.
void CutGraceIfShort(Host& host, const Device& device) {
  if (!IsShort(device)) return;
  for (const Tenant& tenant : device.tenants()) {
    std::optional<Stop> stop = tenant.attempt().stop;
    if (!stop || !stop->graceful || stop->kind == StopKind::kCancel) continue;
    stop->graceful = false;
    host.state.RequestStop(*tenant.job, *std::move(stop));
  }
}

// Attempts over budget go first, then those that can be parked, then those that can run again, and
// of those the youngest.
const Tenant* ChooseVictim(const Host& host, const Device& device, Bytes smallest_use) {
  const auto precedence = [&](const Tenant& tenant) {
    const bool over_budget =
        tenant.usage.paused_since || device.ledger().UseOf(tenant.id()) > tenant.Allowance();
    return std::tuple(over_budget, CanPark(host, device, tenant), tenant.job->MayRerun());
  };
  const Tenant* victim = nullptr;
  for (const Tenant& tenant : device.tenants()) {
    if (tenant.attempt().stop || device.ledger().UseOf(tenant.id()) < smallest_use) continue;
    if (victim == nullptr || precedence(tenant) >= precedence(*victim)) victim = &tenant;
  }
  return victim;
}

bool RelievePressure(Host& host, const Device& device, absl::Time now) {
  const Ledger& ledger = device.ledger();
  if (!IsShort(device)) return false;
  if (device.is_gpu() &&
      (device.unfreed() > 0 || now - device.short_since().value_or(now) < kLastingShortage)) {
    return false;
  }
  // The memory of an attempt that is being killed or parked is about to come back.
  for (const Tenant& tenant : device.tenants()) {
    const std::optional<Stop>& stop = tenant.attempt().stop;
    if (stop ? !stop->graceful : tenant.IsLeaving()) return false;
  }
  // While others leave what jobs were promised, any shortage is an overshoot that a worker is
  // already dealing with, and no neighbour may pay for it.
  if (ledger.Free() >= 0 || ledger.Offered() == ledger.Capacity()) return false;
  // Stopping a tiny job would lose its work and help nobody.
  const Tenant* victim = ChooseVictim(host, device, /*smallest_use=*/ledger.limits().headroom / 8);
  if (victim == nullptr) return false;
  StopForMemory(host, device, *victim, StopKind::kPressure,
                absl::StrCat("Stopped while using ", DescribeUse(device, *victim), ", because the ",
                             device.is_gpu() ? "GPU" : "machine", " had only ",
                             FormatSize(ledger.reading().available),
                             " left: ", ledger.DescribeOthers(), "."));
  return true;
}

// Pausing an attempt that is past its GPU budget would give its neighbours nothing back.
bool StopTrespasser(Host& host, const Device& gpu) {
  const Ledger& ledger = gpu.ledger();
  if (gpu.OfferedSoon() >= ledger.charged()) return false;
  for (const Tenant& tenant : gpu.tenants()) {
    const Share& share = tenant.share();
    const Bytes excess = ledger.UseOf(tenant.id()) - share.budget;
    // A hard cap is for the worker to enforce, and headroom is there for a context or so.
    const Bytes tolerated = tenant.usage.escaped ? 0 : ledger.limits().headroom;
    if (!MayGrow(share.source) || excess <= tolerated) continue;
    const bool alone = gpu.tenants().size() == 1;
    StopForMemory(
        host, gpu, tenant, alone ? StopKind::kOutgrown : StopKind::kYield,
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
// None is sure to, which is why EndOfPatience ends every pause.
std::set<JobId> FindHopeful(const Host& host) {
  std::set<JobId> hopeful;
  for (size_t before = SIZE_MAX; before != hopeful.size();) {
    before = hopeful.size();
    for (const auto& [number, entry] : host.state.running) {
      const Device* device = entry->attempt().stop ? nullptr : host.PausedOn(entry->job);
      // A lone attempt waits for no other, and its wait has an end of its own.
      if (device == nullptr || entry->run.has_helpers || device->tenants().size() == 1 ||
          std::ranges::any_of(device->tenants(),
                              [&](const Tenant& other) { return hopeful.contains(other.id()); })) {
        hopeful.insert(entry->job.id);
      }
    }
  }
  return hopeful;
}

bool BreakDeadlock(Host& host, Device& device) {
  if (device.FirstPaused() == nullptr || device.unfreed() > 0) return false;
  // Those that only a quota or a pack's leader holds back are not short of this device's memory.
  if (!device.is_gpu() && device.ledger().Free() >= kSmallestGrowth) return false;
  const std::set<JobId> hopeful = FindHopeful(host);
  if (std::ranges::any_of(device.tenants(),
                          [&](const Tenant& tenant) { return hopeful.contains(tenant.id()); })) {
    return false;
  }
  Tenant& victim = device.TenantOf(ChooseVictim(host, device, /*smallest_use=*/0)->id());
  if (RefuseInsteadOfStopping(host, device, victim)) return true;
  StopForMemory(
      host, device, victim, StopKind::kYield,
      absl::StrCat("Gave up its ", DescribeUse(device, victim), ", because all ",
                   device.tenants().size(), device.is_gpu() ? " jobs there" : " running jobs",
                   " were paused for more, with ", FormatSize(device.ledger().Offered()),
                   " between them."));
  return true;
}

// Whether another attempt could get no further, unless a job ends that shows no sign of doing so.
bool IsHopeless(const Host& host, const Tenant& tenant) {
  const Device& memory = host.memory();
  const bool at_quota = IsAtQuota(host, memory, tenant);
  const auto is_rival = [&](const Tenant& other) {
    return &other != &tenant &&
           (!at_quota || other.job->request.owner == tenant.job->request.owner);
  };
  const auto may_end = [&](const Tenant& other) {
    return is_rival(other) && (other.usage.paused_since || !host.state.IsLingering(*other.entry));
  };
  if (std::ranges::none_of(memory.tenants(), is_rival)) return true;
  const Bytes most = host.state.OwnerOf(*tenant.job).WithinQuota(memory.ledger().Offered());
  return !IsWellBeyond(most, memory, tenant) && std::ranges::none_of(memory.tenants(), may_end);
}

void GiveUpWaiting(Host& host, const Device& device, Tenant& tenant) {
  const absl::Duration pause = host.state.now - tenant.usage.paused_since.value();
  if (RefuseInsteadOfStopping(host, device, tenant)) return;
  const bool at_quota = IsAtQuota(host, device, tenant);
  const bool alone = device.tenants().size() == 1;
  const std::string quota = FormatSize(host.state.OwnerOf(*tenant.job).quota.host);
  const std::string holders =
      alone && !OthersMatter(device, tenant) ? "" : device.DescribeHolders(tenant.id());
  if (device.is_gpu() || !IsHopeless(host, tenant)) {
    return StopForMemory(
        host, device, tenant, StopKind::kYield,
        absl::StrCat("Gave up its ", DescribeUse(device, tenant), ", after a pause of ",
                     trainshed::FormatDuration(absl::Trunc(pause, absl::Seconds(1))),
                     " waiting for more: ", at_quota ? "its owner's quota is " + quota : holders,
                     "."));
  }
  const std::string limit =
      at_quota ? "its owner's quota is " + quota
               : absl::StrCat("jobs can have ", FormatSize(device.ledger().Offered()),
                              " on this machine", holders.empty() ? "" : " while ", holders);
  StopForMemory(host, device, tenant, StopKind::kOutgrown,
                absl::StrCat("Ran out of host memory: it reached ",
                             FormatSize(device.ledger().UseOf(tenant.id())), ", and ", limit, "."));
}

void EvictFrom(Host& host, Device& device) {
  const absl::Time now = host.state.now;
  CutGraceIfShort(host, device);
  if (device.is_gpu() && !AnyStopping(device) && StopTrespasser(host, device)) return;
  if (RelievePressure(host, device, now) || AnyStopping(device) || BreakDeadlock(host, device)) {
    return;
  }
  // Youngest first, so that what it frees may spare an older one.
  for (auto at = device.tenants().rbegin(); at != device.tenants().rend(); ++at) {
    if (now >= EndOfPatience(host, device, *at)) return GiveUpWaiting(host, device, *at);
  }
}

}  // namespace

void Evict(Host& host) {
  for (Device& device : host.devices) EvictFrom(host, device);
}

absl::Time NextEvictionTime(const Host& host) {
  absl::Time next = absl::InfiniteFuture();
  for (const Device& device : host.devices) {
    if (AnyStopping(device)) continue;
    for (const Tenant& tenant : device.tenants()) {
      next = std::min(next, EndOfPatience(host, device, tenant));
    }
  }
  return next;
}

}  // namespace trainshed::scheduler
