#include "scheduler/cluster/cluster_pool.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "scheduler/cluster/gangs.h"
#include "scheduler/preemption.h"

namespace trainshed::scheduler {
namespace {

// A pod's budget cannot grow, so even a job that has always been tiny gets some slack.
constexpr Bytes kSmallestPodBudget = MiB(128);
// For a pod in which the trainer only reads its files' headers.
constexpr Bytes kPlanningBudget = MiB(512);
// Kubernetes gives a pod a node well within this time, if there is room.
constexpr absl::Duration kLongWaitForNode = absl::Seconds(15);

// Why the cluster's GPUs could never take the request. Else empty.
std::string WhyNoClusterGpu(const ClusterLimits& cluster, const GpuRequest& request) {
  if (!cluster.gpu_kind) return "it asks for a GPU, and the server's --kube-gpus is none";
  const auto found = request.kinds.find(*cluster.gpu_kind);
  if (found == request.kinds.end()) {
    return absl::StrCat("it cannot use the cluster's GPUs, which are ",
                        cluster.gpu_kind == DeviceKind::kCuda ? "NVIDIA's" : "AMD's");
  }
  const std::optional<Cap>& cap = found->second;
  if (!cap || cap->minimum <= cluster.gpu_memory) return "";
  return absl::StrCat(Asks(*cap), " on a GPU, and the cluster's largest has ",
                      FormatSize(cluster.gpu_memory));
}

// A budget for good, since a pod keeps the size that it was made with. `usual` is for a job of
// unknown size.
Share FixedShare(Share share, const MemoryDemand& demand, Bytes usual, Bytes most) {
  if (demand.cap) {
    const BudgetRange range = CappedRange(demand);
    share.source = range.source;
    const Bytes wanted = std::max(usual, demand.cap->awaited);
    share.budget = std::clamp(std::min(wanted, most), range.minimum, range.preferred);
  } else if (demand.IsUnknown()) {
    share.source = BudgetSource::kFirstRun;
    share.budget = std::min(usual, most);
  } else {
    share.source = BudgetSource::kLearned;
    share.budget = std::min(std::max(kSmallestPodBudget, LearnedBudget(demand, share.kind)), most);
  }
  return share;
}

class ClusterPool final : public Pool {
 public:
  ClusterPool(State& state, const ClusterLimits& limits)
      : state_(state), limits_(limits), gangs_(&state, limits.gang_timeout) {}

  absl::Status CheckFits(const Request& request) const override {
    const GpuRequest& gpu = request.gpu;
    const std::string no_gpu = WhyNoClusterGpu(limits_, gpu);
    if (!no_gpu.empty() && gpu.insists && !gpu.fallback_cpu) return NeverFitsIf(no_gpu);
    return NeverFitsIf(WhyOverMaxMemory(request.HostCap(/*has_gpu=*/no_gpu.empty())));
  }

  bool IsStarting() const override { return false; }
  Holding Capacity() const override { return {.host = limits_.max_memory}; }

  Holding NeedOf(const Entry& entry) const override {
    const Attempt attempt = Size(entry.job).attempt;
    if (attempt.shares.empty()) return {};
    return {.gpus = attempt.workers * static_cast<int>(attempt.gpus().size()),
            .host = attempt.workers * attempt.host().budget};
  }

  // The server's own machine limits nothing.
  void Observe(Observation observation) override {
    if (const auto* placed = std::get_if<Placed>(&observation)) {
      if (const Entry* entry = state_.FindAttempt(placed->job, placed->attempt)) {
        pending_[entry->job.request.owner].erase(placed->job);
      }
    } else if (const auto* count = std::get_if<GangCounted>(&observation)) {
      if (Entry* entry = state_.FindAttempt(count->job, count->attempt)) {
        gangs_.Count(*entry, *count);
      }
    }
  }

  std::unique_ptr<Round> BeginRound() override { return std::make_unique<Handover>(*this); }

  void Open(Entry& entry) override {
    reports_[entry.job.id] = {};
    pending_[entry.job.request.owner].insert(entry.job.id);
    gangs_.Open(entry);
  }

  bool Report(const Entry& entry, const UsageReported& report) override {
    reports_[entry.job.id] = report;
    return false;
  }

  Circumstances Review(const Entry& entry, Outcome& outcome) const override {
    for (const GpuUsage& gpu : reports_.at(entry.job.id).gpus) {
      outcome.gpu_peak = std::max({outcome.gpu_peak, gpu.peak, gpu.used});
    }
    return {MostForEachPod(entry.job), {limits_.gpu_memory, limits_.gpu_memory}};
  }

