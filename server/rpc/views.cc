#include "server/rpc/views.h"

#include <algorithm>

#include "base/status_macros.h"

namespace trainshed::server {
namespace {

constexpr int kDefaultPageSize = 100;
constexpr int kMaxPageSize = 1000;
constexpr size_t kMaxPageBytes = MiB(1);

void AddHolder(pid_t pid, const std::string& name, std::optional<Bytes> held, v1::Device& device) {
  v1::Holder& holder = *device.add_holders();
  holder.set_pid(pid);
  holder.set_name(name);
  if (held) holder.set_held_bytes(*held);
}

}  // namespace

absl::StatusOr<v1::Job> ViewJob(const Backend& backend, const Principal& principal, JobId id) {
  ASSIGN_OR_RETURN(v1::Job job, backend.coordinator->Get(id));
  if (!principal.MaySee(job.owner())) return NoSuchJob(ToString(id));
  return job;
}

absl::StatusOr<v1::Job> ViewJob(const Backend& backend, const Principal& principal,
                                std::string_view id) {
  ASSIGN_OR_RETURN(const JobId parsed, ParseJobId(id));
  return ViewJob(backend, principal, parsed);
}

absl::StatusOr<v1::ListJobsResponse> ViewJobs(const Backend& backend, const Principal& principal,
                                              const v1::ListJobsRequest& request) {
  if (request.page_size() < 0) return absl::InvalidArgumentError("the page size is negative");
  const int size =
      request.page_size() == 0 ? kDefaultPageSize : std::min(request.page_size(), kMaxPageSize);
  std::optional<JobId> newest;
  if (!request.page_token().empty()) {
    const absl::StatusOr<JobId> id = ParseJobId(request.page_token());
    if (!id.ok()) return absl::InvalidArgumentError("this server did not give that page token");
    newest = *id;
  }
  v1::ListJobsResponse page;
  size_t bytes = 0;
  RETURN_IF_ERROR(backend.store->VisitJobs(newest, [&](JobRecord record) {
    v1::Job job = std::move(*record.mutable_job());
    if (!principal.MaySee(job.owner())) return true;
    if (!HasEnded(job)) job = backend.coordinator->Get(JobId{record.id()}).value_or(job);
    if (!request.states().empty() && std::ranges::count(request.states(), job.state()) == 0) {
      return true;
    }
    if (page.jobs_size() == size || bytes >= kMaxPageBytes) {
      page.set_next_page_token(job.id());
      return false;
    }
    bytes += job.ByteSizeLong();
    *page.add_jobs() = std::move(job);
    return true;
  }));
  return page;
}

std::vector<v1::Device> ViewDevices(const Backend& backend, const Principal& principal) {
  backend.gpus->Refresh();
  const std::vector<Holder> holders = backend.probe->FindHolders(absl::ZeroDuration());
  std::vector<v1::Device> devices = backend.coordinator->Summarize().devices;
  for (const Holder& holder : holders) {
    AddHolder(holder.pid, holder.name, holder.held, devices.front());
  }
  for (const GpuInventory::Listing& gpu : backend.gpus->List()) {
    const auto device = std::ranges::find(devices, gpu.id, &v1::Device::id);
    if (device == devices.end()) continue;
    device->set_model(gpu.model);
    for (const GpuProcess& other : gpu.holders) {
      AddHolder(other.pid, other.name, other.bytes, *device);
    }
  }
  if (principal.admin) return devices;
  for (v1::Device& device : devices) {
    for (v1::Tenant& tenant : *device.mutable_tenants()) {
      if (!ViewJob(backend, principal, tenant.job_id()).ok()) tenant.clear_job_id();
    }
  }
  return devices;
}

v1::ServerInfo ViewServer(const Backend& backend, const Principal& principal) {
  const Coordinator::Overview overview = backend.coordinator->Summarize();
  v1::ServerInfo info = backend.info;
  info.set_user(principal.name);
  info.set_admin(principal.admin);
  info.set_draining(overview.draining);
  info.set_queued_jobs(overview.queued);
  info.set_running_jobs(overview.running);
  info.set_host_memory_bytes(overview.host_capacity);
  // A cluster's GPUs are not this machine's.
  if (info.executor() != "local") return info;
  for (v1::Protection& protection : backend.gpus->Protections()) {
    *info.add_protections() = std::move(protection);
  }
  return info;
}

}  // namespace trainshed::server
