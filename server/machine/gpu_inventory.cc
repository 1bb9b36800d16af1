#include "server/machine/gpu_inventory.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/home.h"
#include "base/process.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/machine/allocation.h"

namespace trainshed::server {
namespace {

using Owners = std::map<pid_t, WorkerId>;

bool IsNamedBy(const GpuSample& gpu, const std::string& name) {
  return absl::StartsWithIgnoreCase(gpu.id, name);
}

absl::Status CheckChoice(const std::vector<std::string>& names,
                         const std::vector<GpuSample>& gpus) {
  for (const std::string& name : names) {
    const auto matches =
        std::ranges::count_if(gpus, [&](const GpuSample& gpu) { return IsNamedBy(gpu, name); });
    if (matches == 1) continue;
    const std::string all = absl::StrJoin(
        gpus, ", ", [](std::string* text, const GpuSample& gpu) { text->append(gpu.id); });
    return absl::InvalidArgumentError(
        absl::StrCat("--gpus: ", matches == 0 ? "no" : "more than one", " GPU's ID starts with '",
                     Printable(name), "'; this machine has ", all.empty() ? "none" : all));
  }
  return absl::OkStatus();
}

// It covers contexts that are not measured yet; on a display, also a browser's next tab.
Bytes HeadroomOf(const GpuSample& gpu, const GpuSettings& settings) {
  const Bytes usual = settings.gpu_headroom.value_or(
      std::min(std::clamp(gpu.total / 64, MiB(256), GiB(1)), gpu.total / 8));
  if (!gpu.display) return usual;
  return settings.display_headroom.value_or(
      std::max(usual, std::min(std::clamp(gpu.total / 8, GiB(1), GiB(2)), gpu.total / 4)));
}

std::optional<int> MaxJobsOn(const GpuSample& gpu, const GpuSettings& settings) {
  if (gpu.single_process) return 1;
  return gpu.display ? std::optional(settings.display_jobs) : std::nullopt;
}

Owners FindOwners(const std::vector<GpuSample>& samples, const Executor& executor) {
  std::vector<pid_t> processes;
  for (const GpuSample& sample : samples) {
    for (const GpuProcess& process : sample.processes) {
      if (process.pid != 0) processes.push_back(process.pid);
    }
  }
  return executor.Locate(processes);
}

std::vector<GpuProcess> OthersOn(const GpuSample& gpu, const Owners& owners) {
  std::vector<GpuProcess> others = gpu.processes;
  std::erase_if(others, [&](const GpuProcess& process) { return owners.contains(process.pid); });
  // One from another namespace may be a job of ours, so a local one is the safer to blame.
  std::ranges::stable_sort(others, std::greater(), [](const GpuProcess& process) {
    return std::pair(process.pid != 0, process.bytes);
  });
  return others;
}

std::string Describe(const GpuProcess& holder) {
  std::vector<std::string> details;
  if (holder.pid != 0) details.push_back(absl::StrCat("pid ", holder.pid));
  if (holder.bytes) details.push_back(FormatSize(*holder.bytes));
  if (details.empty()) return holder.name;
  return absl::StrCat(holder.name, " (", absl::StrJoin(details, ", "), ")");
}

void Attribute(const GpuSample& gpu, const Owners& owners, scheduler::GpuReading& reading) {
  std::set<JobId> unsized;
  std::set<JobId> computing;
  for (const GpuProcess& process : gpu.processes) {
    const auto owner = owners.find(process.pid);
    if (owner == owners.end()) {
      if (process.pid == 0) continue;
      const std::optional<ProcessInfo> found = ReadProcess(process.pid);
      (found && !found->dead ? reading.known_others : reading.ended) += process.bytes.value_or(0);
      continue;
    }
    const JobId job = owner->second.attempt.job;
    ++reading.processes[job];
    reading.jobs[job] += process.bytes.value_or(0);
    if (!process.bytes) unsized.insert(job);
    if (process.computing) computing.insert(job);
  }
  // A process whose PID means nothing here may be any job's.
  if (std::ranges::any_of(gpu.processes, &GpuProcess::computing) &&
      std::ranges::count(gpu.processes, 0, &GpuProcess::pid) == 0) {
    reading.computing = std::move(computing);
  }
  for (const JobId job : unsized) reading.jobs.erase(job);
  if (const std::vector<GpuProcess> others = OthersOn(gpu, owners); !others.empty()) {
    reading.largest_holder = Describe(others.front());
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<GpuInventory>> GpuInventory::Open(const GpuSettings& settings,
                                                                 const Executor* executor,
                                                                 Path trials) {
  std::unique_ptr<GpuWatcher> watcher;
  if (!settings.chosen || !settings.chosen->empty()) {
    watcher = GpuWatcher::Start({.sysfs = settings.sysfs});
    if (settings.chosen && !watcher->Discovery().pending) {
      RETURN_IF_ERROR(CheckChoice(*settings.chosen, watcher->Latest()));
    }
  }
  return std::unique_ptr<GpuInventory>(
      new GpuInventory(settings, executor, std::move(watcher), std::move(trials)));
}

GpuInventory::GpuInventory(GpuSettings settings, const Executor* executor,
                           std::unique_ptr<GpuWatcher> watcher, Path trials)
    : settings_(std::move(settings)),
      executor_(executor),
      watcher_(std::move(watcher)),
      trials_(std::move(trials), settings_.park_timeout) {}

void GpuInventory::Listen(std::function<void(Readings)> listener) {
  if (watcher_ == nullptr) return;
  if (listener == nullptr) return watcher_->Listen(nullptr);
  watcher_->Listen([this, listener = std::move(listener)](std::vector<GpuSample> samples) {
    listener(Translate(watcher_->Discovery(), std::move(samples)));
  });
}

GpuInventory::Readings GpuInventory::Latest() const {
  if (watcher_ == nullptr) return {};
  // In this order, so that a search which is over comes with all that it found.
  const GpuDiscovery discovery = watcher_->Discovery();
  return Translate(discovery, watcher_->Latest());
}

void GpuInventory::SetActive(bool active) {
  if (active_.exchange(active) != active && watcher_ != nullptr) watcher_->SetActive(active);
  if (!active && watcher_ != nullptr) trials_.Begin(Chosen(watcher_->Latest()));
}

void GpuInventory::Hurry() {
  if (watcher_ != nullptr) watcher_->Hurry();
}

void GpuInventory::Refresh() {
  if (watcher_ != nullptr) watcher_->Refresh();
}

void GpuInventory::RefreshIfIdle() {
  if (!active_) Refresh();
}

std::vector<GpuSample> GpuInventory::Chosen(std::vector<GpuSample> samples) const {
  if (settings_.all_gpus) return samples;
  if (!settings_.chosen) return VisibleGpus(std::move(samples));
  std::erase_if(samples, [&](const GpuSample& gpu) {
    return std::ranges::none_of(*settings_.chosen,
                                [&](const std::string& name) { return IsNamedBy(gpu, name); });
  });
  return samples;
}

std::string GpuInventory::WhyNoneChosen() const {
  return absl::StrCat("the server was started with ",
                      settings_.chosen
                          ? "--gpus " + Printable(absl::StrJoin(*settings_.chosen, ","))
                          : DescribeVisibility(),
                      ", which leaves it none of this machine's GPUs");
}

GpuInventory::Readings GpuInventory::Translate(const GpuDiscovery& discovery,
                                               std::vector<GpuSample> samples) const {
  scheduler::GpuSearch search{discovery.pending, discovery.trouble};
  const bool machine_has_gpus = !samples.empty();
  samples = Chosen(std::move(samples));
  if (machine_has_gpus && samples.empty() && search.trouble.empty()) {
    search.trouble = WhyNoneChosen();
  }
  const Owners owners = FindOwners(samples, *executor_);
  std::vector<scheduler::GpuReading> readings;
  for (const GpuSample& gpu : samples) {
    const bool nvidia = gpu.vendor == GpuVendor::kNvidia;
    readings.push_back({.id = gpu.id,
                        .kind = nvidia ? scheduler::DeviceKind::kCuda : scheduler::DeviceKind::kHip,
                        .number = gpu.number,
                        .limits = {.total = gpu.total, .headroom = HeadroomOf(gpu, settings_)},
                        .display = gpu.display,
                        .max_jobs = MaxJobsOn(gpu, settings_),
                        .taken = gpu.taken,
                        .trouble = gpu.trouble,
                        .used = gpu.used,
                        .utilization_percent = gpu.utilization_percent,
                        .itemized = gpu.itemized,
                        .park_obstacle = trials_.ObstacleOn(gpu)});
    if (gpu.trouble.empty() && readings.back().limits.headroom >= gpu.total) {
      readings.back().trouble = "its headroom leaves nothing for jobs";
    }
    Attribute(gpu, owners, readings.back());
    if (trials_.IsUnderWay(gpu)) readings.back().known_others += ParkTrials::kMemory;
  }
  return {std::move(readings), std::move(search)};
}

std::vector<GpuInventory::Listing> GpuInventory::List() const {
  std::vector<Listing> listings;
  if (watcher_ == nullptr) return listings;
  const std::vector<GpuSample> samples = Chosen(watcher_->Latest());
  const Owners owners = FindOwners(samples, *executor_);
  listings.reserve(samples.size());
  for (const GpuSample& gpu : samples)
    listings.push_back({gpu.id, gpu.model, OthersOn(gpu, owners)});
  return listings;
}

std::vector<v1::Protection> GpuInventory::Protections() const {
  if (watcher_ == nullptr) {
    return {Protect("GPUs", false, "the server was started with --gpus none, so jobs see no GPU")};
  }
  std::vector<v1::Protection> protections;
  for (GpuProtection& found : watcher_->Protections()) {
    protections.push_back(Protect(std::move(found.name), found.active, std::move(found.detail)));
  }
  if (const std::string given = DescribeVisibility();
      !given.empty() && !settings_.chosen && !settings_.all_gpus) {
    protections.push_back(Protect(
        "GPU choice", true,
        absl::StrCat("jobs get only the GPUs in the server's ", given, "; --gpus chooses others")));
  }
  if (const Readings readings = Latest(); readings.gpus.empty()) {
    protections.push_back(Protect("GPU guard", false,
                                  readings.search.pending
                                      ? "the driver is still starting, and jobs wait for it"
                                      : "there is no GPU, so jobs run on the CPU"));
    return protections;
  }
  const absl::StatusOr<Path> guard = InstalledLibrary(kGuardLibraryName);
  protections.push_back(Protect("GPU guard", guard.ok(),
                                guard.ok()
                                    ? "refuses each CUDA or HIP allocation past a job's budget"
                                    : std::string(guard.status().message())));
  protections.push_back(DescribeParking());
  return protections;
}

v1::Protection GpuInventory::DescribeParking() const {
  std::map<std::string, int> obstacles;
  for (const GpuSample& gpu : Chosen(watcher_->Latest())) ++obstacles[trials_.ObstacleOn(gpu)];
  std::vector<std::string> parts;
  parts.reserve(obstacles.size());
  for (const auto& [obstacle, count] : obstacles) {
    parts.push_back(absl::StrCat(
        obstacle.empty() ? "a job that must make room waits with its GPU memory on the host"
                         : "a job that must make room is requeued, as " + obstacle,
        obstacles.size() > 1 ? absl::StrCat(" (", Count(count, "GPU"), ")") : ""));
  }
  return Protect("GPU parking", obstacles.contains(""), absl::StrJoin(parts, "; "));
}

}  // namespace trainshed::server