  void Close(const Entry& entry, Cause /*cause*/, const Outcome& /*outcome*/) override {
    gangs_.Close(entry);
    reports_.erase(entry.job.id);
    pending_[entry.job.request.owner].erase(entry.job.id);
  }

  void Adjust() override {
    gangs_.GiveBackLateGangs();
    if (state_.preemptible_count == 0) return;
    for (const auto& [owner, ids] : pending_) {
      for (const JobId id : ids) MakeWayFor(state_.jobs.at(id));
    }
  }

  bool Resizes() const override { return false; }
  absl::Time NextDeadline() const override { return absl::InfiniteFuture(); }

  std::optional<Way> FindWay(const Entry& waiting, std::span<Entry* const> /*yielding*/,
                             Way way) const override {
    return Handover(*this).Place(waiting) ? std::optional(std::move(way)) : std::nullopt;
  }
  std::string ParkObstacle(const Entry& /*entry*/) const override {
    return "a pod keeps its GPUs for as long as it lives";
  }
  void Preempt(Entry& /*entry*/) override {}
  void Restore(bool queue_was_served) override {
    if (queue_was_served) gangs_.EndPass();
  }

  std::string ExplainShortage(const Entry& entry) const override {
    if (entry.job.attempt) return "";
    const Placement placement = Size(entry.job);
    if (placement.attempt.shares.empty()) {
      return "waiting for a larger cluster: " + placement.why_no_gpu;
    }
    if (!TooManyPending(entry.job, placement.attempt)) {
      return gangs_.Obstacle(entry.job, placement.attempt);
    }
    return absl::StrCat("waiting for room in the cluster: its owner has ",
                        Count(limits_.max_pending, "pod"), " waiting for a node already");
  }

  // The nodes are not known, only what the pods have asked of them.
  std::vector<DeviceView> Devices() const override {
    DeviceView pods{.model = "all pods together"};
    for (const auto& [number, entry] : state_.running) {
      const int count = entry->attempt().workers;
      const DeviceView::Charge& charge = pods.tenants.emplace_back(
          DeviceView::Charge{entry->job.id, count * entry->attempt().host().budget,
                             count * reports_.at(entry->job.id).used});
      pods.charged += std::max(charge.budget, charge.used);
      pods.used += charge.used;
    }
    pods.total = pods.offered = std::max(limits_.max_memory, pods.charged);
    return {pods};
  }

  std::vector<GpuView> GpusOf(const Entry& entry) const override {
    const std::vector<GpuUsage>& reported = reports_.at(entry.job.id).gpus;
    std::vector<GpuView> views;
    for (const Share& share : entry.attempt().gpus()) {
      const size_t index = views.size();
      const GpuUsage usage = index < reported.size() ? reported[index] : GpuUsage();
      views.push_back({.number = static_cast<int>(index),
                       .total = limits_.gpu_memory,
                       .used = usage.used,
                       .peak = std::max(usage.peak, usage.used),
                       .limits = {.room = share.budget, .ceiling = share.budget}});
    }
    return views;
  }

 private:
  class Handover final : public Round {
   public:
    explicit Handover(const ClusterPool& pool) : pool_(pool) {}

    bool HasRoom() const override { return true; }
    std::optional<Placement> Place(const Entry& entry) override {
      Placement placement = pool_.Size(entry.job);
      if (placement.attempt.shares.empty() || pool_.TooManyPending(entry.job, placement.attempt) ||
          !pool_.gangs_.Obstacle(entry.job, placement.attempt).empty()) {
        return std::nullopt;
      }
      return placement;
    }
    // Which pod gets a node is for Kubernetes to say.
    bool GatherFor(const Entry& /*entry*/) override { return false; }
    void KeepFor(const Entry& /*entry*/, const Way& /*way*/) override {}

   private:
    const ClusterPool& pool_;
  };

  bool IsPending(const Entry& entry) const {
    return pending_.at(entry.job.request.owner).contains(entry.job.id);
  }

