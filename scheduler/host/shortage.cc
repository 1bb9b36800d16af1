#include "scheduler/host/shortage.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "scheduler/host/admission.h"
#include "scheduler/host/growth.h"
#include "scheduler/host/placement.h"
#include "scheduler/wait_reason.h"

namespace trainshed::scheduler {
namespace {

// What jobs can have of the device, and who other than `asker` has it.
std::string DescribeRoom(const Device& device, JobId asker) {
  const std::string holders = device.DescribeHolders(asker);
  const bool by_jobs = std::ranges::any_of(
      device.tenants(), [&](const Tenant& tenant) { return tenant.id() != asker; });
  return absl::StrCat("jobs can have ", FormatSize(device.ledger().Offered()),
                      holders.empty() ? ""
                      : by_jobs       ? " and "
                                      : "; ",
                      holders);
}

std::string ExplainPause(const Host& host, const Job& job) {
  const Device* device = host.PausedOn(job);
  if (device == nullptr) return "";
  const Tenant& tenant = device->TenantOf(job.id);
  std::string why = DescribeRoom(*device, job.id);
  if (!device->is_gpu() && host.QuotaRoom(job) < device->ledger().Free()) {
    why = "its owner's quota is " + FormatSize(host.state.OwnerOf(job).quota.host);
  } else if (const auto leader = device->is_gpu() ? std::nullopt : GrowsFirst(host, tenant)) {
    why = NameOf(*leader) + " grows first, as there may not be room for both";
  }
  return absl::StrCat("paused until it can have ", device->is_gpu() ? "" : "more than ",
                      FormatSize(std::max(tenant.usage.wanted, tenant.share().budget)), " of ",
                      device->Memory(), ": ", why);
}

std::string ExplainShortfall(const Device& device, const Job& job, Bytes size) {
  return absl::StrCat("waiting for ", FormatSize(size), " of ", device.Memory(), ": ",
                      DescribeRoom(device, job.id));
}

std::string ExplainClosedGpu(const Device& gpu, const Job& job, const Candidate& candidate) {
  switch (candidate.obstacle) {
    case Obstacle::kShared:
      return absl::StrCat("waiting for a GPU to itself: ", gpu.Name(), " runs ",
                          Count(std::ssize(gpu.tenants()), "job"));
    case Obstacle::kExclusive:
      return absl::StrCat("waiting for a GPU: ", NameOf(gpu.tenants().front().id()), " has ",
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
      return absl::StrCat("waiting behind ", NameOf(gpu.FirstPaused()->id()),
                          ", which is paused for ", gpu.Memory());
    case Obstacle::kNone:
      break;
  }
  return ExplainShortfall(gpu, job, candidate.range.minimum);
}

std::string ExplainParking(const Host& host, const Entry& entry) {
  const Parking& parking = entry.attempt().parking.value();
  const std::string_view why = parking.reason == ParkReason::kPreempted ? " to make way"
                               : parking.reason == ParkReason::kMemory  ? " as GPU memory ran short"
                                                                        : "";
  if (parking.step == ParkStep::kLeaving) return absl::StrCat("being parked", why);
  if (parking.step == ParkStep::kReturning) return "getting its GPU memory back";
  const Device& gpu = host.DeviceOf(entry.attempt().gpus().front());
  const Owner& owner = host.state.OwnerOf(entry.job);
  std::string wait = ExplainClosedGpu(
      gpu, entry.job,
      {.range = {parking.needed}, .obstacle = ObstacleOn(gpu, entry, false, host.state.now)});
  if (!gpu.OutOfService().empty()) wait = "its GPU is out of service: " + gpu.OutOfService();
  if (owner.quota.gpus > 0 && owner.holding.gpus >= owner.quota.gpus) {
    wait = "its owner may have " + Count(owner.quota.gpus, "GPU");
  }
  return absl::StrCat("parked", why, ", and ", wait);
}

// Tells of the GPU that is nearest to taking the job.
std::string ExplainGpuWait(const Host& host, const Job& job, std::vector<Candidate> closed,
                           int64_t open) {
  const Candidate& nearest = *std::ranges::min_element(closed, {}, [&](const Candidate& gpu) {
    return gpu.range.minimum - host.devices[gpu.device].ledger().Free();
  });
  std::string text = ExplainClosedGpu(host.devices[nearest.device], job, nearest);
  if (const int count = job.request.gpu.count; count > 1) {
    absl::StrAppend(&text, "; it needs ", count, " GPUs at once, and ", open, " could take it now");
  } else if (closed.size() > 1) {
    absl::StrAppend(&text, "; no other GPU can take it either");
  }
  // Its owner may not know that a job takes a GPU unless it is told not to.
  if (!job.request.gpu.insists) absl::StrAppend(&text, " (with --device cpu it needs none)");
  return text;
}

std::string ExplainHostWait(const Host& host, const Job& job, const HostOffer& offer) {
  const State& state = host.state;
  const Ledger& memory = host.memory().ledger();
  const Bytes size = offer.range.minimum;
  if (size > memory.Capacity()) {
    return absl::StrCat("waiting for a larger server: it needs ", FormatSize(size),
                        " of host memory, and this one now has ", FormatSize(memory.Capacity()));
  }
  if (size > memory.Free()) return ExplainShortfall(host.memory(), job, size);
  if (const int cpus = job.request.cpus;
      cpus > std::max(0, state.config.cpus - state.reserved_cpus)) {
    return absl::StrCat("waiting for ", Count(cpus, "CPU"), ": running jobs have reserved ",
                        state.reserved_cpus, " of ", state.config.cpus);
  }
  if (offer.cpus.waits) {
    return absl::StrCat(
        "waiting for a CPU: jobs like it are bound by the CPU, and running jobs keep ",
        std::min<int64_t>(std::lround(offer.cpus.load), state.config.cpus), " of ",
        state.config.cpus, " busy");
  }
  if (!offer.watches) return "";
  return absl::StrCat("waiting to see how much memory ", NameOf(*offer.watches),
                      " needs (with --memory it would not)");
}

}  // namespace

std::string ExplainHostShortage(const Host& host, const Entry& entry) {
  const Job& job = entry.job;
  if (job.attempt && (job.suspended || job.attempt->idle)) return "";
  if (job.attempt)
    return job.attempt->parking ? ExplainParking(host, entry) : ExplainPause(host, job);
  Route route = RouteOf(host, entry);
  if (route.on_gpu && route.candidates.empty()) return "waiting for a GPU: " + route.why_not;
  const auto is_open = [&](const Candidate& gpu) {
    return gpu.obstacle == Obstacle::kNone &&
           gpu.range.minimum <= host.devices[gpu.device].ledger().Free();
  };
  const std::vector<Candidate> gpus = Choose(host, job, route.candidates, is_open);
  if (route.on_gpu && gpus.empty()) {
    const auto open = static_cast<int64_t>(std::erase_if(route.candidates, is_open));
    return ExplainGpuWait(host, job, std::move(route.candidates), open);
  }
  return ExplainHostWait(host, job, OfferFor(host, entry, gpus));
}

}  // namespace trainshed::scheduler
