#include "server/rpc/views.h"

#include <fnmatch.h>

#include <algorithm>
#include <limits>
#include <set>

#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "server/jobs/groups.h"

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

bool IsNamed(const v1::Job& job, const std::string& pattern) {
  const std::string name =
      job.name().empty() ? absl::StrJoin(job.spec().command(), " ") : job.name();
  return name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

// Newest first.
using Candidates = std::set<JobId, std::greater<>>;

// Enough for a page of `size`, and to know whether there is another.
absl::StatusOr<Candidates> FindJobs(const Backend& backend, const Principal& principal,
                                    absl::FunctionRef<bool(v1::JobState)> wanted, JobId newest,
                                    int size) {
  const std::optional<std::string_view> owner =
      principal.admin ? std::nullopt : std::optional<std::string_view>(principal.name);
  // The live jobs first, so that one which ends meanwhile is found twice, and not missed.
  const std::vector<JobId> live = backend.coordinator->ListLive(
      owner, wanted(v1::JOB_STATE_QUEUED), wanted(v1::JOB_STATE_RUNNING), newest, size + 1);
  Candidates ids(live.begin(), live.end());
  for (const auto state :
       {v1::JOB_STATE_SUCCEEDED, v1::JOB_STATE_FAILED, v1::JOB_STATE_CANCELLED}) {
    if (!wanted(state)) continue;
    ASSIGN_OR_RETURN(const std::vector<JobId> ended,
                     backend.store->EndedJobs(owner, state, newest, size + 1));
    ids.insert(ended.begin(), ended.end());
  }
  return ids;
}

absl::StatusOr<Candidates> FindRuns(const Backend& backend, const Principal& principal,
                                    std::string_view id, JobId newest) {
  ASSIGN_OR_RETURN(const GroupRecord group, FindGroup(backend, principal, id));
  ASSIGN_OR_RETURN(std::vector<JobId> runs, LatestRuns(*backend.store, GroupId{group.id()}));
  std::erase_if(runs, [&](JobId run) { return run > newest; });
  return Candidates(runs.begin(), runs.end());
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

absl::StatusOr<GroupRecord> FindGroup(const Backend& backend, const Principal& principal,
                                      std::string_view id) {
  const std::optional<GroupId> parsed = ParseGroupId(id);
  if (!parsed) return NoSuchGroup(id);
  ASSIGN_OR_RETURN(GroupRecord group, backend.store->GetGroup(*parsed));
  if (!principal.MaySee(group.group().owner())) return NoSuchGroup(id);
  return group;
}

absl::StatusOr<v1::Group> ViewGroup(const Backend& backend, const Principal& principal,
                                    std::string_view id) {
  ASSIGN_OR_RETURN(const GroupRecord group, FindGroup(backend, principal, id));
  return DescribeGroup(*backend.store, group);
}

absl::StatusOr<v1::ListJobsResponse> ViewJobs(const Backend& backend, const Principal& principal,
                                              const v1::ListJobsRequest& request) {
  if (request.page_size() < 0) return absl::InvalidArgumentError("the page size is negative");
  const int size =
      request.page_size() == 0 ? kDefaultPageSize : std::min(request.page_size(), kMaxPageSize);
  JobId newest{std::numeric_limits<int64_t>::max()};
  if (!request.page_token().empty()) {
    const absl::StatusOr<JobId> id = ParseJobId(request.page_token());
    if (!id.ok()) return absl::InvalidArgumentError("this server did not give that page token");
    newest = *id;
  }
  const auto wanted = [&](v1::JobState state) {
    return request.states().empty() || std::ranges::count(request.states(), state) > 0;
  };
  ASSIGN_OR_RETURN(const Candidates ids,
                   request.group().empty() ? FindJobs(backend, principal, wanted, newest, size)
                                           : FindRuns(backend, principal, request.group(), newest));
  v1::ListJobsResponse page;
  size_t bytes = 0;
  for (int seen = 0; const JobId id : ids) {
    if (seen++ == size || bytes >= kMaxPageBytes) {
      page.set_next_page_token(ToString(id));
      break;
    }
    absl::StatusOr<v1::Job> job = backend.coordinator->Get(id);
    // It may have moved on, or been removed, since it was listed.
    if (absl::IsNotFound(job.status()) || (job.ok() && !wanted(job->state()))) continue;
    if (job.ok() && !request.name().empty() && !IsNamed(*job, request.name())) continue;
    ASSIGN_OR_RETURN(*page.add_jobs(), std::move(job));
    bytes += page.jobs().rbegin()->ByteSizeLong();
  }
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

v1::ServerInfo ViewServer(const Backend& backend, const Principal& principal, bool check_logout) {
  const Coordinator::Overview overview = backend.coordinator->Summarize();
  v1::ServerInfo info = backend.info;
  info.set_user(principal.name);
  info.set_admin(principal.admin);
  info.set_draining(overview.draining);
  info.set_queued_jobs(overview.queued);
  info.set_running_jobs(overview.running);
  info.set_host_memory_bytes(overview.host_capacity);
  for (v1::Protection& protection : backend.changing_protections(check_logout)) {
    *info.add_protections() = std::move(protection);
  }
  return info;
}

}  // namespace trainshed::server