  // The nodes are not known, so only a pod that is no smaller is sure to make room for one that
  // waits.
  void MakeWayFor(Entry& waiting) {
    const Attempt& attempt = waiting.attempt();
    if (attempt.stop || waiting.job.suspended ||
        state_.now < std::max(waiting.run.start + kLongWaitForNode, waiting.no_way_until)) {
      return;
    }
    int missing = attempt.workers - attempt.placed;
    std::vector<Entry*> leaving;
    for (Entry* other : ListYielding(state_, *this, waiting)) {
      if (missing <= 0 || IsPending(*other) ||
          !HasNoLargerPods(attempt, waiting.job.request.cpus, other->attempt(),
                           other->job.request.cpus)) {
        continue;
      }
      leaving.push_back(other);
      missing -= other->attempt().workers;
    }
    if (missing > 0) return;
    for (Entry* other : leaving) StopFor(state_, *this, *other, waiting);
    waiting.no_way_until = state_.now + state_.config.pause_limit;
  }

  Bytes MostForEachPod(const Job& job) const {
    const int nodes = job.request.nodes;
    return state_.OwnerOf(job).WithinQuota(nodes * limits_.max_memory) / nodes;
  }

  std::string WhyOverMaxMemory(const std::optional<Cap>& cap) const {
    return WhyTooLarge(cap, limits_.max_memory, "the server's --kube-max-memory");
  }

  // The attempt has no shares if the cluster could never take the job, and `why_no_gpu` says why.
  Placement Size(const Job& job) const {
    const GpuRequest& request = job.request.gpu;
    Placement placement;
    bool on_gpu = false;
    if (job.history.fell_back) {
      placement.why_no_gpu = kFellBack;
    } else if (!request.kinds.empty() && (limits_.gpu_kind || request.insists)) {
      placement.why_no_gpu = WhyNoClusterGpu(limits_, request);
      on_gpu = placement.why_no_gpu.empty();
      if (!on_gpu && request.insists && !request.fallback_cpu) return placement;
    }
    placement.attempt.prepare_only = job.request.unplanned || (on_gpu && job.PreparesBeforeGpus());
    if (placement.attempt.prepare_only) on_gpu = false;
    if (!placement.attempt.prepare_only) placement.attempt.workers = job.request.nodes;
    MemoryDemand host =
        state_.HostDemand(job, on_gpu ? limits_.gpu_kind.value() : DeviceKind::kHost);
    // What one notebook needed says little of the next, and a wrong guess costs its variables.
    if (job.request.on_demand && host.similar_peak) {
      host.floor.wanted = std::max(host.floor.wanted, limits_.first_memory);
    }
    if (std::string why = WhyOverMaxMemory(host.cap); !why.empty()) return {{}, std::move(why)};
    std::vector<Share>& shares = placement.attempt.shares;
    // A cap that is too small is for the plan to find out, and to explain.
    if (job.request.unplanned) host = {.cap = Cap{kPlanningBudget, kPlanningBudget}};
    shares.push_back(FixedShare({}, host, limits_.first_memory, MostForEachPod(job)));
    for (int index = 0; on_gpu && index < request.count; ++index) {
      shares.push_back(SizeGpu(job, index));
    }
    return placement;
  }

  Share SizeGpu(const Job& job, int index) const {
    const DeviceKind kind = limits_.gpu_kind.value();
    MemoryDemand demand = state_.GpuDemand(job, kind);
    // Nobody else could have the rest.
    if (!limits_.shares_gpus || job.request.gpu.exclusive) {
      demand.similar_peak.reset();
      demand.floor = {};
    }
    // Which GPU it gets is not known, so they go by their numbers in its container.
    return FixedShare({absl::StrCat("gpu-", index), kind}, demand, limits_.gpu_memory,
                      limits_.gpu_memory);
  }

  // Pods that no node can take must not keep out another owner's, or smaller ones.
  bool TooManyPending(const Job& job, const Attempt& attempt) const {
    const auto pending = pending_.find(job.request.owner);
    return pending != pending_.end() &&
           std::ranges::count_if(pending->second, [&](JobId other) {
             const Entry& waiting = state_.jobs.at(other);
             return HasNoLargerPods(waiting.attempt(), waiting.job.request.cpus, attempt,
                                    job.request.cpus);
           }) >= limits_.max_pending;
  }

  State& state_;
  const ClusterLimits limits_;
  Gangs gangs_;
  // The latest of each live attempt.
  std::map<JobId, UsageReported> reports_;
  // By owner: the jobs whose attempts have no node yet.
  std::map<std::string, std::set<JobId>> pending_;
};

}  // namespace

PoolMaker ClusterPoolOf(const ClusterLimits& limits) {
  return [limits](State& state) { return std::make_unique<ClusterPool>(state, limits); };
}

}  // namespace trainshed::scheduler
