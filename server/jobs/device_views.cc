#include "server/jobs/device_views.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "server/store/ids.h"

namespace trainshed::server {
namespace {

const scheduler::Device* FindDevice(const scheduler::Scheduler& scheduler, const std::string& id) {
  const auto found = std::ranges::find(scheduler.devices(), id, &scheduler::Device::id);
  return found == scheduler.devices().end() ? nullptr : &*found;
}

v1::Device Describe(const scheduler::Device& device) {
  const scheduler::Ledger& ledger = device.ledger();
  v1::Device shown;
  shown.set_id(device.id());
  shown.set_kind(static_cast<v1::DeviceKind>(device.kind()));
  shown.set_total_bytes(ledger.limits().total);
  shown.set_headroom_bytes(ledger.limits().headroom);
  shown.set_others_bytes(ledger.others());
  shown.set_offered_bytes(ledger.Offered());
  shown.set_budgeted_bytes(ledger.charged());
  shown.set_used_bytes(ledger.used());
  for (const scheduler::Tenant& tenant : device.tenants()) {
    v1::Tenant& line = *shown.add_tenants();
    line.set_job_id(ToString(tenant.id()));
    line.set_budget_bytes(tenant.share().budget);
    line.set_used_bytes(ledger.UseOf(tenant.id()));
  }
  if (!device.is_gpu()) return shown;
  const scheduler::GpuReading& reading = device.reading();
  shown.set_display(reading.display);
  if (reading.utilization_percent) shown.set_utilization_percent(*reading.utilization_percent);
  shown.set_out_of_service(device.OutOfService());
  shown.set_use_unknown(!reading.used);
  return shown;
}

// In a shell, DataParallel and device_map="auto" would have taken them all.
void MentionOtherGpus(const scheduler::Scheduler& scheduler,
                      v1::ClaimAttemptResponse& claim_response) {
  const v1::JobSpec& spec = claim_response.spec();
  if (claim_response.gpus().empty() || claim_response.attempt() > 1 || spec.gpu().count() > 0 ||
      spec.built_in()) {
    return;
  }
  const auto kind = static_cast<scheduler::DeviceKind>(claim_response.gpus(0).kind());
  const int64_t all = std::ranges::count(scheduler.devices(), kind, &scheduler::Device::kind);
  if (all < 2) return;
  claim_response.set_notice(
      absl::StrCat("This job has 1 of the server's ", all, " GPUs; --gpus N gives it more."));
}

}  // namespace

std::vector<v1::Device> DescribeDevices(const scheduler::Scheduler& scheduler) {
  if (scheduler.cluster()) {
    // Its nodes are not known, only what the pods have asked of them.
    v1::Device pods = Describe(scheduler.devices().front());
    pods.set_model("all pods together");
    pods.set_total_bytes(std::max(pods.total_bytes(), pods.budgeted_bytes()));
    pods.set_offered_bytes(pods.total_bytes());
    return {pods};
  }
  std::vector<v1::Device> devices;
  std::ranges::transform(scheduler.devices(), std::back_inserter(devices), Describe);
  return devices;
}

void AddGpuUse(const scheduler::Scheduler& scheduler, scheduler::JobId job, v1::Attempt& attempt) {
  for (v1::DeviceUse& use : *attempt.mutable_devices()) {
    const scheduler::Device* gpu = FindDevice(scheduler, use.id());
    if (gpu == nullptr) continue;
    // The scheduler may be past this attempt already, while the store is not.
    for (const scheduler::Tenant& tenant : gpu->tenants()) {
      if (tenant.id() != job) continue;
      use.set_used_bytes(gpu->ledger().UseOf(job));
      use.set_peak_bytes(tenant.Need());
    }
  }
}

void AddGpuFacts(const scheduler::Scheduler& scheduler, v1::ClaimAttemptResponse& claim_response) {
  claim_response.set_placed_elsewhere(scheduler.cluster().has_value());
  int place = 0;
  for (v1::GpuGrant& grant : *claim_response.mutable_gpus()) {
    if (scheduler.cluster()) {
      grant.clear_id();
      grant.set_number(place++);
      grant.set_total_bytes(scheduler.cluster()->gpu_memory);
    } else if (const scheduler::Device* gpu = FindDevice(scheduler, grant.id())) {
      grant.set_display(gpu->reading().display);
      grant.set_total_bytes(gpu->ledger().limits().total);
      grant.set_number(gpu->reading().number);
    }
  }
  if (!scheduler.cluster()) MentionOtherGpus(scheduler, claim_response);
}

void AddGpuLimits(const std::vector<scheduler::GpuLimits>& gpu_limits, v1::AttendResponse& orders) {
  for (int index = 0; index < orders.gpus_size(); ++index) {
    const scheduler::GpuLimits seen =
        index < std::ssize(gpu_limits) ? gpu_limits[index] : scheduler::GpuLimits();
    v1::GpuOrders& gpu = *orders.mutable_gpus(index);
    gpu.set_room_bytes(std::max(gpu.budget_bytes(), seen.room));
    gpu.set_ceiling_bytes(std::max(gpu.budget_bytes(), seen.ceiling));
    if (seen.measured) gpu.set_measured_bytes(*seen.measured);
    gpu.set_busy(seen.busy);
    if (seen.trial_limit) gpu.set_trial_limit_bytes(*seen.trial_limit);
    gpu.set_processes(seen.processes);
  }
}

}  // namespace trainshed::server
