#include "scheduler/host/parking.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "scheduler/host/placement.h"
#include "scheduler/preemption.h"

namespace trainshed::scheduler {
namespace {

void SetStep(Host& host, Entry& entry, std::optional<Parking> parking) {
  host.state.SetParking(entry.job, parking);
  host.memory().Recharge(host.memory().TenantOf(entry.job.id));
}

// An attempt that stands still for another reason must not be stopped for waiting too long.
void ForgetPauses(Host& host, const Entry& entry) {
  for (const Share& share : entry.attempt().held()) {
    host.DeviceOf(share).TenantOf(entry.job.id).usage.paused_since.reset();
  }
}

// A restore that finds too little memory is the end of the process, so this errs on the high side.
Bytes BudgetToReturnWith(const Device& gpu, const Tenant& tenant) {
  const Bytes budget = tenant.share().budget;
  const Bytes used = gpu.ledger().UseOf(tenant.id());
  if (!MayGrow(tenant.share().source) || tenant.job->request.gpu.exclusive) {
    return std::max(budget, used);
  }
  const Bytes known = std::max(tenant.Need(), kSmallestGpuGuess);
  return std::max({used, tenant.usage.wanted, std::min(budget, WithMargin(known, gpu.kind()))});
}

// The worker waits for this room, unless the memory has already moved.
void WidenRoomOrGiveUp(Host& host, Entry& entry) {
  Parking parking = entry.attempt().parking.value();
  const Bytes before = std::exchange(parking.size, SizeToPark(host, entry));
  const bool goes_on = entry.run.parked || parking.size - before <= host.memory().ledger().Free();
  SetStep(host, entry, goes_on ? std::optional(parking) : std::nullopt);
}

void FinishLeaving(Host& host, Entry& entry) {
  Device& gpu = host.DeviceOf(entry.attempt().gpus().front());
  Parking parking = entry.attempt().parking.value();
  parking.step = ParkStep::kParked;
  // It ran on until the driver had locked it.
  parking.needed = std::max(parking.needed, gpu.ledger().UseOf(entry.job.id));
  gpu.Close(entry.job.id, /*peak=*/0, host.state.now);
  SetStep(host, entry, parking);
  entry.ready_since = host.state.now;
}

bool MustWaitForQueue(const State& state, const Pool& pool, const Entry& entry) {
  return std::ranges::any_of(state.owners, [&](const auto& pair) {
    const std::set<Turn>& ready = pair.second.lanes[1].ready;
    return !ready.empty() && YieldsTo(state, pool, entry, state.jobs.at(ready.begin()->job));
  });
}

bool HasRoomToReturn(const Host& host, const Entry& entry, const Device& gpu) {
  const State& state = host.state;
  const Owner& owner = state.OwnerOf(entry.job);
  const Obstacle obstacle = ObstacleOn(gpu, entry, /*bystander=*/false, state.now);
  // It needs its GPU only to save, or a person waits for it.
  const bool is_pressed = entry.attempt().stop || entry.job.request.on_demand;
  return entry.attempt().parking.value().needed <= gpu.ledger().Free() &&
         gpu.OutOfService().empty() &&
         (obstacle == Obstacle::kNone || (obstacle == Obstacle::kSaturated && is_pressed)) &&
         (owner.quota.gpus == 0 || owner.holding.gpus < owner.quota.gpus) &&
         !(state.way && std::ranges::count(state.way->gpus, gpu.id()) > 0);
}

void Return(Host& host, Entry& entry, Device& gpu) {
  Parking parking = entry.attempt().parking.value();
  if (const Share& share = entry.attempt().gpus().front();
      MayGrow(share.source) && share.budget != parking.needed) {
    host.state.SetBudget(entry.job, 1, parking.needed);
  }
  parking.step = ParkStep::kReturning;
  SetStep(host, entry, parking);
  gpu.Open(entry, 1, /*bystander=*/false);
  gpu.TenantOf(entry.job.id).usage.at_work = true;
  entry.times_passed = 0;
  entry.longest_run_seen = absl::ZeroDuration();
}

}  // namespace

Bytes SizeToPark(const Host& host, const Entry& entry) {
  const Device& gpu = host.DeviceOf(entry.attempt().gpus().front());
  return WithMargin(gpu.ledger().UseOf(entry.job.id), gpu.kind());
}

std::string WhyNotParkable(const Host& host, const Entry& entry) {
  const Attempt& attempt = entry.attempt();
  const std::string& of_driver = host.DeviceOf(attempt.gpus().front()).reading().park_obstacle;
  if (!of_driver.empty()) return of_driver;
  if (attempt.gpus().size() > 1) return "it has several GPUs, which may share memory";
  if (attempt.stop || attempt.parking || entry.run.parked) return "it is already on the move";
  if (!entry.run.park_obstacle) return "its worker has not said that it can be parked";
  if (!entry.run.park_obstacle->empty()) return *entry.run.park_obstacle;
  const Bytes size = SizeToPark(host, entry);
  const Bytes free = std::max<Bytes>(0, host.memory().ledger().Free());
  if (size <= free) return "";
  return absl::StrCat("parking takes ", FormatSize(size), " of host memory, and ", FormatSize(free),
                      " is free");
}

void Park(Host& host, Entry& entry, ParkReason reason) {
  Device& gpu = host.DeviceOf(entry.attempt().gpus().front());
  SetStep(host, entry,
          Parking{reason, ParkStep::kLeaving, SizeToPark(host, entry),
                  BudgetToReturnWith(gpu, gpu.TenantOf(entry.job.id))});
  ForgetPauses(host, entry);
}

bool HasOutgrownItsRoom(const Host& host, const Entry& entry) {
  const Attempt& attempt = entry.attempt();
  return attempt.IsAt(ParkStep::kLeaving) &&
         host.DeviceOf(attempt.gpus().front()).ledger().UseOf(entry.job.id) > attempt.parked_size();
}

bool HasFinishedStep(const Entry& entry) {
  const Run& run = entry.run;
  // A worker that has not yet reported to this scheduler has no obstacle, not even an empty one.
  if (entry.attempt().IsAt(ParkStep::kReturning)) return !run.parked && run.park_obstacle;
  return entry.attempt().IsAt(ParkStep::kLeaving) &&
         (run.parked || !run.park_obstacle.value_or("").empty());
}

void AdvanceParking(Host& host) {
  for (const auto& [number, entry] : host.state.running) {
    const Attempt& attempt = entry->attempt();
    if (HasOutgrownItsRoom(host, *entry)) WidenRoomOrGiveUp(host, *entry);
    if (HasFinishedStep(*entry)) {
      entry->run.parked ? FinishLeaving(host, *entry) : SetStep(host, *entry, std::nullopt);
    }
    const bool rests = entry->job.suspended || attempt.idle;
    if (rests && !attempt.parking && !attempt.gpus().empty() &&
        WhyNotParkable(host, *entry).empty()) {
      Park(host, *entry, entry->job.suspended ? ParkReason::kSuspended : ParkReason::kIdle);
    }
    if (entry->job.IsFrozen()) ForgetPauses(host, *entry);
  }
}

bool WantsItsGpuBack(const Entry& entry) {
  const Attempt& attempt = entry.attempt();
  return attempt.IsAt(ParkStep::kParked) &&
         (attempt.stop ? attempt.stop->graceful : !entry.job.suspended && !attempt.idle);
}

void RestoreParked(Host& host, const Pool& pool, bool queue_was_served) {
  const State& state = host.state;
  std::vector<Entry*> parked;
  for (const auto& [number, entry] : state.running) {
    if (WantsItsGpuBack(*entry)) parked.push_back(entry);
  }
  std::ranges::sort(parked, {}, [](const Entry* entry) { return TurnOf(entry->job); });
  for (Entry* entry : parked) {
    entry->longest_run_seen = std::max(entry->longest_run_seen, state.longest_run_ended);
    Device& gpu = host.DeviceOf(entry->attempt().gpus().front());
    // Memory that is not free yet may be all that the queued job lacks.
    const bool queue_is_first = (!queue_was_served || gpu.unfreed() > 0) &&
                                !entry->attempt().stop && MustWaitForQueue(state, pool, *entry);
    if (!queue_is_first && HasRoomToReturn(host, *entry, gpu)) Return(host, *entry, gpu);
  }
}

}  // namespace trainshed::scheduler
