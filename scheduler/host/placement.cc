#include "scheduler/host/placement.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "scheduler/host/growth.h"
#include "scheduler/pool.h"

namespace trainshed::scheduler {
namespace {

// One more job on a GPU this busy would only slow the others by as much as it gains.
constexpr double kSaturatedPercent = 90;
constexpr double kIdlePercent = 10;

int64_t ComputingJobs(const Device& gpu) {
  return std::ranges::count(gpu.tenants(), false, &Tenant::bystander);
}

// A paused attempt that waits for a neighbour to end keeps nobody out, as that may never happen.
bool IsAboutToGrow(const Device& gpu, absl::Time now) {
  const Tenant* paused = gpu.FirstPaused();
  return paused != nullptr && now - paused->usage.paused_since.value() < kSoon &&
         paused->usage.wanted <= gpu.ledger().ChargeOf(paused->id()) + gpu.ledger().Free() +
                                     SoonFree(gpu, paused->id());
}

// The n-th largest of `measure` over the GPUs of one kind, where the request needs n. Else 0.
Bytes NthLargest(const Host& host, DeviceKind kind, int count,
                 const std::function<Bytes(const Device&)>& measure) {
  std::vector<Bytes> sizes;
  for (const Device& device : host.devices) {
    if (device.kind() == kind) sizes.push_back(measure(device));
  }
  std::ranges::sort(sizes, std::greater());
  return std::ssize(sizes) >= count ? sizes[count - 1] : 0;
}

Bytes CapacityOf(const Device& device) { return device.ledger().Capacity(); }

// Whether the job has held out long enough for a guess. Jobs at work are given longer to end: with
// less, the packing benchmark has more new jobs start again.
bool HasWaitedLong(const Host& host, const Entry& entry, const Device& gpu) {
  const bool all_linger = std::ranges::all_of(
      gpu.tenants(), [&](const Tenant& tenant) { return host.state.IsLingering(*tenant.entry); });
  return !entry.job.HasOneChance() && host.state.now - entry.ready_since >=
                                          (all_linger ? 1 : 12) * host.state.config.pause_limit;
}

void AddCandidates(const Host& host, const Entry& entry, DeviceKind kind,
                   std::vector<Candidate>& all) {
  const Job& job = entry.job;
  const int count = job.request.gpu.count;
  const Bytes largest = NthLargest(host, kind, count, CapacityOf);
  if (largest == 0) return;
  MemoryDemand demand = host.GpuDemand(job, kind);
  // What was learned on larger GPUs than there are now must not keep the job waiting for ever.
  const Bytes least = demand.cap ? demand.Least() : std::min(demand.Least(), largest);
  std::vector<Candidate> found;
  for (size_t index = 0; index < host.devices.size(); ++index) {
    const Device& gpu = host.devices[index];
    const Bytes capacity = CapacityOf(gpu);
    if (gpu.kind() != kind || capacity < std::max<Bytes>(least, 1)) continue;
    if (!gpu.OutOfService().empty()) continue;
    const auto size = [&](bool impatient) {
      demand.impatient = impatient;
      return GpuRange(demand, capacity, gpu.OfferedSoon(), host.IsCrowded(gpu));
    };
    BudgetRange range = host.HoldOut(size(/*impatient=*/false), demand, gpu, job);
    // Too small a start on a GPU loses work, so a guess holds while a larger gap is likely to come.
    if (HasWaitedLong(host, entry, gpu) && range.minimum > host.Obtainable(gpu, entry))
      range = size(/*impatient=*/true);
    if (job.request.gpu.exclusive && MayGrow(range.source)) {
      range = {std::max(range.minimum, gpu.OfferedSoon()), capacity, range.source};
    }
    found.push_back({index, range, ObstacleOn(gpu, entry, demand.IsBystander(), host.state.now)});
  }
  if (std::ssize(found) >= count) all.insert(all.end(), found.begin(), found.end());
}

void AvoidFaultedGpus(const Host& host, const Job& job, std::vector<Candidate>& candidates) {
  const auto sound = [&](const Candidate& candidate) {
    return !job.history.faulted_gpus.contains(host.devices[candidate.device].id());
  };
  if (job.history.faulted_gpus.empty() || Choose(host, job, candidates, sound).empty()) return;
  std::erase_if(candidates, std::not_fn(sound));
}

// An idle GPU first, and a desktop's last. Then the tightest fit with the job's margin, which
// leaves the largest gaps for large jobs; but a job of unknown size goes where it has most room to
// grow.
void SortBestFirst(const Host& host, std::vector<Candidate>& candidates) {
  std::ranges::stable_sort(candidates, {}, [&](const Candidate& candidate) {
    const Device& gpu = host.devices[candidate.device];
    const Bytes free = gpu.ledger().Free();
    const bool lacks_margin =
        candidate.range.source == BudgetSource::kLearned && free < candidate.range.preferred;
    return std::tuple(ComputingJobs(gpu) > 0, gpu.reading().display,
                      ComputingJobs(gpu) == 0 && gpu.load_percent() > kIdlePercent, lacks_margin,
                      candidate.range.source == BudgetSource::kFirstRun ? -free : free);
  });
}

std::string KindName(const GpuRequest& request) {
  if (request.kinds.size() != 1) return "GPU";
  return request.kinds.contains(DeviceKind::kCuda) ? "NVIDIA GPU" : "AMD GPU";
}

// Why the server's GPUs could never take the request, even all in service. Else empty.
std::string WhyTooFew(const Host& host, const GpuRequest& request) {
  int64_t most = 0;
  Bytes nearest = 0;
  std::string why;
  for (const auto& [kind, cap] : request.kinds) {
    const int64_t present = std::ranges::count(host.devices, kind, &Device::kind);
    most = std::max(most, present);
    if (present < request.count) continue;
    const Bytes largest = NthLargest(host, kind, request.count, CapacityOf);
    // A GPU that has never answered has no size yet.
    if (!cap || cap->minimum <= largest || largest == 0) return "";
    if (largest < nearest) continue;
    nearest = largest;
    const std::string gpus =
        request.count == 1 ? "a GPU" : absl::StrCat("each of ", request.count, " GPUs");
    why =
        absl::StrCat(Asks(*cap), " on ", gpus, ", and jobs can have at most ", FormatSize(largest));
  }
  if (!why.empty()) return why;
  const std::string& trouble = host.gpu_search.trouble;
  return absl::StrCat("it asks for ", Count(request.count, KindName(request)),
                      ", and the server has ", most == 0 ? "none" : absl::StrCat(most),
                      most > 0 && request.kinds.size() > 1 ? " of one kind" : "",
                      trouble.empty() ? "" : absl::StrCat(" (", trouble, ")"));
}

std::string WhyOutOfService(const Host& host, const GpuRequest& request) {
  for (const Device& gpu : host.devices) {
    if (request.kinds.contains(gpu.kind()) && !gpu.OutOfService().empty()) {
      return absl::StrCat(gpu.Name(), " is out of service: ", gpu.OutOfService());
    }
  }
  return "no GPU is large enough for what its earlier attempts needed";
}

bool IsKnownToUseGpus(const Host& host, const Job& job) {
  return std::ranges::any_of(job.request.gpu.kinds, [&](const auto& pair) {
    return !pair.second && host.GpuDemand(job, pair.first).Least() > 0;
  });
}

Route RouteOfCommand(const Host& host, const Entry& entry) {
  const Job& job = entry.job;
  const GpuRequest& request = job.request.gpu;
  if (job.history.fell_back) return {.why_not = kFellBack};
  if (request.kinds.empty()) return {};
  const GpuSearch& search = host.gpu_search;
  if (host.devices.size() == 1 && !request.insists && !search.pending) {
    return {.why_not = search.trouble};
  }
  Route route{.on_gpu = true};
  for (const auto& [kind, cap] : request.kinds) AddCandidates(host, entry, kind, route.candidates);
  AvoidFaultedGpus(host, job, route.candidates);
  SortBestFirst(host, route.candidates);
  if (!route.candidates.empty()) return route;
  if (search.pending) return {.on_gpu = true, .why_not = "its driver is still starting"};

  route.why_not = WhyTooFew(host, request);
  // A GPU that is out of service may soon be back, and the CPU would be far slower.
  const bool worth_waiting = route.why_not.empty() && IsKnownToUseGpus(host, job);
  if (route.why_not.empty()) route.why_not = WhyOutOfService(host, request);
  route.on_gpu = !request.fallback_cpu && (request.insists || worth_waiting);
  return route;
}

}  // namespace

Obstacle ObstacleOn(const Device& gpu, const Entry& entry, bool bystander, absl::Time now) {
  const Job& job = entry.job;
  if (job.request.gpu.exclusive && !gpu.tenants().empty()) return Obstacle::kShared;
  if (std::ranges::any_of(gpu.tenants(),
                          [](const Tenant& tenant) { return tenant.job->request.gpu.exclusive; })) {
    return Obstacle::kExclusive;
  }
  // A job that declared its memory is promised a start, however one wait follows another.
  const bool is_due = job.request.memory && now - entry.ready_since >= kSoon;
  if (!is_due && IsAboutToGrow(gpu, now)) return Obstacle::kPausedTenant;
  const int64_t computing = ComputingJobs(gpu);
  if (bystander || computing == 0) return Obstacle::kNone;
  if (computing >= gpu.reading().max_jobs.value_or(computing + 1)) return Obstacle::kTooManyJobs;
  return gpu.load_percent() >= kSaturatedPercent ? Obstacle::kSaturated : Obstacle::kNone;
}

Route RouteOf(const Host& host, const Entry& entry) {
  Route route = RouteOfCommand(host, entry);
  return route.on_gpu && entry.job.PreparesBeforeGpus() ? Route{.prepare_only = true} : route;
}

void PutInJobOrder(const Host& host, std::vector<Candidate>& gpus) {
  const auto number = [&](const Candidate& gpu) {
    return static_cast<size_t>(host.devices[gpu.device].reading().number);
  };
  std::ranges::stable_sort(gpus, {}, number);
  // Sorted, none comes later than its number, so each of these moves leaves the earlier ones alone.
  for (size_t place = gpus.size(); place-- > 0;) {
    if (number(gpus[place]) < gpus.size()) std::swap(gpus[place], gpus[number(gpus[place])]);
  }
}

DeviceKind ProcessorOf(const Host& host, const std::vector<Candidate>& gpus) {
  return gpus.empty() ? DeviceKind::kHost : host.devices[gpus.front().device].kind();
}

GpuCeiling CeilingFor(const Host& host, const GpuRequest& request) {
  GpuCeiling ceiling;
  for (const auto& [kind, cap] : request.kinds) {
    ceiling.capacity =
        std::max(ceiling.capacity, NthLargest(host, kind, request.count, CapacityOf));
    ceiling.offered =
        std::max(ceiling.offered, NthLargest(host, kind, request.count, &Device::OfferedSoon));
  }
  return ceiling;
}

absl::Status CheckFitsHost(const Host& host, const Request& request) {
  const GpuRequest& gpu = request.gpu;
  const std::string too_few =
      gpu.kinds.empty() || host.gpu_search.pending ? "" : WhyTooFew(host, gpu);
  if (!too_few.empty() && gpu.insists && !gpu.fallback_cpu) return NeverFitsIf(too_few);

  const Ledger& memory = host.memory().ledger();
  const DeviceLimits& limits = memory.limits();
  const std::string source = limits.limit < limits.total - limits.headroom
                                 ? "the server's --host-memory, or its Slurm allocation"
                                 : absl::StrCat(FormatSize(limits.total), " less ",
                                                FormatSize(limits.headroom), " of headroom");
  RETURN_IF_ERROR(NeverFitsIf(WhyTooLarge(request.HostCap(!gpu.kinds.empty() && too_few.empty()),
                                          memory.Capacity(), source)));
  if (request.cpus <= host.state.config.cpus) return absl::OkStatus();
  return NeverFitsIf(absl::StrCat("it asks for ", Count(request.cpus, "CPU"),
                                  ", and the server has ", host.state.config.cpus));
}

}  // namespace trainshed::scheduler
