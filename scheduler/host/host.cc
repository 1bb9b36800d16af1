#include "scheduler/host/host.h"

#include <algorithm>
#include <limits>

namespace trainshed::scheduler {
namespace {

constexpr size_t kCrowd = 8;

}  // namespace

Host::Host(State& scheduler_state, DeviceLimits limits) : state(scheduler_state) {
  devices.emplace_back(kHost, DeviceKind::kHost, limits);
}

Device& Host::DeviceFor(const std::string& id, DeviceKind kind) {
  const auto found = std::ranges::find(devices, id, &Device::id);
  return found == devices.end() ? devices.emplace_back(id, kind, DeviceLimits{}) : *found;
}

const Device& Host::DeviceOf(const Share& share) const {
  return *std::ranges::find(devices, share.device, &Device::id);
}

const Device* Host::PausedOn(const Job& job) const {
  for (const Share& share : job.attempt.value().held()) {
    const Device& device = DeviceOf(share);
    if (device.TenantOf(job.id).usage.paused_since) return &device;
  }
  return nullptr;
}

MemoryDemand Host::GpuDemand(const Job& job, DeviceKind kind) const {
  // A sweep must not wait for its first run to end, which may take all night.
  std::optional<Bytes> peak;
  for (const Device& device : devices) {
    if (device.kind() != kind) continue;
    for (const Tenant& tenant : device.tenants()) {
      if (tenant.usage.settled && tenant.job->request.profile_key == job.request.profile_key) {
        peak = std::max(peak.value_or(0), tenant.Need());
      }
    }
  }
  return state.GpuDemand(job, kind, peak);
}

SimilarSize Host::SimilarSizeOf(const std::string& key) const {
  const std::optional<Bytes> learned = state.profiles.PeakOf(key);
  SimilarSize size{.peak = learned.value_or(0), .proven = learned.has_value()};
  for (const Tenant& tenant : memory().tenants()) {
    // A job that is paused or stopped may be leaking, and so says nothing of a size that would do.
    if (key.empty() || tenant.profile_key != key || !tenant.Resizable() ||
        tenant.usage.paused_since || tenant.job->request.on_demand) {
      continue;
    }
    if (!tenant.RoseWithin(kGrowthLull, state.now)) {
      size.peak = std::max(size.peak, tenant.Need());
      size.proven = size.proven || tenant.usage.outgrew;
    } else if (tenant.usage.outgrew) {
      size.growing = tenant.id();
    }
  }
  return size;
}

bool Host::IsCrowded(const Device& gpu) const {
  size_t waiting = 0;
  for (const auto& [name, owner] : state.owners) waiting += owner.lanes[1].ready.size();
  return waiting >= kCrowd && gpu.HasTurnover();
}

Bytes Host::Obtainable(const Device& device, const Entry& waiting) const {
  Bytes size = device.OfferedSoon();
  for (const Tenant& tenant : device.tenants()) {
    if (state.MayStay(*tenant.entry, waiting)) size -= device.ledger().ChargeOf(tenant.id());
  }
  return size;
}

BudgetRange Host::HoldOut(BudgetRange range, const MemoryDemand& demand, const Device& device,
                          const Job& job) const {
  if (!demand.cap || demand.cap->awaited <= range.minimum) return range;
  Bytes expected = device.OfferedSoon();
  for (const Tenant& tenant : device.tenants()) {
    if (state.IsLingering(*tenant.entry)) expected -= device.ledger().ChargeOf(tenant.id());
  }
  if (device.kind() == DeviceKind::kHost) expected = state.OwnerOf(job).WithinQuota(expected);
  if (demand.cap->awaited <= std::min(expected, range.preferred)) {
    range.minimum = demand.cap->awaited;
  }
  return range;
}

Bytes Host::QuotaRoom(const Job& job) const {
  const Owner& owner = state.OwnerOf(job);
  return owner.WithinQuota(std::numeric_limits<Bytes>::max() / 2) - owner.holding.host;
}

void Host::ChangeBudget(Device& device, Tenant& tenant, Bytes budget) {
  state.SetBudget(*tenant.job, tenant.index, budget);
  device.Recharge(tenant);
  tenant.usage.paused_since.reset();
}

}  // namespace trainshed::scheduler
