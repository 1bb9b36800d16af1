#include "server/jobs/device_views.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "server/store/ids.h"

namespace trainshed::server {

v1::Device DescribeDevice(const scheduler::DeviceView& device) {
  v1::Device shown;
  shown.set_id(device.id);
  shown.set_kind(static_cast<v1::DeviceKind>(device.kind));
  shown.set_model(device.model);
  shown.set_total_bytes(device.total);
  shown.set_headroom_bytes(device.headroom);
  shown.set_others_bytes(device.others);
  shown.set_offered_bytes(device.offered);
  shown.set_budgeted_bytes(device.charged);
  shown.set_used_bytes(device.used);
  for (const scheduler::DeviceView::Charge& charge : device.tenants) {
    v1::Tenant& line = *shown.add_tenants();
    line.set_job_id(ToString(charge.job));
    line.set_budget_bytes(charge.budget);
    line.set_used_bytes(charge.used);
  }
  shown.set_display(device.display);
  if (device.utilization_percent) shown.set_utilization_percent(*device.utilization_percent);
  shown.set_out_of_service(device.out_of_service);
  shown.set_use_unknown(device.use_unknown);
  return shown;
}

v1::AttendRequest FullestUsage(const std::vector<LiveJob::Worker>& workers) {
  v1::AttendRequest most = workers.front().usage;
  for (const LiveJob::Worker& worker : workers | std::views::drop(1)) {
    const v1::AttendRequest& usage = worker.usage;
    most.set_host_bytes(std::max(most.host_bytes(), usage.host_bytes()));
    most.set_peak_host_bytes(std::max(most.peak_host_bytes(), usage.peak_host_bytes()));
    most.set_busy(most.busy() || usage.busy());
    for (int index = 0; index < std::min(most.gpus_size(), usage.gpus_size()); ++index) {
      v1::GpuUsage& gpu = *most.mutable_gpus(index);
      gpu.set_used_bytes(std::max(gpu.used_bytes(), usage.gpus(index).used_bytes()));
      gpu.set_peak_bytes(std::max(gpu.peak_bytes(), usage.gpus(index).peak_bytes()));
    }
  }
  return most;
}

void AddUsage(const v1::AttendRequest& usage, v1::Attempt& attempt) {
  attempt.set_host_bytes(usage.host_bytes());
  attempt.set_peak_host_bytes(usage.peak_host_bytes());
  *attempt.mutable_warnings() = usage.warnings();
  if (usage.has_progress()) *attempt.mutable_progress() = usage.progress();
  for (int index = 0; index < std::min(attempt.devices_size(), usage.gpus_size()); ++index) {
    attempt.mutable_devices(index)->set_peak_bytes(usage.gpus(index).peak_bytes());
  }
}

void AddUsage(const v1::AttendRequest& usage, v1::Rank& rank) {
  rank.set_host_bytes(usage.host_bytes());
  rank.set_peak_host_bytes(usage.peak_host_bytes());
  for (const v1::GpuUsage& gpu : usage.gpus()) {
    rank.set_peak_gpu_bytes(std::max(rank.peak_gpu_bytes(), gpu.peak_bytes()));
  }
}

void AddGpuUse(const std::vector<scheduler::GpuView>& gpus, v1::Attempt& attempt) {
  for (int index = 0; index < std::min<int64_t>(attempt.devices_size(), std::ssize(gpus));
       ++index) {
    attempt.mutable_devices(index)->set_used_bytes(gpus[index].used);
    attempt.mutable_devices(index)->set_peak_bytes(gpus[index].peak);
  }
}

void AddGpuFacts(const std::vector<scheduler::GpuView>& gpus, v1::ClaimAttemptResponse& response) {
  for (int index = 0; index < std::min<int64_t>(response.gpus_size(), std::ssize(gpus)); ++index) {
    v1::GpuGrant& grant = *response.mutable_gpus(index);
    grant.set_display(gpus[index].display);
    grant.set_total_bytes(gpus[index].total);
    grant.set_number(gpus[index].number);
  }
  // In a shell, DataParallel and device_map="auto" would have taken them all.
  const v1::JobSpec& spec = response.spec();
  if (!gpus.empty() && gpus[0].of_its_kind > 1 && response.attempt() == 1 &&
      spec.gpu().count() == 0 && !spec.built_in()) {
    response.set_notice(absl::StrCat("This job has 1 of the server's ", gpus[0].of_its_kind,
                                     " GPUs; --gpus N gives it more."));
  }
}

void AddGpuLimits(const std::vector<scheduler::GpuLimits>& gpus, v1::AttendResponse& orders) {
  for (int index = 0; index < orders.gpus_size(); ++index) {
    const scheduler::GpuLimits seen =
        index < std::ssize(gpus) ? gpus[index] : scheduler::GpuLimits();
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
