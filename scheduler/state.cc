#include "scheduler/state.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace trainshed::scheduler {
namespace {

constexpr size_t kCrowd = 8;

}  // namespace

std::string ProfileKeyOf(const Job& job, DeviceKind processor, DeviceKind memory) {
  if (processor == DeviceKind::kHost) return job.request.profile_key;
  return absl::StrCat(job.request.profile_key, processor == DeviceKind::kCuda ? "/cuda" : "/hip",
                      memory == DeviceKind::kHost ? "/host" : "");
}

State::State(Config settings, Profiles known)
    : config(std::move(settings)), profiles(std::move(known)) {
  if (config.cluster) config.host = {.total = config.cluster->max_memory};
  devices.emplace_back(kHost, DeviceKind::kHost, config.host);
  for (const auto& [name, quota] : config.quotas) owners[name].quota = quota;
}

Device& State::DeviceFor(const std::string& id, DeviceKind kind) {
  const auto found = std::ranges::find(devices, id, &Device::id);
  return found == devices.end() ? devices.emplace_back(id, kind, DeviceLimits{}) : *found;
}

const Device& State::DeviceOf(const Share& share) const {
  return *std::ranges::find(devices, share.device, &Device::id);
}

MemoryDemand State::HostDemand(const Job& job, DeviceKind processor) const {
  MemoryDemand demand{job.request.HostCap(processor != DeviceKind::kHost), job.history.host};
  if (!demand.cap) {
    demand.similar_peak = profiles.PeakOf(ProfileKeyOf(job, processor, DeviceKind::kHost));
  }
  return demand;
}

MemoryDemand State::GpuDemand(const Job& job, DeviceKind kind) const {
  MemoryDemand demand{job.request.gpu.kinds.at(kind), job.history.gpu};
  demand.mostly_idle = job.request.on_demand;
  if (demand.cap || demand.mostly_idle) return demand;
  demand.similar_peak = profiles.PeakOf(ProfileKeyOf(job, kind, kind));
  // A sweep must not wait for its first run to end, which may take all night.
  for (const Device& device : devices) {
    if (device.kind() != kind) continue;
    for (const Tenant& tenant : device.tenants()) {
      if (tenant.usage.settled && tenant.job->request.profile_key == job.request.profile_key) {
        demand.similar_peak = std::max(demand.similar_peak.value_or(0), tenant.Need());
      }
    }
  }
  const auto similar = outgrown.find(job.request.profile_key);
  if (IsUnknown(demand) && similar != outgrown.end()) {
    demand.floor = jobs.at(similar->second).job.history.gpu;
  }
  return demand;
}

bool State::IsCrowded(const Device& gpu) const {
  size_t waiting = 0;
  for (const auto& [name, owner] : owners) waiting += owner.ready[1].size();
  return waiting >= kCrowd && gpu.HasTurnover();
}

void State::Open(Entry& entry) {
  entry.order = OwnerOf(entry.job).last_start = next_order++;
  --OwnerOf(entry.job).queued;
  entry.has_checkpoint = entry.has_collectives = entry.placed = false;
  entry.times_passed = 0;
  running[entry.order] = &entry;
  reserved_cpus += entry.job.request.cpus;
  const std::vector<Share>& shares = entry.attempt().shares;
  for (size_t index = 0; index < shares.size(); ++index) {
    const DeviceKind kind = shares[index].kind;
    const bool bystander = index > 0 && GpuDemand(entry.job, kind).IsBystander();
    DeviceFor(shares[index].device, kind).Open(&entry.job, index, bystander);
  }
}

void State::Close(Entry& entry, Bytes gpu_peak, absl::Time now) {
  running.erase(entry.order);
  ++OwnerOf(entry.job).queued;
  reserved_cpus -= entry.job.request.cpus;
  for (const Share& share : entry.attempt().shares) {
    DeviceFor(share.device, share.kind).Close(entry.job.id, gpu_peak, now);
  }
  entry.job.attempt.reset();
}

void State::ChangeBudget(Device& device, Tenant& tenant, Bytes budget) {
  device.SetBudget(tenant, budget);
  tenant.usage.paused_since.reset();
  actions.emplace_back(SetBudget{tenant.id(), tenant.index, budget});
}

void State::OrderStop(Job& job, Stop stop) {
  job.attempt.value().stop = stop;
  actions.emplace_back(StopAttempt{job.id, std::move(stop)});
}

const Device* State::PausedOn(const Job& job) const {
  for (const Share& share : job.attempt.value().shares) {
    const Device& device = DeviceOf(share);
    if (device.TenantOf(job.id).usage.paused_since) return &device;
  }
  return nullptr;
}

const Tenant* FirstPaused(const Device& device) {
  for (const Tenant& tenant : device.tenants()) {
    if (tenant.usage.paused_since && !tenant.attempt().stop) return &tenant;
  }
  return nullptr;
}

}  // namespace trainshed::scheduler
