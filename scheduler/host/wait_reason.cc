#include "scheduler/host/wait_reason.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "scheduler/cluster/cluster_pool.h"
#include "scheduler/fair_share.h"
#include "scheduler/host/placement.h"

namespace trainshed::scheduler {
namespace {

std::string Name(JobId job) { return absl::StrCat("job ", static_cast<int64_t>(job)); }

// Who has the device's memory, leaving out `asker`'s own charge.
std::string DescribeHolders(const Device& device, JobId asker) {
  const Ledger& ledger = device.ledger();
  std::vector<JobId> holders;
  Bytes held = 0;
  for (const Tenant& tenant : device.tenants()) {
    if (tenant.id() == asker) continue;
    holders.push_back(tenant.id());
    held += ledger.ChargeOf(tenant.id());
  }
  std::string text = absl::StrCat("jobs can have ", FormatSize(ledger.Offered()));
  if (holders.size() == 1) absl::StrAppend(&text, " and ", Name(holders.front()), " holds ");
  if (holders.size() > 1) absl::StrAppend(&text, " and ", holders.size(), " running jobs hold ");
  if (!holders.empty()) absl::StrAppend(&text, FormatSize(held));
  if (device.unfreed() > 0) {
    absl::StrAppend(&text, "; ", FormatSize(device.unfreed()), " of an ended job is not free yet");
  }
  if (ledger.Offered() < ledger.Capacity() && ledger.others() > device.unfreed()) {
    absl::StrAppend(&text, "; ", ledger.DescribeOthers());
  }
  return text;
}

std::string ExplainRunning(const State& state, const Job& job) {
  if (const auto& stop = job.attempt.value().stop) {
    if (stop->kind == StopKind::kCancel) return "stopping: it was cancelled";
    return stop->device == kHost ? "stopping: host memory ran short"
                                 : "stopping: GPU memory ran short";
  }
  const Device* device = state.PausedOn(job);
  if (device == nullptr) return "";
  const Tenant& tenant = device->TenantOf(job.id);
  return absl::StrCat("paused until it can have ", device->is_gpu() ? "" : "more than ",
                      FormatSize(std::max(tenant.usage.wanted, tenant.share().budget)), " of ",
                      device->Memory(), ": ", DescribeHolders(*device, job.id));
}

std::string ExplainShortfall(const Device& device, const Job& job, Bytes size) {
  return absl::StrCat("waiting for ", FormatSize(size), " of ", device.Memory(), ": ",
                      DescribeHolders(device, job.id));
}

std::string ExplainClosedGpu(const Device& gpu, const Job& job, const Candidate& candidate) {
  switch (candidate.obstacle) {
    case Obstacle::kShared:
      return absl::StrCat("waiting for a GPU to itself: ", gpu.Name(), " runs ",
                          Count(std::ssize(gpu.tenants()), "job"));
    case Obstacle::kExclusive:
      return absl::StrCat("waiting for a GPU: ", Name(gpu.tenants().front().id()), " has ",
                          gpu.Name(), " to itself");
    case Obstacle::kTooManyJobs:
      return absl::StrCat(
          "waiting for a GPU: ", gpu.Name(),
          gpu.reading().display ? " drives a display" : " is in exclusive-process mode",
          ", so it runs ", Count(gpu.reading().max_jobs.value_or(1), "job"), " at a time");
    case Obstacle::kSaturated:
      return absl::StrCat("waiting for a GPU: ", gpu.Name(), " is ",
                          std::lround(gpu.load_percent()),
                          "% busy, so one more job would gain nothing");
    case Obstacle::kPausedTenant:
      return absl::StrCat("waiting behind ", Name(FirstPaused(gpu)->id()), ", which is paused for ",
                          gpu.Memory());
    case Obstacle::kNone:
      break;
  }
  return ExplainShortfall(gpu, job, candidate.range.minimum);
}

// Tells of the GPU that is nearest to taking the job.
std::string ExplainGpuWait(const State& state, const Job& job, std::vector<Candidate> closed,
                           int64_t open) {
  const Candidate& nearest = *std::ranges::min_element(closed, {}, [&](const Candidate& gpu) {
    return gpu.range.minimum - state.devices[gpu.device].ledger().Free();
  });
  std::string text = ExplainClosedGpu(state.devices[nearest.device], job, nearest);
  if (const int count = job.request.gpu.count; count > 1) {
    absl::StrAppend(&text, "; it needs ", count, " GPUs at once, and ", open, " could take it now");
  } else if (closed.size() > 1) {
    absl::StrAppend(&text, "; no other GPU can take it either");
  }
  // Its owner may not know that a job takes a GPU unless it is told not to.
  if (!job.request.gpu.insists) absl::StrAppend(&text, " (with --device cpu it needs none)");
  return text;
}

std::string ExplainHostWait(const State& state, const Job& job, Bytes memory) {
  const Config& config = state.config;
  const Ledger& host = state.host().ledger();
  if (memory > host.Capacity()) {
    return absl::StrCat("waiting for a larger server: it needs ", FormatSize(memory),
                        " of host memory, and this one now has ", FormatSize(host.Capacity()));
  }
  if (memory > host.Free()) return ExplainShortfall(state.host(), job, memory);
  if (const int cpus = job.request.cpus; cpus > std::max(0, config.cpus - state.reserved_cpus)) {
    return absl::StrCat("waiting for ", Count(cpus, "CPU"), ": running jobs have reserved ",
                        state.reserved_cpus, " of ", config.cpus);
  }
  if (std::ssize(state.running) >= config.max_running) {
    return absl::StrCat("waiting for a job to end: the server runs at most ", config.max_running,
                        " at once");
  }
  if (const Tenant* paused = FirstPaused(state.host())) {
    return absl::StrCat("waiting behind ", Name(paused->id()), ", which is paused for memory");
  }
  if (state.gathering_for) {
    return absl::StrCat("waiting behind ", Name(*state.gathering_for),
                        ", which has been passed too often");
  }
  return "waiting for its turn in the queue";
}

std::string ExplainReady(const State& state, const Job& job) {
  Route route = RouteOf(state, job);
  if (route.on_gpu && route.candidates.empty()) return "waiting for a GPU: " + route.why_not;
  const auto is_open = [&](const Candidate& gpu) {
    return gpu.obstacle == Obstacle::kNone &&
           gpu.range.minimum <= state.devices[gpu.device].ledger().Free();
  };
  const std::vector<Candidate> gpus = Choose(state, job, route.candidates, is_open);
  const Bytes memory = HostRangeBeside(state, job, gpus).minimum;
  const std::string over_quota =
      QuotaObstacle(state.owners.at(job.request.owner).quota, Holdings(state)[job.request.owner],
                    memory, route.on_gpu ? job.request.gpu.count : 0);
  if (!over_quota.empty()) return "waiting within a quota: " + over_quota;
  if (route.on_gpu && gpus.empty()) {
    const auto open = static_cast<int64_t>(std::erase_if(route.candidates, is_open));
    return ExplainGpuWait(state, job, std::move(route.candidates), open);
  }
  return ExplainHostWait(state, job, memory);
}

}  // namespace

std::string ExplainWait(const State& state, const Entry& entry) {
  if (entry.job.attempt) return ExplainRunning(state, entry.job);
  if (!entry.awaited.empty()) {
    std::string jobs = Name(*entry.awaited.begin());
    if (entry.awaited.size() > 1)
      absl::StrAppend(&jobs, " and ", entry.awaited.size() - 1, " more");
    return absl::StrCat("waiting for ", jobs, " to succeed");
  }
  if (entry.dormant) return "waiting for a client to connect";
  if (state.draining) return "waiting for the next server: this one is draining";
  if (entry.retry_time) return "waiting a moment before its retry";
  if (state.config.cluster) return ExplainClusterWait(state, entry.job);
  return ExplainReady(state, entry.job);
}

}  // namespace trainshed::scheduler
